"""What `show` and `top` read of a run, beyond its status. Only the ends of files are read."""

import contextlib
from typing import List

from offsite.agent.schedulers import scheduler_of
from offsite.shared import files
from offsite.shared.errors import OffsiteError
from offsite.shared.logs.lines import read_end
from offsite.shared.records import run_folder, stalls
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import AttemptFacts, EarlierAttempt
from offsite.shared.schema import RunRef
from offsite.shared.tools import find_tool

from .server import Session, request

NOTES_BYTES = 2**13
SAMPLES_BYTES = 2**16  # about a day of readings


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
        "stall": files.read_cache(attempt.file(stalls.RECORD)),
        "notes": read_end(attempt.notes, NOTES_BYTES).decode("utf-8", "replace") + _recalled(attempt),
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


def _recalled(attempt: Attempt) -> str:
    end = attempt.end()
    with contextlib.suppress(OffsiteError):
        if end and end["state"] in ("preempted", "lost"):
            return "".join(line + "\n" for line in scheduler_of(attempt.spec).recall(attempt))
    return ""


def _samples(attempt: Attempt) -> List[List[int]]:
    """The last line may be half written."""
    rows = (line.split() for line in read_end(attempt.file("gpu-use"), SAMPLES_BYTES).split(b"\n")[:-1])
    return [list(map(int, row)) for row in rows if len(row) == 3 and all(word.isdigit() for word in row)]
