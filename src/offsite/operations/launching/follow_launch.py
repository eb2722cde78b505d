"""What a following client does for a launch: stream it, move it to a free host, carry it on, and bring it home."""

from collections.abc import Sequence

from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.operations.runs.follow import OutputFollower, wait
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import who_retries

from .launch import Launch, LaunchOptions
from .relocation import may_relocate, relocate

LOOK_ELSEWHERE_SECONDS = 3.0


def follow_launch(launch: Launch, reporter: Reporter) -> list[LocatedRun]:
    """Returns when every run has ended for good. `launch.runs` stays current, for a caller that is interrupted."""
    first_attempt = launch.planned[0]["after"] + 1
    while True:
        if len(launch.runs) > 1:
            launch.runs = wait(launch.runs, reporter)
        else:
            _follow(launch, reporter, first_attempt)
        interrupted = [run for run in launch.runs if _is_interrupted(run)]
        if not interrupted:
            return launch.runs
        from .resume import plan_resume

        status = interrupted[0].status
        reporter.note(f"{interrupted[0].name} was {status['state']}, and has attempts left. Carrying on.")
        flags = {"attempts": max(1, status["last_attempt"] - status["attempt"])}
        resumed = plan_resume(interrupted, flags, [], False, LaunchOptions(), reporter).start()
        again = {run.name: run for run in resumed}
        launch.runs = [again.get(run.name, run) for run in launch.runs]
        first_attempt = launch.runs[0].status["attempt"]


def bring_home(runs: Sequence[LocatedRun], reporter: Reporter, pull_results: bool) -> None:
    """Pulls the results of ended runs, and lets their machines go."""
    from offsite.operations.results.pull import pull_runs

    if not pull_results:
        for group in by_endpoint(runs):
            group[0].provider.release_machines(group, False, reporter)
        return
    name = runs[0].name if len(runs) == 1 else runs[0].group
    again = f"They are safe where they are, and `offsite pull {name}` tries again."
    try:
        pulls = pull_runs(runs, reporter)
    except OffsiteError as error:
        if error.code in ("results_gone", "machine_gone"):
            raise
        raise OffsiteError("The results could not be brought home.", str(error), again, error.code) from error
    if any(pulled.files for pulled in pulls):
        reporter.note(f"Results: {pulls[0].folder if len(runs) == 1 else pulls[0].folder.parent}")
    # A failed job's own status says more.
    if any(pulled.problems for pulled in pulls) and all(run.status["state"] == "succeeded" for run in runs):
        raise OffsiteError("The job succeeded, but some results did not come home.", "", again, "incomplete")


def _follow(launch: Launch, reporter: Reporter, first_attempt: int) -> None:
    follower = OutputFollower(launch.runs[0], reporter, first_attempt)
    while may_relocate(launch) and (follower.run.status["state"], follower.run.status["attempt"]) == ("queued", 1):
        run = follower.follow(seconds=LOOK_ELSEWHERE_SECONDS)
        if run.status["state"] == "queued" and run.status["reachable"]:
            follower.run = launch.runs[0] = relocate(launch, run)
    launch.runs[0] = follower.follow()


def _is_interrupted(run: LocatedRun) -> bool:
    status = run.status
    if status.get("_unreadable"):
        return False
    retried_by = who_retries(status["reason"], status["attempt"], status["last_attempt"])
    return "client" in retried_by or ("provider" in retried_by and run.provider.carries_on(run))
