"""Ends an attempt's processes if its keeper and its supervisor are killed together.

PBS kills by session, and the job has one of its own. So has the watchdog, which waits as a shell to spare memory.
"""

import os
import subprocess
from typing import List

from offsite.agent.lifecycle import ending
from offsite.agent.runs.spec import MARKER
from offsite.shared import host
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.tools import start_detached

_WAIT = 'trap "" HUP INT TERM USR1 USR2; read nothing; exec "$@"'


def start(attempt: Attempt) -> "subprocess.Popen[bytes]":
    """It acts when this process and its forks are all gone, unless it is killed first."""
    words = host.agent_command(__name__, *attempt.arguments)
    # Inside a hold it would bear the hold's marker, and be killed with the keeper that it is to outlive.
    env = {name: value for name, value in os.environ.items() if name != MARKER}
    return start_detached(["sh", "-c", _WAIT, "offsite-watchdog", *words], subprocess.PIPE, env)


def main(arguments: List[str]) -> int:
    path, number, launch = arguments
    attempt = Attempt(RunFolder(path), int(number))
    if attempt.spec["launch"] == launch:  # the name may have passed to another run
        ending.clear_node(attempt, own_descendants=False)
    return 0
