"""Chooses one of several processes, on any hosts that share a disk, for a task that takes long."""

import contextlib
import itertools
import threading
import time
from typing import Iterator, Optional

from offsite.shared import files, processes
from offsite.shared.schema import ProcessId

from .shared_disk import NETWORK_DELAY, age_of, start_heartbeat


@contextlib.contextmanager
def take_turn(stem: str, patience: float) -> Iterator[bool]:
    """Holds the file STEM-N. False if another process is still at it after `patience` seconds."""
    give_up = time.monotonic() + patience
    claim, done = _claim(stem), threading.Event()
    while not claim and time.monotonic() < give_up:
        time.sleep(0.05)
        claim = _claim(stem)
    try:
        if claim:
            start_heartbeat(claim, done)
        yield claim is not None
    finally:
        done.set()
        if claim:
            files.remove(claim)


def is_held(path: str, owner: ProcessId) -> bool:
    """Of an owner on another host, only the file's heartbeat tells."""
    alive = processes.is_alive(owner)
    return (age_of(path) or 0) < NETWORK_DELAY if alive is None else alive


def _claim(stem: str) -> Optional[str]:
    """A dead owner's file stays and the next number is taken, so that only one process takes over."""
    for number in itertools.count(1):
        path = f"{stem}-{number}"
        owner: Optional[ProcessId] = files.read_cache(path)
        if not owner:
            return path if files.create_json(path, processes.identify()) else None
        if is_held(path, owner):
            break
    return None
