"""Moves a run that waits on one host to another that has come free."""

import contextlib

from offsite.channel import requests
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import OffsiteError, UnreachableError

from .launch import Launch
from .placement import Candidate, Pool


def may_relocate(launch: Launch) -> bool:
    choices = sum(len(pool.endpoints) for pool in launch.pools)
    return choices > 1 and len(launch.entries) == 1 and not launch.earlier and launch.resolved.job.nodes == 1


def relocate(launch: Launch, found: LocatedRun) -> LocatedRun:
    """Only a run that has never started. If anything is in the way, it keeps its place in the queue."""
    others = [
        (pool.resolved, [endpoint for endpoint in pool.endpoints if endpoint != found.endpoint])
        for pool in launch.pools
    ]
    pools = [Pool(launch.workspace, resolved, endpoints, launch.name, compare=True) for resolved, endpoints in others]
    free = next((each for pool in pools for each in pool.free()), None)
    try:
        if free is None:
            return found
        _equip(launch, found, free)
    except OffsiteError:
        return found
    if not found.channel.call(requests.control.withdraw(ref=found.ref)):
        return found
    entry = {**launch.entries[0], "supersedes": True}
    try:
        (moved,) = launch.submission.start(free, [entry], may_queue=True)
    except UnreachableError:
        raise  # it may have started there
    except OffsiteError:
        home = next(each for pool in launch.pools for each in pool.fitting() if each.endpoint == found.endpoint)
        return launch.submission.start(home, [entry], may_queue=True)[0]
    with contextlib.suppress(OffsiteError):
        found.channel.call(requests.control.remove(refs=[found.ref], only_relocated=True))
    launch.workspace.index.note(found.endpoint, [], gone=[found.status["id"]])
    launch.reporter.note(f"{launch.name} has moved to {moved.endpoint.host}, which came free first.")
    return moved


def _equip(launch: Launch, found: LocatedRun, free: Candidate) -> None:
    """The code comes from the first host, because the working tree may have changed since the launch."""
    from offsite.operations.results.move import copy_code

    spec, there = found.spec(), found.workspace.channel(free.endpoint)
    if spec["snapshot"] and spec["snapshot"] not in free.probe["known"]:
        copy_code(found.channel, there, spec, free.probe["store"], free.probe["known"], launch.reporter)
        free.probe["known"] = [spec["snapshot"]]
    launch.submission.deliver(free, launch.entries[0])
    there.call(requests.status.hello())  # all has arrived before the place in the queue is given up
