"""Real futures for calls, and the one thread that completes them."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

from offsite.channel import requests
from offsite.operations.calls.following import CallFollower
from offsite.operations.calls.outcomes import Outcome
from offsite.operations.launching.launch import Launch
from offsite.operations.runs.find import LocatedRun, accept, by_endpoint
from offsite.shared.errors import OffsiteError, UsageError

from .run_object import Run
from .session import client, warn

Value = TypeVar("Value")
SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
THREAD = "offsite-futures"


class Future(concurrent.futures.Future[Value]):
    """The future of one call, whose run is `run`. Nothing is unpickled until `result` or `exception` is called."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self._outcome: Outcome | None = None
        self._loaded: tuple[Any, BaseException | None] = None, None
        self._loading, self._cancelling = threading.Lock(), threading.Lock()

    def __repr__(self) -> str:
        return f"<Future of {repr(self.run).strip('<>')}>"

    def cancel(self) -> bool:
        """Asks the host, and is True if the call will never start. `run.stop()` ends one that has."""
        cancel_all([self])
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Value:
        if (error := self.exception(timeout)) is not None:
            raise error
        value: Value = self._loaded[0]
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if threading.current_thread().name == THREAD and timeout is None and not self.done():
            fact = f"A callback cannot wait for {self.run.name}: it runs in the thread that follows all calls."
            raise UsageError(fact, "", "Give that future a callback of its own.", "would_block")
        error = super().exception(timeout)
        with self._loading:
            if outcome := self._outcome:
                self._loaded, self._outcome = outcome.load(), None
        warn(*outcome.notices if outcome else ())
        return self._loaded[1] if self._loaded[1] is not None else error

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        def call(_: object) -> None:
            try:
                fn(self)
            except (SystemExit, KeyboardInterrupt, GeneratorExit) as error:
                if threading.current_thread().name != THREAD:
                    raise
                raise RuntimeError("A callback cannot end the program.") from error  # which is only logged

        super().add_done_callback(call)

    def _get_snapshot(self) -> tuple[bool, bool, Value | None, BaseException | None]:
        """From Python 3.15, asyncio reads a future through this."""
        error = self.exception() if self.done() and not self.cancelled() else None
        return self.done(), self.cancelled(), self._loaded[0], error

    def _set_cancelled(self) -> None:
        if super().cancel() and self._cancelling.acquire(blocking=False):
            self.set_running_or_notify_cancel()  # which wakes `wait` and `as_completed`, and may be called only once


class _Completer:
    def __init__(self, future: Future[Any]) -> None:
        self.future = future

    def changed(self, run: LocatedRun) -> None:
        self.future.run._run = run
        if run.status["state"] in ("preparing", "running") and not self.future.running() and not self.future.done():
            self.future.set_running_or_notify_cancel()

    def ended(self, outcome: Outcome | Exception) -> None:
        future = self.future
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # it has been cancelled
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
                return
            future.run._run, status = outcome.run, outcome.run.status
            if status["reason"] == "stopped" and status["attempt"] == 1 and not status["started_at"]:
                future._set_cancelled()
            future._outcome = outcome
            if outcome.has_value:
                future.set_result(None)
            else:
                future.set_exception(OffsiteError("The call has failed."))  # stands in until it is asked for


def cancel_all(futures: Iterable[Future[Any]]) -> None:
    """A call on a host that does not answer cannot be cancelled."""
    waiting = {future.run.id: future for future in futures if not future.done() and not future.running()}
    cancelled: list[LocatedRun] = []
    for runs in by_endpoint(sorted((future.run._run for future in waiting.values()), key=lambda run: run.name)):
        with contextlib.suppress(OffsiteError), client.task("stop"):
            statuses = runs[0].channel.call(requests.calls.cancel(refs=[run.ref for run in runs]))
            cancelled += accept(runs[0].workspace, runs[0].endpoint, statuses)
    for run in cancelled:
        future = waiting[run.status["id"]]
        future.run._run = run
        future._set_cancelled()


class _Poller:
    """Its thread lives while any future is pending, and never keeps Python from exiting."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._new: list[tuple[Launch, list[_Completer], bool]] = []
        self._condition = threading.Condition()
        self._is_running = False

    def follow(self, launch: Launch, futures: Sequence[Future[Any]], pulls: bool) -> None:
        completers = list(map(_Completer, futures))
        for completer, run in zip(completers, launch.runs, strict=True):
            completer.changed(run)
        with self._condition:
            self._new.append((launch, completers, pulls))
            self._condition.notify()
            if not self._is_running:
                threading.Thread(target=self._poll, name=THREAD, daemon=True).start()
                self._is_running = True

    def _poll(self) -> None:
        follower, pause = CallFollower(), SHORTEST_PAUSE
        with client.task("follow"):
            while True:
                with self._condition:
                    if follower.count and not self._new:
                        self._condition.wait(pause)
                    new, self._new = self._new, []
                    if not new and not follower.count:
                        self._is_running = False
                        return
                for launch, completers, pulls in new:
                    follower.add(launch, completers, pulls)
                try:
                    has_news = follower.look()
                except Exception as error:  # or the futures would wait for ever
                    follower.fail(error)
                    continue
                shortest = min(SHORTEST_PAUSE + follower.count / 200, 15)  # each question reads every call's records
                pause = shortest if new or has_news else max(shortest, min(pause * 1.1, LONGEST_PAUSE))


poller = _Poller()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=poller.reset)
