"""What a following client does for a launch: stream it, move it to a free host, carry it on, and bring it home."""

import contextlib
from collections.abc import Sequence

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.operations.runs.follow import OutputFollower, wait
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.records.endings import WENT_WELL, outcome_of, who_retries
from offsite.shared.schema import PlannedRun

from .launch import Launch, LaunchOptions
from .placement import Candidate, first_free, probe_hosts

LOOK_ELSEWHERE_SECONDS = 3.0


def follow_launch(launch: Launch, reporter: Reporter) -> list[LocatedRun]:
    """Returns when every run has ended for good. `launch.runs` stays current, for a caller that is interrupted."""
    first_attempt, spread = launch.planned[0]["after"] + 1, launch.spread
    if any(run.status.get("_waits") for run in launch.runs):
        from .carry_over import carry_over

        launch.runs = carry_over(launch.runs, reporter)
    while True:
        if spread and spread.may_move and spread.has_separate_disks:
            from offsite.operations.runs.follow_pool import PoolFollower

            from .rebalancing import Rebalancer

            launch.runs, spread = PoolFollower(launch.runs, reporter).wait(mover=Rebalancer(spread)), None
        elif len(launch.runs) > 1:
            launch.runs = wait(launch.runs, reporter)
        else:
            _follow(launch, reporter, first_attempt)
        if not any(map(is_interrupted, launch.runs)):
            return launch.runs
        launch.runs = carry_on(launch.runs, reporter)
        first_attempt = launch.runs[0].status["attempt"]


def carry_on(runs: Sequence[LocatedRun], reporter: Reporter) -> list[LocatedRun]:
    """One launch's runs, once the further attempts have been started that their hosts cannot start."""
    if not (interrupted := [run for run in runs if is_interrupted(run)]):
        return list(runs)
    from .resume import plan_resume

    status = interrupted[0].status
    reporter.note(f"{interrupted[0].name} was {status['state']}, and has attempts left. Carrying on.")
    flags = {"attempts": max(1, status["last_attempt"] - status["attempt"])}
    launch = plan_resume(interrupted, flags, [], False, LaunchOptions(), reporter)
    again = {run.name: run for run in launch.start()}
    for notice in launch.submission.notices:  # as that a new machine has got today's data
        reporter.note(notice)
    return [again.get(run.name, run) for run in runs]


def bring_home(runs: Sequence[LocatedRun], reporter: Reporter, pull_results: bool) -> None:
    """Pulls the results of ended runs, and lets their machines go."""
    from offsite.operations.results.pull import Pull

    if not pull_results:
        for group in by_endpoint(runs):
            group[0].provider.release_machines(group, False, reporter)
        return
    name = runs[0].name if len(runs) == 1 else runs[0].group
    again = f"They are safe where they are, and `offsite pull {name}` tries again."
    try:
        pulls = Pull(reporter).runs(runs)
    except OffsiteError as error:
        if error.code in ("results_gone", "machine_gone"):
            raise
        raise OffsiteError("The results could not be brought home.", str(error), again, error.code) from error
    if any(pulled.files for pulled in pulls):
        reporter.note(f"Results: {pulls[0].folder if len(runs) == 1 else pulls[0].folder.parent}")
    # A failed job's own status says more.
    if any(pulled.problems for pulled in pulls) and all(outcome_of(run.status) in WENT_WELL for run in runs):
        raise OffsiteError("The job succeeded, but some results did not come home.", "", again, "incomplete")


def _follow(launch: Launch, reporter: Reporter, first_attempt: int) -> None:
    """Only a run that has never started is moved."""
    follower = OutputFollower(launch.runs[0], reporter, first_attempt)
    choices = sum(len(pool.endpoints) for pool in launch.pools)
    may_move = choices > 1 and len(launch.planned) == 1 and not launch.earlier and launch.resolved.job.nodes == 1
    may_move = may_move and not (launch.prerequisites and launch.prerequisites.awaited)
    while may_move and (follower.run.status["state"], follower.run.status["attempt"]) == ("queued", 1):
        run = follower.follow(seconds=LOOK_ELSEWHERE_SECONDS)
        if run.status["state"] == "queued" and run.status["reachable"]:
            follower.run = launch.runs[0] = _relocate(launch, run)
    launch.runs[0] = follower.follow()


def is_interrupted(run: LocatedRun) -> bool:
    status = run.status
    if status.get("_unreadable") or not status["ended"]:
        return False
    retried_by = who_retries(status["reason"], status["attempt"], status["last_attempt"])
    return "client" in retried_by or ("provider" in retried_by and run.provider.carries_on(run))


def _relocate(launch: Launch, run: LocatedRun) -> LocatedRun:
    """Moves a waiting run to a host that has come free. If anything is in the way, it keeps its place in the queue."""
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
