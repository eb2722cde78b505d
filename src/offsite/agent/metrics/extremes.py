"""How far a metric has ever got, for `wait --until`."""

import json
import math
import os
from typing import Any, Dict, List, Optional, Sequence

from offsite.shared import files
from offsite.shared.metrics.answers import Extremes, Readings, Sighting
from offsite.shared.metrics.in_logs import may_be_redrawn
from offsite.shared.metrics.readings import Reading, progress_from
from offsite.shared.metrics.run_metrics import readings_of
from offsite.shared.metrics.series import Series
from offsite.shared.metrics.sources import Source
from offsite.shared.records.run_folder import Attempt

from .cache import VERSION, CachedMetrics


class ExtremeSeries(Series):
    """A reading counts even if a later attempt repeats its step, so the answer does not depend on when one looks."""

    def __init__(self, name: str, since: int) -> None:
        super().__init__(name, 1)
        self.since = since  # the first attempt that counts
        self.kept: Dict[str, Sighting] = {}
        self.running_mean: Optional[Sighting] = None  # of an epoch that Keras is still drawing
        self.first: Optional[Sequence[Any]] = None

    def anew(self, replaced: Sequence[List[Any]] = ()) -> "ExtremeSeries":
        return ExtremeSeries(self.name, self.since)

    def sightings(self) -> Dict[str, Sighting]:
        kept = dict(self.kept)
        if self.running_mean and not may_be_redrawn(self.files[self.holders[-1]]["context"]):
            _keep(kept, self.running_mean)
        return kept

    def _add(self, reading: Reading, source: Source) -> None:
        if self.holders[-1:] != [source.path]:
            self.holders.append(source.path)
        if self.running_mean and not reading.is_redraw:
            _keep(self.kept, self.running_mean)
        if self.since > 1 and not source.is_log and self._starts_over(reading):
            self.kept = {}  # what an earlier launch had written to the same file
        attempt = int(os.path.basename(os.path.dirname(source.path))) if source.is_log else None
        sighting = Sighting(value=reading.value, step=reading.step, epoch=reading.epoch, attempt=attempt)
        is_running_mean = len(self.files[source.path]["context"].get("drawn_at") or ()) == 1
        self.running_mean = sighting if is_running_mean else None
        if not is_running_mean:
            _keep(self.kept, sighting)
        self.first, self.last = self.first or reading, reading

    def _starts_over(self, reading: Reading) -> bool:
        earlier = [progress_from(Reading(*each), reading) for each in (self.first, self.last) if each]
        return all(progress is not None and progress <= 0 for progress in earlier)


class RunExtremes(CachedMetrics):
    """`run --name` trains an ended run anew, so what came before the last such launch does not count."""

    def __init__(self, latest: Attempt) -> None:
        self._has_ended = latest.end() is not None  # before the files are listed, so that nothing follows them
        super().__init__(latest)
        start = Attempt(latest.run, latest.spec["first_attempt"])
        while start.number > 1 and (
            start.moved() or start.spec["resumed"] or start.number > start.spec["first_attempt"]
        ):
            start = Attempt(latest.run, start.number - 1)
        self._series = ExtremeSeries("", start.number)
        if start.number > 1:
            own = {Attempt(latest.run, number).log for number in range(start.number, latest.number + 1)}
            self.logs = [log for log in self.logs if log.path in own]
            self.files = [file for file in self.files if file.mtime / 1e9 > start.spec["created"]]

    def extremes(self, name: str, deadline: float) -> Extremes:
        summary = self.read_one(name, 0, deadline)["summary"]
        return {
            "name": summary["name"],
            "sightings": self._series.sightings(),
            "last": summary["last"],
            "is_complete": summary["is_complete"],
            "has_ended": self._has_ended,
        }

    def read_from(self, sources: List[Source], name: str, points: int, deadline: float) -> Readings:
        series = ExtremeSeries(name, self._series.since)
        subject = files.json_bytes([VERSION, name, sources is self.logs, series.since])
        stored = self._load(subject)
        vars(series).update(json.loads(stored[0].decode()) if stored else {})
        self._series = series.updated(sources, deadline)
        state = [files.json_bytes(vars(self._series))]
        if sources and state != stored:
            self._store(subject, state)
        return readings_of(self._series, 0)


def _keep(kept: Dict[str, Sighting], sighting: Sighting) -> None:
    value = sighting["value"]
    if math.isnan(value):
        kept.setdefault("nan", sighting)
        return
    if "lowest" not in kept or value < kept["lowest"]["value"]:
        kept["lowest"] = sighting
    if "highest" not in kept or value > kept["highest"]["value"]:
        kept["highest"] = sighting
