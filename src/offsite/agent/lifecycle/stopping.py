"""Stops runs, and waits until they are gone."""

import contextlib
import os
import time
from typing import Dict, List, Optional, Sequence

from offsite.agent.runs.spec import grace_of
from offsite.agent.schedulers import scheduler_of
from offsite.shared import processes
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import HOLD_COMMAND, End, RunStatus

from . import ending, needs, run_status

# Beyond the job's grace, before the scheduler is told to kill it, and again before giving up.
MARGIN_SECONDS = 20.0


def stop_runs(runs: Sequence[RunFolder], end: Optional[End] = None) -> List[RunStatus]:
    """`end` is the `make_end` to record, if it is not the user who asks."""
    live = [attempt for attempt in (run.latest() for run in runs) if not attempt.end()]
    holds = [attempt for attempt in live if attempt.spec["command"] == HOLD_COMMAND]
    for attempt in (attempt for attempt in live if attempt not in holds):
        attempt.request_stop(end)
    for attempt in holds:
        _stop_hold(attempt, end)
    running = [attempt for attempt in live if not _drop_if_waiting(attempt)]
    for launch in _by_launch(live):
        with contextlib.suppress(OffsiteError):  # the stop is on record, and each job looks there first
            scheduler_of(launch[0].spec).cancel(launch, running_too=False)
    for launch in _by_launch(running):
        with contextlib.suppress(OffsiteError):
            scheduler_of(launch[0].spec).interrupt(launch)
    grace = max((grace_of(attempt.spec["job"]) for attempt in running), default=0)
    running = _await_ends(running, grace + MARGIN_SECONDS)
    # Where there is an outcome the job is over, and its results are being archived.
    for launch in _by_launch([attempt for attempt in running if not os.path.exists(attempt.file("outcome.json"))]):
        scheduler_of(launch[0].spec).cancel(launch, running_too=True)
    running = _await_ends(running, 3 * MARGIN_SECONDS)
    if running:
        fact = f"Run {running[0].run.name} has been told to stop, but has not ended yet."
        evidence = run_status.observe([running[0].run])[0]["message"] or ""
        hint = "`offsite wait` returns when it has. If it is surely gone, add --force."
        raise UnreachableError(fact, evidence, hint, "still_stopping")
    _await_keepers(live)
    needs.end_dependants(runs)
    return run_status.observe(runs)


def _stop_hold(attempt: Attempt, end: Optional[End]) -> None:
    """Its runs go first, since each has a grace of its own."""
    from offsite.agent.runs.holds import CLOSED, Hold

    hold = Hold(attempt)
    with contextlib.suppress(OSError):  # with this, its server finishes the stop if the client goes away
        hold.post(CLOSED)
    with contextlib.suppress(UnreachableError):  # then they end with the allocation
        stop_runs(hold.live_runs(), hold.passed_on(end or make_end("stopped")))
    attempt.request_stop(end)


def _drop_if_waiting(attempt: Attempt) -> bool:
    if not attempt.withdraw():
        return False
    ending.conclude(attempt, attempt.stop_requested() or make_end("stopped"), cancel_rest=False)
    return True


def _await_ends(attempts: List[Attempt], timeout: float) -> List[Attempt]:
    deadline = time.monotonic() + timeout
    observe_at, interval = time.monotonic() + 0.5, 1.0
    while attempts and time.monotonic() < deadline:
        time.sleep(0.02)
        if time.monotonic() > observe_at:
            run_status.observe([attempt.run for attempt in attempts])
            observe_at, interval = time.monotonic() + interval, min(interval * 2, 10)
        latest = (attempt.run.latest() for attempt in attempts)
        launches = {attempt.spec["launch"] for attempt in attempts}
        attempts = [a for a in latest if a.spec["launch"] in launches and not a.end() and not _drop_if_waiting(a)]
    return attempts


def _await_keepers(attempts: List[Attempt]) -> None:
    """A keeper outlives the end that it records by a moment, and a waiting one holds a place in the queue."""
    deadline = time.monotonic() + 2
    for attempt in attempts:
        owner = attempt.started().get("keeper")
        if not owner and "/" not in attempt.run.name:
            owner = (attempt.submission() or {}).get("owner")
        while owner and processes.is_alive(owner) and time.monotonic() < deadline:
            time.sleep(0.01)


def _by_launch(attempts: Sequence[Attempt]) -> List[List[Attempt]]:
    launches: Dict[str, List[Attempt]] = {}
    for attempt in attempts:
        launches.setdefault(attempt.spec["launch"], []).append(attempt)
    return list(launches.values())
