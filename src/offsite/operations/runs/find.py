"""Finds runs by asking their hosts. A host that does not answer leaves its runs as they were last seen."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.schema import RunRef, RunStatus, Spec
from offsite.shared.wire import Json, Request

from .workspace import Workspace

RECENT_RUNS = 20
STORED_NAME = re.compile(r"[A-Za-z0-9_][\w.~-]*(/\d+)?", re.ASCII)
FIELDS = (
    *("id", "name", "state", "ended", "reason", "message", "target", "host", "hosts", "attempt", "exit_code"),
    *("gpu_ids", "job_id", "command_name", "tmux_name", "wandb_run_name", "reachable"),
    *("created_at", "launched_at", "started_at", "ended_at", "deadline", "estimated_start"),
)


class LocatedRun(NamedTuple):
    """A run, and a place where its records can be read. The view's keys that begin with _ are not for users."""

    workspace: Workspace
    endpoint: Endpoint
    status: RunStatus

    @property
    def name(self) -> str:
        return str(self.status["name"])

    @property
    def ref(self) -> RunRef:
        """How a request names the run."""
        return {"project": self.workspace.project.name, "name": self.name, "id": self.status["id"], "rank": 0}

    @property
    def channel(self) -> Channel:
        return self.workspace.channel(self.endpoint)

    def ranks(self) -> list[tuple[Endpoint, RunRef]]:
        """The place and the ref of each further rank that keeps records on a host of its own."""
        described = self.status.get("_ranks") or []
        return [
            (self.workspace.endpoint_of(each), {**self.ref, "rank": rank}) for rank, each in enumerate(described, 1)
        ]

    def spec(self) -> Spec:
        """The latest attempt's settings."""
        return self.channel.call(requests.status.spec(ref=self.ref))

    def public(self) -> Json:
        return {key: value for key, value in self.status.items() if not key.startswith("_")}

    def unreached(self, error: OffsiteError) -> "LocatedRun":
        """Its last state stands."""
        cause = " ".join([error.fact, *error.evidence.splitlines()[-1:]])
        message = self.status["message"] if self.status["ended"] else cause
        return self._replace(status={**self.status, "reachable": False, "message": message, "_cached": True})

    def require_readable(self) -> "LocatedRun":
        if self.status.get("_unreadable"):
            raise OffsiteError(str(self.status["message"]), code=self.status["reason"])
        return self


class Listing(NamedTuple):
    runs: list[LocatedRun]  # oldest first
    silent: dict[Endpoint, OffsiteError]


def accept(
    workspace: Workspace, endpoint: Endpoint, statuses: Sequence[RunStatus], whole: bool = False
) -> list[LocatedRun]:
    """Takes in a host's views. A name becomes a folder here, so one that offsite would not make is dropped."""
    provider = workspace.provider_of(endpoint)
    sound = [
        status for status in statuses if isinstance(status, dict) and STORED_NAME.fullmatch(str(status.get("name")))
    ]
    complete = [provider.add_cloud_status(endpoint, {**dict.fromkeys(FIELDS), **status}) for status in sound]
    if not workspace.client.options.dry_run:
        workspace.index.note(endpoint, complete, whole=whole)
    return [LocatedRun(workspace, endpoint, status) for status in complete]


def list_runs(workspace: Workspace, on: str | None = None, everything: bool = False) -> Listing:
    request = requests.status.listing(project=workspace.project.name, recent=None if everything else RECENT_RUNS)
    listing = _ask(workspace, workspace.endpoints(on), request, whole=True)
    if everything:
        return listing
    by_end = sorted(listing.runs, key=lambda found: found.status["ended_at"] or 0, reverse=True)
    recent = list(dict.fromkeys(_group(found) for found in by_end if found.status["ended"]))[:RECENT_RUNS]
    shown = {*recent, *(_group(found) for found in listing.runs if not found.status["ended"])}
    return listing._replace(runs=[found for found in listing.runs if _group(found) in shown])


def runs_named(workspace: Workspace, name: str, endpoints: Sequence[Endpoint]) -> Listing:
    """The run with exactly this name, or the trials of this sweep."""
    listing = _ask(workspace, endpoints, requests.status.named(project=workspace.project.name, name=name))
    return listing._replace(runs=[found for found in listing.runs if _is_called(found.status, name)])


