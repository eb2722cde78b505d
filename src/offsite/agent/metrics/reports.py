"""A trial's readings as early stopping needs them: how many there are, and the values at the rungs."""

import math
import os
from typing import Any, Dict, List, Optional, Sequence, Tuple

from offsite.shared.metrics.answers import Readings
from offsite.shared.metrics.halving import badness, rungs
from offsite.shared.metrics.in_logs import may_be_redrawn
from offsite.shared.metrics.readings import Reading, progress_from, split_metric
from offsite.shared.metrics.run_metrics import RunMetrics, readings_of
from offsite.shared.metrics.series import Series
from offsite.shared.metrics.sources import Source
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import JobKeys

from .sources import files_of, logs_of


class RungSeries(Series):
    def __init__(
        self, name: str, attempt: Attempt, job: JobKeys, is_log: bool, replaced: Sequence[List[Any]] = ()
    ) -> None:
        super().__init__(name, attempt.number, replaced)
        self._attempt, self._job, self.is_log = attempt, job, is_log
        self.goal = split_metric(job["metric"] or "")[1]
        self.seen_before = 0  # the readings that a metrics file had when this attempt began
        self._start_counting()

    def anew(self, replaced: Sequence[List[Any]] = ()) -> "RungSeries":
        return RungSeries(self.name, self._attempt, self._job, self.is_log, replaced)

    @property
    def reports(self) -> int:
        return self.count + bool(self.last)

    @property
    def position(self) -> object:
        """Changes with each reading."""
        return self.name, self.is_log, self.seen, repr(self.last)

    def at_rungs(self, has_ended: bool) -> Dict[int, float]:
        """Without a running mean that a progress bar is still drawing."""
        if not self.last or self.reports != self._next_rung:
            return self._at_rungs
        is_settled = has_ended or not may_be_redrawn(self.files[self.holders[-1]]["context"])
        return {**self._at_rungs, self._next_rung: self.last[2]} if is_settled else self._at_rungs

    def diverged(self) -> Optional[Tuple[int, str]]:
        """The number and the value of the latest report that is NaN, or infinite in the bad direction."""
        if self.last and badness(self.last[2], self.goal) == math.inf:
            return self.reports, repr(self.last[2])
        return self._diverged

    def _start_counting(self) -> None:
        self.count, self.last = 0, None
        self._first: Optional[Reading] = None
        self._rungs = rungs(self._job["early_stop_after"], self._job["early_stop_factor"])
        self._next_rung = next(self._rungs)
        self._at_rungs: Dict[int, float] = {}
        self._diverged: Optional[Tuple[int, str]] = None

    def _add(self, reading: Reading, source: Source) -> None:
        is_next_attempt = self.holders[-1:] != [source.path] if source.is_log else self.seen == self.seen_before
        if is_next_attempt and self._may_be_a_first(reading):
            number = int(os.path.basename(os.path.dirname(source.path))) if source.is_log else self._attempt.number
            if not _carries_on(Attempt(self._attempt.run, number)):
                self._start_counting()
        self._first = self._first or reading
        super()._add(reading, source)

    def _may_be_a_first(self, reading: Reading) -> bool:
        """Unless a step or an epoch shows that the attempt has begun further on."""
        if not self.last or not self._first:
            return False
        progress = progress_from(self._first, reading)
        return progress_from(Reading(*self.last), reading) is None or (progress is not None and progress <= 0)

    def _count(self, reading: Reading) -> None:
        super()._count(reading)
        if badness(reading.value, self.goal) == math.inf:
            self._diverged = self.count, repr(reading.value)
        if self.count == self._next_rung:
            self._at_rungs[self.count], self._next_rung = reading.value, next(self._rungs)


class Reports(RunMetrics):
    """Reads on from where it stopped. `job` has the metric and the rungs, and need not be the attempt's own."""

    def __init__(self, attempt: Attempt, job: JobKeys) -> None:
        super().__init__(attempt.spec, attempt.number, [], [])
        self._attempt, self._job = attempt, job
        self._name = split_metric(job["metric"] or "")[0]
        self._read: Dict[Tuple[str, bool], RungSeries] = {}
        self.series = RungSeries(self._name, attempt, job, True)  # the one that a ranking would take

    def read_on(self, has_ended: bool, deadline: float) -> bool:
        """False if there is more to read than the time allowed."""
        self.files, self.logs = files_of(self._attempt), logs_of(self._attempt, has_ended)
        return self.read_one(self._name, 0, deadline)["summary"]["is_complete"]

    def read_from(self, sources: List[Source], name: str, points: int, deadline: float) -> Readings:
        key = name, sources is self.logs
        before = self._read.get(key) or RungSeries(name, self._attempt, self._job, key[1])
        self.series = self._read[key] = before.updated(sources, deadline)
        return readings_of(self.series, points)


def _carries_on(attempt: Attempt) -> bool:
    """Whether it is meant to begin where the one before it ended."""
    job, given = attempt.spec["job"], attempt.given()
    if job["checkpoint"]:
        return not given or bool(given["meeting"]["checkpoint"])
    return bool(job["resume_args"]) or attempt.number > attempt.spec["first_attempt"]
