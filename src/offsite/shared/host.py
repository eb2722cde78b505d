"""Who this machine is, and how the agent's Python is started on it."""

import contextlib
import functools
import os
import sys
from typing import List

from . import files

NO_PYTHON = "offsite-found-no-python"

# Plain enough for any login shell to pass on inside single quotes. Python 3.6 takes its file name encoding from the
# locale, so it starts under a UTF-8 one and puts the user's back.
START_PYTHON = (
    'export OFFSITE_LOCALE="${LC_ALL-unset}" LC_ALL=C.UTF-8; '
    'for p in "$0" python3 /usr/libexec/platform-python python; '
    'do command -v "$p" >/dev/null && exec "$p" -I -S "$@"; done; '
    "echo " + NO_PYTHON + " >&2; exit 127"
)


def restore_variables() -> None:
    if sys.version_info < (3, 7) and sys.getfilesystemencoding() != "utf-8":
        from .file_names import switch_to_utf8

        with contextlib.suppress(ImportError):  # built without ctypes, it still serves ASCII names
            switch_to_utf8()
    # With these set, Debian's bash reads ~/.bashrc again for each `bash -c`, which could undo a job's environment.
    for name in ("SSH_CLIENT", "SSH2_CLIENT"):
        os.environ.pop(name, None)
    previous = os.environ.pop("OFFSITE_LOCALE", None)
    if previous == "unset":
        os.environ.pop("LC_ALL", None)
    elif previous is not None:
        os.environ["LC_ALL"] = previous


def agent_folder() -> str:
    return os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def agent_command(module: str, *arguments: str) -> List[str]:
    """Words that call `main(arguments)` of one of this agent's modules, on any node that sees its folder."""
    entry = os.path.join(agent_folder(), "agent", "entry.py")
    return ["sh", "-c", START_PYTHON, sys.executable, entry, module, *arguments]


def hostname() -> str:
    return os.uname().nodename


@functools.lru_cache(maxsize=None)
def machine() -> str:
    """Stays the same across reboots, and tells apart hosts that share a home folder."""
    if sys.platform == "darwin":
        return "mac"  # its name changes with its network
    return f"{hostname()} {files.text_or_empty('/etc/machine-id')[:12].strip()}".strip()


@functools.lru_cache(maxsize=None)
def boot() -> str:
    return files.text_or_empty("/proc/sys/kernel/random/boot_id").strip()


@functools.lru_cache(maxsize=None)
def pid_space() -> str:
    """Tells apart containers, which share their machine's boot."""
    return read_link("/proc/self/ns/pid")


def user_name(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def read_link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
