"""Starts the runs of one launch on a plain host, in order. However many wait, they cost this one process."""

import json
import os
import signal
import sys
from typing import List, Optional, Set

from . import keeper, processes
from .records import Attempt, RunFolder
from .schedulers import scheduler_of
from .schedulers.base import Allocation
from .schedulers.direct import Claimed


def main(arguments: List[str]) -> int:
    signal.signal(signal.SIGHUP, lambda *_: None)
    reserved: Optional[Allocation] = Claimed.from_word(arguments[0]) if arguments[0] else None
    orders = json.loads(sys.stdin.read() or "[]")
    keepers: Set[int] = set()
    for position, (path, number, launch) in enumerate(orders):
        attempt = Attempt(RunFolder(path), number)
        allocation, reserved = reserved, None
        if keeper.belongs_to(attempt, launch) and not attempt.started():
            # Trials that claim no GPUs have nothing else to keep them from all starting at once.
            limit = attempt.spec["job"]["parallel"] or (len(orders) if (attempt.spec["gpus"] or {}).get("count") else 1)
            keepers.difference_update(processes.reap())
            while len(keepers) >= limit:
                keepers.discard(os.wait()[0])
            allocation = allocation or scheduler_of(attempt.spec).allocate(attempt)
            if allocation and position == len(orders) - 1 and not keepers:
                return keeper.keep(attempt, allocation)
            if allocation:
                keepers.add(_fork_keeper(attempt, allocation))
        if allocation:
            allocation.release()
    return 0


def _fork_keeper(attempt: Attempt, allocation: Allocation) -> int:
    """Returns once the keeper is on record, so that the attempt is never without a live owner."""
    on_record, announce = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.close(on_record)
            keeper.keep(attempt, allocation, lambda: os.close(announce))
        finally:
            os._exit(0)
    os.close(announce)
    os.read(on_record, 1)
    os.close(on_record)
    return pid
