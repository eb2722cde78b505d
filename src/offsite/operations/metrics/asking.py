"""Asks about the metrics of many runs: each host once, and pulled folders here."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from offsite.channel.parallel import in_parallel
from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.replies import Unread
from offsite.shared.schema import RunRef
from offsite.shared.wire import Request

if TYPE_CHECKING:
    from offsite.operations.runs.pulled import PulledRun
    from offsite.shared.metrics.run_metrics import RunMetrics

Answer = TypeVar("Answer")
Question = Callable[[list[RunRef]], Request[None, Answer | Unread]]
NOTE_SECONDS = 5.0


def ask_hosts(
    runs: Sequence[LocatedRun], question: Question[Answer], reporter: Reporter
) -> tuple[list[Answer | None], list[OffsiteError]]:
    """Each run's answer, and why any has none."""
    answers: dict[int, Answer] = {}
    errors: list[OffsiteError] = []

    def ask(group: list[LocatedRun]) -> None:
        host, note_at = group[0].endpoint.host, time.monotonic() + NOTE_SECONDS
        if group[0].status.get("_cached"):  # it has just failed to answer, and is not waited for twice
            raise UnreachableError(f"{host} does not answer.")
        for done, (item, _) in enumerate(group[0].channel.stream(question([run.ref for run in group]))):
            if why := cast(Unread, item).get("unread"):
                errors.append(OffsiteError(f"The metrics of {group[done].name} cannot be read. {why}", code="unread"))
            else:
                answers[id(group[done])] = cast(Answer, item)
            if time.monotonic() > note_at and done + 1 < len(group):
                reporter.note(f"{host} has read {done + 1:,} of {len(group):,} runs.")
                note_at = time.monotonic() + NOTE_SECONDS

    errors += [error for error in in_parallel(ask, by_endpoint(runs)) if error]
    return [answers.get(id(run)) for run in runs], errors


def ask_any(
    runs: Sequence["LocatedRun | PulledRun"],
    question: Question[Answer],
    here: Callable[["RunMetrics"], Answer],
    reporter: Reporter,
) -> tuple[list[Answer | None], list[OffsiteError]]:
    """`here` answers the same question for a pulled folder."""
    answers, errors = ask_hosts([run for run in runs if isinstance(run, LocatedRun)], question, reporter)
    from_hosts = iter(answers)
    return [next(from_hosts) if isinstance(run, LocatedRun) else here(_metrics_in(run)) for run in runs], errors


def _metrics_in(run: "PulledRun") -> "RunMetrics":
    from offsite.shared.metrics.run_metrics import RunMetrics
    from offsite.shared.metrics.sources import existing, metrics_files

    spec, status = run.spec(), run.status
    files = metrics_files(spec, status["state"] == "succeeded", str(run.folder))
    return RunMetrics(spec, status["attempt"], files, existing(map(str, run.logs()), True, status["ended"]))
