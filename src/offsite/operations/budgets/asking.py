"""Asks every target what the project has used, and brings the tally up to date."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from offsite.backends.provider import MachineSpan
from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.operations.runs.find import completed, describe_problem
from offsite.operations.runs.workspace import Workspace
from offsite.shared.schema import RunStatus
from offsite.shared.text import some_of
from offsite.shared.usage import LiveUse, RunUse

from .tally import KnownRun, Reservation, Tally, TallyFile

OVERLAP_SECONDS = 600  # a shared disk has a clock of its own, and shows new files late
UNLIMITED_SECONDS = 24 * 3600  # for how long a launch without a limit counts, if its host never says that it began


class Answers:
    """The hosts are asked without the tally's lock, so that a silent one does not hold up other launches in turn."""

    def __init__(self, workspace: Workspace, file: TallyFile) -> None:
        self._workspace = workspace
        with file.locked(may_write=False) as before:
            # Only of these can the answers show that they are gone. Any other may have begun since.
            self._over = [key for key in before.reservations if not file.is_held(key)]
            self._live = {run_id: run for run_id, run in before.runs.items() if run.use["live"]}
        self._asked_at = before.asked_at
        self._runs: list[KnownRun] = []
        self._unreadable: list[str] = []
        self.silent: dict[str, str] = {}  # by a host or a cloud target, why
        self._endpoints = endpoints = workspace.endpoints()
        for endpoint, outcome in zip(endpoints, in_parallel(self._ask, endpoints), strict=True):
            if error := workspace.provider_of(endpoint).trouble or outcome:
                self.silent[site_of(workspace, endpoint)] = describe_problem(endpoint, error)

    @property
    def notices(self) -> Iterator[str]:
        for site, why in self.silent.items():
            yield f"{site} does not answer, so its last known figures count. {why.partition(': ')[2]}"
        if self._unreadable:
            yield f"The records of {some_of(sorted(set(self._unreadable)), 4)} cannot be read, and are not counted."

    def machines(self) -> list[MachineSpan]:
        """From local files, which asking has brought up to date. Two providers can have one target's name."""
        spans = (span for provider in self._workspace.providers() for span in provider.machine_spans())
        return list({(span.terms, span.since): span for span in spans}.values())

    def update(self, tally: Tally) -> None:
        now, missing = time.time(), dict(self._live)
        # Of hosts that share a disk, each takes `all` for its own GPUs. The most count.
        for run in sorted(self._runs, key=lambda run: run.use["live"]["gpus"] if run.use["live"] else 0):
            known = tally.runs.get(run.use["id"])
            if not known or run.progress >= known.progress:
                tally.runs[run.use["id"]] = run
                missing.pop(run.use["id"], None)
        forgotten = self._workspace.index.forgotten() if self.silent else []
        for run_id, run in missing.items():
            if tally.runs.get(run_id) == run and (run.site not in self.silent or run_id in forgotten):
                tally.runs[run_id] = _ended(run, min(now, latest_end(run.use["live"]) or now))
        for endpoint in self._endpoints:
            if endpoint.host in self.silent:
                for status in map(completed, self._workspace.index.statuses(endpoint)):
                    if status["id"] and status["attempt"] and not status.get("_moved"):
                        _take_in(tally, status, endpoint.host)
        for key in filter(tally.reservations.__contains__, self._over):
            if not self._may_have_begun(tally.reservations[key], now):
                del tally.reservations[key]
        tally.asked_at = {key: self._asked_at.get(key, 0) for key in map(_key, self._endpoints)}

    def _ask(self, endpoint: Endpoint) -> None:
        workspace, site = self._workspace, site_of(self._workspace, endpoint)
        since = max(0, self._asked_at.get(_key(endpoint), 0) - OVERLAP_SECONDS)
        stream = workspace.channel(endpoint).stream(requests.usage.runs(project=workspace.project.name, since=since))
        self._runs.extend([KnownRun(use, site) for batch, _ in stream for use in batch])
        self._asked_at[_key(endpoint)] = stream.reply["at"]
        self._unreadable.extend(stream.reply["unreadable"])

    def _may_have_begun(self, reservation: Reservation, now: float) -> bool:
        """For a launch that failed or was killed, whose host cannot be asked."""
        demand = reservation.demand
        is_late = now > reservation.at + (demand.limit or UNLIMITED_SECONDS) * demand.attempts
        return not is_late and any(site in self.silent for site in demand.sites)


def site_of(workspace: Workspace, endpoint: Endpoint) -> str:
    """Machines come and go, so their target stands for them."""
    return endpoint.target if workspace.provider_of(endpoint).makes_machines else endpoint.host


def latest_end(live: LiveUse | None) -> float | None:
    """If its attempts follow one another at once."""
    return live["since"] + live["limit"] * (1 + live["further"]) if live and live["since"] and live["limit"] else None


def _key(endpoint: Endpoint) -> str:
    return repr(endpoint.key)


def _ended(run: KnownRun, at: float, started: float | None = None) -> KnownRun:
    use, live = run.use, run.use["live"]
    since = live and (live["since"] or started)
    spans = [(since, max(since, at), live["gpus"])] if live and since and live["gpus"] else []
    return replace(run, use={**use, "spans": [*use["spans"], *spans], "live": None}, is_guess=True)


def _take_in(tally: Tally, status: RunStatus, site: str) -> None:
    """`ps` or a following client may have seen more of a run than the tally, before its host fell silent."""
    run, since = tally.runs.get(status["id"]), status["started_at"]
    if not run or (not run.use["live"] and run.use["attempt"] < status["attempt"]):
        cards = 0 if status["hold"] else len(status["gpu_ids"] or []) * len(status["hosts"])
        live: LiveUse = {
            "gpus": cards * (status.get("gpu_fraction") or 1),
            "since": since,
            "limit": status["deadline"] - since if since and status["deadline"] else None,
            "further": status["last_attempt"] - status["attempt"],
        }
        spans = run.use["spans"] if run else []
        use: RunUse = {
            "id": status["id"],
            "name": status["name"],
            "attempt": status["attempt"],
            "spans": spans,
            "live": live,
        }
        run = tally.runs[status["id"]] = KnownRun(use, site, is_guess=True)
    if run.use["live"] and status["ended"] and status["attempt"] >= run.use["attempt"]:
        run = tally.runs[status["id"]] = _ended(run, status["ended_at"] or time.time(), since)
        run.use["attempt"] = status["attempt"]
