"""What `wait --until` waits for, as in val_loss<0.5."""

import math
import operator
import re
from typing import NamedTuple

from offsite.shared.errors import UsageError
from offsite.shared.metrics.answers import Extremes, Sighting
from offsite.shared.metrics.readings import split_metric

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SPELLINGS = {"\u2264": "<=", "=<": "<=", "\u2265": ">=", "=>": ">=", "==": "="}
_EXAMPLES = "Write it in quotes, as in 'val_loss<0.5', 'accuracy>=0.9' or 'loss=nan'."
LONGEST = 200


class Condition(NamedTuple):
    metric: str
    sign: str  # "=" only with NaN
    bound: float
    text: str

    def nearest(self, extremes: Extremes) -> Sighting | None:
        """The reading that meets it, if any does."""
        return extremes["sightings"].get({"<": "lowest", ">": "highest", "=": "nan"}[self.sign[0]])

    def is_met_by(self, value: float) -> bool:
        return math.isnan(value) if self.sign == "=" else _COMPARISONS[self.sign](value, self.bound)


def parse_condition(text: str) -> Condition:
    def refused(why: str, hint: str = _EXAMPLES) -> UsageError:
        return UsageError(f"The condition {text[:LONGEST]!r} {why}.", "", hint, "bad_condition")

    if len(text) > LONGEST:
        raise refused(f"is longer than {LONGEST} characters")
    # Windows' cmd passes single quotes on, and a document has curly ones and a minus sign.
    bare = text.strip().strip("'\"\u2018\u2019\u201c\u201d").replace("\u2212", "-")
    parts = [part.strip() for part in re.split(r"([<>=!\u2264\u2265]+)", bare)]
    if len(parts) != 3:
        raise refused("has no comparison" if len(parts) == 1 else "has more than one comparison")
    metric, sign = split_metric(parts[0])[0].strip(), _SPELLINGS.get(parts[1], parts[1])
    if not metric or _number(metric) is not None:
        raise refused("does not begin with a metric's name")
    bound = _number(parts[2])
    if bound is None:
        raise refused("does not end with a number", "Write the number as in 0.5 or 1e-3, with no unit or %.")
    if sign not in (("=",) if math.isnan(bound) else _COMPARISONS):
        raise refused("cannot be waited for", "Compare a number with <, <=, > or >=, and nan with =.")
    return Condition(metric, sign, bound, f"{metric}{sign}{parts[2]}")


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
