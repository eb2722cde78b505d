"""Lets a bucket speak for the runs that no host answers for, and tells a host that comes back what it has missed."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import RunStatus, Table

from .located import (
    LocatedRun,
    RunListing,
    accept,
    distinct,
    is_called,
    progress_of,
    statuses_from,
)
from .workspace import Workspace

if TYPE_CHECKING:
    from offsite.backends.bucket_runs import BucketRuns, Head


def with_copies_named(workspace: Workspace, name: str, listing: RunListing, on: str | None = None) -> RunListing:
    """Adds what the buckets have of that name, unless its hosts have given the whole answer."""
    taken = {run.name for run in answered(listing.runs)}
    if taken and len(taken) == len(listing.runs) and (taken == {name} or not listing.unreachable):
        return listing
    group = re.split("[~/]", name)[0]  # the bucket has a run that was set aside under its first name

    def is_wanted(head: "Head") -> bool:
        return head.name not in taken and re.split("[~/]", head.name)[0] == group

    listing = with_copies(workspace, listing, on, is_wanted, workspace.buckets())
    return listing._replace(runs=[run for run in listing.runs if is_called(run.status, name)])


def copy_in_bucket(run: LocatedRun, may_lag: bool = False) -> LocatedRun | None:
    """For a run whose host still answers for it, but no longer has its files."""
    buckets = run.workspace.buckets(run.status["_bucket"]) if "_bucket" in run.status and not run.in_bucket else []
    listing = with_copies(run.workspace, RunListing([], {}), None, lambda head: head.id == run.status["id"], buckets)
    for error in listing.unreachable.values() if not listing.runs else ():
        raise error
    return next((copy for copy in listing.runs if may_lag or copy.status["attempt"] == run.status["attempt"]), None)


def or_its_copy(run: LocatedRun, *same: str) -> LocatedRun:
    """Its copy, if its host is silent and the bucket is not behind in these fields of its status."""
    own, other = cast(Table, run.status), cast(Table, run.copy.status if run.copy else {})
    return run.copy if run.copy and all(own[key] == other[key] for key in ("_launch", *same)) else run


def require_own(run: LocatedRun) -> None:
    """A launch that only shares its name must not take over a colleague's run, and overwrite its results."""
    if run.in_bucket and (user := run.in_bucket[0].other_user(run.status)):
        fact = f"{run.in_bucket[0].url} has a run called {run.group}, which {user} launched."
        hint = (
            f"Choose another name, or a folder of your own in `archive`. If it is yours: `offsite resume {run.group}`."
        )
        raise UsageError(fact, "", hint, "name_taken")


def give_way(run: LocatedRun) -> LocatedRun:
    """Tells its host, if the run went on from its bucket while that host was silent. Returns it as it then is."""
    status = run.status
    if "_bucket" in status and not (status["_moved"] or status.get("_cached") or run.in_bucket):
        for bucket in run.workspace.buckets(status["_bucket"]):
            if (moved := bucket.move_of(status)) and moved["place"] != run.endpoint.location():
                status = run.channel.call(requests.archive.give_way(ref=run.ref, moved=moved))
                return accept(run.workspace, run.endpoint, [status])[0]
    return run


def answered(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """Those that need no bucket to speak for them."""
    return [run for run in runs if not run.status.get("_cached") and not run.status.get("_moved")]


def with_copies(
    workspace: Workspace,
    listing: RunListing,
    on: str | None,
    is_wanted: "Callable[[Head], bool]",
    buckets: "list[BucketRuns] | None" = None,
) -> RunListing:
    """A copy stands behind a run whose host is silent, and by itself for one that no host has."""
    if not (buckets := workspace.buckets(on=on) if buckets is None else buckets):
        return listing
    runs = {run.status["id"] or run.name: run for run in listing.runs}
    known, unreachable = {run.status["id"] for run in answered(listing.runs)}, dict(listing.unreachable)
    silent = {(endpoint.host, endpoint.root): endpoint for endpoint in unreachable}
    targets = workspace.find_targets(on) if on else []

    def is_asked_for(head: "Head") -> bool:
        is_there = any(head.host in each.hosts if each.hosts else head.target == each.name for each in targets)
        return head.id not in known and (is_there or not on) and is_wanted(head)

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


def without_rivals(runs: list[LocatedRun]) -> list[LocatedRun]:
    """Two hosts that each take a run for their own, under different launches. One has been away."""
    launches: dict[str, set[str | None]] = {}
    for run in answered(runs):
        launches.setdefault(run.status["id"], set()).add(run.status.get("_launch"))
    for position, run in enumerate(runs):
        if len(launches.get(run.status["id"], ())) > 1:
            with contextlib.suppress(OffsiteError):  # its keeper also looks in the bucket, and so does a launch
                runs[position] = give_way(run)
    return runs
