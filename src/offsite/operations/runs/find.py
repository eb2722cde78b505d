"""Finds runs by asking their hosts. A host that does not answer leaves its runs as they were last seen."""

import contextlib
import time
from collections.abc import Mapping, Sequence

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.channel.reporter import Reporter
from offsite.config.keys import Target
from offsite.config.text import nearest
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.rented import goes_with_volume
from offsite.shared.replies import RunUpdate
from offsite.shared.schema import RunStatus
from offsite.shared.text import some_of
from offsite.shared.wire import Request

from .copies import answered, copy_in_bucket, with_copies, with_copies_named, without_rivals
from .located import CURABLE_ERRORS, is_called
from .located import STORED_NAME as STORED_NAME
from .located import LocatedRun as LocatedRun
from .located import RunListing as RunListing
from .located import accept as accept
from .located import completed as completed
from .located import distinct as distinct
from .located import is_on_own_host as is_on_own_host
from .located import is_pooled as is_pooled
from .located import progress_of as progress_of
from .located import statuses_from as statuses_from
from .workspace import Workspace

SHORTEST_ID = 4
RECENT_RUNS = 20
LONGEST_RETRY_SECONDS = 15.0
# Of a connection, which no further try cures.
LASTING_ERRORS = ("host_key_changed", "login_needed", "protocol", "not_awaited", "not_named", "ssh_proxy")


def list_runs(workspace: Workspace, on: str | None = None, everything: bool = False) -> RunListing:
    request = requests.status.listing(project=workspace.project.name, recent=None if everything else RECENT_RUNS)
    endpoints = workspace.endpoints(on)
    listing = _ask(workspace, endpoints, request, whole=True)
    if workspace.buckets():
        # A host that has given only its latest runs may well have the earlier ones.
        groups = [(each[0].endpoint, {run.group for run in each}) for each in by_endpoint(answered(listing.runs))]
        has_more = {(at.host, at.root) for at, names in groups if not everything and len(names) >= RECENT_RUNS}
        listing = with_copies(workspace, listing, on, lambda head: (head.host, head.root) not in has_more)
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
    return listing._replace(runs=[run for run in listing.runs if is_called(run.status, name)])


def last_seen_at(workspace: Workspace, name: str) -> list[Endpoint]:
    seen = workspace.index.statuses
    return [each for each in workspace.fixed_endpoints() if any(is_called(status, name) for status in seen(each))]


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
        may_be_id = len(wanted) >= SHORTEST_ID  # or a name such as "a" would match one run in sixteen by chance
        matches = matches or [
            run
            for run in listing.runs
            if run.name.startswith(wanted) or (may_be_id and str(run.status["id"]).startswith(wanted))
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


def under_new_name(runs: list[LocatedRun], on: str) -> list[LocatedRun]:
    """The same runs on `on`, if their own host is silent and `on` has taken over the volume with their files."""
    workspace, old = runs[0].workspace, runs[0].endpoint
    if any(run.status["reachable"] or run.endpoint != old for run in runs):
        return runs
    endpoints = [
        each for provider in workspace.providers(on) if not provider.makes_machines for each in provider.endpoints()
    ]
    if len(endpoints) != 1 or endpoints[0].key == old.key:
        return runs
    listing = _ask(workspace, endpoints, requests.status.listing(project=workspace.project.name, recent=None), True)
    ended = {run.status["id"]: run for run in listing.runs if run.status["reachable"] and run.status["ended"]}
    same = [ended[run.status["id"]] for run in runs if run.status["id"] in ended]
    if len(same) < len(runs) or not all(goes_with_volume(run.spec()) for run in same):
        return runs
    if not workspace.client.options.dry_run and all(each["id"] in ended for each in workspace.index.statuses(old)):
        workspace.index.replace_endpoint(old, endpoints[0])
    return same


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


def may_pass(outcome: object) -> bool:
    """Whether it is an error that a further try may cure."""
    return isinstance(outcome, UnreachableError) and outcome.code not in LASTING_ERRORS


def retry_pause(failures: int) -> float:
    """Seconds before a host is asked again, after so many failures in a row."""
    return min(0.2 * 2.0 ** min(failures, 10), LONGEST_RETRY_SECONDS)


def describe_problem(endpoint: Endpoint, error: OffsiteError) -> str:
    host = f"{endpoint.host}: "
    more = [error.hint] if error.code in CURABLE_ERRORS else error.evidence.splitlines()[-2:]
    return host + " ".join([error.fact.removeprefix(host), *more])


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
        runs = without_rivals(runs)
    return RunListing(distinct(runs), unreachable)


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


def _names(runs: Sequence[LocatedRun]) -> str:
    return some_of([run.name for run in runs], 8)
