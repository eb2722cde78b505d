"""An agent that waits for the client's next command, with its imports done. See channel/spares.py."""

import contextlib
import importlib
import os
import signal
import sys
from typing import Any, Callable, Dict, List

from offsite.shared import host
from offsite.shared.tools import try_tool

MODULES = (
    *("requests.status", "requests.launch", "requests.tree"),
    *("schedulers.direct", "schedulers.detection", "schedulers.standby"),
)
FROM_SSHD = ("HOME", "USER", "LOGNAME", "SHELL", "SSH_CLIENT", "SSH_CONNECTION", "LANG")
SESSION_FILES = ("~/.ssh/environment", "~/.ssh/rc", "/etc/ssh/sshrc", "/etc/nologin")  # which sshd reads for each
MARKER = "offsite-state"
SHELL_SECONDS = 10
_SHOW_STATE = f"exec sh -c 'echo {MARKER}; export -p; umask; ulimit -a; command -v python3; exit 0'"


def wait(offer: Dict[str, Any], read_hello: Callable[[], Dict[str, Any]]) -> Dict[str, Any]:
    """Exits if no command comes, or if a new session would now differ from this one."""
    signal.alarm(offer["spare"])  # sshd may not notice for hours that the client has gone
    env = {
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        **{name: os.environ[name] for name in FROM_SSHD if name in os.environ},
    }
    host.restore_variables()
    before = _state(env)
    if not before:
        sys.exit(offer["declined"])
    for name in [*(f"offsite.agent.{each}" for each in MODULES), f"offsite.backends.{offer['kind']}.agent.scheduler"]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    hello = read_hello()
    signal.alarm(0)
    if _state(env) != before:
        sys.exit(offer["declined"])
    return hello


def _state(env: Dict[str, str]) -> List[object]:
    """What a new session would get from the shell's start-up files, and from the disk. Empty if that is unknown."""
    home = os.path.expanduser("~")
    try:
        shown = try_tool([env.get("SHELL", "sh"), "-c", _SHOW_STATE], SHELL_SECONDS, env, home)
        places = [os.stat(each) for each in (home, sys.executable, os.__file__, __file__)]
    except OSError:
        return []
    state = shown.stdout.partition(MARKER)[2]
    return [state, *((each.st_dev, each.st_ino) for each in places), *map(_changed, SESSION_FILES)] if state else []


def _changed(path: str) -> int:
    try:
        return os.stat(os.path.expanduser(path)).st_ctime_ns
    except OSError:
        return 0
