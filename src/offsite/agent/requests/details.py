"""What `show` and `top` read of a run beyond its status, such as the loss that it prints."""

import contextlib
import math
import os
import re
import time
from typing import Iterator, List, Optional

from offsite.shared import files
from offsite.shared.errors import OffsiteError
from offsite.shared.logs.lines import COLOUR, read_end
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import AttemptFacts, EarlierAttempt, MetricSeries
from offsite.shared.schema import RunRef
from offsite.shared.tools import find_tool

from .server import Session, request

NOTES_BYTES = 2**13
SAMPLES_BYTES = 2**16  # about a day of readings
SCAN_BYTES = 64 * 2**20  # of a longer log, only the end is read
_PIECE_BYTES = 2**20
_NUMBER = rb"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)\b)"


@request
def read(session: Session[AttemptFacts], *, ref: RunRef, log_bytes: int) -> None:
    """Streams one item, whose blob is the last `log_bytes` of the log."""
    run = run_folder.locate(session.root, ref)
    attempt = run.latest()
    earlier = [Attempt(run, number) for number in run.numbers() if number < attempt.number]
    # Between attempts, the log is that of the one that has just ended.
    log = (attempt if attempt.started() or not earlier else earlier[-1]).log
    facts: AttemptFacts = {
        "spec": attempt.spec,
        "end": attempt.end(),
        "notes": read_end(attempt.notes, NOTES_BYTES).decode("utf-8", "replace"),
        "environment": attempt.progress().get("environment"),
        "samples": _samples(attempt),
        "earlier": [
            EarlierAttempt(attempt=each.number, state=end["state"], reason=end["reason"], exit_code=end["exit_code"])
            for each, end in zip(earlier[-10:], map(Attempt.end, earlier[-10:]))
            if end
        ],
        "log_file": log,
        "free_bytes": files.free_bytes(attempt.spec["output"]),
        "python3": find_tool("python3"),
    }
    session.send(facts, read_end(log, log_bytes))


def _samples(attempt: Attempt) -> List[List[int]]:
    """The last line may be half written."""
    rows = (line.split() for line in read_end(attempt.file("gpu-use"), SAMPLES_BYTES).split(b"\n")[:-1])
    return [list(map(int, row)) for row in rows if len(row) == 3 and all(word.isdigit() for word in row)]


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
