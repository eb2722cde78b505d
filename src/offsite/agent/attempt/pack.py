"""The batch job of several trials that share its GPU. It starts an ordinary keeper for each, and ends with the last."""

import contextlib
import os
import signal
import subprocess
import time
from typing import List

from offsite.agent.lifecycle import crashes, ending
from offsite.agent.schedulers import scheduler_of
from offsite.agent.schedulers.base import keeper_command
from offsite.shared import agent_log, processes
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder

from .keeper import PASSED_ON, belongs_to


def main(arguments: List[str]) -> int:
    """The arguments are the launch, and then each run's folder and attempt."""
    launch, turns = arguments[0], list(zip(arguments[1::2], arguments[2::2]))
    started = [subprocess.Popen(keeper_command(path, number, launch)) for path, number in turns]
    attempts = [Attempt(RunFolder(path), int(number)) for path, number in turns]
    live = {keeper.pid: attempt for keeper, attempt in zip(started, attempts)}
    signal.signal(signal.SIGHUP, lambda *_: None)
    for number in PASSED_ON:  # a scheduler may signal only the job's first process
        signal.signal(number, lambda n, _: processes.send(list(live), n))
    has_failed = False
    while live:
        pid, status = os.wait()
        if pid in live:
            has_failed = has_failed or status != 0
            with agent_log.logged("looking after a trial whose keeper has gone"):
                conclude_if_killed(live.pop(pid), pid)
    # Trials that end at the same moment each leave the further jobs for the other.
    done = [each for each in attempts if belongs_to(each, launch) and each.end() and not each.is_followed()]
    with contextlib.suppress(OffsiteError):
        if done:
            scheduler_of(done[0].spec).cancel(done, running_too=False)
    return int(has_failed)


def conclude_if_killed(attempt: Attempt, pid: int) -> None:
    """The job lives on for the other trials, so the scheduler cannot tell anyone that this one has gone."""
    keeper = attempt.started().get("keeper")
    if not keeper or keeper["pid"] != pid or attempt.end():
        return
    supervisor = attempt.progress().get("supervisor")
    while supervisor and processes.is_alive(supervisor):
        time.sleep(0.1)
    killed = make_end("supervisor_killed", "The run's keeper was killed, so the job was ended.")
    ending.conclude_vanished(attempt, attempt.progress().get("ending") or crashes.explain(attempt) or killed)
