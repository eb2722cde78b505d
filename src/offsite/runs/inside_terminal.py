"""Puts the user's terminal in front of something on a host."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence

from ..agent.errors import UsageError
from ..channel import ssh
from ..channel.place import Place
from .find import Found


def attach(found: Found) -> int:
    """Returns when the user detaches, or the session ends."""
    name, session = found.name, found.view["tmux_name"]
    if found.view["ended"]:
        raise UsageError(f"{name} has ended.", "", f"See its output with `offsite logs {name}`.", "not_running")
    if not session or not re.fullmatch(r"[\w~-]+", session, re.ASCII):
        hint = f"Follow it with `offsite logs -f {name}`, or open a shell beside it with `offsite shell {name}`."
        raise UsageError(f"{name} was not started with --tmux.", "", hint, "no_tmux")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("`attach` needs a terminal.", "", f"Follow the output with `offsite logs -f {name}`.")
    return _take_over(found.place, ["tmux", "attach-session", "-t", f"={session}:"])


def _take_over(place: Place, words: Sequence[str]) -> int:
    if place.ssh:
        words = [
            *ssh.ssh_command(place, "-t", "-oLogLevel=ERROR", prompt=True),
            "exec " + " ".join(f"'{w}'" for w in words),
        ]
    return subprocess.call(words, env={name: value for name, value in os.environ.items() if name != "TMUX"})
