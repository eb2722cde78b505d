"""Runs Python functions on any target, behind the standard library's interface."""

import concurrent.futures
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from offsite.config.flags import merge
from offsite.config.sweeps.files import MAX_TRIALS
from offsite.operations.calls.launching import planned_calls, request_for
from offsite.operations.calls.pickling import Call, call_of
from offsite.operations.launching.launch import LaunchOptions
from offsite.operations.launching.summary import notices_of
from offsite.operations.runs.workspace import Workspace
from offsite.shared.calls import LOADING
from offsite.shared.errors import UsageError
from offsite.shared.text import some_of

from .arguments import flags_of
from .futures import Future, cancel_all, poller
from .run_object import Run
from .session import Collector, client, start, warn

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


class Executor(concurrent.futures.Executor):
    """Each call is a run, with any keys of offsite.toml, such as `on="lab"` or `gpus=2`, or those of the named `job`.

    The runs do not need this process. If it ends first, `offsite.get(name).result()` fetches a result later.
    """

    def __init__(self, on: str | Run | None = None, *, job: str | None = None, queue: bool = True, **keys: Any) -> None:
        if "max_workers" in keys:
            hint = "Use `parallel` to limit the calls of a map. Otherwise as many run as the target has room for."
            raise UsageError("An Executor has no `max_workers`.", "", hint, "unsupported")
        self._folder, self._options = Path.cwd(), LaunchOptions(queue=queue)
        flags = flags_of({**keys, "on": on})
        with client.task("ask"):
            self._request = request_for(Workspace(client, self._folder), job, flags)
        self._keys = merge(self._request.table, self._request.flags)
        self._pending: set[Future[Any]] = set()
        self._said: set[str] = set()
        self._launches, self._is_shut_down = 0, False
        self._submitting = threading.RLock()

    def __repr__(self) -> str:
        return f"<Executor on {self._keys.get('on', 'local')}: {len(self._pending)} pending>"

    def submit(
        self, fn: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Value]:
        """Launches the call with the project's files as they are now. Returns once it has started or is queued."""
        return self._launch(fn, [call_of(fn, args, kwargs)], is_sweep=False)[0]

    def submit_all(self, fn: Callable[..., Value], /, *iterables: Iterable[Any]) -> list[Future[Value]]:
        """As `map`, but returns the futures."""
        return self._launch(fn, _calls_of(fn, iterables), is_sweep=True)

    def map(
        self,
        fn: Callable[..., Value],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Value]:
        """Launches all the calls at once, as one sweep, and yields their results in order.

        When a call fails or the time is up, those that have not started are cancelled.
        """
        if chunksize != 1 or buffersize is not None:
            warn("`chunksize` and `buffersize` have no effect: each call is a run of its own.")
        deadline = None if timeout is None else time.monotonic() + timeout
        return _results(self._launch(fn, _calls_of(fn, iterables), is_sweep=True), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses further calls. `cancel_futures` cancels those that have not started, and `wait` awaits the rest."""
        with self._submitting:
            self._is_shut_down = True
        if cancel_futures:
            cancel_all(self._pending.copy())
        if wait:
            concurrent.futures.wait(self._pending.copy())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Ctrl-C detaches."""
        is_interrupted = isinstance(error, KeyboardInterrupt)
        try:
            self.shutdown(wait=not is_interrupted)
        finally:
            if names := sorted({each.run.name.partition("/")[0] for each in self._pending.copy() if not each.done()}):
                warn(f"These carry on until `offsite stop` ends them: {some_of(names, 8)}.")

    def _launch(self, function: Callable[..., Value], calls: Sequence[Call], is_sweep: bool) -> list[Future[Value]]:
        if not callable(function):
            raise TypeError(f"{type(function).__name__!r} object is not callable")
        if LOADING in os.environ:  # each job would launch another
            hint = 'Put the lines that submit under `if __name__ == "__main__":`, or into a function.'
            raise UsageError("A module submits a call while a job is importing it.", "", hint, "submits_on_import")
        with self._submitting:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not calls:
                return []
            request, reporter, name = self._request, Collector(), self._keys.get("name")
            if name and self._launches:
                request = request._replace(flags={**request.flags, "name": f"{name}-{self._launches + 1}"})
            with client.task("transfer", launches=True), _without_replace():
                workspace = Workspace(client, self._folder)
                with planned_calls(workspace, request, function, calls, is_sweep, self._options, reporter) as launch:
                    start(launch, reporter)
            self._launches += 1
            futures = [Future[Value](Run(run)) for run in launch.runs]
            self._pending.update(futures)
            for future in futures:
                future.add_done_callback(self._pending.discard)
            must_pull = "pull" in self._keys or launch.resolved.provider.makes_machines  # or the machine would stay
            pulls = must_pull and launch.resolved.job.pull
            poller.follow(launch, futures, pulls)
            notices = notices_of(launch) + ([] if pulls else launch.resolved.provider.reminders())
            if "parallel" in self._keys and self._launches == 2:
                notices.append("`parallel` limits the calls of one map. Separate launches do not count against it.")
            notices = [notice for notice in notices if notice not in self._said]
            self._said.update(notices)
        warn(*notices)
        return futures


@contextlib.contextmanager
def _without_replace() -> Iterator[None]:
    """The usual advice names a flag that an executor does not have."""
    try:
        yield
    except UsageError as error:
        if error.code == "name_taken":
            error.hint = "Choose another name, or stop that run. `offsite.get(NAME).result()` waits for its result."
        raise


def _calls_of(function: Callable[..., object], iterables: Sequence[Iterable[Any]]) -> list[Call]:
    rows = itertools.islice(zip(*iterables, strict=False), MAX_TRIALS + 1)  # they may never end
    return [call_of(function, arguments, {}) for arguments in rows]


def _results(futures: list[Future[Value]], deadline: float | None) -> Iterator[Value]:
    futures.reverse()
    try:
        while futures:
            value = futures[-1].result(None if deadline is None else deadline - time.monotonic())
            futures.pop()
            yield value
    except Exception:
        cancel_all(futures)
        raise
