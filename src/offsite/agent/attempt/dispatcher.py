"""Starts the runs of one launch on a plain host, in order. However many wait, they cost this one process."""

import contextlib
import importlib
import os
import signal
import socket
from typing import List, Optional, Set

from offsite.agent.lifecycle import crashes, ending
from offsite.agent.schedulers import scheduler_of, standby
from offsite.agent.schedulers.base import Allocation
from offsite.agent.schedulers.gpu_queue import Claimed
from offsite.shared import processes
from offsite.shared.records.run_folder import Attempt, RunFolder

from . import keeper


def main(arguments: List[str]) -> int:
    signal.signal(signal.SIGHUP, lambda *_: None)
    for module in ("ctypes", "fcntl"):  # every run needs them, and there is time until the launch arrives
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    orders, claims = standby.await_dispatch()
    if orders is None:
        return 0
    turns = orders["turns"]
    sockets = [socket.socket(socket.AF_UNIX, fileno=descriptor) for descriptor in claims]
    reserved: Optional[Allocation] = Claimed(orders["cards"], sockets) if orders["is_reserved"] else None
    keepers: Set[int] = set()
    for position, (path, number, launch) in enumerate(turns):
        attempt = Attempt(RunFolder(path), number)
        allocation, reserved = reserved, None
        try:
            if keeper.belongs_to(attempt, launch) and attempt.awaits_others():
                from .waiter import await_needs

                await_needs([attempt, *(Attempt(RunFolder(turn[0]), turn[1]) for turn in turns[position + 1 :])])
                attempt = Attempt(attempt.run, number)
            if keeper.belongs_to(attempt, launch) and not attempt.started():
                # Trials that claim no GPUs have nothing else to keep them from all starting at once.
                claims_gpus = attempt.spec["gpus"] and attempt.spec["gpus"]["count"]
                limit = attempt.spec["job"]["parallel"] or (len(turns) if claims_gpus else 1)
                keepers.difference_update(processes.reap())
                while len(keepers) >= limit:
                    keepers.discard(os.wait()[0])
                allocation = allocation or scheduler_of(attempt.spec).allocate(attempt)
                if allocation and position == len(turns) - 1 and not keepers:
                    return keeper.keep(attempt, allocation)
                if allocation:
                    keepers.add(_fork_keeper(attempt, allocation))
        except Exception as error:
            ending.conclude_after_error(attempt, error)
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
        except Exception as error:
            crashes.record(error)
        finally:
            os._exit(0)
    os.close(announce)
    os.read(on_record, 1)
    os.close(on_record)
    return pid
