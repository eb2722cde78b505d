"""What a metric's name says, what one reading of it is, and what every reader of readings does."""

import re
from typing import Any, Dict, Iterator, NamedTuple, Optional, Tuple

Context = Dict[str, Any]


class Reading(NamedTuple):
    epoch: Optional[float]
    step: Optional[float]
    value: float
    is_redraw: bool = False  # it takes the place of the reading before it
    is_placed: bool = True  # its own line has its step or epoch


class Reader:
    """Finds one metric in a file that grows. `context` is all that it remembers between pieces, and can be JSON."""

    def __init__(self, name: str, context: Context) -> None:
        self.name = name
        self.context = context

    def read(self, piece: bytes) -> Iterator[Reading]:
        """`piece` holds whole lines."""
        raise NotImplementedError

    def is_whole(self, rest: bytes) -> bool:
        """Whether a last line that lacks its end is sure to be complete."""
        raise NotImplementedError


def split_metric(metric: str) -> Tuple[str, Optional[str]]:
    """Its name, and the "max" or "min" that came before a colon."""
    match = re.match(r"(?i)(max|min):", metric)
    return (metric[4:], match.group(1).lower()) if match else (metric, None)


def progress_from(earlier: Reading, later: Reading) -> Optional[float]:
    """Above 0 if `later` is further on in the training. None if they have no measure in common."""
    epochs = None if earlier.epoch is None or later.epoch is None else later.epoch - earlier.epoch
    return epochs if epochs or earlier.step is None or later.step is None else later.step - earlier.step


def starts_over(earlier: Reading, later: Reading) -> bool:
    """As a count of steps does in each epoch. A rank that prints a little behind the others does not."""
    if earlier.epoch is not None and later.epoch is not None and earlier.epoch != later.epoch:
        return 2 * later.epoch < earlier.epoch
    return earlier.step is not None and later.step is not None and 2 * later.step < earlier.step
