"""Waits for the trials of a sweep on several plain hosts, which may start on any of them, or move between them."""

import contextlib
import queue
import time
from collections.abc import Callable, Sequence

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import Pending
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.schema import Location, RunStatus

from .find import LocatedRun, accept, is_on_own_host, may_pass, progress_of, retry_pause, runs_named
from .workspace import Workspace

LOOK_SECONDS = 0.5
SEARCH_SECONDS = 3.0

# Is given the runs as they are, and returns those that it has taken to another host.
Mover = Callable[[list[LocatedRun]], list[LocatedRun]]


class _Watch:
    """One host's stream of changes, which ends with None or an error."""

    def __init__(self, runs: list[LocatedRun], endpoint: Endpoint, seconds: float | None, news: "_News") -> None:
        self.endpoint, self.ids = endpoint, {run.status["id"] for run in runs}
        self._borrowed = contextlib.ExitStack()
        self._channel = self._borrowed.enter_context(runs[0].workspace.client.borrow(endpoint))
        self._request = requests.status.watch(refs=[run.ref for run in runs], patience=seconds)
        Pending(self._read, news)

    def _read(self, news: "_News") -> None:
        try:
            for item, _ in self._channel.stream(self._request):
                if self._channel.closed:
                    break
                news.put((self, item["views"]))
            news.put((self, None))
        except Exception as error:
            news.put((self, error))

    def close(self) -> None:
        if not self._channel.is_idle:
            self._channel.close()
        self._borrowed.close()


_News = queue.SimpleQueue[tuple[_Watch, list[RunStatus] | Exception | None]]


