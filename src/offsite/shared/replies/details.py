"""What `show` and `top` read of a run, beyond its status."""

from typing import List, Optional

from offsite.shared.compat import TypedDict
from offsite.shared.schema import End, EnvironmentFacts, Spec, State


class EarlierAttempt(TypedDict):
    attempt: int
    state: State
    reason: str
    exit_code: Optional[int]


class AttemptFacts(TypedDict):
    spec: Spec
    end: Optional[End]
    notes: str
    environment: Optional[EnvironmentFacts]
    samples: List[List[int]]  # of its GPUs: the time, percent busy and MiB
    earlier: List[EarlierAttempt]
    log_file: str
    free_bytes: Optional[int]  # in its output folder
    python3: Optional[str]  # the host's


class MetricSeries(TypedDict):
    id: Optional[str]
    metric: Optional[str]
    values: List[Optional[float]]  # evenly spaced over all attempts, and ending with the latest. None is not finite.
    not_finite: Optional[str]  # nan, inf or -inf, if that is the latest
    seconds: float  # that its attempts ran
