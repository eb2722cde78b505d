"""The last reading of a metric, found without reading the whole of a log."""

import math
from typing import List, Optional, Tuple

from offsite.shared.metrics.in_logs import LogReader, longer_names
from offsite.shared.metrics.readings import Context, split_metric
from offsite.shared.metrics.series import pieces
from offsite.shared.metrics.sources import Source
from offsite.shared.records.run_folder import Attempt

from .cache import CachedMetrics

# So much of a log's end is read, until one has a reading.
WINDOWS = (2**12, 2**16, 2**20, 2**23, 2**26)
ENOUGH_WITH_LONGER_NAMES = 2**20  # if so much has only `train loss`, the search for `loss` ends


def last_reading(latest: Attempt, metric: str) -> Optional[Tuple[str, float]]:
    """The name that was read, as `RunMetrics` chooses it, and its value, which may be nan or inf."""
    run, (name, _) = CachedMetrics(latest), split_metric(metric)
    value = run.read_from(run.files, name, 0, math.inf)["summary"]["last"]
    return _last_in(run.logs, name) if value is None else (name, value)


def _last_in(logs: List[Source], name: str) -> Optional[Tuple[str, float]]:
    context: Context = {}
    for log in reversed(logs):
        for window in WINDOWS:
            value = _last_from(log, max(0, log.size - window), LogReader(name, context))
            if value is not None:
                return name, value
            if window >= log.size or (window >= ENOUGH_WITH_LONGER_NAMES and longer_names([context])):
                break
    longer = longer_names([context])
    return _last_in(logs, longer[0]) if longer else None


def _last_from(log: Source, start: int, reader: LogReader) -> Optional[float]:
    value, word = None, reader.name.encode("utf-8", "replace").rpartition(b" ")[2]
    with open(log.path, "rb") as file:
        if start:  # its first line is cut, and val_loss must not pass for loss
            file.seek(start)
            start += len(next(iter(file.read(WINDOWS[0]).splitlines(keepends=True)), b""))
        for piece in pieces(file, log, reader, start):
            for reading in reader.read(piece) if word in piece else ():
                value = reading.value
    return value
