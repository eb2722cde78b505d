"""Stops runs, removes them, and collects leftovers."""

import contextlib
from collections.abc import Sequence

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of, in_parallel
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.wire import Json

from .find import LocatedRun, accept, by_endpoint, last_seen_at, runs_named
from .workspace import Workspace


def stop(runs: Sequence[LocatedRun], reporter: Reporter, settle: bool = True, force: bool = False) -> list[LocatedRun]:
    """Returns once they are gone. With `force`, one that cannot be checked is recorded as lost."""

    def stop_at(group: list[LocatedRun]) -> list[LocatedRun]:
        first = group[0]
        refs = [found.ref for found in group]
        if force and not any(found.status["reachable"] for found in group):
            return accept(first.workspace, first.endpoint, first.channel.call(requests.control.write_off(refs=refs)))
        if first.status["host"] != first.endpoint.host and not first.status["reachable"]:
            fact = f"{first.name} is on {first.status['host']}, which does not answer."
            raise UnreachableError(
                fact, "", "Try again when it is back. If it is gone for good, add --force.", "unreachable"
            )
        return accept(first.workspace, first.endpoint, first.channel.call(requests.control.stop(refs=refs)))

    live = [found.require_readable() for found in runs if not found.status["ended"]]
    stopped = [found for group in all_of(stop_at, by_endpoint(live)) for found in group]
    # Rank 0 has told the others. This reaches any that it could not.
    in_parallel(
        lambda rank: live[0].workspace.channel(rank[0]).call(requests.control.stop(refs=[rank[1]])), _ranks_of(live)
    )
    for group in by_endpoint(stopped) if settle else []:
        group[0].workspace.provider_of(group[0].endpoint).release_machines(group, False, reporter)
    now = {found.status["id"]: found for found in stopped}
    return [now.get(found.status["id"], found) for found in runs]


def remove(runs: Sequence[LocatedRun], reporter: Reporter, tell_provider: bool = True) -> None:
    for found in runs:
        if found.status["ended"] is False:
            hint = f"Stop it first with `offsite stop {found.name}`, or pass --force."
            raise UsageError(f"{found.name} is still {found.status['state']}.", "", hint, "live")
    ranks = _ranks_of(runs)
    outcomes = in_parallel(
        lambda rank: runs[0].workspace.channel(rank[0]).call(requests.control.remove(refs=[rank[1]])), ranks
    )
    for (endpoint, ref), outcome in zip(ranks, outcomes, strict=True):
        if isinstance(outcome, OffsiteError) and outcome.code != "no_run":
            reporter.note(f"The files of node {ref['rank']} stay on {endpoint.host}: {outcome.fact}")
    for group in by_endpoint(runs):
        workspace, endpoint = group[0].workspace, group[0].endpoint
        group[0].channel.call(requests.control.remove(refs=[found.ref for found in group]))
        workspace.index.note(endpoint, [], gone=[found.status["id"] for found in group])
        if tell_provider:
            workspace.provider_of(endpoint).forget(group, reporter)
    _remove_sources_of_moves(runs)


def remove_by_force(runs: Sequence[LocatedRun], reporter: Reporter) -> None:
    """Stops them first. Those on a host that does not answer are only forgotten by this client."""
    for group in by_endpoint(runs):
        workspace, endpoint = group[0].workspace, group[0].endpoint
        try:
            remove(stop(group, reporter, settle=False, force=True), reporter)
        except UnreachableError as error:
            if any(found.status["reachable"] for found in group) or workspace.provider_of(endpoint).makes_machines:
                raise
            workspace.index.forget(endpoint, [found.status["id"] for found in group])
            reporter.note(f"{error.fact} Whatever is there stays, and is listed again if `ps` ever reaches it.")


def clean(workspace: Workspace, on: str | None, dry_run: bool, reporter: Reporter) -> list[Json]:
    """For each host and provider: `host`, `removed` (lines) and `error`."""

    def clean_at(endpoint: Endpoint) -> list[str]:
        request = {"project": workspace.project.name, "scratch": endpoint.scratch, "dry_run": dry_run}
        return list(workspace.channel(endpoint).call(requests.control.clean(**request)))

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


def _remove_sources_of_moves(removed: Sequence[LocatedRun]) -> None:
    """What a run left behind where it has moved from would otherwise be listed in its place."""
    ids = {found.status["id"] for found in removed if (found.status["attempt"] or 1) > 1}
    for name in {found.name.partition("/")[0] for found in removed if found.status["id"] in ids}:
        workspace = removed[0].workspace
        for endpoint in last_seen_at(workspace, name):
            sources = [
                f
                for f in runs_named(workspace, name, [endpoint]).runs
                if f.status["id"] in ids and f.status.get("_moved")
            ]
            with contextlib.suppress(OffsiteError):
                workspace.channel(endpoint).call(requests.control.remove(refs=[found.ref for found in sources]))
                workspace.index.note(endpoint, [], gone=[found.status["id"] for found in sources])


def _ranks_of(runs: Sequence[LocatedRun]) -> list[tuple[Endpoint, Json]]:
    ranks = []
    for found in runs:
        with contextlib.suppress(OffsiteError):  # their machines may be gone
            ranks += found.ranks()
    return ranks
