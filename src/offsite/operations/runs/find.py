"""Finds runs by asking their hosts. A host that does not answer leaves its runs as they were last seen."""

import contextlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from offsite.backends.provider import Provider
from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.channel.reporter import Reporter
from offsite.config.keys import Target
from offsite.config.text import nearest
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.replies import RunUpdate
from offsite.shared.schema import RunRef, RunStatus, Spec
from offsite.shared.text import some_of
from offsite.shared.wire import Request

from .workspace import Workspace

if TYPE_CHECKING:
    from offsite.backends.bucket_runs import BucketRuns, Head

RECENT_RUNS = 20
LONGEST_RETRY_SECONDS = 15.0
# Of a connection, which no further try cures.
LASTING_ERRORS = ("host_key_changed", "login_needed", "protocol", "not_awaited")
STORED_NAME = re.compile(r"[A-Za-z0-9_][\w.~-]*(/\d+)?", re.ASCII)
FIELDS = (
    *("id", "name", "state", "ended", "reason", "message", "target", "host", "hosts", "attempt", "exit_code"),
    *("gpu_ids", "gpu_fraction", "job_id", "command_name", "tmux_name", "wandb_run_name", "reachable"),
    *("created_at", "launched_at", "started_at", "ended_at", "deadline", "estimated_start", "note", "hold"),
)
UNKNOWN = cast(RunStatus, dict.fromkeys(FIELDS))  # a run whose records cannot be read has only a few of them


class LocatedRun(NamedTuple):
    """A run, and where its records can be read."""

    workspace: Workspace
    endpoint: Endpoint
    status: RunStatus
    copy: "LocatedRun | None" = None  # in its bucket, while its host does not answer

    @property
    def name(self) -> str:
        return self.status["name"]

    @property
    def group(self) -> str:
        """Its sweep's name, or else its own."""
        return self.name.partition("/")[0]

    @property
    def ref(self) -> RunRef:
        return {"project": self.workspace.project.name, "name": self.name, "id": self.status["id"], "rank": 0}

    @property
    def channel(self) -> Channel:
        return self.workspace.channel(self.endpoint)

    @property
    def provider(self) -> Provider:
        return self.workspace.provider_of(self.endpoint)

    @property
    def in_bucket(self) -> "tuple[BucketRuns, LocatedRun] | None":
        """If only its bucket speaks for it."""
        run = self.copy or self
        return (cast("BucketRuns", run.provider), run) if run.status.get("_from_bucket") else None

    def ranks(self) -> list[tuple[Endpoint, RunRef]]:
        """Each further rank that keeps records on a host of its own."""
        ranks = enumerate(self.status.get("_ranks") or [], 1)
        return [(self.workspace.endpoint_of(location), {**self.ref, "rank": rank}) for rank, location in ranks]

    def spec(self) -> Spec:
        """The latest attempt's settings."""
        return self.channel.call(requests.status.spec(ref=self.ref))

    def public(self) -> dict[str, object]:
        """The status, as --json has it."""
        return {key: value for key, value in self.status.items() if not key.startswith("_")}

    def unreached(self, error: OffsiteError) -> "LocatedRun":
        """Its last state stands."""
        cause = " ".join([error.fact, *error.evidence.splitlines()[-1:]])
        message = self.status["message"] if self.status["ended"] else cause
        return self._replace(status={**self.status, "reachable": False, "message": message, "_cached": True})

    def require_readable(self) -> "LocatedRun":
        if self.status.get("_unreadable"):
            raise OffsiteError(str(self.status["message"]), code=self.status["reason"] or "")
        return self


class RunListing(NamedTuple):
    runs: list[LocatedRun]  # oldest first
    unreachable: dict[Endpoint, OffsiteError]


