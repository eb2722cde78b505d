"""Starts the runs of one launch on a plain host, in order. However many wait, they cost this one process."""

import collections
import contextlib
import gc
import importlib
import os
import signal
import socket
import time
from typing import TYPE_CHECKING, Callable, List, Optional, Sequence, Set

from offsite.agent.lifecycle import crashes, ending
from offsite.agent.runs.pool import Turn
from offsite.agent.schedulers import scheduler_of, standby
from offsite.agent.schedulers.base import Allocation
from offsite.agent.schedulers.direct import Direct
from offsite.agent.schedulers.gpu_queue import Claimed
from offsite.shared import processes
from offsite.shared.records.run_folder import Attempt, RunFolder

from . import keeper

if TYPE_CHECKING:
    from .shared_list import SharedList

LOOK_SECONDS = 0.2
# Each trial would otherwise import these after its fork.
FOR_EVERY_TRIAL = (
    *("encodings.ascii", "shutil", "offsite.shared.tree.data"),
    *("offsite.agent.results.code_removal", "offsite.agent.environments.assembly"),
)


def main(arguments: List[str]) -> int:
    signal.signal(signal.SIGHUP, lambda *_: None)
    _import(("ctypes", "fcntl"))  # every run needs them, and there is time until the launch arrives
    orders, claims = standby.await_dispatch()
    if orders is None:
        return 0
    sockets = [socket.socket(socket.AF_UNIX, fileno=descriptor) for descriptor in claims]
    reserved = Claimed(orders["cards"], sockets) if orders["is_reserved"] else None
    if len(orders["turns"]) > 1:
        _import(FOR_EVERY_TRIAL)
        getattr(gc, "freeze", lambda: None)()  # or a collection in each fork would copy every page
    if "member" in orders:
        from .shared_list import SharedList

        return Dispatcher(orders["turns"], reserved, SharedList(orders["member"])).run()
    return Dispatcher(orders["turns"], reserved, None).run()


class Dispatcher:
    def __init__(self, turns: Sequence[Turn], reserved: Optional[Allocation], shared: Optional["SharedList"]) -> None:
        self.turns, self.allocation, self.shared = collections.deque(turns), reserved, shared
        self.keepers: Set[int] = set()
        self.status = 0

    def run(self) -> int:
        while self.turns:
            attempt = _attempt(self.turns[0])
            try:
                is_done = self._serve(attempt)
            except Exception as error:
                if self.shared:  # the fault may be this host's, and the others can still run the trials
                    self.shared.leave_after(error)
                    raise
                self._release()
                ending.conclude_after_error(attempt, error)
                is_done = True
            if is_done:
                self.turns.popleft()
        return self.status

    def _serve(self, attempt: Attempt) -> bool:
        """Takes one step for the first in line. True once that needs nothing more."""
        if not keeper.belongs_to(attempt, self.turns[0][2]):
            return True
        started = attempt.started()
        if "moving" in started and not attempt.end():  # it comes back if the other host does not take it
            return self._pause()
        if started or attempt.end():
            if self.shared:
                self.shared.note_start(attempt)
            return True
        if attempt.awaits_others():
            from .waiter import await_needs

            await_needs(list(map(_attempt, self.turns)))
            return False
        return self._start_shared(attempt, self.shared) if self.shared else self._start(attempt)

    def _start(self, attempt: Attempt) -> bool:
        if not self.allocation:
            self._await_keepers(attempt, 1)
            self._allocate(attempt)
        if not self.allocation:
            return not attempt.started() and not attempt.spec["pool"]
        # A trial in a pool may be set aside at the last moment, and come back.
        if len(self.turns) == 1 and not self.keepers and not attempt.spec["pool"]:
            self.status = keeper.keep(attempt, self.allocation)
            return True
        return not self._fork_keeper(attempt, self.allocation, lambda: None)

    def _start_shared(self, attempt: Attempt, shared: "SharedList") -> bool:
        """The GPUs go to whichever trial is first in line once they are had."""
        if shared.is_left_out() or not shared.has_room(attempt):
            return self._pause()
        if isinstance(self.allocation, Claimed):
            self.allocation.relabel(attempt.spec["name"])
            own = shared.as_own(attempt)
            return not self._fork_keeper(own, self.allocation, lambda: shared.adopt(own))
        self._await_keepers(attempt, len(attempt.spec["pool"]))
        self._allocate(shared.stand_in(map(_attempt, reversed(self.turns)), attempt))
        return False

    def _allocate(self, attempt: Attempt) -> None:
        """A sweep that has a trial running here lets every other run go first."""
        scheduler = scheduler_of(attempt.spec)
        assert isinstance(scheduler, Direct)
        self.allocation = scheduler.allocate(attempt, gives_way=self._has_keepers)

    def _pause(self) -> bool:
        self._release()
        time.sleep(LOOK_SECONDS)
        return False

    def _release(self) -> None:
        if self.allocation:
            self.allocation.release()
        self.allocation = None

    def _has_keepers(self) -> bool:
        self.keepers.difference_update(processes.reap())
        return bool(self.keepers)

    def _await_keepers(self, attempt: Attempt, hosts: int) -> None:
        """Trials that claim no GPUs have nothing else to keep them from all starting at once, or all on one host."""
        parallel, gpus = attempt.spec["job"]["parallel"], attempt.spec["gpus"]
        limit = (parallel or float("inf")) if gpus and gpus["count"] else -(-(parallel or 1) // hosts)
        while self._has_keepers() and len(self.keepers) >= limit:
            self.keepers.discard(os.wait()[0])

    def _fork_keeper(self, attempt: Attempt, allocation: Allocation, on_record: Callable[[], None]) -> bool:
        """Returns once `started.json` is there, so that the attempt is never without a live owner. False if not."""
        recorded, announce = os.pipe()

        def tell() -> None:
            on_record()
            with contextlib.suppress(BrokenPipeError):
                os.write(announce, b".")
            os.close(announce)

        pid = os.fork()
        if pid == 0:
            try:
                os.close(recorded)
                processes.show_signs_of_life()
                keeper.keep(attempt, allocation, tell)
            except Exception as error:
                crashes.record(error)
            finally:
                os._exit(0)
        self.keepers.add(pid)
        self._release()  # the keeper has its own copy
        os.close(announce)
        with open(recorded, "rb", buffering=0) as answer:
            return bool(answer.read(1))


def _attempt(turn: Turn) -> Attempt:
    return Attempt(RunFolder(turn[0]), turn[1])


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
