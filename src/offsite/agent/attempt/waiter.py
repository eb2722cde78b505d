"""Waits until the runs that a launch needs have succeeded.

The dispatcher does so before it claims GPUs, and a batch job before it starts its keeper's work. Where a scheduler
cannot wait by itself, it holds the jobs, and this runs as a process of its own on the login node.
"""

import contextlib
import signal
import time
from typing import List, Optional, Sequence

from offsite.agent.lifecycle import needs, run_status
from offsite.shared.errors import OffsiteError
from offsite.shared.records import run_folder
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt

LOOK_SECONDS = 0.5
# A needed run that dies leaves no record until somebody asks about it. A batch scheduler is a shared resource.
LONGEST_BETWEEN_QUESTIONS = 60.0


def main(arguments: List[str]) -> int:
    signal.signal(signal.SIGHUP, lambda *_: None)
    root, project, name, launch = arguments
    latest = (run.latest() for run in run_folder.runs_called(root, project, name))
    await_needs([attempt for attempt in latest if attempt.spec["launch"] == launch])
    return 0


def await_needs(attempts: Sequence[Attempt], patience: Optional[float] = None) -> None:
    """Returns once each of these, which are of one launch, may start or never will. Their specs are stale by then.

    `patience` is for a job that already has its allocation.
    """
    began = ask_at = time.monotonic()
    launch, waiting = attempts[0].spec["launch"] if attempts else "", list(attempts)
    while waiting:
        # Only the first is watched, since what frees it frees them all.
        first = _if_waiting(waiting[0], launch)
        if not first or (patience and not first.spec["needs"]):
            del waiting[0]
            continue
        waited = time.monotonic() - began
        is_time_to_ask = time.monotonic() >= ask_at
        if is_time_to_ask:
            ask_at = time.monotonic() + min(1 + waited / 2, LONGEST_BETWEEN_QUESTIONS)
            run_status.observe(needs.needed_here(first.spec))
        wait, end = needs.verdict_for(first.spec)
        if wait and patience and waited > patience:
            end = make_end("needs_failed", f"Its job was started too early, and gave the allocation back. {wait}")
        if end:
            needs.give_up(waiting, end)
        elif not wait and (first.spec["needs"] or is_time_to_ask):
            with contextlib.suppress(OffsiteError):  # the scheduler is asked again later
                needs.admit([first, *filter(None, (_if_waiting(each, launch) for each in waiting[1:]))], {})
        else:
            time.sleep(LOOK_SECONDS + sum(len(need["runs"]) for need in first.spec["needs"]) / 100)


def _if_waiting(attempt: Attempt, launch: str) -> Optional[Attempt]:
    """As it is now."""
    now = Attempt(attempt.run, attempt.number)
    try:
        return now if now.spec["launch"] == launch and now.awaits_others() else None
    except OffsiteError:  # the launch was undone, or the run removed
        return None