def accept(
    workspace: Workspace, endpoint: Endpoint, statuses: Sequence[RunStatus], whole: bool = False
) -> list[LocatedRun]:
    """Takes in a host's statuses. A name becomes a folder here, so one that offsite would not make is dropped."""
    provider = workspace.provider_of(endpoint)
    valid = [each for each in statuses if isinstance(each, dict) and STORED_NAME.fullmatch(str(each.get("name")))]
    complete = [provider.add_cloud_status(endpoint, completed(status)) for status in valid]
    if not workspace.client.options.dry_run:
        workspace.index.note(endpoint, complete, whole=whole)
    return [LocatedRun(workspace, endpoint, status) for status in complete]


def list_runs(workspace: Workspace, on: str | None = None, everything: bool = False) -> RunListing:
    request = requests.status.listing(project=workspace.project.name, recent=None if everything else RECENT_RUNS)
    endpoints = workspace.endpoints(on)
    listing = _ask(workspace, endpoints, request, whole=True)
    if workspace.buckets():
        # A host that has given only its latest runs may well have the earlier ones.
        groups = [(each[0].endpoint, {run.group for run in each}) for each in by_endpoint(_answered(listing.runs))]
        has_more = {(at.host, at.root) for at, names in groups if not everything and len(names) >= RECENT_RUNS}
        listing = _with_copies(workspace, listing, on, lambda head: (head.host, head.root) not in has_more)
    if on:
        listing = listing._replace(runs=within_holds(workspace, on, listing.runs))
    if everything:
        return listing
    by_end = sorted(listing.runs, key=lambda run: run.status["ended_at"] or 0, reverse=True)
    recent = list(dict.fromkeys(run.group for run in by_end if run.status["ended"]))[:RECENT_RUNS]
    shown = {*recent, *(run.group for run in listing.runs if not run.status["ended"])}
    return listing._replace(runs=[run for run in listing.runs if run.group in shown])


def runs_named(
    workspace: Workspace, name: str, endpoints: Sequence[Endpoint], silent: Mapping[Endpoint, OffsiteError] = {}
) -> RunListing:
    """The run with exactly this name, or the trials of this sweep. The `silent` are not waited for a second time."""
    request = requests.status.named(project=workspace.project.name, name=name)
    listing = _ask(workspace, endpoints, request, silent=silent)
    return listing._replace(runs=[run for run in listing.runs if _is_called(run.status, name)])


def with_copies_named(workspace: Workspace, name: str, listing: RunListing, on: str | None = None) -> RunListing:
    """Adds what the buckets have of that name, unless its hosts have given the whole answer."""
    taken = {run.name for run in _answered(listing.runs)}
    if taken and len(taken) == len(listing.runs) and (taken == {name} or not listing.unreachable):
        return listing
    group = re.split("[~/]", name)[0]  # the bucket has a run that was set aside under its first name
    listing = _with_copies(
        workspace, listing, on, lambda head: head.name not in taken and re.split("[~/]", head.name)[0] == group
    )
    return listing._replace(runs=[run for run in listing.runs if _is_called(run.status, name)])


def copy_in_bucket(run: LocatedRun) -> LocatedRun | None:
    """For a run whose host still answers for it, but no longer has its files."""
    if run.in_bucket:
        return None
    listing = _with_copies(run.workspace, RunListing([], {}), None, lambda head: head.id == run.status["id"])
    return next((copy for copy in listing.runs if copy.status["attempt"] == run.status["attempt"]), None)


def last_seen_at(workspace: Workspace, name: str) -> list[Endpoint]:
    seen = workspace.index.statuses
    return [each for each in workspace.fixed_endpoints() if any(_is_called(status, name) for status in seen(each))]


