"""What a host says of how a run was made, for a pulled folder and for `diff`."""

from typing import Dict, List, Optional, Tuple

from .compat import TypedDict
from .schema import EnvironmentFacts, Spec, State


class Packages(TypedDict):
    """The file `packages` of an attempt."""

    python: str  # whose they are
    versions: Dict[str, str]  # Python's own is among them
    guessed: bool  # whether the command may have used another Python


class AttemptHistory(TypedDict):
    attempt: int
    state: Optional[State]  # once it has ended
    host: str
    started_at: Optional[float]
    ended_at: Optional[float]
    command: Optional[List[str]]  # as it was started, if that was recorded
    snapshot: Optional[str]
    log: Optional[Tuple[int, int]]  # its size, and its time in nanoseconds


class RunHistory(TypedDict):
    spec: Spec  # of the latest attempt
    earlier: List[Spec]  # of each launch before it, whose secrets the logs and commands may hold
    attempts: List[AttemptHistory]
    environment: Optional[EnvironmentFacts]
    packages: Optional[Packages]


def log_name(attempt: int) -> str:
    return f"attempt-{attempt:d}.log"
