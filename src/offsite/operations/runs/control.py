"""Stops runs, removes them, and collects leftovers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypedDict

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of, in_parallel
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.schema import RunRef, RunStatus
from offsite.shared.wire import Request

from .find import LocatedRun, accept, by_endpoint, is_on_own_host, last_seen_at, runs_named
from .workspace import Workspace


class Cleaned(TypedDict):
    host: str  # or a target that makes machines
    removed: list[str]
    error: str | None


def stop(runs: Sequence[LocatedRun], reporter: Reporter, release: bool = True, force: bool = False) -> list[LocatedRun]:
    """Returns once they are gone. With `force`, one that cannot be checked is recorded as lost."""

    def stop_at(group: list[LocatedRun]) -> list[LocatedRun]:
        # On a shared disk, one host reports the runs of another that does not answer.
        away = list(filter(is_away, group))
        stopped = send(requests.control.stop, [run for run in group if not is_away(run)])
        if away and not force:
            fact = f"{away[0].name} is on {away[0].status['host']}, which does not answer."
            hint = "Try again when it is back. If it is gone for good, add --force."
            raise UnreachableError(fact, "", hint, "unreachable")
        return stopped + send(requests.control.write_off, away)

    def is_away(run: LocatedRun) -> bool:
        return not run.status["reachable"] and (force or not is_on_own_host(run))

    def send(request: Callable[..., Request[list[RunStatus], None]], runs: list[LocatedRun]) -> list[LocatedRun]:
        refs = [run.ref for run in runs]
        return accept(runs[0].workspace, runs[0].endpoint, runs[0].channel.call(request(refs=refs))) if runs else []

    live = [run.require_readable() for run in runs if not run.status["ended"]]
    stopped = [run for group in all_of(stop_at, by_endpoint(live)) for run in group]
    # Rank 0 has told the others. This reaches any that it could not.
    ranks = _ranks_of(live)
    in_parallel(lambda rank: live[0].workspace.channel(rank[0]).call(requests.control.stop(refs=[rank[1]])), ranks)
    for group in by_endpoint(stopped) if release else []:
        group[0].provider.release_machines(group, False, reporter)
    now = {run.status["id"]: run for run in stopped}
    return [now.get(run.status["id"], run) for run in runs]


def remove(runs: Sequence[LocatedRun], reporter: Reporter, tell_provider: bool = True) -> None:
    for run in runs:
        if run.status["ended"] is False:
            hint = f"Stop it first with `offsite stop {run.name}`, or pass --force."
            raise UsageError(f"{run.name} is still {run.status['state']}.", "", hint, "live")
    ranks = _ranks_of(runs)
    outcomes = in_parallel(
        lambda rank: runs[0].workspace.channel(rank[0]).call(requests.control.remove(refs=[rank[1]])), ranks
    )
    for (endpoint, ref), outcome in zip(ranks, outcomes, strict=True):
        if isinstance(outcome, OffsiteError) and outcome.code != "no_run":
            reporter.note(f"The files of node {ref['rank']} stay on {endpoint.host}: {outcome.fact}")
    for group in by_endpoint(runs):
        _remove_at(group[0].workspace, group[0].endpoint, group)
        if tell_provider:
            group[0].provider.forget(group, reporter)
    _remove_sources_of_moves(runs)


def remove_by_force(runs: Sequence[LocatedRun], reporter: Reporter) -> None:
    """Stops them first. Those on a host that does not answer are only forgotten by this client."""
    for group in by_endpoint(runs):
        try:
            remove(stop(group, reporter, release=False, force=True), reporter)
        except UnreachableError as error:
            if any(run.status["reachable"] for run in group) or group[0].provider.makes_machines:
                raise
            group[0].workspace.index.forget(group[0].endpoint, [run.status["id"] for run in group])
            reporter.note(f"{error.fact} Whatever is there stays, and is listed again if `ps` ever reaches it.")


def clean(workspace: Workspace, on: str | None, dry_run: bool, reporter: Reporter) -> list[Cleaned]:
    def clean_at(endpoint: Endpoint) -> list[str]:
        request = requests.control.clean(project=workspace.project.name, scratch=endpoint.scratch, dry_run=dry_run)
        return workspace.channel(endpoint).call(request) + workspace.provider_of(endpoint).clean_host(endpoint, dry_run)

    endpoints = [endpoint for endpoint in workspace.endpoints(on) if not workspace.provider_of(endpoint).makes_machines]
    providers = [provider for provider in workspace.providers(on) if provider.makes_machines]
    hosts = [*(endpoint.host for endpoint in endpoints), *(provider.target.name for provider in providers)]
    outcomes = in_parallel(clean_at, endpoints) + in_parallel(lambda each: each.clean(dry_run, reporter), providers)
    return [
        {"host": host, "removed": [], "error": str(outcome)}
        if isinstance(outcome, OffsiteError)
        else {"host": host, "removed": outcome, "error": None}
        for host, outcome in zip(hosts, outcomes, strict=True)
    ]


def _remove_at(workspace: Workspace, endpoint: Endpoint, runs: Sequence[LocatedRun]) -> None:
    workspace.channel(endpoint).call(requests.control.remove(refs=[run.ref for run in runs]))
    workspace.index.note(endpoint, [], gone=[run.status["id"] for run in runs])


def _remove_sources_of_moves(removed: Sequence[LocatedRun]) -> None:
    """What a run left behind where it has moved from would otherwise be listed in its place."""
    ids = {run.status["id"] for run in removed if (run.status["attempt"] or 1) > 1}
    for name in {run.group for run in removed if run.status["id"] in ids}:
        workspace = removed[0].workspace
        for endpoint in last_seen_at(workspace, name):
            moved = [run for run in runs_named(workspace, name, [endpoint]).runs if run.status.get("_moved")]
            with contextlib.suppress(OffsiteError):
                _remove_at(workspace, endpoint, [run for run in moved if run.status["id"] in ids])


def _ranks_of(runs: Sequence[LocatedRun]) -> list[tuple[Endpoint, RunRef]]:
    ranks = []
    for run in runs:
        with contextlib.suppress(OffsiteError):  # their machines may be gone
            ranks += run.ranks()
    return ranks
