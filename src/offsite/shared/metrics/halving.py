"""The rule of successive halving, and which trials it takes as one."""

import math
from typing import Collection, Iterable, Iterator, Mapping, Optional, Tuple

Group = Tuple[Tuple[str, str], ...]


def rungs(after: int, factor: float) -> Iterator[int]:
    """The numbers of the reports at which trials are compared. They never end."""
    rung, exact = 0, float(after)
    while True:
        rung = max(rung + 1, round(exact))
        yield rung
        exact = min(exact * factor, 1e18)


def badness(value: float, goal: Optional[str]) -> float:
    """Lower is better, and a value that has diverged is infinite."""
    return math.inf if math.isnan(value) else -value if goal == "max" else value


def place_of(own: float, others: Iterable[float], goal: Optional[str]) -> int:
    """From 1. Equal values share the better place."""
    return 1 + sum(badness(value, goal) < badness(own, goal) for value in others)


def places_that_go_on(entrants: int, factor: float, rungs_reached: int) -> int:
    """A share of all who have reached the first rung. At a later one, some are there only because they came early."""
    return max(1, math.ceil(entrants / factor**rungs_reached))


def group_of(settings: Optional[Mapping[str, str]], mean_over: Collection[str]) -> Group:
    """Equal for trials that differ only in the settings of `mean_over`."""
    return tuple(sorted(pair for pair in (settings or {}).items() if pair[0] not in mean_over))
