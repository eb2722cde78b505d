"""ROOT/agent.log, where offsite's own processes on a host leave their errors. Its size is capped.

Until `start` is called, as in the client and in a dry run, nothing is written.
"""

import contextlib
import io
import os
import re
import sys
import time
from typing import Iterable, Iterator, List, Optional, Set

from . import host

MOST_BYTES = 2**20
MOST_ENTRY_BYTES = 2**14
_CREDENTIALS = r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )[^\s'\"]+"

_path: Optional[str] = None
_process = ""
_secrets: Set[str] = set()
_recent: List[str] = []


def location(root: str) -> str:
    return os.path.join(root, "agent.log")


def start(root: str, process: str) -> None:
    global _path, _process
    _path, _process = location(root), process


def current() -> Optional[str]:
    return _path


def take_stderr() -> None:
    """For a process that has no reader. This also catches a thread's traceback, and the stack of a fatal signal."""
    import faulthandler

    with contextlib.suppress(OSError):
        log = _open()
        os.dup2(log, 2)
        faulthandler.enable(log)  # not through 2, which the runner gives to the job
    sys.stderr = _Stderr()


def hide(secrets: Iterable[str]) -> None:
    """These values are blanked from now on, also line by line and as an exception would quote them."""
    for secret in secrets:
        quoted = (repr(secret)[1:-1], ascii(secret)[1:-1], repr(secret.encode("utf-8", "replace"))[2:-1])
        _secrets.update(form for form in (secret, *secret.splitlines(), *quoted) if form.strip())


def blanked(text: str) -> str:
    forms = sorted(_secrets.copy(), key=len, reverse=True)
    return re.sub("|".join([*map(re.escape, forms), _CREDENTIALS]), "***", text)


def traceback_of(error: BaseException) -> List[str]:
    """Its frames and its messages. Frames are offsite's source, which a short secret such as "1" must not garble."""
    import traceback

    parts = traceback.format_exception(type(error), error, error.__traceback__)
    return [part if part.startswith(('  File "', "Traceback (")) else blanked(part)[:2000] for part in parts]


def record(error: BaseException, what: str = "error") -> None:
    """Never raises. An error that keeps recurring, as in a loop of retries, is written once."""
    if _path is None:
        return
    text = "".join(traceback_of(error))[-MOST_ENTRY_BYTES:].rstrip()
    if text not in _recent:
        _recent[:] = [*_recent[-15:], text]
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        _append(f"== {now} {host.hostname()} {_process} pid {os.getpid()}: {what}\n{text}\n")


@contextlib.contextmanager
def logged(what: str) -> Iterator[None]:
    """In place of `suppress(Exception)`: the error goes to the log, and the caller goes on."""
    try:
        yield
    except Exception as error:
        record(error, what)


class _Stderr(io.TextIOBase):
    def write(self, text: str) -> int:
        _append(blanked(text)[:MOST_ENTRY_BYTES])
        return len(text)


def _open() -> int:
    assert _path
    log = os.open(_path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
    size = os.fstat(log).st_size
    if size > MOST_BYTES - 4 * MOST_ENTRY_BYTES:
        # In place, because other processes hold the file open. The newest quarter stays.
        with contextlib.suppress(OSError):
            newest = os.pread(log, MOST_BYTES // 4, size - MOST_BYTES // 4).partition(b"\n")[2]
            os.ftruncate(log, 0)
            os.write(log, newest)
    return log


def _append(text: str) -> None:
    with contextlib.suppress(OSError), open(_open(), "ab", buffering=0) as log:
        log.write(text.encode("utf-8", "replace"))
