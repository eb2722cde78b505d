"""What is told of a run's metrics, by its host or from its pulled folder."""

from typing import Dict, List, Optional, Tuple

from offsite.shared.compat import TypedDict
from offsite.shared.schema import Command, Input


class LastValue(TypedDict):
    metric: Optional[str]
    value: Optional[float]  # here and below, a reading may be nan or inf
    seconds: float  # that its attempts ran
    read: Optional[str]  # the name under which it was found
    mean_over: List[str]
    judged_after: Optional[int]  # `early_stop_after`, if it has `early_stop`


class MetricNames(TypedDict):
    own_metric: Optional[str]
    names: List[str]  # the likeliest first


class Summary(TypedDict):
    count: int
    last: Optional[float]
    lowest: Optional[float]  # never nan
    highest: Optional[float]
    not_finite: int  # how many readings are
    files: int  # how many had readings
    is_complete: bool  # or else the time ran out before the end
    name: str  # that was read, which is `val loss` for `loss` if the log has only that
    longer_names: List[str]  # that end in the name which was asked for, and were left out
    is_mixed: bool  # its steps repeat or go back in a way that resuming does not explain


class Curve(TypedDict):
    axis: Optional[str]  # "step" or "epoch"
    points: List[Tuple[int, float, float]]  # a reading's number from 1, its place on the axis, and its value


class Sighting(TypedDict):
    value: float
    step: Optional[float]
    epoch: Optional[float]
    attempt: Optional[int]  # not known of a metrics file


class Extremes(TypedDict):
    name: str  # that was read
    sightings: Dict[str, Sighting]  # the "lowest", the "highest" and the first "nan", where there is one
    last: Optional[float]
    is_complete: bool
    has_ended: bool  # by its records


class Choices(TypedDict):
    """The parts of a spec in which runs may differ."""

    command: Command
    trial: Dict[str, str]
    vars: Dict[str, str]
    env: Dict[str, str]
    options: Dict[str, object]  # the job's keys that differ from their defaults
    commit: Optional[str]
    snapshot: Optional[str]  # unless the commit says it all
    inputs: Dict[str, Input]
    data: Dict[str, str]


class Readings(TypedDict):
    summary: Summary
    curve: Optional[Curve]


class RunAnswer(TypedDict):
    choices: Choices
    own_metric: Optional[str]
    unmatched: Optional[str]  # its `metrics_file`, if that matches nothing
    metrics: Dict[str, Readings]
