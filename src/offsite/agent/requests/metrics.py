"""A number that a job prints, such as its loss, read back from its logs."""

import contextlib
import math
import os
import re
import time
from typing import Iterator, List, Optional

from offsite.shared.errors import OffsiteError
from offsite.shared.logs.lines import COLOUR
from offsite.shared.records import run_folder
from offsite.shared.replies import MetricSeries
from offsite.shared.schema import RunRef

from .server import Session, request

SCAN_BYTES = 64 * 2**20  # of a longer log, only the end is read
_PIECE_BYTES = 2**20
_NUMBER = rb"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)\b)"


@request
def series(session: Session[MetricSeries], *, refs: List[RunRef], metric: Optional[str], points: int) -> None:
    """At most `points` readings of each run that is still there. `metric` defaults to the run's own."""
    for ref in refs:
        try:
            run = run_folder.locate(session.root, ref)
            name = metric or run.latest().spec["job"]["metric"]
        except OffsiteError:
            continue
        attempts = [run_folder.Attempt(run, number) for number in run.numbers()]
        readings = (value for attempt in attempts if name for value in read_metric(attempt.log, name))
        kept = thinned(readings, points)
        item: MetricSeries = {
            "id": ref["id"],
            "metric": name,
            "values": [value if math.isfinite(value) else None for value in kept],
            "not_finite": str(kept[-1]) if kept and not math.isfinite(kept[-1]) else None,
            "seconds": sum(map(_seconds, attempts)),
        }
        session.send(item)


def read_metric(log: str, metric: str) -> Iterator[float]:
    """Reads `loss=1`, `loss: 1`, `loss 1`, `'loss': '1'` and `loss=tensor(1.)`, but not `val_loss=1`."""
    name = re.escape(re.sub(r"^(?i:max|min):", "", metric).encode())
    # The name comes first, and what precedes it is checked after, so that the search skips ahead quickly.
    pattern = re.compile(name + rb"(?<![\w/.-]" + name + rb")[\"']?(?:[ \t]*[:=|][ \t]*|[ \t]+)")
    value = re.compile(rb"(?:[\"']|[\w.]{1,20}\()?" + _NUMBER)
    for piece in _whole_lines(log):
        text = COLOUR.sub(b"", piece)
        for label in pattern.finditer(text):
            number = value.match(text, label.end())
            if number:
                yield float(number.group(1))


def thinned(readings: Iterator[float], points: int) -> List[float]:
    kept: List[float] = []
    latest: List[float] = []
    stride = 1
    for count, reading in enumerate(readings):
        if latest and (count - 1) % stride == 0 and points > 1:
            kept += latest
            if len(kept) >= points:
                kept, stride = kept[::2], stride * 2
        latest = [reading]
    return kept[: points - 1] + latest


def _whole_lines(path: str) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
        size = os.fstat(log.fileno()).st_size
        if size > SCAN_BYTES:
            log.seek(size - SCAN_BYTES)
            log.readline(_PIECE_BYTES)
        rest = b""
        while log.tell() < size:
            piece = log.read(_PIECE_BYTES)
            if not piece:
                break
            text = rest[-_PIECE_BYTES:] + piece
            cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            yield text[:cut]
            rest = text[cut:]
        yield rest


def _seconds(attempt: run_folder.Attempt) -> float:
    started, end = attempt.progress().get("running_at"), attempt.end()
    if not started:
        return 0.0
    return max(0.0, ((end["at"] or started) if end else time.time()) - started)
