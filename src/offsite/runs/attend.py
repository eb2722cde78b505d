"""What a following client does for a launch: stream it, move it to a free host, carry it on, and bring it home."""

from collections.abc import Sequence

from ..agent.errors import OffsiteError
from .find import Found, by_place
from .follow import Follower, wait
from .launch import Launch, Manner
from .report import Reporter

LOOK_ELSEWHERE_SECONDS = 3.0
# Ends after which the host cannot start the next attempt by itself.
INTERRUPTIONS = ("preempted", "rebooted", "terminated", "node_lost")


def attend(launch: Launch, reporter: Reporter) -> list[Found]:
    """Returns when every run has ended for good. `launch.runs` stays current, for a caller that is interrupted."""
    first_attempt = launch.entries[0]["after"] + 1
    while True:
        if len(launch.runs) > 1:
            launch.runs = wait(launch.runs, reporter)
        else:
            _follow(launch, reporter, first_attempt)
        interrupted = [found for found in launch.runs if _is_interrupted(found)]
        if not interrupted:
            return launch.runs
        from .resume import plan_resume

        view = interrupted[0].view
        reporter.note(f"{interrupted[0].name} was {view['state']}, and has attempts left. Carrying on.")
        flags = {"attempts": max(1, view["last_attempt"] - view["attempt"])}
        again = {found.name: found for found in plan_resume(interrupted, flags, [], False, Manner(), reporter).start()}
        launch.runs = [again.get(found.name, found) for found in launch.runs]
        first_attempt = launch.runs[0].view["attempt"]


def bring_home(runs: Sequence[Found], reporter: Reporter, pull_results: bool) -> None:
    """Pulls the results of ended runs, and lets their machines go."""
    from .results import pull

    for group in by_place(runs):
        provider = group[0].workspace.provider_of(group[0].place)
        complete = pull_results
        try:
            for found in group if pull_results else []:
                pulled = pull(provider.reach(found, reporter), reporter)
                complete = complete and pulled.complete
                if pulled.files and len(runs) == 1:
                    reporter.note(f"Results: {pulled.folder}")
        except OffsiteError as error:
            complete = False
            error.hint = (
                f"{error.hint} The results are safe where they are; `offsite pull {found.name}` tries again.".strip()
            )
            raise
        finally:
            provider.settle(group, complete, reporter)


def _follow(launch: Launch, reporter: Reporter, first_attempt: int) -> None:
    follower = Follower(launch.runs[0], reporter, first_attempt)
    while launch.may_relocate and (follower.found.view["state"], follower.found.view["attempt"]) == ("queued", 1):
        found = follower.follow(seconds=LOOK_ELSEWHERE_SECONDS)
        if found.view["state"] == "queued" and found.view["reachable"]:
            follower.found = launch.runs[0] = launch.relocate(found)
    launch.runs[0] = follower.follow()


def _is_interrupted(found: Found) -> bool:
    view = found.view
    has_more = view["reason"] in INTERRUPTIONS and view["attempt"] < view["last_attempt"]
    return bool(has_more or found.workspace.provider_of(found.place).carries_on(found))
