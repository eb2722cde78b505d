"""What a host tells of the GPU time that runs have taken, and may still take."""

from typing import List, Optional, Tuple

from .compat import TypedDict


class LiveUse(TypedDict):
    """Of the attempt that is live."""

    gpus: float  # on all its nodes together
    since: Optional[float]  # None while it is queued
    limit: Optional[float]  # in seconds from then
    further: int  # how many attempts may follow


class RunUse(TypedDict):
    id: str
    name: str
    attempt: int  # the latest
    spans: List[Tuple[float, float, float]]  # of each ended attempt that had GPUs: its start, its end, and how many
    live: Optional[LiveUse]


class UsageReply(TypedDict):
    at: float  # by the host's clock
    unreadable: List[str]  # the names of runs
