"""The numbers that jobs report, such as their loss. A run that cannot be read does not keep the others from it."""

import math
import time
from typing import Callable, List, Optional, TypeVar, Union

from offsite.agent.metrics.cache import CachedMetrics
from offsite.agent.metrics.extremes import RunExtremes
from offsite.agent.metrics.latest import last_reading
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.metrics.answers import Extremes, LastValue, MetricNames, RunAnswer
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Unread
from offsite.shared.schema import RunRef

from .server import Session, request

Answer = TypeVar("Answer")


@request
def last(session: Session[Union[LastValue, Unread]], *, refs: List[RunRef], metric: Optional[str]) -> None:
    """`metric` defaults to the run's own."""

    def answer(latest: Attempt) -> LastValue:
        job = latest.spec["job"]
        own = metric or job["metric"]
        reading = last_reading(latest, own) if own else None
        return {
            "metric": own,
            "read": reading[0] if reading else None,
            "value": reading[1] if reading else None,
            "seconds": sum(_seconds(Attempt(latest.run, number)) for number in latest.run.numbers()),
            "mean_over": job["mean_over"],
            "judged_after": job["early_stop_after"] if job["early_stop"] else None,
        }

    _answer_each(session, refs, answer)


@request
def names(session: Session[Union[MetricNames, Unread]], *, refs: List[RunRef]) -> None:
    _answer_each(session, refs, lambda latest: CachedMetrics(latest).names_found())


@request
def read(
    session: Session[Union[RunAnswer, Unread]],
    *,
    refs: List[RunRef],
    metrics: List[str],
    points: int,
    patience: Optional[float] = None,
) -> None:
    """After `patience` seconds it answers with what it has, and the next request reads on."""
    deadline = math.inf if patience is None else time.monotonic() + patience
    _answer_each(session, refs, lambda latest: CachedMetrics(latest).read(metrics, points, deadline))


@request
def extremes(session: Session[Union[Extremes, Unread]], *, refs: List[RunRef], metric: str, patience: float) -> None:
    """Asks no scheduler. After `patience` seconds it answers with what it has, and the next request reads on."""
    deadline = time.monotonic() + patience
    _answer_each(session, refs, lambda latest: RunExtremes(latest).extremes(metric, deadline))


def _answer_each(
    session: Session[Union[Answer, Unread]], refs: List[RunRef], answer: Callable[[Attempt], Answer]
) -> None:
    """Streams one item for each run, in order."""
    for ref in refs:
        item: Union[Answer, Unread]
        try:
            item = answer(run_folder.locate(session.root, ref).latest())
        except (OffsiteError, OSError) as error:
            problem = as_error(error)
            item = Unread(unread=f"{problem.fact} {problem.evidence}".strip())
        session.send(item)


def _seconds(attempt: Attempt) -> float:
    started, end = attempt.progress().get("running_at"), attempt.end()
    if not started:
        return 0.0
    return max(0.0, ((end["at"] or started) if end else time.time()) - started)
