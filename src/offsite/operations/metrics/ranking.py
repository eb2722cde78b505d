"""A sweep's trials in the order of their results."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import OffsiteError
from offsite.shared.metrics.answers import LastValue
from offsite.shared.metrics.readings import split_metric
from offsite.shared.schema import RunStatus

from .asking import ask_hosts


class TrialResult(NamedTuple):
    status: RunStatus
    value: float | None = None  # its last reading
    not_finite: str | None = None  # nan, inf or -inf, where that is the last reading and `value` is None
    seconds: float | None = None
    rank: int | None = None  # from 1; only a trial that succeeded with a reading has one

    @property
    def reading(self) -> str:
        return self.not_finite or ("" if self.value is None else f"{self.value:.8g}")

    @property
    def settings(self) -> dict[str, str]:
        return self.status.get("settings") or {}

    def fields(self, metric: str | None) -> dict[str, object]:
        """What --json adds to the trial's status."""
        return {"rank": self.rank, "metric": metric, "value": self.value, "seconds": self.seconds}


class Ranking(NamedTuple):
    metric: str | None  # without max: or min:
    trials: list[TrialResult]
    errors: Sequence[OffsiteError] = ()  # from hosts whose trials have no readings here
    read_as: Sequence[str] = ()  # longer names under which it was found, such as `val loss`

    def rows(self) -> list[list[object]]:
        """With a header, for a spreadsheet."""
        keys = list(dict.fromkeys(key for each in self.trials for key in each.settings))
        rows: list[list[object]] = [["rank", "trial", "label", "state", self.metric or "metric", "seconds", *keys]]
        for each in self.trials:
            status, seconds = each.status, each.seconds and round(each.seconds, 1)
            own = [each.rank, status["name"], status.get("label"), status["state"], each.not_finite or each.value]
            rows.append([*own, seconds, *map(each.settings.get, keys)])
        return rows


def in_order(trials: Sequence[TrialResult], metric: str) -> Ranking:
    """Lowest first, unless the metric begins with max:."""

    def is_ranked(each: TrialResult) -> bool:
        return each.value is not None and each.status["state"] == "succeeded"

    name, goal = split_metric(metric)
    sign = -1 if goal == "max" else 1
    ordered = sorted(trials, key=lambda each: (not is_ranked(each), each.value is None, sign * (each.value or 0)))
    return Ranking(name or None, [t._replace(rank=rank) if is_ranked(t) else t for rank, t in enumerate(ordered, 1)])


def rank_trials(runs: Sequence[LocatedRun], metric: str | None) -> Ranking:
    """`metric` defaults to the sweep's own. If it has grown with another, that of its last trials counts for all."""
    answers, errors = ask_hosts(runs, lambda refs: requests.metrics.last(refs=refs, metric=metric), Reporter())
    own = [each["metric"] for each in answers if each and each["metric"]]
    if len(set(own)) > 1 or (own and any(each and not each["metric"] for each in answers)):
        return rank_trials(runs, own[-1])
    ranking = in_order(list(map(_result_of, runs, answers)), metric or "".join(own[-1:]))
    read = {each["read"] for each in answers if each and each["read"] and each["read"] != ranking.metric}
    return ranking._replace(errors=errors, read_as=sorted(read))


def _result_of(run: LocatedRun, answer: LastValue | None) -> TrialResult:
    if not answer:
        return TrialResult(run.status)
    if answer["value"] is None or math.isfinite(answer["value"]):
        return TrialResult(run.status, answer["value"], None, answer["seconds"])
    return TrialResult(run.status, None, str(answer["value"]), answer["seconds"])
