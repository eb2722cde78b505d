"""A sweep's trials in the order of their results."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import OffsiteError
from offsite.shared.metrics.readings import split_metric
from offsite.shared.replies import LastValue

from .asking import ask_hosts


class TrialResult(NamedTuple):
    run: LocatedRun
    value: float | None = None  # its last reading
    not_finite: str | None = None  # nan, inf or -inf, where that is the last reading and `value` is None
    seconds: float | None = None
    rank: int | None = None  # from 1; only a trial that succeeded with a reading has one

    @property
    def reading(self) -> str:
        return self.not_finite or ("" if self.value is None else f"{self.value:.8g}")

    @property
    def settings(self) -> dict[str, str]:
        return self.run.status.get("settings") or {}

    def fields(self, metric: str | None) -> dict[str, object]:
        """What --json adds to the trial's status."""
        return {"rank": self.rank, "metric": metric, "value": self.value, "seconds": self.seconds}


class Ranking(NamedTuple):
    metric: str | None  # without max: or min:
    trials: list[TrialResult]
    errors: list[OffsiteError]  # from hosts whose trials have no readings here


def rank_trials(runs: Sequence[LocatedRun], metric: str | None) -> Ranking:
    """Lowest first, unless the metric begins with max:. `metric` defaults to the sweep's own."""

    def result_of(run: LocatedRun, answer: LastValue | None) -> TrialResult:
        if not answer:
            return TrialResult(run)
        if answer["value"] is None or math.isfinite(answer["value"]):
            return TrialResult(run, answer["value"], None, answer["seconds"])
        return TrialResult(run, None, str(answer["value"]), answer["seconds"])

    def is_ranked(each: TrialResult) -> bool:
        return each.value is not None and each.run.status["state"] == "succeeded"

    answers, errors = ask_hosts(runs, lambda refs: requests.metrics.last(refs=refs, metric=metric), Reporter())
    name, goal = split_metric(metric or next((each["metric"] for each in answers if each and each["metric"]), ""))
    sign = -1 if goal == "max" else 1
    trials = list(map(result_of, runs, answers))
    trials.sort(key=lambda each: (not is_ranked(each), each.value is None, sign * (each.value or 0)))
    ranked = [each._replace(rank=rank) if is_ranked(each) else each for rank, each in enumerate(trials, 1)]
    return Ranking(name or None, ranked, errors)