def select(workspace: Workspace, wanted: str | None, on: str | None = None, exact: bool = False) -> list[LocatedRun]:
    """One run, or a sweep's trials. Unless `exact`, also by a prefix or a W&B name, and by default the latest."""
    if wanted is not None and STORED_NAME.fullmatch(wanted):
        hinted = [] if on else last_seen_at(workspace, wanted)
        runs, silent = named = runs_named(workspace, wanted, hinted)
        # One run that answers for itself is the whole answer. A sweep may have more trials elsewhere.
        if [run.name for run in runs] != [wanted] or not _speaks_for_itself(runs[0]):
            named = runs_named(workspace, wanted, workspace.endpoints(on))
        elif silent and workspace.buckets():  # another laptop may have taken it elsewhere
            named = runs_named(workspace, wanted, workspace.endpoints(on), silent)
        if runs := with_copies_named(workspace, wanted, named, on).runs:
            return _one_of(list(map(follow_move, runs)), wanted)
    listing = list_runs(workspace, on, everything=wanted is not None)
    if wanted is None and listing.runs:
        latest = max(listing.runs, key=lambda run: run.status["launched_at"] or 0)
        return [follow_move(run) for run in listing.runs if run.group == latest.group]
    matches = [run for run in listing.runs if run.status["id"] == wanted]
    if wanted and not exact:
        matches = matches or [run for run in listing.runs if run.status["wandb_run_name"] == wanted]
        matches = matches or [
            run for run in listing.runs if run.name.startswith(wanted) or str(run.status["id"]).startswith(wanted)
        ]
    if len({run.group for run in matches}) > 1:
        raise UsageError(f"Several runs match {wanted}.", _names(matches), "Give the whole name.", "ambiguous")
    if matches:
        return list(map(follow_move, matches))
    raise _no_such_run(workspace, wanted, listing)


def select_one(workspace: Workspace, wanted: str | None, on: str | None = None, exact: bool = False) -> LocatedRun:
    runs = select(workspace, wanted, on, exact)
    if len(runs) > 1:
        raise UsageError(f"{runs[0].group} is a sweep.", _names(runs), "Name one of its trials.", "ambiguous")
    return runs[0].require_readable()


def refresh(run: LocatedRun) -> LocatedRun:
    """The same run as it is now, wherever it is now."""
    for everywhere in (False, True):
        same = _same_run(run, run.workspace.endpoints() if everywhere else [run.endpoint])
        if same and (same.status["reachable"] or not (run.provider.makes_machines or is_pooled(same))):
            return follow_move(same)
    return same or select(run.workspace, run.status["id"], exact=True)[0]


def home_of(run: LocatedRun) -> Target:
    """Where a run carries on unless it is told otherwise: on its target, and in its hold while that takes runs."""
    if run.status.get("_from_bucket"):
        return run.workspace.find_targets(run.status["target"])[0]
    target = run.workspace.home_target(run.endpoint, run.status["_place"])
    holds = runs_named(run.workspace, run.status["hold"], [run.endpoint]).runs if run.status["hold"] else []
    if holds and holds[0].status.get("_takes_runs") and not _has_outlasted(run, holds[0]):
        from .holds import inside

        return inside(target, holds[0].status)
    return target


def _has_outlasted(run: LocatedRun, hold: LocatedRun) -> bool:
    """With a long grace or an archive, a run has to end minutes before its hold does."""
    return run.status["reason"] == "hold_expired" and run.status["job_id"] == hold.status["job_id"]


def make_readable(run: LocatedRun, reporter: Reporter) -> LocatedRun:
    """The same run, where its files can be read. May start a stopped machine."""
    run = run.copy or run
    try:
        endpoint = run.provider.make_readable(run, reporter)
    except OffsiteError as error:
        if error.code == "machine_gone" and (copy := copy_in_bucket(run)):
            return make_readable(copy, reporter)
        raise
    if endpoint == run.endpoint:
        return run
    listing = runs_named(run.workspace, run.name, run.workspace.adopt(run.provider, [endpoint]))
    same = next((each for each in listing.runs if each.status["id"] == run.status["id"]), None)
    if not same:
        fact = f"{run.status['host']} went away before it had saved {run.name}."
        raise listing.unreachable.get(endpoint) or OffsiteError(fact, "", "Launch it again.", "machine_gone")
    return same


def after_relocation(run: LocatedRun) -> LocatedRun:
    """A waiting run that its launching client is taking to another host is on neither for a moment."""
    deadline = time.monotonic() + run.endpoint.timeout
    while time.monotonic() < deadline:
        same = _same_run(run, run.workspace.endpoints())
        if same and same.status["reason"] != "relocated":
            return same
        time.sleep(0.2)
    raise OffsiteError(f"{run.name} has left the queue of {run.endpoint.host}.", "", "See `offsite ps`.", "no_run")


