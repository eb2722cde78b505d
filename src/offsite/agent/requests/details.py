"""What `show` and `top` read of a run, beyond its view. Only the ends of files are read."""

from typing import Any, List, Optional

from offsite.shared import files
from offsite.shared.logs.lines import read_end
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import RunRef
from offsite.shared.tools import find_tool

from .server import Session, request

NOTES_BYTES = 2**13
SAMPLES_BYTES = 2**16  # about a day of readings


@request
def read(session: Session[Any], *, ref: RunRef, log_bytes: int) -> None:
    """Streams one item, whose blob is the last `log_bytes` of the log."""
    run = run_folder.locate(session.root, ref)
    attempt = run.latest()
    earlier = [Attempt(run, number) for number in run.numbers() if number < attempt.number]
    # Between attempts, the one that has just ended has the last words.
    spoke = attempt if attempt.started() or not earlier else earlier[-1]
    log = read_end(spoke.log, log_bytes)
    facts = {
        "spec": attempt.spec,
        "end": attempt.end(),
        "notes": read_end(attempt.notes, NOTES_BYTES).decode("utf-8", "replace"),
        "environment": attempt.progress().get("environment"),
        "samples": _samples(attempt),
        "earlier": [dict(each.end() or {}, attempt=each.number) for each in earlier[-10:] if each.end()],
        "log_file": spoke.log,
        "free_bytes": _free_bytes(attempt.spec["output"]),
        "python3": find_tool("python3"),
    }
    session.send(facts, log)


def _samples(attempt: Attempt) -> List[List[int]]:
    """Rows of time, percent and MiB. The last line may be half written."""
    rows = (line.split() for line in read_end(attempt.file("gpu-use"), SAMPLES_BYTES).split(b"\n")[:-1])
    return [list(map(int, row)) for row in rows if len(row) == 3 and all(word.isdigit() for word in row)]


def _free_bytes(folder: str) -> Optional[int]:
    try:
        return files.free_bytes(folder)
    except OSError:
        return None
