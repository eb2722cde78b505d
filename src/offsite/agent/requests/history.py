"""What a run was made from, for a pulled folder, `diff` and `rerun`."""

import bisect
import io
from typing import Dict, List, Optional, Sequence

from offsite.shared import files
from offsite.shared.errors import OffsiteError
from offsite.shared.history import AttemptHistory, Packages, RunHistory, log_name
from offsite.shared.logs.secret_spans import Span, spans_in_log
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import RunRef
from offsite.shared.tree.entries import FILE, status_of
from offsite.shared.tree.packets import PacketHeader, Want
from offsite.shared.tree.source import CHANGED, large_file

from .server import Session, request


@request
def packages(session: Session, *, ref: RunRef) -> Optional[Dict[str, str]]:
    """Each one's version. None if they were not recorded."""
    found = _packages(_last_to_run(run_folder.locate(session.root, ref)))
    return found["versions"] if found else None


@request
def read(session: Session[RunHistory], *, refs: List[RunRef]) -> Dict[str, str]:
    """Streams one item for each run. Answers with why the others, by their ids, cannot be read."""
    problems = {}
    for ref in refs:
        try:
            run = run_folder.locate(session.root, ref)
            latest, ran = run.latest(), _last_to_run(run)
            slots = (Attempt(run, number) for number in run.numbers() if number <= latest.number)
            attempts = [attempt for attempt in slots if not attempt.moved()]
            launches = {attempt.spec["launch"]: attempt.spec for attempt in attempts}
            history: RunHistory = {
                "spec": latest.spec,
                "earlier": [spec for launch, spec in launches.items() if launch != latest.spec["launch"]],
                "attempts": [_history_of(attempt) for attempt in attempts],
                "environment": ran.progress().get("environment"),
                "packages": _packages(ran),
            }
        except OffsiteError as error:
            problems[str(ref["id"])] = error.fact
        else:
            session.send(history)
    return problems


@request
def read_logs(session: Session[PacketHeader]) -> None:
    """Streamed to it: a run, an attempt, its log's size and time, and a `Want`. Answers with those files, in order.

    A log only grows, so its first bytes can be read while the job writes.
    """
    for ref, number, (size, mtime), want in [item for item, _ in session.items()]:
        path = log_name(number)
        try:
            attempt = Attempt(run_folder.locate(session.root, ref), number)
            with _BlankedLog(attempt.log, spans_in_log(attempt)) as log:
                packets = large_file(log, Want(*want), size)
                try:
                    while True:
                        session.send(*next(packets))
                except StopIteration as end:
                    digest = end.value
            session.send({"close": (path, FILE, size, mtime, digest)} if digest else {"drop": path, "why": CHANGED})
        except (OSError, OffsiteError) as error:
            session.send({"drop": path, "why": str(error)})


class _BlankedLog(io.FileIO):
    """Reads stars in place of secrets. Its size stays, so the blocks that a client has are still found."""

    def __init__(self, path: str, spans: Sequence[Span]) -> None:
        super().__init__(path)
        self._spans, self._starts = spans, [start for start, _ in spans]
        self._longest = max((end - start for start, end in spans), default=0)

    def read(self, size: Optional[int] = -1) -> bytes:
        at = self.tell()
        data = bytearray(super().read(size))
        first, last = (bisect.bisect_left(self._starts, edge) for edge in (at - self._longest, at + len(data)))
        for start, end in self._spans[first:last]:
            start, end = max(start - at, 0), min(max(end - at, 0), len(data))
            data[start:end] = b"*" * (end - start)
        return bytes(data)


def _last_to_run(run: RunFolder) -> Attempt:
    """Of the latest launch, since an earlier one may have had another environment."""
    attempt = run.latest()
    while attempt.number > attempt.spec["first_attempt"] and not attempt.given():
        attempt = Attempt(run, attempt.number - 1)
    return attempt


def _packages(attempt: Attempt) -> Optional[Packages]:
    return files.read_cache_now(attempt.file("packages"))


def _history_of(attempt: Attempt) -> AttemptHistory:
    spec, end = attempt.spec, attempt.end()
    log = status_of(attempt.log) if files.exists_now(attempt.log) else None
    return {
        "attempt": attempt.number,
        "state": end["state"] if end else None,
        "host": (spec["ran_at"] or spec["place"])["host"],
        "started_at": attempt.progress().get("running_at"),
        "ended_at": end.get("at") if end else None,
        "command": (files.read_cache(attempt.file("command")) or {}).get("words"),
        "snapshot": spec["snapshot"],
        "log": (log.st_size, log.st_mtime_ns) if log else None,
    }
