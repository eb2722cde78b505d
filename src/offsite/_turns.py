"""How the Python API's calls take turns among a program's threads."""

import contextlib
import os
import threading
from collections.abc import Hashable, Iterator
from weakref import WeakValueDictionary

from offsite.channel.pool import leased

# Each call has a session on its host, and sshd allows ten in one login. Slow calls must not hold up the quick ones.
AT_ONCE = {"ask": 2, "stop": 3, "transfer": 3, "wait": 2}


class _Turns:
    def __init__(self) -> None:
        self.free = {kind: threading.Semaphore(count) for kind, count in AT_ONCE.items()}
        self.locks: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self.guard = threading.Lock()


_turns = _Turns()


@contextlib.contextmanager
def turn(kind: str, *, launches: bool = False, patience: float | None = None) -> Iterator[bool]:
    """The block has channels of its own. Yields False if its turn has not come within `patience` seconds."""
    free = _turns.free[kind]
    if not free.acquire(timeout=patience):
        yield False
        return
    try:
        with leased(new_local_agent=launches):
            yield True
    finally:
        free.release()


def alone_with(*key: Hashable) -> threading.Semaphore:
    """A lock for something that only one call at a time may change, such as a folder of results."""
    with _turns.guard:
        return _turns.locks.setdefault(key, threading.Semaphore())


def _forget_parents_turns() -> None:
    global _turns
    _turns = _Turns()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_turns)
