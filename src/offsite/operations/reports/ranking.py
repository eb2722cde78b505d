"""A sweep's trials in the order of their results."""

from collections.abc import Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.parallel import in_parallel
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.shared.errors import OffsiteError
from offsite.shared.wire import Json


class Standing(NamedTuple):
    found: LocatedRun
    rank: int | None  # from 1; only a trial that succeeded with a reading has one
    value: float | None  # the last reading in its log
    seconds: float | None
    not_finite: str | None  # nan, inf or -inf, where that is the last reading and `value` is None


class Ranking(NamedTuple):
    metric: str | None  # without max: or min:
    standings: list[Standing]
    errors: list[OffsiteError]  # from hosts whose trials have no readings here


def rank_trials(runs: Sequence[LocatedRun], metric: str | None = None) -> Ranking:
    """Lowest first, unless the metric begins with max:. `metric` defaults to the sweep's own."""

    def read(group: list[LocatedRun]) -> list[Json]:
        refs = [found.ref for found in group]
        return [
            item for item, _ in group[0].channel.stream(requests.metrics.series(refs=refs, metric=metric, points=1))
        ]

    answers = in_parallel(read, by_endpoint(runs))
    items = {item["id"]: item for answer in answers if not isinstance(answer, OffsiteError) for item in answer}
    name = metric or next((item["metric"] for item in items.values() if item["metric"]), "")
    sign = -1 if name.lower().startswith("max:") else 1
    standings = []
    for found in runs:
        item = items.get(found.status["id"], {})
        value = (item.get("values") or [None])[-1]
        standings.append(Standing(found, None, value, item.get("seconds"), item.get("not_finite")))

    def is_ranked(each: Standing) -> bool:
        return each.value is not None and each.found.status["state"] == "succeeded"

    standings.sort(key=lambda each: (not is_ranked(each), each.value is None, sign * (each.value or 0)))
    ranked = [each._replace(rank=rank) if is_ranked(each) else each for rank, each in enumerate(standings, 1)]
    shown = name[4:] if name.lower().startswith(("max:", "min:")) else name
    return Ranking(shown or None, ranked, [answer for answer in answers if isinstance(answer, OffsiteError)])
