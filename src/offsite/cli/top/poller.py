"""Asks every host, again and again. Each has a thread and a channel of its own, so a slow one holds up nothing."""

import threading
import time
from functools import partial
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.operations.metrics.asking import ask_hosts
from offsite.operations.reports import details
from offsite.operations.reports.diagnosis import Details, Diagnosis, diagnose
from offsite.operations.reports.gpus import places_to_survey, survey_host
from offsite.operations.runs.find import (
    RECENT_RUNS,
    LocatedRun,
    accept,
    completed,
    distinct,
    statuses_from,
    within_holds,
)
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.logs.lines import CAUSE_BYTES
from offsite.shared.metrics.answers import Readings
from offsite.shared.metrics.readings import split_metric
from offsite.shared.relay import in_background
from offsite.shared.replies import HostGpus
from offsite.shared.schema import HoldRef, RunStatus

LOG_SECONDS, HOST_SECONDS = 1.0, 2.0
CLUSTER_SECONDS = 15.0  # a scheduler is a shared resource
ENDPOINTS_SECONDS = 30.0
LOG_BYTES = 2**15
METRIC_POINTS = 240
USUAL_METRIC = "loss"
METRIC_SECONDS = 2.0  # a long log is read in several goes, and the host is asked about other things between them


class RunDetails(NamedTuple):
    """Of the chosen run, as it was at `status`."""

    status: RunStatus
    details: Details
    cause: Diagnosis | None
    metric: str | None
    readings: Readings | None

    @property
    def is_reading(self) -> bool:
        return self.readings is not None and not self.readings["summary"]["is_complete"]


class Poller:
    """Threads replace whole values and then raise `version`. Reading never waits."""

    def __init__(self, workspace: Workspace, on: str | None) -> None:
        self.workspace, self.on = workspace, on
        self.version = 0
        self.problem: str | None = None
        self.chosen: LocatedRun | None = None
        self.closed = threading.Event()
        self._hosts: dict[Endpoint, HostPoller] = {}

    def close(self) -> None:
        self.closed.set()
        for host in self._hosts.values():
            host.wake.set()

    def surveys(self) -> list[HostGpus]:
        """As `offsite gpus --json`, with `reachable` None for a host that has yet to answer."""
        return [survey for host in self._hosts.values() for survey in host.surveys]

    def runs(self) -> list[LocatedRun]:
        """Live ones first, and then the newest."""
        newest = distinct([run for host in self._hosts.values() for run in host.runs])[::-1]
        return sorted(newest, key=lambda run: bool(run.status["ended"]))

    def chosen_details(self) -> RunDetails | None:
        run = self.chosen
        return host.details_of(run) if run and (host := self._hosts.get(run.endpoint)) else None

    def choose(self, run: LocatedRun | None) -> None:
        before, self.chosen = self.chosen, run
        if run and run.endpoint in self._hosts and (not before or before.status["id"] != run.status["id"]):
            self._hosts[run.endpoint].wake.set()

    def refresh(self, endpoint: Endpoint) -> None:
        if host := self._hosts.get(endpoint):
            host.due = 0.0
            host.wake.set()

    def is_watching(self, host: "HostPoller") -> bool:
        return not self.closed.is_set() and self._hosts.get(host.endpoint) is host

    def find_endpoints(self) -> None:
        """Cloud machines come and go, and another terminal may launch on a new host."""
        while not self.closed.is_set():
            try:
                places = places_to_survey(self.workspace, self.on)
                endpoints = [*(endpoint for endpoint, _ in places), *self.workspace.endpoints(self.on)]
                surveyed = {each: [hold for endpoint, hold in places if endpoint == each] for each in endpoints}
                before = self._hosts
                self._hosts = {each: before.get(each) or HostPoller(self, each, surveyed[each]) for each in surveyed}
                self.problem = None
                for endpoint in self._hosts.keys() - before:
                    in_background(self._hosts[endpoint].watch)
            except Exception as error:
                self.problem = str(as_error(error))
            self.version += 1
            self.closed.wait(ENDPOINTS_SECONDS)