class PoolFollower:
    """Hosts that share a disk all watch each trial, so that none of them depends on another to be heard of."""

    def __init__(self, runs: Sequence[LocatedRun], reporter: Reporter) -> None:
        self.workspace: Workspace = runs[0].workspace
        self.reporter = reporter
        self.known = {run.status["id"]: run for run in runs}
        self._news: _News = queue.SimpleQueue()
        self._watches: dict[Endpoint, _Watch] = {}
        self._failures: dict[Endpoint, tuple[int, float]] = {}  # how many in a row, and when to try again
        self._silent: set[Endpoint] = set()  # of which the user has been told
        self._endpoints = {(run.endpoint.host, run.endpoint.root): run.endpoint for run in runs}
        self._search_at = time.monotonic() + SEARCH_SECONDS

    @property
    def live(self) -> list[LocatedRun]:
        return [run for run in self.known.values() if run.status["ended"] is False]

    def wait(self, seconds: float | None = None, mover: Mover | None = None) -> list[LocatedRun]:
        """The runs once all have ended, or as they are when `seconds` have passed."""
        deadline, look_at = time.monotonic() + (float("inf") if seconds is None else seconds), 0.0
        try:
            while self.live:
                if time.monotonic() < deadline or not look_at:
                    if time.monotonic() >= look_at:
                        self._look(None if seconds is None else max(0, deadline - time.monotonic()), mover)
                        look_at = time.monotonic() + LOOK_SECONDS
                elif not self._watches:
                    break
                with contextlib.suppress(queue.Empty):
                    self._hear(*self._news.get(timeout=LOOK_SECONDS))
        finally:
            for watch in list(self._watches.values()):
                self._close(watch)
        return list(self.known.values())

    def _look(self, seconds: float | None, mover: Mover | None) -> None:
        # Only with all the news, which says who has room.
        if mover and self._news.empty():
            self._replace(mover(list(self.known.values())))
        if any(run.status.get("_moving") for run in self.live) and time.monotonic() > self._search_at:
            self._search()
        wanted: dict[Endpoint, list[LocatedRun]] = {}
        for run in self.live:
            for endpoint in {run.endpoint, *filter(None, map(self._endpoint_of, run.status.get("_pool") or []))}:
                wanted.setdefault(endpoint, []).append(run)
        for endpoint, runs in wanted.items():
            if (watch := self._watches.get(endpoint)) and not watch.ids.issuperset(run.status["id"] for run in runs):
                self._close(watch)
            if endpoint not in self._watches and time.monotonic() >= self._failures.get(endpoint, (0, 0))[1]:
                self._watches[endpoint] = _Watch(runs, endpoint, seconds, self._news)

    def _hear(self, watch: _Watch, news: list[RunStatus] | Exception | None) -> None:
        endpoint = watch.endpoint
        if self._watches.get(endpoint) is not watch:
            return
        if not isinstance(news, list):
            self._close(watch)
            if news:
                self._recover(endpoint, news)
            return
        if any(status.get("_unreadable") for status in news):  # as one is while it is being removed
            self._hear(watch, OffsiteError("A trial's records cannot be read.", code="damaged_record"))
            return
        self._failures.pop(endpoint, None)
        if endpoint in self._silent:
            self._silent.remove(endpoint)
            self.reporter.note(f"Connected to {endpoint.host} again.")
        for run in accept(self.workspace, endpoint, news):
            self._take(run)

    def _take(self, run: LocatedRun) -> None:
        before = self.known[run.status["id"]]
        if progress_of(run) < progress_of(before):
            return
        if run.status["state"] == "queued":
            if not run.status["reachable"] and run.endpoint != before.endpoint and before.status["reachable"]:
                return
        elif not is_on_own_host(run):
            own = self._endpoint_of(run.status["_place"])
            if own and own in self._watches and own not in self._failures:
                # That host knows whether it lives, and may be the only one to see its results.
                if not run.status["ended"]:
                    return
                run = run._replace(endpoint=own)
        self.reporter.changed(before.status, run.status)
        self.known[run.status["id"]] = run

    def _recover(self, endpoint: Endpoint, error: Exception) -> None:
        if not isinstance(error, OffsiteError):
            raise error
        here = [run for run in self.live if run.endpoint == endpoint]
        if here and error.code in ("no_run", "damaged_record"):
            self._search()
            here = []
        if here and not may_pass(error):
            raise error
        count = self._failures.get(endpoint, (0, 0))[0]
        if isinstance(error, UnreachableError) and endpoint not in self._silent:
            self._silent.add(endpoint)
            self.reporter.note(f"{error.fact} The run does not depend on it. Trying again.")
        self._failures[endpoint] = count + 1, time.monotonic() + retry_pause(count)
        self.known.update((run.status["id"], run.unreached(error)) for run in here)

    def _search(self) -> None:
        """Finds the trials that another client has moved, and ends a move that it has left unfinished."""
        missing, has_silence = {run.status["id"] for run in self.live}, False
        endpoints = {each.key: each for each in (*self.workspace.fixed_endpoints(), *self._endpoints.values())}
        for _ in range(2):  # one host may answer before a move, and the other after it
            for name in {self.known[each].group for each in missing}:
                listed, unreachable = runs_named(self.workspace, name, list(endpoints.values()))
                found = [run for run in listed if run.status["id"] in missing and not run.status.get("_unreadable")]
                missing -= {run.status["id"] for run in found}
                has_silence = bool(unreachable)
                self._replace(found)
        self._search_at = time.monotonic() + SEARCH_SECONDS
        if missing and not has_silence:
            run = self.known[min(missing)]
            fact = f"Run {run.name} is no longer on {run.endpoint.host}, or its records are damaged."
            raise OffsiteError(fact, "", "See `offsite ps`.", "no_run")

    def _replace(self, runs: list[LocatedRun]) -> None:
        for run in runs:
            self.reporter.changed(self.known[run.status["id"]].status, run.status)
            self.known[run.status["id"]] = run
        ids = {run.status["id"] for run in runs}
        for watch in [watch for watch in self._watches.values() if watch.ids & ids]:
            self._close(watch)

    def _close(self, watch: _Watch) -> None:
        self._watches.pop(watch.endpoint).close()

    def _endpoint_of(self, place: Location) -> Endpoint | None:
        key = place["host"], place["root"]
        if key not in self._endpoints:
            with contextlib.suppress(OffsiteError):
                self._endpoints[key] = self.workspace.endpoint_of(place)
        return self._endpoints.get(key)
