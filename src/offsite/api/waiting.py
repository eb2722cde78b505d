"""Waits for runs, and meanwhile does for them what needs a client."""

import queue
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from offsite.channel.parallel import Pending
from offsite.channel.reporter import Reporter
from offsite.operations.launching.carry_over import carry_over
from offsite.operations.launching.follow_launch import carry_on, is_interrupted
from offsite.operations.runs import follow
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.refreshing import by_project, refresh_all
from offsite.shared.errors import BusyError, OffsiteError
from offsite.shared.records.endings import who_retries
from offsite.shared.schema import RunStatus

from .arguments import Duration, seconds_of
from .session import Notices, client, reread_config, turn_to_launch

# How often a host is asked when it cannot be watched. A batch scheduler is a shared resource.
SHORTEST_PAUSE, POLL_SECONDS, SCHEDULER_POLL_SECONDS = 0.25, 2.0, 15.0


class Tracked:
    """A run as it was last seen."""

    _run: LocatedRun
    _is_own = False  # launched through this object, which therefore starts the attempts that its host cannot


def wait_for(runs: Sequence[Tracked], timeout: Duration | None, first: bool = False, until: str | None = None) -> None:
    """Until all have ended for good, or with `first` any, or until any meets the condition on a metric."""
    seconds = None if timeout is None else seconds_of(timeout, "timeout")
    deadline, pause = None if seconds is None else time.monotonic() + seconds, SHORTEST_PAUSE

    def left() -> float | None:
        return None if deadline is None else max(0, deadline - time.monotonic())

    def is_news(status: RunStatus) -> bool:
        retriers = who_retries(status["reason"], status["attempt"], status["last_attempt"])
        return status["ended"] and (first or bool(retriers))

    if until is not None:
        _wait_for_metric(runs, until, left)
        return
    look(runs)
    while (live := advance(runs)) and not (first and len(live) < len(runs)):
        if left() == 0:
            raise _still_live(live, seconds or 0)
        pause = next_pause(pause, live)
        patience = min(pause, left() or 0) if deadline else pause
        if any(each._run.status.get("_waits") for each in live):  # only `advance` lets such a run go
            time.sleep(patience)
        else:
            with client.task("wait", patience=patience) as has_turn:
                if has_turn and _watch(live, left(), is_news):
                    continue
        look(live)


def _wait_for_metric(runs: Sequence[Tracked], until: str, left: Callable[[], float | None]) -> None:
    from offsite.operations.launching.wait_until import wait_until
    from offsite.operations.metrics.condition import parse_condition

    condition, pause = parse_condition(until), 0.0
    look(runs)
    while True:
        # A thread that gets no turn to watch takes one look.
        with client.task("wait", patience=pause) as has_turn, nullcontext() if has_turn else client.task("ask"):
            outcome = wait_until([each._run for each in runs], condition, Reporter(), left() if has_turn else 0)
        take(runs, [each.run for each in outcome.runs])
        if outcome.exit_status == 0:
            return
        if not advance(runs) and outcome.exit_status != BusyError.exit_status:
            raise OffsiteError(outcome.message, code="not_reached")
        if left() == 0:
            raise BusyError(outcome.message, code="timeout")
        pause = min(next_pause(pause or SHORTEST_PAUSE, runs), left() or SCHEDULER_POLL_SECONDS)


def look(runs: Sequence[Tracked]) -> None:
    with client.task("ask"):
        take(runs, [run.require_readable() for run in refresh_all([each._run for each in runs])])


def take(runs: Sequence[Tracked], news: Sequence[LocatedRun]) -> None:
    by_id = {run.status["id"]: run for run in news}
    for each in runs:
        each._run = by_id.get(each._run.status["id"], each._run)


def advance(runs: Sequence[Tracked]) -> list[Tracked]:
    """Starts the further attempts that are due, and lets go the runs whose needs are met. Returns the live runs."""
    launches: dict[str, list[Tracked]] = {}
    for each in runs:
        if each._is_own and is_interrupted(each._run):
            launches.setdefault(each._run.group, []).append(each)
    for name, own in launches.items():
        with Notices() as notices, turn_to_launch(name):
            now = refresh_all([each._run for each in own])  # another thread may have been quicker
            reread_config(now)
            take(own, carry_on(now, notices))
    if waiting := [each._run for each in runs if each._run.status.get("_waits")]:
        with client.task("transfer"):
            take(runs, carry_over(waiting, Reporter(), seconds=0))
    return [each for each in runs if not each._run.status["ended"]]


def next_pause(pause: float, runs: Sequence[Tracked]) -> float:
    return min(
        1.5 * pause, SCHEDULER_POLL_SECONDS if any(each._run.status["job_id"] for each in runs) else POLL_SECONDS
    )


def _watch(runs: Sequence[Tracked], seconds: float | None, is_news: Callable[[RunStatus], bool]) -> bool:
    """False if it has left at news, and the runs are yet to be asked. The end of the task then ends its threads."""
    finished: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    # A pool's trials are watched in another way than other runs.
    groups = [
        group
        for own in by_project([each._run for each in runs])
        for is_pooled in (False, True)
        if (group := [run for run in own if bool(run.status.get("_pool")) == is_pooled])
    ]

    class Listener(Reporter):
        def changed(self, before: RunStatus, now: RunStatus) -> None:
            if len(runs) > 1 and is_news(now):
                finished.put(None)

    def watch(number: int) -> list[LocatedRun]:
        try:
            return follow.wait(groups[number], Listener(), seconds)
        finally:
            finished.put(number)

    watches = [Pending(watch, number) for number in range(len(groups))]
    for _ in watches:
        if (number := finished.get()) is None:
            return False
        if isinstance(outcome := watches[number].outcome(), OffsiteError):
            raise outcome
        take(runs, outcome)
    return True


def _still_live(live: Sequence[Tracked], seconds: float) -> BusyError:
    status, others = live[0]._run.status, len(live) - 1
    fact = f"{status['name']} is still {status['state']} after {seconds:g} s"
    fact += f", and {others:,} more {'has' if others == 1 else 'have'} not ended." if others else "."
    return BusyError(fact, status["message"] or "", code="timeout")
