"""A sweep's trials in the order of their results."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import OffsiteError
from offsite.shared.metrics.answers import LastValue
from offsite.shared.metrics.halving import badness, group_of
from offsite.shared.metrics.readings import split_metric
from offsite.shared.schema import RunStatus

from .asking import ask_hosts
from .numbers import Figures, json_number, mean_of


class TrialResult(NamedTuple):
    status: RunStatus
    value: float | None = None  # its last reading
    not_finite: str | None = None  # nan, inf or -inf, where that is the last reading and `value` is None
    seconds: float | None = None

    @property
    def last(self) -> float | None:
        return float(self.not_finite) if self.not_finite else self.value

    @property
    def settings(self) -> dict[str, str]:
        return self.status.get("settings") or {}


class RankedGroup(NamedTuple):
    """Trials that differ only in the settings of `mean_over`. Without those, each trial is a group of its own."""

    trials: list[TrialResult]
    figures: Figures  # the `mean`, `std` and `n` of their last readings
    rank: int | None = None  # from 1; only if they have all succeeded with a finite reading


class Ranking(NamedTuple):
    metric: str | None  # without max: or min:
    groups: list[RankedGroup]
    mean_over: Sequence[str] = ()
    errors: Sequence[OffsiteError] = ()  # from hosts whose trials have no readings here
    read_as: Sequence[str] = ()  # longer names under which it was found, such as `val loss`
    judged_after: int | None = None  # so many reports, if the sweep stops trials early

    @property
    def trials(self) -> list[TrialResult]:
        return [each for group in self.groups for each in group.trials]

    def fields(self) -> dict[str, dict[str, object]]:
        """What --json adds to each trial's status, by its name."""
        return {
            each.status["name"]: {
                "rank": group.rank,
                "metric": self.metric,
                "value": each.value,
                "seconds": each.seconds,
                **self._means(group),
            }
            for group in self.groups
            for each in group.trials
        }

    def rows(self) -> list[list[object]]:
        """One for each trial, with a header, for a spreadsheet."""
        keys, metric = (
            list(dict.fromkeys(key for each in self.trials for key in each.settings)),
            self.metric or "metric",
        )
        means = [f"{metric}_{kind}" for kind in self._means(self.groups[0])]
        rows: list[list[object]] = [["rank", "trial", "label", "state", metric, *means, "seconds", *keys]]
        for group in self.groups:
            for each in group.trials:
                status, seconds = each.status, each.seconds and round(each.seconds, 1)
                own = [group.rank, status["name"], status.get("label"), status["state"], json_number(each.last)]
                rows.append([*own, *self._means(group).values(), seconds, *map(each.settings.get, keys)])
        return rows

    def _means(self, group: RankedGroup) -> dict[str, object]:
        return {kind: json_number(value) for kind, value in group.figures.items()} if self.mean_over else {}


def in_order(trials: Sequence[TrialResult], metric: str, mean_over: Sequence[str]) -> Ranking:
    """Lowest first, unless the metric begins with max:."""
    name, goal = split_metric(metric)

    def is_ranked(group: RankedGroup) -> bool:
        return all(each.value is not None and each.status["state"] == "succeeded" for each in group.trials)

    def order(group: RankedGroup) -> tuple[bool, float]:
        mean = group.figures["mean"]
        return not is_ranked(group), badness(mean, goal) if mean is not None and math.isfinite(mean) else math.inf

    members: dict[object, list[TrialResult]] = {}
    for number, each in enumerate(trials):
        members.setdefault(group_of(each.settings, mean_over) if mean_over else number, []).append(each)
    groups = [RankedGroup(own, mean_of([t.last for t in own if t.last is not None])) for own in members.values()]
    ranked = [g._replace(rank=rank) if is_ranked(g) else g for rank, g in enumerate(sorted(groups, key=order), 1)]
    return Ranking(name or None, ranked, mean_over)


def rank_trials(runs: Sequence[LocatedRun], metric: str | None) -> Ranking:
    """`metric` defaults to the sweep's own. If it has grown with another, that of its last trials counts for all."""
    answers, errors = ask_hosts(runs, lambda refs: requests.metrics.last(refs=refs, metric=metric), Reporter())
    own = [each["metric"] for each in answers if each and each["metric"]]
    if len(set(own)) > 1 or (own and any(each and not each["metric"] for each in answers)):
        return rank_trials(runs, own[-1])
    launched = [(run.status["launched_at"], each) for run, each in zip(runs, answers, strict=True) if each]
    newest = max(launched, key=lambda pair: pair[0])[1] if launched else None
    mean_over = newest["mean_over"] if newest and len(runs) > 1 else []
    ranking = in_order(list(map(_result_of, runs, answers)), metric or "".join(own[-1:]), mean_over)
    read = {each["read"] for each in answers if each and each["read"] and each["read"] != ranking.metric}
    return ranking._replace(errors=errors, read_as=sorted(read), judged_after=newest and newest["judged_after"])


def _result_of(run: LocatedRun, answer: LastValue | None) -> TrialResult:
    if not answer:
        return TrialResult(run.status)
    if answer["value"] is None or math.isfinite(answer["value"]):
        return TrialResult(run.status, answer["value"], None, answer["seconds"])
    return TrialResult(run.status, None, str(answer["value"]), answer["seconds"])
