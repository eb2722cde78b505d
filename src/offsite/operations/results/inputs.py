"""Brings a result of an ended run to the host of a run that takes it as an input."""

import contextlib
from collections.abc import Collection, Sequence

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import RemoteSource
from offsite.operations.inputs.data import send_version
from offsite.operations.runs.find import LocatedRun, by_endpoint, make_readable
from offsite.shared.schema import InputCopy, NeededRun

from .pull import copy_if_purged


def as_needed(runs: Sequence[LocatedRun]) -> list[NeededRun]:
    return [
        {"name": run.name, "id": run.status["id"], "root": root}
        for group in by_endpoint(runs)
        for root in [group[0].spec()["root"]]
        for run in group
    ]


def visible_on(there: Channel, project: str, runs: list[NeededRun], sources: Collection[str]) -> set[str]:
    """The ids of those that a host can read by itself. `sources` are the ids of those whose results it needs."""
    target = there.endpoint.target
    return set(there.call(requests.needs.visible(project=project, target=target, runs=runs, sources=list(sources))))


def deliver_input(
    source: LocatedRun, pattern: str, there: Channel, store: str, reporter: Reporter, bwlimit: int | None
) -> InputCopy:
    """It passes through this machine only if the host cannot read it, and does not have it from an earlier launch."""
    readable = make_readable(source, reporter)
    readable = copy_if_purged(readable, reporter) or readable
    try:
        return _copy(readable, pattern, there, store, reporter, bwlimit)
    finally:
        source.provider.release_machines([source], False, reporter)


def _copy(
    source: LocatedRun, pattern: str, there: Channel, store: str, reporter: Reporter, bwlimit: int | None
) -> InputCopy:
    project, (needed,) = source.workspace.project.name, as_needed([source])
    if visible_on(there, project, [needed], [needed["id"]]):
        return there.call(requests.needs.take_input(project=project, store=store, run=needed, pattern=pattern))
    # A channel of its own, since several hosts may be fetching at once.
    with contextlib.closing(source.workspace.client.connect(source.endpoint)) as channel:
        files = RemoteSource(channel, requests.needs.list_input(ref=source.ref, pattern=pattern))
        found = files.facts["found"]
        folder, ready = there.call(requests.tree.find_data(store=store, versions={"": found["version"]}))[""]
        if not ready:
            reporter.note(f"Copying {found['match']} of {source.name} from {source.status['host']}.")
            send_version(there, files, found["match"], folder, reporter, bwlimit)
    return there.call(requests.needs.describe_copy(folder=folder, found=found))
