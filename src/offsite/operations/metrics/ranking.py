"""A sweep's trials in the order of their results."""

from collections.abc import Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.parallel import in_parallel
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.shared.errors import OffsiteError
from offsite.shared.replies import MetricSeries


class TrialResult(NamedTuple):
    run: LocatedRun
    value: float | None = None  # the last reading in its log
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

    def read(group: list[LocatedRun]) -> list[MetricSeries]:
        request = requests.metrics.series(refs=[run.ref for run in group], metric=metric, points=1)
        return [item for item, _ in group[0].channel.stream(request)]

    def result_of(run: LocatedRun) -> TrialResult:
        if item := items.get(run.status["id"]):
            return TrialResult(run, item["values"][-1] if item["values"] else None, item["not_finite"], item["seconds"])
        return TrialResult(run)

    def is_ranked(each: TrialResult) -> bool:
        return each.value is not None and each.run.status["state"] == "succeeded"

    answers = in_parallel(read, by_endpoint(runs))
    items = {item["id"]: item for answer in answers if not isinstance(answer, OffsiteError) for item in answer}
    name = metric or next((item["metric"] for item in items.values() if item["metric"]), "")
    sign = -1 if name.lower().startswith("max:") else 1
    trials = list(map(result_of, runs))
    trials.sort(key=lambda each: (not is_ranked(each), each.value is None, sign * (each.value or 0)))
    ranked = [each._replace(rank=rank) if is_ranked(each) else each for rank, each in enumerate(trials, 1)]
    shown = name[4:] if name.lower().startswith(("max:", "min:")) else name
    return Ranking(shown or None, ranked, [answer for answer in answers if isinstance(answer, OffsiteError)])
