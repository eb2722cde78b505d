"""What is told of a run's metrics, by its host or from its pulled folder."""

from typing import Dict, List, Optional

from offsite.shared.compat import TypedDict
from offsite.shared.replies import Choices, Curve, MetricSummary


class Summary(MetricSummary):
    name: str  # that was read, which is `val loss` for `loss` if the log has only that
    longer_names: List[str]  # that end in the name which was asked for, and were left out
    is_mixed: bool  # its steps repeat or go back in a way that resuming does not explain


class Readings(TypedDict):
    summary: Summary
    curve: Optional[Curve]


class RunAnswer(TypedDict):
    choices: Choices
    own_metric: Optional[str]
    unmatched: Optional[str]  # its `metrics_file`, if that matches nothing
    metrics: Dict[str, Readings]