class HostPoller:
    def __init__(self, poller: Poller, endpoint: Endpoint, surveyed: list[HoldRef | None]) -> None:
        """`surveyed` are the holds whose GPUs are shown. None stands for the host itself."""
        self.poller, self.endpoint, self.surveyed = poller, endpoint, surveyed
        self.surveys = self._without_gpus(None, None)
        self.is_reachable = False
        self.runs = self._last_seen()
        self._details: RunDetails | None = None
        self.wake = threading.Event()
        self.due = self._metric_due = 0.0

    def details_of(self, run: LocatedRun) -> RunDetails | None:
        last = self._details
        return last if last and last.status["id"] == run.status["id"] else None

    def watch(self) -> None:
        while self.poller.is_watching(self):
            self.wake.clear()
            try:
                if time.monotonic() >= self.due:
                    self._ask()
                chosen = self.poller.chosen
                if chosen and chosen.endpoint == self.endpoint and self.is_reachable:
                    self._fetch_details(chosen)
            except Exception as error:
                problem = as_error(error)
                self.surveys, self.is_reachable = self._without_gpus(False, f"{problem.fact} {problem.hint}"), False
                self.runs = self._last_seen()
                # Repeated failed logins get an address banned.
                pause = 10 * ENDPOINTS_SECONDS if problem.code == "login_needed" else CLUSTER_SECONDS
                self.due = time.monotonic() + pause
            self.poller.version += 1
            self.wake.wait(LOG_SECONDS)

    def _without_gpus(self, reachable: bool | None, error: str | None) -> list[HostGpus]:
        names, target = [hold["name"] if hold else self.endpoint.host for hold in self.surveyed], self.endpoint.target
        return [HostGpus(host=name, target=target, reachable=reachable, error=error, gpus=[]) for name in names]

    def _chosen_by_on(self, runs: list[LocatedRun]) -> list[LocatedRun]:
        on = self.poller.on
        return within_holds(self.poller.workspace, on, runs) if on and any(self.surveyed) else runs

    def _last_seen(self) -> list[LocatedRun]:
        workspace = self.poller.workspace
        statuses = workspace.index.statuses(self.endpoint)
        runs = [LocatedRun(workspace, self.endpoint, {**completed(status), "reachable": False}) for status in statuses]
        return self._chosen_by_on(runs)

    def _ask(self) -> None:
        workspace = self.poller.workspace
        request = requests.status.listing(project=workspace.project.name, recent=RECENT_RUNS)
        statuses = statuses_from(workspace.channel(self.endpoint), request)
        self.runs = self._chosen_by_on(accept(workspace, self.endpoint, statuses, whole=True))
        self.poller.version += 1
        self.surveys = [survey_host(workspace, self.endpoint, hold) for hold in self.surveyed]
        self.is_reachable = all(survey["reachable"] for survey in self.surveys)
        is_cluster = any(self.surveyed) or any("partitions" in survey for survey in self.surveys)
        self.due = time.monotonic() + (CLUSTER_SECONDS if is_cluster else HOST_SECONDS)

    def _fetch_details(self, run: LocatedRun) -> None:
        has_failed, last = details.has_gone_wrong(run.status), self.details_of(run)
        if has_failed and last and last.status == run.status and not last.is_reading:
            return  # a long log is not searched again
        try:
            fetched = details.fetch(run, CAUSE_BYTES if has_failed else LOG_BYTES)
        except OffsiteError as error:
            if error.code not in ("no_run", "damaged_record", "newer_format"):
                raise
            return
        cause = diagnose(run.status, fetched) if has_failed else None
        metric, readings = (last.metric, last.readings) if last else (None, None)
        self._details = RunDetails(run.status, fetched, cause, metric, readings)
        self.poller.version += 1
        began = time.monotonic()
        if not last or began >= self._metric_due or has_failed:
            # A guess that has made no curve may be a setting, which was printed before the training began.
            is_settled = readings and (readings["summary"]["count"] > 1 or self._details.is_reading)
            own = fetched.facts["spec"]["job"]["metric"]
            metric, readings = _curve_of(run, own or (metric if is_settled else None))
            self._details = self._details._replace(metric=metric, readings=readings)
            # Reading a long log takes the host's time: once it has caught up, never more than a twentieth of it.
            pause = max(HOST_SECONDS, 20 * (time.monotonic() - began))
            self._metric_due = began + (0 if self._details.is_reading else pause)


def _curve_of(run: LocatedRun, metric: str | None) -> tuple[str | None, Readings | None]:
    """Without a `metric`, of the likeliest one that the run reports."""
    if not metric:
        (found,), _ = ask_hosts([run], lambda refs: requests.metrics.names(refs=refs), Reporter())
        names = found["names"] if found else []
        metric = USUAL_METRIC if USUAL_METRIC in names else next(iter(names), None)
    if not metric:
        return None, None
    name, _ = split_metric(metric)
    ask = partial(requests.metrics.read, metrics=[name], points=METRIC_POINTS, patience=METRIC_SECONDS)
    (answer,), _ = ask_hosts([run], lambda refs: ask(refs=refs), Reporter())
    return name, answer["metrics"][name] if answer else None
