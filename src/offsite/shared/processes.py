"""Finds, signals and ends the processes of an attempt."""

import contextlib
import os
import re
import signal
import time
from typing import Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Set

from . import files, host, rented
from .schema import ProcessId
from .tools import await_tool, run_tool, start_tool

SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh"}
FILTERS = {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "tr", "ts", "cut"}
HAS_PROC = os.path.exists("/proc/self/stat")
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    born: str


def identify(pid: Optional[int] = None) -> ProcessId:
    pid = pid or os.getpid()
    process = look_up(pid)
    identity: ProcessId = {
        "machine": host.machine(),
        "boot": host.boot(),
        "space": host.pid_space(),
        "pid": pid,
        "born": process.born if process else "",
    }
    container = rented.container()
    if container:
        identity["container"] = {"rental": container["rental"], "start": container["start"]}
    return identity


def show_signs_of_life() -> None:
    """In a rented container. One that takes its place on the volume has nothing else to go by.

    A fork that outlives its parent must call this again.
    """
    container = rented.container()
    if container:
        from .rented.restarts import keep_beating

        keep_beating(container["start"])


def is_alive(identity: ProcessId) -> Optional[bool]:
    """None if the process is on another machine."""
    if "container" in identity:
        from .rented.restarts import has_gone, may_be_next_door

        if has_gone(identity):
            return False
        if may_be_next_door(identity):
            return None
    # A machine can change its name while it is up.
    is_same_boot = host.boot() and (identity.get("boot"), identity.get("space")) == (host.boot(), host.pid_space())
    if identity.get("machine") != host.machine() and not is_same_boot:
        return None
    process = look_up(identity["pid"]) if identity["boot"] == host.boot() else None
    return process is not None and process.born == identity["born"]


def has_restarted(identity: ProcessId) -> bool:
    """Whether this machine has, since that process of it was started."""
    if rented.container():
        from .rented.restarts import is_from_another_start

        if is_from_another_start(identity):
            return True
    return identity["boot"] != host.boot()


def signal_if_alive(identity: ProcessId, number: int) -> None:
    if is_alive(identity):
        send([identity["pid"]], number)


def look_up(pid: int) -> Optional[Process]:
    """None for a zombie too."""
    if not HAS_PROC:
        return _from_ps(["-p", str(pid)]).get(pid)
    head, _, tail = files.text_or_empty(f"/proc/{pid}/stat").rpartition(")")
    fields = tail.split()
    # A process whose first thread has gone reads as a zombie while the others still hold its GPU.
    if not fields or (fields[0] in "ZX" and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[1]), head.partition("(")[2], fields[19])


def table() -> Dict[int, Process]:
    if not HAS_PROC:
        return _from_ps(["-ax"])
    found = (look_up(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return {process.pid: process for process in found if process}


def children(known: Mapping[int, Process], parent: int) -> List[Process]:
    return [process for process in known.values() if process.parent == parent]


def descendants(known: Mapping[int, Process], ancestor: int) -> List[int]:
    found = [ancestor]
    for pid in found:
        found.extend(child.pid for child in children(known, pid))
    return found[1:]


def marked(marker: Mapping[str, str]) -> List[int]:
    """This user's processes that were started with the variable."""
    (wanted,) = (f"{name}={value}" for name, value in marker.items())
    if not HAS_PROC:
        rows = run_tool(["ps", "-xEww", "-o", "pid=,command="], 10).stdout.splitlines()
        return [int(row.split()[0]) for row in rows if wanted in row.split()]
    pids = map(int, filter(str.isdigit, os.listdir("/proc")))
    return [pid for pid in pids if wanted.encode() in files.bytes_or_empty(f"/proc/{pid}/environ").split(b"\0")]


def family(marker: Mapping[str, str], own_descendants: bool) -> List[int]:
    """The marked processes and this one's descendants, in the order that `send` needs."""
    found = set(marked(marker))
    known = table() if found or own_descendants else {}
    found.update(descendants(known, os.getpid()) if own_descendants else [])

    def depth(pid: int) -> int:
        chain = [pid]
        while chain[-1] in known and known[chain[-1]].parent not in chain:
            chain.append(known[chain[-1]].parent)
        return len(chain)

    return sorted(found - {os.getpid()}, key=depth)


def through_shells(known: Mapping[int, Process], tops: Iterable[Process]) -> List[int]:
    """Whom to ask to end. Shells pass no signal on, while a trainer must be left to end its own workers."""
    pids = []
    for process in tops:
        pids.append(process.pid)
        # A script is listed under its own name.
        if process.name in SHELLS or os.path.basename(host.read_link(f"/proc/{process.pid}/exe")) in SHELLS:
            pids.extend(through_shells(known, children(known, process.pid)))
    return pids


def is_filter(process: Process) -> bool:
    """As in `train | tee log`. It ends with its input, and killing it first would break the trainer's last print."""
    return process.name in FILTERS and host.read_link(f"/proc/{process.pid}/fd/0").startswith("pipe:")


def catchers(known: Mapping[int, Process], tops: Iterable[Process], number: int) -> List[int]:
    """The topmost processes that handle a signal. It would kill the others, such as torchrun."""
    pids = []
    for process in tops:
        if _catches(process.pid, number):
            pids.append(process.pid)
        else:
            pids.extend(catchers(known, children(known, process.pid), number))
    return pids


def send(pids: Sequence[int], number: int) -> None:
    """Parents must come first. A shell whose child dies before it is told skips its trap, or starts its next line."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_all(marker: Mapping[str, str], own_descendants: bool, patience: float = 30.0) -> Set[int]:
    """Kills until none is left. Returns those that would not die."""
    deadline = time.monotonic() + patience
    while True:
        left = family(marker, own_descendants)
        if not left or time.monotonic() > deadline:
            return set(left)
        send(left, signal.SIGKILL)
        time.sleep(0.01)


def reap() -> Dict[int, int]:
    """The exit codes of children that have ended, as a shell would give them."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
            codes[pid] = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return codes


def adopt_orphans() -> None:
    """Descendants that lose their parent, or start a session of their own, stay under this process."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def end_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _prctl(option: int, value: int) -> None:
    # Without Linux or ctypes, the marker variable still finds what is left.
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _catches(pid: int, number: int) -> bool:
    if not HAS_PROC:
        return not children(table(), pid)
    masks = re.findall(r"(?m)^SigCgt:\s*(\w+)", files.text_or_empty(f"/proc/{pid}/status"))
    return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def _from_ps(selection: List[str]) -> Dict[int, Process]:
    ps = start_tool(["ps", *selection, "-o", "pid=,ppid=,state=,lstart=,comm="], dict(os.environ, LC_ALL="C"))
    rows = (row.split(None, 8) for row in await_tool(ps, "ps", 10).stdout.splitlines())
    return {
        int(row[0]): Process(int(row[0]), int(row[1]), os.path.basename(row[8]), " ".join(row[3:8]))
        for row in rows
        if len(row) == 9 and not row[2].startswith("Z") and int(row[0]) != ps.pid
    }
