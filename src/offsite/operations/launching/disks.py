"""Says where early stopping cannot compare all the trials of a sweep, because their hosts have separate disks."""

import contextlib
from collections.abc import Iterator, Sequence

from offsite.config.keys import Job
from offsite.operations.results.inputs import as_needed, visible_on
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.shared.errors import OffsiteError
from offsite.shared.metrics.halving import Group, group_of
from offsite.shared.text import some_of

NAMED = 6


def separate_disks(trials: Sequence[LocatedRun], job: Job, may_spread: bool) -> Iterator[str]:
    """`may_spread` says that trials may yet move to a host with another disk."""
    disks = _by_disk(by_endpoint(trials))
    if len(disks) < 2:
        if may_spread:
            yield "Trials may move to hosts with separate disks, where for --early-stop each ranks only its own."
        return
    hosts = some_of(["+".join(dict.fromkeys(run.endpoint.host for run in disk)) for disk in disks], NAMED)
    yield f"These hosts have separate disks, so for --early-stop each ranks only its own trials: {hosts}."
    homes: dict[Group, int] = {}
    apart = [
        run.name
        for number, disk in enumerate(disks if job.mean_over else [])
        for run in disk
        if homes.setdefault(group_of(run.status.get("settings"), job.mean_over), number) != number
    ]
    if apart:
        yield (
            f"warning: These trials are on another disk than the rest of their groups, and may be pruned apart from "
            f"them: {some_of(sorted(apart), NAMED)}. To avoid that, launch the sweep on one host."
        )


def _by_disk(hosts: list[list[LocatedRun]]) -> list[list[LocatedRun]]:
    """A host that does not answer counts as having a disk of its own."""
    if len(hosts) < 2:
        return hosts
    samples = []
    for runs in hosts:
        with contextlib.suppress(OffsiteError):
            samples += as_needed(runs[:1]) if runs[0].status["reachable"] else []
    disks = []
    while hosts:
        first, seen = hosts[0][0], set[str]()
        with contextlib.suppress(OffsiteError):
            if first.status["reachable"] and len(hosts) > 1:
                seen = visible_on(first.channel, first.workspace.project.name, samples, ())
        seen.add(first.status["id"])
        disks.append([run for runs in hosts if runs[0].status["id"] in seen for run in runs])
        hosts = [runs for runs in hosts if runs[0].status["id"] not in seen]
    return disks