def by_endpoint(runs: Sequence[LocatedRun]) -> list[list[LocatedRun]]:
    groups: dict[Endpoint, list[LocatedRun]] = {}
    for run in runs:
        groups.setdefault(run.endpoint, []).append(run)
    return list(groups.values())


def distinct(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """Hosts that share a disk all report a run, and so do the two ends of a move."""

    def preference(run: LocatedRun) -> tuple[object, ...]:
        status = run.status
        current = not status.get("_moved") and not status.get("_moving") and status["reason"] != "relocated"
        # A silent host's last word on a trial may be older than what another reads from their disk.
        progress = progress_of(run) if is_pooled(run) else (status["attempt"] or 0, 0)
        return current, progress, bool(status["reachable"]), is_on_own_host(run)

    best = {run.status["id"] or (run.name, run.endpoint): run for run in sorted(runs, key=preference)}
    return sorted(best.values(), key=lambda run: (run.status["created_at"] or 0, run.name))


def progress_of(run: LocatedRun) -> tuple[int, int]:
    """Of two statuses of one run, the later never has less."""
    return run.status["attempt"] or 0, 2 if run.status["ended"] else int(run.status["state"] != "queued")


def is_pooled(run: LocatedRun) -> bool:
    """Whether it is a trial that any of several hosts may start, or might have."""
    return len(run.status.get("_pool") or []) > 1


def is_on_own_host(run: LocatedRun) -> bool:
    return run.status["host"] == run.endpoint.host


def follow_move(run: LocatedRun) -> LocatedRun:
    """A move that was cut short is still reported from its source."""
    visited = {run.endpoint}
    while moved := run.status.get("_moved"):
        try:
            endpoint = run.workspace.endpoint_of(moved["place"])
        except OffsiteError:
            break
        if endpoint in visited or not (there := _same_run(run, [endpoint])):
            break
        visited.add(endpoint)
        run = there
    return run


def statuses_from(channel: Channel, request: Request[None, RunUpdate]) -> list[RunStatus]:
    return [status for update, _ in channel.stream(request) for status in update["views"]]


def may_pass(outcome: object) -> bool:
    """Whether it is an error that a further try may cure."""
    return isinstance(outcome, UnreachableError) and outcome.code not in LASTING_ERRORS


def retry_pause(failures: int) -> float:
    """Seconds before a host is asked again, after so many failures in a row."""
    return min(0.2 * 2.0 ** min(failures, 10), LONGEST_RETRY_SECONDS)


def describe_problem(endpoint: Endpoint, error: OffsiteError) -> str:
    host = f"{endpoint.host}: "
    return host + " ".join([error.fact.removeprefix(host), *error.evidence.splitlines()[-2:]])


def give_way(run: LocatedRun) -> LocatedRun:
    """Tells its host, if the run went on from its bucket while that host was silent. Returns it as it then is."""
    status = run.status
    if "_bucket" in status and not (status["_moved"] or status.get("_cached") or run.in_bucket):
        for bucket in run.workspace.buckets(status["_bucket"]):
            if (moved := bucket.move_of(status)) and moved["place"] != run.endpoint.location():
                status = run.channel.call(requests.archive.give_way(ref=run.ref, moved=moved))
                return accept(run.workspace, run.endpoint, [status])[0]
    return run


def _answered(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """Those that need no bucket to speak for them."""
    return [run for run in runs if not run.status.get("_cached") and not run.status.get("_moved")]


def _with_copies(
    workspace: Workspace, listing: RunListing, on: str | None, is_wanted: "Callable[[Head], bool]"
) -> RunListing:
    """A copy stands behind a run whose host is silent, and by itself for one that no host has."""
    if not (buckets := workspace.buckets()):
        return listing
    runs = {run.status["id"] or run.name: run for run in listing.runs}
    answered, unreachable = {run.status["id"] for run in _answered(listing.runs)}, dict(listing.unreachable)
    silent = {(endpoint.host, endpoint.root): endpoint for endpoint in unreachable}
    targets = workspace.find_targets(on) if on else []

    def is_asked_for(head: "Head") -> bool:
        is_there = any(head.host in each.hosts if each.hosts else head.target == each.name for each in targets)
        return head.id not in answered and (is_there or not on) and is_wanted(head)

    def ask(bucket: "BucketRuns") -> list[LocatedRun]:
        ids = bucket.refresh(is_asked_for)
        request = requests.status.listing(project=workspace.project.name, recent=None)
        statuses = statuses_from(workspace.channel(bucket.local), request) if ids else []
        return accept(workspace, bucket.local, [status for status in statuses if status["id"] in ids])

    for bucket, copies in zip(buckets, in_parallel(ask, buckets), strict=True):
        if isinstance(copies, OffsiteError):
            unreachable[bucket.local] = copies
            if all(status.get("_bucket") != bucket.url for status in workspace.index.all_statuses()):
                workspace.index.forget_bucket(bucket.keys)
        else:
            runs.update({copy.status["id"]: _standing(copy, runs.get(copy.status["id"]), silent) for copy in copies})
    return RunListing(distinct(list(runs.values())), unreachable)


def _standing(copy: LocatedRun, seen: LocatedRun | None, silent: Mapping[tuple[str, str], Endpoint]) -> LocatedRun:
    """What is known of a run, from its copy in a bucket and from what else was `seen` of it."""
    status, place = copy.status, copy.status["_place"]
    if seen and seen.in_bucket:  # in another bucket
        if progress_of(seen.in_bucket[1]) >= progress_of(copy):
            return seen
    elif seen and seen.status.get("_moved"):
        if seen.status["_launch"] == status["_launch"] and not seen.status.get("_cached"):
            return seen  # the move was cut short, or the bucket has heard nothing since
    elif seen and seen.status["_place"] != place and seen.status["launched_at"] < status["launched_at"]:
        copy.workspace.index.note(seen.endpoint, [], gone=[status["id"]])  # another laptop has taken it from there
    elif seen and progress_of(seen) > progress_of(copy):
        return seen._replace(copy=copy)
    if host := silent.get((place["host"], place["root"])):
        cached: RunStatus = {**status, "reachable": False, "_cached": True, "_from_bucket": False}
        return LocatedRun(copy.workspace, host, cached, copy)
    return copy


def _ask(
    workspace: Workspace,
    endpoints: Sequence[Endpoint],
    request: Request[None, RunUpdate],
    whole: bool = False,
    silent: Mapping[Endpoint, OffsiteError] = {},
) -> RunListing:
    def ask(endpoint: Endpoint) -> list[RunStatus]:
        if endpoint in silent:
            raise silent[endpoint]
        return statuses_from(workspace.channel(endpoint), request)

    answers = in_parallel(ask, endpoints)
    if not workspace.client.options.dry_run and _end_abandoned_moves(workspace, endpoints, answers):
        answers = in_parallel(ask, endpoints)
    runs, unreachable = [], {}
    for endpoint, answer in zip(endpoints, answers, strict=True):
        if isinstance(answer, OffsiteError):
            unreachable[endpoint] = answer
            last_seen = workspace.index.statuses(endpoint)
            runs += [LocatedRun(workspace, endpoint, completed(status)).unreached(answer) for status in last_seen]
        else:
            runs += accept(workspace, endpoint, answer, whole=whole)
        if endpoint.is_local and (trouble := workspace.provider_of(endpoint).trouble):
            unreachable[endpoint] = trouble
    if not workspace.client.options.dry_run:
        runs = _without_rivals(runs)
    return RunListing(distinct(runs), unreachable)


def _without_rivals(runs: list[LocatedRun]) -> list[LocatedRun]:
    """Two hosts that each take a run for their own, under different launches. One has been away."""
    launches: dict[str, set[str | None]] = {}
    for run in _answered(runs):
        launches.setdefault(run.status["id"], set()).add(run.status.get("_launch"))
    for position, run in enumerate(runs):
        if len(launches.get(run.status["id"], ())) > 1:
            with contextlib.suppress(OffsiteError):  # its keeper also looks in the bucket, and so does a launch
                runs[position] = give_way(run)
    return runs


def within_holds(workspace: Workspace, on: str, runs: list[LocatedRun]) -> list[LocatedRun]:
    """A hold stands for its own runs, and not for the others of its cluster."""
    targets = workspace.find_targets(on)
    holds = {target.hold["name"] for target in targets if target.hold}
    if not holds:
        return runs
    whole = {each.key for target in targets if not target.hold for each in workspace.provider(target).endpoints()}
    return [run for run in runs if run.status["hold"] in holds or run.endpoint.key in whole]


def _end_abandoned_moves(
    workspace: Workspace, endpoints: Sequence[Endpoint], answers: Sequence[list[RunStatus] | OffsiteError]
) -> bool:
    """True if there were any, and both their hosts answered."""
    moves: dict[str, tuple[Endpoint, list[RunStatus]]] = {}
    for endpoint, answer in zip(endpoints, answers, strict=True):
        for status in [] if isinstance(answer, OffsiteError) else answer:
            if isinstance(status, dict) and status.get("_abandoned"):
                source, trials = moves.setdefault(status["_moving"]["id"], (endpoint, []))
                trials += [status] if source == endpoint else []
    has_acted = False
    for source, trials in moves.values():
        from .trial_moves import end_move

        with contextlib.suppress(OffsiteError):
            end_move(workspace, source, trials[0]["_moving"], trials)
            has_acted = True
    return has_acted


def completed(status: RunStatus) -> RunStatus:
    """That of an unreadable run lacks keys, and so does one that an older release put in the index."""
    return {**UNKNOWN, **status, "tags": status.get("tags") or [], "is_hold": bool(status.get("is_hold"))}


def _same_run(run: LocatedRun, endpoints: Sequence[Endpoint]) -> LocatedRun | None:
    named = runs_named(run.workspace, run.name, endpoints).runs
    return next((each for each in named if each.status["id"] == run.status["id"]), None)


def _one_of(runs: list[LocatedRun], wanted: str) -> list[LocatedRun]:
    """Two clients that could not see each other may have used one name on different hosts."""
    live = [run for run in runs if run.name == wanted and run.status["ended"] is False]
    if len(live) > 1:
        ids = ", ".join(f"{run.status['id']} on {run.status['host']}" for run in live)
        hint = "Give the id in place of the name."
        raise UsageError(f"Several live runs are called {wanted}.", ids, hint, "ambiguous")
    return live or sorted({run.name: run for run in runs}.values(), key=lambda run: run.name)


def _no_such_run(workspace: Workspace, wanted: str | None, listing: RunListing) -> OffsiteError:
    project = workspace.project.name
    fact = f"Project {project} has no run called {wanted}" if wanted is not None else f"Project {project} has no runs"
    if listing.unreachable:
        evidence = "\n".join(f"{error.fact} {error.evidence}" for error in listing.unreachable.values())
        hint = "Try again when they are back."
        return UnreachableError(f"{fact} on the hosts that answered.", evidence, hint, "no_run")
    near = nearest(wanted or "", {run.group for run in listing.runs})
    hint = f"Did you mean {near}?" if near else "See `offsite ps --all`. For a host that is not configured, add --on."
    return UsageError(f"{fact}.", "", hint if wanted else "Start one with `offsite run COMMAND`.", "no_run")


def _speaks_for_itself(run: LocatedRun) -> bool:
    status = run.status
    may_be_elsewhere = status.get("_moved") or status.get("_moving") or (is_pooled(run) and not status["reachable"])
    return is_on_own_host(run) and not may_be_elsewhere


def _is_called(status: RunStatus, name: str) -> bool:
    return status["name"] == name or status["name"].startswith(name + "/")


def _names(runs: Sequence[LocatedRun]) -> str:
    return some_of([run.name for run in runs], 8)