def last_seen_at(workspace: Workspace, name: str) -> list[Endpoint]:
    endpoints = workspace.fixed_endpoints()
    return [
        endpoint
        for endpoint in endpoints
        if any(_is_called(status, name) for status in workspace.index.statuses(endpoint))
    ]


def select(workspace: Workspace, wanted: str | None, on: str | None = None, exact: bool = False) -> list[LocatedRun]:
    """One run, or a sweep's trials. Unless `exact`, also by a prefix or a W&B name, and by default the latest."""
    if wanted is not None and STORED_NAME.fullmatch(wanted):
        hinted = [] if on else last_seen_at(workspace, wanted)
        runs = runs_named(workspace, wanted, hinted).runs
        # One run that answers for itself is the whole answer. A sweep may have more trials elsewhere.
        if not (
            len(runs) == 1 and runs[0].name == wanted and not runs[0].status.get("_moved") and _is_firsthand(runs[0])
        ):
            runs = runs_named(workspace, wanted, workspace.endpoints(on)).runs
        if runs:
            return _one_of(arrived(runs), wanted)
    listing = list_runs(workspace, on, everything=wanted is not None)
    if wanted is None and listing.runs:
        latest = max(listing.runs, key=lambda found: found.status["launched_at"] or 0)
        return arrived([found for found in listing.runs if _group(found) == _group(latest)])
    matches = [found for found in listing.runs if found.status["id"] == wanted]
    if wanted and not exact:
        matches = matches or [found for found in listing.runs if found.status["wandb_run_name"] == wanted]
        matches = matches or [
            f for f in listing.runs if f.name.startswith(wanted) or str(f.status["id"]).startswith(wanted)
        ]
    if len({_group(found) for found in matches}) > 1:
        raise UsageError(f"Several runs match {wanted}.", _names(matches), "Give the whole name.", "ambiguous")
    if matches:
        return arrived(matches)
    raise _no_such_run(workspace, wanted, listing)


def select_one(workspace: Workspace, wanted: str | None, on: str | None = None, exact: bool = False) -> LocatedRun:
    runs = select(workspace, wanted, on, exact)
    if len(runs) > 1:
        raise UsageError(f"{_group(runs[0])} is a sweep.", _names(runs), "Name one of its trials.", "ambiguous")
    return runs[0].require_readable()


def refresh(found: LocatedRun) -> LocatedRun:
    """The same run as it is now, wherever it is now."""
    workspace = found.workspace
    for everywhere in (False, True):
        endpoints = workspace.endpoints() if everywhere else [found.endpoint]
        same = [f for f in runs_named(workspace, found.name, endpoints).runs if f.status["id"] == found.status["id"]]
        if same and (same[0].status["reachable"] or not workspace.provider_of(found.endpoint).makes_machines):
            return arrived(same)[0]
    return same[0] if same else select(workspace, found.status["id"], exact=True)[0]


def make_readable(found: LocatedRun, reporter: Reporter) -> LocatedRun:
    """The same run, where its files can be read. May start a stopped machine."""
    workspace = found.workspace
    provider = workspace.provider_of(found.endpoint)
    endpoint = provider.make_readable(found, reporter)
    if endpoint == found.endpoint:
        return found
    listing = runs_named(workspace, found.name, workspace.adopt(provider, [endpoint]))
    same = next((each for each in listing.runs if each.status["id"] == found.status["id"]), None)
    if not same:
        fact = f"{found.status['host']} went away before it had saved {found.name}."
        raise listing.silent.get(endpoint) or OffsiteError(fact, "", "Launch it again.", "machine_gone")
    return same


def after_relocation(found: LocatedRun) -> LocatedRun:
    """A waiting run that its launching client is taking to another host is in neither place for a moment."""
    deadline = time.monotonic() + found.endpoint.timeout
    while time.monotonic() < deadline:
        for each in runs_named(found.workspace, found.name, found.workspace.endpoints()).runs:
            if each.status["id"] == found.status["id"] and each.status["reason"] != "relocated":
                return each
        time.sleep(0.2)
    raise OffsiteError(f"{found.name} has left the queue of {found.endpoint.host}.", "", "See `offsite ps`.", "no_run")


