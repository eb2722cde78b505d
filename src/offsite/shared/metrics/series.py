"""One metric over all of a run's attempts, in memory that does not grow with their logs."""

import math
import time
import zlib
from typing import IO, Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, TypeVar, cast

from offsite.shared.metrics.answers import Curve

from .answers import Summary
from .in_files import FileReader
from .in_logs import LogReader, longer_names, next_log
from .readings import Context, Reader, Reading, progress_from, starts_over
from .sources import Source

MOST_POINTS = 600
PIECE_BYTES = 2**20
_CHECKED_BYTES = 2**12
AnySeries = TypeVar("AnySeries", bound="Series")


class Point(NamedTuple):
    number: int  # among the readings that count, from 1
    epoch: Optional[float]
    step: Optional[float]
    value: float


class Series:
    """A resumed attempt replaces the readings from its first step on. They are long counted by the time that this
    step is seen, so the files are then read once more, with those `replaced` left out.

    Its attributes are plain data, so that a host can store it and later read on from where it stopped.
    """

    def __init__(self, name: str, attempts: int, replaced: Sequence[List[Any]] = ()) -> None:
        self.name, self.attempts = name, attempts
        self.replaced = list(replaced)  # each is how many readings came before a step back, and its epoch and step
        self.files: Dict[str, Dict[str, Any]] = {}  # how far each has been read
        self.holders: List[str] = []  # the files that had readings, as they were met
        self.seen = 0
        self.last: Optional[Sequence[Any]] = None  # not yet counted, since it may be redrawn
        self.back_between: List[List[Any]] = []  # steps back from one file to the next
        self.back_within: List[List[Any]] = []  # and within a metrics file, to which attempts may append
        self.log_starts_over = self.log_is_mixed = self.has_moved = False
        self.repeated: Optional[List[Any]] = None  # the first epoch and step at which a log had two readings
        self.count = self.not_finite = 0
        self.notable: Dict[str, Sequence[Any]] = {}  # the lowest, the highest and the first that is not finite
        self.points: List[Sequence[Any]] = []
        self.stride = 1
        self.is_complete = False

    def anew(self, replaced: Sequence[List[Any]] = ()) -> "Series":
        """One like it that has read nothing."""
        return Series(self.name, self.attempts, replaced)

    def updated(self: AnySeries, sources: Sequence[Source], deadline: float = math.inf) -> AnySeries:
        """With what has been written since, or as much of it as can be read until the `deadline`."""
        series = self if self._can_continue(sources) else self.anew()
        for _ in range(3):
            series._read(sources, deadline)
            in_order = [source.path for source in sources if source.path in series.holders]
            if not series.is_complete or (series.holders == in_order and series.replaced == series._steps_back()):
                break
            series = self.anew(series._steps_back())
        return cast(AnySeries, series)

    def summary(self) -> Summary:
        whole = self._with_last()
        extremes = [whole.notable[kind][3] if kind in whole.notable else None for kind in ("lowest", "highest")]
        return {
            "name": self.name,
            "longer_names": longer_names(each["context"] for each in self.files.values()),
            "is_mixed": self.log_is_mixed or len(self.back_within) >= self.attempts,
            "count": whole.count,
            "last": self.last[2] if self.last else None,
            "lowest": extremes[0],
            "highest": extremes[1],
            "not_finite": whole.not_finite,
            "files": len(self.holders),
            "is_complete": self.is_complete,
        }

    def curve(self, most: int) -> Curve:
        """About `most` evenly spaced readings, and always the notable ones and the last."""
        whole = self._with_last()
        last = [(whole.count, *self.last[:3])] if self.last else []
        chosen = whole.points[:: math.ceil(len(whole.points) / most) or 1] + list(whole.notable.values()) + last
        return _on_an_axis(sorted({each[0]: Point(*each) for each in chosen}.values()))

    def _with_last(self) -> "Series":
        whole = Series(self.name, self.attempts)
        vars(whole).update(vars(self), points=list(self.points), notable=dict(self.notable))
        if self.last:
            whole._count(Reading(*self.last))
        return whole

    def _steps_back(self) -> List[List[Any]]:
        """Those that resuming explains. A count that starts over in each epoch says nothing of what was repeated."""
        within = self.back_within if len(self.back_within) < self.attempts else []
        return [] if self.log_starts_over else sorted(self.back_between + within, key=lambda each: each[0])

    def _can_continue(self, sources: Sequence[Source]) -> bool:
        """Not if a file has been written anew, as Lightning's is when it gets another column."""
        now = {source.path: source for source in sources}
        for path, before in self.files.items():
            source = now.get(path)
            if not source or source.size < before["size"]:
                return False
            if source.size == before["size"] and source.mtime != before["mtime"]:
                return False
            if source.size > before["size"]:
                with open(path, "rb") as file:
                    if _checksum(file, before["offset"]) != before["checksum"]:
                        return False
        return True

    def _read(self, sources: Sequence[Source], deadline: float) -> None:
        context: Context = {}
        for source in sources:
            fresh = {"offset": 0, "checksum": 0, "context": next_log(context)}
            progress = self.files.setdefault(source.path, fresh)
            progress.update(size=source.size, mtime=source.mtime)
            context = progress["context"]
            reader = reader_for(source, self.name, context)
            with open(source.path, "rb") as file:
                self.is_complete = True
                for piece in pieces(file, source, reader, progress["offset"]):
                    for reading in reader.read(piece):
                        self._add(reading, source)
                    progress["offset"] += len(piece)
                    if time.monotonic() > deadline:
                        self.is_complete = False
                        break
                progress["checksum"] = _checksum(file, progress["offset"])
            if not self.is_complete:
                return
        self.is_complete = True

    def _add(self, reading: Reading, source: Source) -> None:
        is_new_file = not self.holders or self.holders[-1] != source.path
        if is_new_file:
            self.holders.append(source.path)
        if self.last and not reading.is_redraw:
            last = Reading(*self.last)
            progress = progress_from(last, reading)
            self.has_moved = self.has_moved or bool(progress)
            # An `epoch=100` that never changes, in a line of its own, is one of the settings that a program prints.
            if progress is not None and progress <= 0 and (self.has_moved or reading.is_placed):
                step_back = [self.seen, reading.epoch, reading.step]
                if is_new_file:
                    self.back_between.append(step_back)
                elif source.is_log:
                    self.log_starts_over = self.log_starts_over or starts_over(last, reading)
                    if reading.is_placed and (progress or reading.step is not None):
                        # One step may come twice, in a closing line.
                        self.repeated = self.repeated or step_back[1:]
                        self.log_is_mixed = self.log_is_mixed or progress < 0 or self.repeated != step_back[1:]
                elif (progress or reading.step is not None) and len(self.back_within) < self.attempts:
                    self.back_within.append(step_back)
            if not self.replaced or not self._is_replaced(last):
                self._count(last)
        self.seen += not reading.is_redraw
        self.last = reading

    def _is_replaced(self, reading: Reading) -> bool:
        later = (Reading(epoch, step, 0) for seen, epoch, step in self.replaced if seen >= self.seen)
        progress = (progress_from(reading, first) for first in later)
        return any(each is not None and each <= 0 for each in progress)

    def _count(self, reading: Reading) -> None:
        point, notable = (self.count + 1, *reading[:3]), self.notable
        if not math.isfinite(reading.value):
            self.not_finite += 1
            notable.setdefault("not_finite", point)
        if not math.isnan(reading.value):
            if "lowest" not in notable or reading.value < notable["lowest"][3]:
                notable["lowest"] = point
            if "highest" not in notable or reading.value > notable["highest"][3]:
                notable["highest"] = point
        if self.count % self.stride == 0:
            self.points.append(point)
            if len(self.points) > MOST_POINTS:
                self.points, self.stride = self.points[::2], self.stride * 2
        self.count += 1


