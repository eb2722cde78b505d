"""What a host streams about its runs."""

from typing import List

from offsite.shared.compat import Literal, TypedDict
from offsite.shared.schema import RunStatus

OutputFile = Literal["notes", "log"]


class OutputPosition(TypedDict):
    """An attempt, and an offset in each of its two files."""

    attempt: int
    notes: int
    log: int


class RunUpdate(TypedDict, total=False):
    """Statuses, or else a piece of one `stream` as the item's blob, and the `position` after it."""

    views: List[RunStatus]
    stream: OutputFile
    position: OutputPosition
