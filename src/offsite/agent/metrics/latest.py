"""The last reading of a metric, found without reading the whole of a log."""

import contextlib
import math
from typing import Optional, Tuple

from offsite.shared.metrics.in_logs import LogReader
from offsite.shared.metrics.readings import split_metric
from offsite.shared.metrics.series import pieces
from offsite.shared.metrics.sources import Source
from offsite.shared.records.run_folder import Attempt, RunFolder

from .cache import CachedMetrics

# So much of a log's end is read, until one has a reading.
WINDOWS = (2**12, 2**16, 2**20, 2**23, 2**26)


def last_reading(run: RunFolder) -> Optional[Tuple[str, float]]:
    """Of the run's own metric: its name, without max: or min:, and its value, which may be nan or inf."""
    latest = run.latest()
    name, _ = split_metric(latest.spec["job"]["metric"] or "")
    with contextlib.suppress(OSError):
        value = last_value(latest, name) if name else None
        return None if value is None else (name, value)
    return None


def last_value(latest: Attempt, name: str) -> Optional[float]:
    run = CachedMetrics(latest)
    value = run.read_from(run.files, name, 0, math.inf)["summary"]["last"]
    for log in reversed(run.logs):
        value = _last_in(log, name) if value is None else value
    return value


def _last_in(log: Source, name: str) -> Optional[float]:
    with open(log.path, "rb") as file:
        for window in WINDOWS:
            start, reader, value = max(0, log.size - window), LogReader(name, {}), None
            if start:  # its first line is cut, and val_loss must not pass for loss
                file.seek(start)
                start += len(next(iter(file.read(WINDOWS[0]).splitlines(keepends=True)), b""))
            for piece in pieces(file, log, reader, start):
                for reading in reader.read(piece) if name.encode("utf-8", "replace") in piece else ():
                    value = reading.value
            if value is not None or window >= log.size:
                break
    return value