def reader_for(source: Source, name: str, context: Context) -> Reader:
    return (LogReader if source.is_log else FileReader)(name, context)


def pieces(file: IO[bytes], source: Source, reader: Reader, offset: int) -> Iterator[bytes]:
    """All from `offset` on, cut between lines, and without a last line that may be half written."""
    file.seek(offset)
    rest = b""
    for start in range(offset, source.size, PIECE_BYTES):
        text = rest + file.read(min(PIECE_BYTES, source.size - start))
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 or (len(text) if len(text) > PIECE_BYTES else 0)
        yield text[:cut]
        rest = text[cut:]
    if rest and (source.is_finished or reader.is_whole(rest)):
        yield rest


def _checksum(file: IO[bytes], end: int) -> int:
    """Of the beginning, and of what comes just before `end`."""
    checksum = 0
    for start in (0, max(0, end - _CHECKED_BYTES)):
        file.seek(start)
        checksum = zlib.crc32(file.read(min(end, _CHECKED_BYTES)), checksum)
    return checksum


def _on_an_axis(points: List[Point]) -> Curve:
    """By steps if they run through the whole training, else by epochs, else by the readings' numbers alone."""
    stepped = [point for point in points if point.step is not None]
    per_epoch = any(a.epoch != b.epoch and (b.step or 0) <= (a.step or 0) for a, b in zip(stepped, stepped[1:]))
    longest = max([point.step or 0 for point in stepped], default=0)
    first_epoch = min([point.epoch for point in points if point.epoch is not None], default=0)

    def in_epochs(point: Point) -> Optional[float]:
        if point.epoch is None or point.step is None or not longest:
            return point.epoch
        return point.epoch - min(first_epoch, 1) + point.step / longest

    axes = {"step": [None if per_epoch else point.step for point in points], "epoch": list(map(in_epochs, points))}
    for axis, places in axes.items():
        known = [place for place in places if place is not None]
        is_onward = all(2 * later >= earlier for earlier, later in zip(known, known[1:]))
        if known and is_onward and 2 * len(known) >= len(points) and 10 * len(set(known)) > len(points):
            if len(set(known)) == 1 and len(points) > 1:
                continue
            place, placed = known[0], []
            for point, own in zip(points, places):
                place = place if own is None else own
                placed.append((point.number, place, point.value))
            return {"axis": axis, "points": placed}
    return {"axis": None, "points": [(point.number, point.number, point.value) for point in points]}
