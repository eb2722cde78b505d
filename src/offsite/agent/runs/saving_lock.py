"""Chooses who copies the results of an attempt that was found gone. Many may find it so, and the copy takes long."""

import contextlib
import itertools
import threading
import time
from typing import Iterator, Optional

from offsite.shared import files, processes
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import ProcessId

from .disk_cache import NETWORK_DELAY
from .heartbeat import age_of, start_heartbeat


@contextlib.contextmanager
def turn_to_save(attempt: Attempt, patience: float = 0.0) -> Iterator[bool]:
    """False if another process is still at it after `patience` seconds."""
    give_up = time.monotonic() + patience
    claim, done = _claim(attempt), threading.Event()
    while not claim and time.monotonic() < give_up:
        time.sleep(0.05)
        claim = _claim(attempt)
    try:
        if claim:
            start_heartbeat(claim, done)
        yield claim is not None
    finally:
        done.set()
        if claim:
            files.remove(claim)


def _claim(attempt: Attempt) -> Optional[str]:
    """A dead owner's file stays and the next number is taken, so that only one process takes over."""
    for number in itertools.count(1):
        path = attempt.file(f"saving-{number}")
        owner: Optional[ProcessId] = files.read_cache(path)
        if not owner:
            return path if files.create_json(path, processes.identify()) else None
        alive = processes.is_alive(owner)
        if alive or (alive is None and (age_of(path) or 0) < NETWORK_DELAY):
            break
    return None