def by_endpoint(runs: Sequence[LocatedRun]) -> list[list[LocatedRun]]:
    groups: dict[Endpoint, list[LocatedRun]] = {}
    for found in runs:
        groups.setdefault(found.endpoint, []).append(found)
    return list(groups.values())


def distinct(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """Hosts that share a disk all report a run, and so do the two ends of a move."""

    def trust(found: LocatedRun) -> tuple[object, ...]:
        status = found.status
        current = not status.get("_moved") and status["reason"] != "relocated"
        return current, status["attempt"] or 0, bool(status["reachable"]), _is_firsthand(found)

    best = {found.status["id"] or (found.name, found.endpoint): found for found in sorted(runs, key=trust)}
    return sorted(best.values(), key=lambda found: (found.status["created_at"] or 0, found.name))


def _ask(
    workspace: Workspace, endpoints: Sequence[Endpoint], request: Request[None, Json], whole: bool = False
) -> Listing:
    def statuses_at(endpoint: Endpoint) -> list[Json]:
        items = workspace.channel(endpoint).stream(request)
        return [status for item, _ in items for status in item["views"]]

    runs: list[LocatedRun] = []
    silent = {}
    for endpoint, answer in zip(endpoints, in_parallel(statuses_at, endpoints), strict=True):
        if isinstance(answer, OffsiteError):
            silent[endpoint] = answer
            runs += [
                LocatedRun(workspace, endpoint, status).unreached(answer)
                for status in workspace.index.statuses(endpoint)
            ]
        else:
            runs += accept(workspace, endpoint, answer, whole=whole)
        if endpoint.is_local and (trouble := workspace.provider_of(endpoint).trouble):
            silent[endpoint] = trouble
    return Listing(distinct(runs), silent)


def arrived(runs: list[LocatedRun]) -> list[LocatedRun]:
    """Follows moves. A move that was cut short is still reported from its source."""
    arrived = []
    for found in runs:
        visited = {found.endpoint}
        while found.status.get("_moved"):
            try:
                endpoint = found.workspace.endpoint_of(found.status["_moved"]["place"])
            except OffsiteError:
                break
            there = [] if endpoint in visited else runs_named(found.workspace, found.name, [endpoint]).runs
            visited.add(endpoint)
            same = [each for each in there if each.status["id"] == found.status["id"]]
            if not same:
                break
            found = same[0]
        arrived.append(found)
    return arrived


def _one_of(runs: list[LocatedRun], wanted: str) -> list[LocatedRun]:
    """Two clients that could not see each other may have used one name on different hosts."""
    live = [found for found in runs if found.name == wanted and found.status["ended"] is False]
    if len(live) > 1:
        ids = ", ".join(f"{found.status['id']} on {found.status['host']}" for found in live)
        raise UsageError(
            f"Several live runs are called {wanted}.", ids, "Give the id in place of the name.", "ambiguous"
        )
    return live or sorted({found.name: found for found in runs}.values(), key=lambda found: found.name)


def _no_such_run(workspace: Workspace, wanted: str | None, listing: Listing) -> OffsiteError:
    from offsite.config.text import nearest

    project = workspace.project.name
    fact = f"Project {project} has no run called {wanted}" if wanted is not None else f"Project {project} has no runs"
    if listing.silent:
        evidence = "\n".join(f"{error.fact} {error.evidence}" for error in listing.silent.values())
        return UnreachableError(
            f"{fact} on the hosts that answered.", evidence, "Try again when they are back.", "no_run"
        )
    near = nearest(wanted or "", {_group(found) for found in listing.runs})
    hint = f"Did you mean {near}?" if near else "See `offsite ps --all`. For a host that is not configured, add --on."
    return UsageError(f"{fact}.", "", hint if wanted else "Start one with `offsite run COMMAND`.", "no_run")


def _is_firsthand(found: LocatedRun) -> bool:
    return bool(found.status["host"] == found.endpoint.host)


def _is_called(status: RunStatus, name: str) -> bool:
    return bool(status["name"] == name or status["name"].startswith(name + "/"))


def _group(found: LocatedRun) -> str:
    return found.name.partition("/")[0]


def _names(runs: Sequence[LocatedRun]) -> str:
    return ", ".join(found.name for found in runs[:8]) + (", ..." if len(runs) > 8 else "")
