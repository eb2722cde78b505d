"""An agent that waits for the client's next command, with its imports done. See channel/spares.py.

Its parent is the login shell, whose entry in /proc still has the variables from before the start-up files were read.
"""

import contextlib
import importlib
import os
import signal
import sys
import time
from typing import Any, Callable, Dict, List, Optional, Tuple

from offsite.shared import files, host
from offsite.shared.tools import try_tool

MODULES = (
    *("requests.status", "requests.launch", "requests.tree"),
    *("schedulers.direct", "schedulers.detection", "schedulers.standby"),
)
# What these do beyond variables, such as a limit that is no longer set, a child cannot show: it inherits the old one.
START_UP_FILES = (
    *("~/.bashrc", "~/.zshenv", "~/.cshrc", "~/.tcshrc", "~/.config/fish/config.fish", "/etc/bash.bashrc"),
    *("~/.ssh/environment", "~/.ssh/rc", "/etc/ssh/sshrc", "/etc/nologin"),
)
INCIDENTAL = ("_", "SHLVL", "LC_ALL", "OFFSITE_LOCALE")
MARKER = "offsite-state"
_SHOW = f"echo {MARKER}; umask; ulimit -a; echo {MARKER}; exec env -0"


def wait(offer: Dict[str, Any], read_hello: Callable[[], Dict[str, Any]], busy: Callable[..., None]) -> Dict[str, Any]:
    """Exits if no command comes, or if a new session would now differ from this one."""
    signal.alarm(offer["spare"])  # sshd may not notice for hours that the client has gone
    from_sshd = _variables(os.fsdecode(files.bytes_or_empty(f"/proc/{os.getppid()}/environ")))
    stamps, own = _stamps(), _shown(["sh", "-c", _SHOW], None, offer["spare"])
    if not own or "SHELL" not in from_sshd:
        sys.exit(offer["declined"])
    host.restore_variables()
    for name in [*(f"offsite.agent.{each}" for each in MODULES), f"offsite.backends.{offer['kind']}.agent.scheduler"]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    ready_at = time.monotonic()
    hello = read_hello()
    signal.alarm(0)
    if time.monotonic() - ready_at < 1:  # the client may already have waited for this session's own start
        busy(hello)
    new = _shown([from_sshd["SHELL"], "-c", f"exec sh -c '{_SHOW}'"], from_sshd, 0.9 * hello["timeout"])
    if not new or _essence(new) != _essence(own) or _stamps() != stamps:
        sys.exit(offer["declined"])
    return hello


def _shown(words: List[str], env: Optional[Dict[str, str]], timeout: float) -> Optional[Tuple[str, Dict[str, str]]]:
    """A shell's limits and variables."""
    try:
        parts = try_tool(words, timeout, env, (env or {}).get("HOME")).stdout.split(MARKER + "\n", 2)
    except OSError:
        return None
    return (parts[1], _variables(parts[2])) if len(parts) == 3 else None


def _essence(shown: Tuple[str, Dict[str, str]]) -> Tuple[str, Dict[str, str]]:
    """The user's LC_ALL waits in OFFSITE_LOCALE while Python starts."""
    limits, variables = shown
    kept = {name: value for name, value in variables.items() if name not in INCIDENTAL}
    return limits, {**kept, "LC_ALL": variables.get("OFFSITE_LOCALE", variables.get("LC_ALL", "unset"))}


def _variables(listing: str) -> Dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in listing.split("\0")) if name}


def _stamps() -> List[object]:
    stamps: List[object] = []
    for path in (*START_UP_FILES, sys.executable, os.__file__, __file__):
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(path))
            stamps.append((path, status.st_ino, status.st_mtime_ns))
    return stamps
