"""Keeps the latest news of each host. Each has a thread and a channel of its own, so a slow one holds up nothing."""

import threading
import time
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.operations.reports import details
from offsite.operations.reports.diagnosis import Cause, diagnose
from offsite.operations.reports.gpus import gpu_endpoints, survey_host
from offsite.operations.runs.find import RECENT_RUNS, LocatedRun, accept, distinct
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.logs.lines import CAUSE_BYTES
from offsite.shared.wire import Json

LOG_SECONDS, HOST_SECONDS = 1.0, 2.0
CLUSTER_SECONDS = 15.0  # a scheduler is a shared resource
PLACES_SECONDS = 30.0
LOG_BYTES = 2**15
METRIC_POINTS = 240
USUAL_METRIC = "loss"


class Closeup(NamedTuple):
    """The chosen run."""

    run_id: str
    details: details.Details
    metric: str
    values: list[float | None]
    cause: Cause | None = None


class Feed:
    """Threads replace whole values and then raise `version`. Reading never waits."""

    def __init__(self, workspace: Workspace, on: str | None) -> None:
        self.workspace, self.on = workspace, on
        self.version = 0
        self.problem: str | None = None
        self.chosen: LocatedRun | None = None
        self.closed = threading.Event()
        self._hosts: dict[Endpoint, _Host] = {}

    def start(self) -> None:
        threading.Thread(target=self._find_endpoints, daemon=True).start()

    def close(self) -> None:
        self.closed.set()
        for host in self._hosts.values():
            host.wake.set()

    def surveys(self) -> list[Json]:
        """As `offsite gpus --json`, with `reachable` None for a host that has yet to answer."""
        return [host.survey for host in self._hosts.values() if host.has_gpus]

    def runs(self) -> list[LocatedRun]:
        """Live ones first, and then the newest."""
        newest = distinct([found for host in self._hosts.values() for found in host.runs])[::-1]
        return sorted(newest, key=lambda found: bool(found.status["ended"]))

    def closeup(self) -> Closeup | None:
        chosen = self.chosen
        host = self._hosts.get(chosen.endpoint) if chosen else None
        closeup = host.closeup if host else None
        return closeup if chosen and closeup and closeup.run_id == chosen.status["id"] else None

    def choose(self, found: LocatedRun | None) -> None:
        before, self.chosen = self.chosen, found
        if found and found.endpoint in self._hosts and (not before or before.status["id"] != found.status["id"]):
            self._hosts[found.endpoint].wake.set()

    def refresh(self, endpoint: Endpoint) -> None:
        if host := self._hosts.get(endpoint):
            host.due = 0.0
            host.wake.set()

    def is_watching(self, host: "_Host") -> bool:
        return not self.closed.is_set() and self._hosts.get(host.endpoint) is host

    def _find_endpoints(self) -> None:
        """Cloud machines come and go, and another terminal may launch on a new host."""
        while not self.closed.is_set():
            try:
                surveyed = gpu_endpoints(self.workspace, self.on)
                endpoints = dict.fromkeys([*surveyed, *self.workspace.endpoints(self.on)])
                new = {
                    endpoint: _Host(self, endpoint, endpoint in surveyed)
                    for endpoint in endpoints
                    if endpoint not in self._hosts
                }
                self._hosts, self.problem = (
                    {endpoint: new.get(endpoint) or self._hosts[endpoint] for endpoint in endpoints},
                    None,
                )
                for host in new.values():
                    threading.Thread(target=host.watch, daemon=True).start()
            except Exception as error:
                self.problem = str(as_error(error))
            self.version += 1
            self.closed.wait(PLACES_SECONDS)


class _Host:
    def __init__(self, feed: Feed, endpoint: Endpoint, has_gpus: bool) -> None:
        self.feed, self.endpoint, self.has_gpus = feed, endpoint, has_gpus
        self.survey: Json = {"host": endpoint.host, "reachable": None, "error": None, "gpus": []}
        self.runs = self._last_seen()
        self._seen: Json = {}  # the view that the closeup belongs to
        self.closeup: Closeup | None = None
        self.wake = threading.Event()
        self.due = self._metric_due = 0.0

    def watch(self) -> None:
        while self.feed.is_watching(self):
            self.wake.clear()
            try:
                if time.monotonic() >= self.due:
                    self._ask()
                chosen = self.feed.chosen
                if chosen and chosen.endpoint == self.endpoint and self.survey["reachable"]:
                    self._look_closer(chosen)
            except Exception as error:
                problem = as_error(error)
                self.survey = {**self.survey, "reachable": False, "gpus": [], "partitions": None}
                self.survey["error"] = f"{problem.fact} {problem.hint}"
                self.runs = self._last_seen()
                # Repeated failed logins get an address banned.
                self.due = time.monotonic() + (
                    10 * PLACES_SECONDS if problem.code == "login_needed" else CLUSTER_SECONDS
                )
            self.feed.version += 1
            self.wake.wait(LOG_SECONDS)

    def _last_seen(self) -> list[LocatedRun]:
        workspace = self.feed.workspace
        statuses = workspace.index.statuses(self.endpoint)
        return [LocatedRun(workspace, self.endpoint, {**status, "reachable": False}) for status in statuses]

    def _ask(self) -> None:
        workspace = self.feed.workspace
        items = workspace.channel(self.endpoint).stream(
            requests.status.listing(project=workspace.project.name, recent=RECENT_RUNS)
        )
        self.runs = accept(
            workspace, self.endpoint, [status for item, _ in items for status in item["views"]], whole=True
        )
        self.feed.version += 1
        self.survey = survey_host(workspace, self.endpoint) if self.has_gpus else {**self.survey, "reachable": True}
        self.due = time.monotonic() + (CLUSTER_SECONDS if "partitions" in self.survey else HOST_SECONDS)

    def _look_closer(self, found: LocatedRun) -> None:
        has_failed = details.has_gone_wrong(found.status)
        if has_failed and self.closeup and self._seen == found.status:
            return  # a long log is not searched again
        try:
            fetched = details.fetch(found, CAUSE_BYTES if has_failed else LOG_BYTES)
        except OffsiteError as error:
            if error.code not in ("no_run", "damaged_record", "newer_format"):
                raise
            return
        run_id, metric = found.status["id"], fetched.facts["spec"]["job"]["metric"] or USUAL_METRIC
        if not self.closeup or self.closeup.run_id != run_id:
            self.closeup, self._metric_due = Closeup(run_id, fetched, metric, []), 0.0
        cause = diagnose(found.status, fetched) if has_failed else None
        self.closeup, self._seen = self.closeup._replace(details=fetched, cause=cause), found.status
        self.feed.version += 1
        began = time.monotonic()
        if began >= self._metric_due or has_failed:
            items = found.channel.stream(requests.metrics.series(refs=[found.ref], metric=metric, points=METRIC_POINTS))
            self.closeup = self.closeup._replace(values=[value for item, _ in items for value in item["values"]])
            # Reading a long log takes the host's time: never more than a twentieth of it.
            self._metric_due = began + max(HOST_SECONDS, 20 * (time.monotonic() - began))
