"""Moves a run that waits on one host to another that has come free."""

import contextlib

from offsite.channel import requests
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.schema import PlannedRun

from .launch import Launch
from .placement import Candidate, first_free, probe_hosts


def may_relocate(launch: Launch) -> bool:
    choices = sum(len(pool.endpoints) for pool in launch.pools)
    return choices > 1 and len(launch.planned) == 1 and not launch.earlier and launch.resolved.job.nodes == 1


def relocate(launch: Launch, run: LocatedRun) -> LocatedRun:
    """Only a run that has never started. If anything is in the way, it keeps its place in the queue."""
    others = [(pool.resolved, [each for each in pool.endpoints if each != run.endpoint]) for pool in launch.pools]
    free = first_free([probe_hosts(launch.workspace, job, hosts, launch.name, compare=True) for job, hosts in others])
    if free is None:
        return run
    try:
        _send_inputs(launch, run, free)
    except OffsiteError:
        return run
    if not run.channel.call(requests.control.withdraw(ref=run.ref)):
        return run
    again: PlannedRun = {**launch.planned[0], "supersedes": True}
    try:
        (moved,) = launch.submission.start(free, [again], may_queue=True)
    except UnreachableError:
        raise  # it may have started there
    except OffsiteError:
        former = next(each for pool in launch.pools for each in pool.fitting() if each.endpoint == run.endpoint)
        return launch.submission.start(former, [again], may_queue=True)[0]
    with contextlib.suppress(OffsiteError):
        run.channel.call(requests.control.remove(refs=[run.ref], only_relocated=True))
    launch.workspace.index.note(run.endpoint, [], gone=[run.status["id"]])
    launch.reporter.note(f"{launch.name} has moved to {moved.endpoint.host}, which came free first.")
    return moved


def _send_inputs(launch: Launch, run: LocatedRun, free: Candidate) -> None:
    """The code comes from the first host, because the working tree may have changed since the launch."""
    from offsite.operations.results.move import copy_code

    spec, there = run.spec(), run.workspace.channel(free.endpoint)
    if spec["snapshot"] and spec["snapshot"] not in free.probe["snapshots"]:
        copy_code(run.channel, there, spec, free.probe["store"], free.probe["snapshots"], launch.reporter)
        free.probe["snapshots"] = [spec["snapshot"]]
    launch.submission.deliver(free, launch.planned[0])
    there.call(requests.status.hello())  # all has arrived before the place in the queue is given up
