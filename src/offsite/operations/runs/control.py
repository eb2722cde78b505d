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

from .find import LocatedRun, accept, by_endpoint, is_on_own_host, last_seen_at, make_readable, runs_named
from .workspace import Workspace, bucket_of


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

    open_copies = [run for run in runs if run.in_bucket and not run.in_bucket[1].status["ended"]]
    live = [run.require_readable() for run in runs if not run.status["ended"] and not run.in_bucket]
    stopped = [run for group in all_of(stop_at, by_endpoint(live)) for run in group]
    # Rank 0 has told the others. This reaches any that it could not.
    ranks = _ranks_of(live)
    in_parallel(lambda rank: live[0].workspace.channel(rank[0]).call(requests.control.stop(refs=[rank[1]])), ranks)
    for group in by_endpoint(stopped) if release else []:
        group[0].provider.release_machines(group, False, reporter)
    if force:
        stopped += all_of(lambda run: _give_up(run, reporter), open_copies)
    elif silent := next((run for run in open_copies if not run.status["ended"]), None):
        fact = f"{silent.name} is on {silent.status['host']}, which does not answer for it."
        hint = "Try again when it is back. If it is gone for good, add --force."
        raise UnreachableError(fact, "", hint, "unreachable")
    now = {run.status["id"]: run for run in stopped}
    return [now.get(run.status["id"], run) for run in runs]


def _give_up(run: LocatedRun, reporter: Reporter) -> LocatedRun:
    """Through its bucket, where its host reads it if it is still alive."""
    assert run.in_bucket
    bucket, copy = run.in_bucket
    bucket.give_up(copy.status, reporter)
    if run.copy:
        run.workspace.index.note(run.endpoint, [], gone=[run.status["id"]])
    return next(each for each in runs_named(run.workspace, run.name, [copy.endpoint]).runs if each.ref == run.ref)


def save_to_bucket(run: LocatedRun) -> LocatedRun:
    """Makes the last copy of an ended run, or gives a live one today's keys."""
    status = run.require_readable().status
    if run.in_bucket or status.get("_cached"):
        fact = f"{run.name} is on {status['host']}, which does not answer for it."
        raise UnreachableError(fact, "", "Try again when it is back.", "unreachable")
    if "_bucket" not in status:
        raise UsageError(f"{run.name} was launched with no s3:// archive.", "", "Set `archive`, and resume it.")
    home = bucket_of(run.workspace.home_target(run.endpoint, status["_place"]))
    buckets = sorted(run.workspace.buckets(status["_bucket"]), key=lambda bucket: bucket.keys != home)
    if not buckets:
        fact = f"{run.name} is archived to {status['_bucket']}, which your configuration does not name."
        raise UsageError(fact, "", f"Set `archive` on {status['target']}.", "no_bucket")
    run, access = make_readable(run, Reporter()), buckets[0].access()
    run.channel.call(requests.archive.check(access=access))
    for endpoint, ref in run.ranks():
        run.workspace.channel(endpoint).call(requests.archive.save(ref=ref, access=access))
    (run,) = accept(run.workspace, run.endpoint, [run.channel.call(requests.archive.save(ref=run.ref, access=access))])
    if run.status["ended"]:
        run.provider.release_machines([run], False, Reporter())
    return run


def remove(runs: Sequence[LocatedRun], reporter: Reporter, tell_provider: bool = True, force: bool = False) -> None:
    for run in runs:
        if run.status.get("_unarchived") and not force:
            hint = f"`offsite archive {run.name}` finishes the copy. To delete the run all the same, pass --force."
            raise UsageError(f"The archive lacks the last results of {run.name}.", "", hint, "unarchived")
        if run.copy and not force:
            hint = "Try again when it is back. If it is gone for good, pass --force."
            raise UnreachableError(
                f"{run.name} is on {run.endpoint.host}, which does not answer.", "", hint, "unreachable"
            )
        if (run.copy or run).status["ended"] is False:
            hint = f"Stop it first with `offsite stop {run.name}`, or pass --force."
            raise UsageError(f"{run.name} is still {run.status['state']}.", "", hint, "live")
    runs = [run.copy or run for run in runs]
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
    _remove_from_buckets(runs)


def remove_by_force(runs: Sequence[LocatedRun], reporter: Reporter) -> None:
    """Stops them first. Those on a host that does not answer are only forgotten by this client."""
    for group in by_endpoint(runs):
        try:
            remove(stop(group, reporter, release=False, force=True), reporter, force=True)
            if silent := [run.status["id"] for run in group if run.copy]:
                group[0].workspace.index.forget(group[0].endpoint, silent)
                reporter.note(f"Whatever is on {group[0].endpoint.host} stays, since it does not answer.")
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
    providers += [] if on else workspace.buckets()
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


def _remove_from_buckets(removed: Sequence[LocatedRun]) -> None:
    """Or they would be listed from there. An earlier attempt may have had another archive."""
    for bucket in removed[0].workspace.buckets() if removed else ():
        own = [run for run in removed if run.status.get("_bucket") == bucket.url]
        try:
            bucket.remove([run.status["id"] for run in removed if run in own or (run.status["attempt"] or 1) > 1])
        except OffsiteError as error:
            if own:
                fact = f"{own[0].name} is removed from its host, but its record is still in {bucket.url}."
                raise OffsiteError(fact, str(error), "Remove it again when the bucket answers.", error.code) from None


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
