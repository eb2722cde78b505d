"""A run's output, as text or line by line."""

import time
from collections.abc import Iterator

from offsite.channel import requests
from offsite.operations.runs.find import LASTING_ERRORS, LocatedRun
from offsite.operations.runs.follow import OutputFollower
from offsite.shared.errors import OffsiteError, UsageError

from .session import Collector, client
from .waiting import SHORTEST_PAUSE, Tracked, advance, look, next_pause


def text_of(run: LocatedRun, attempt: int | None, tail: int | None) -> str:
    collected = Collector()
    _follower(run, collected, attempt, tail).read(last=attempt)
    return b"".join(collected.pieces).decode("utf-8", "replace")


def lines_of(tracked: Tracked, tail: int | None) -> Iterator[str]:
    """It holds no stream open, because the caller may leave the loop, or stay in its body for long."""
    collected, rest, pause = Collector(), b"", SHORTEST_PAUSE
    look([tracked])
    with client.task("ask"):
        follower = _follower(tracked._run, collected, None, tail)
    while True:
        is_live, pause = bool(advance([tracked])), next_pause(pause, [tracked])
        follower.run, look_at = tracked._run, time.monotonic() + pause
        while True:
            try:
                with client.task("ask"):
                    follower.read()
            except OffsiteError as error:
                if not is_live or error.code in LASTING_ERRORS:
                    raise
            # A carriage return ends a line too, or a progress bar would show only once it is full.
            lines = b"".join([rest, *collected.pieces]).splitlines(keepends=True)
            collected.pieces.clear()
            rest = lines.pop() if is_live and lines and not lines[-1].endswith((b"\n", b"\r")) else b""
            yield from (line.decode("utf-8", "replace") for line in lines)
            if not is_live:
                return
            time.sleep(SHORTEST_PAUSE)
            if time.monotonic() > look_at:
                break
        look([tracked])


def _follower(run: LocatedRun, collected: Collector, attempt: int | None, tail: int | None) -> OutputFollower:
    latest = run.status["attempt"]
    if attempt is not None and not 1 <= attempt <= latest:
        raise UsageError(f"{run.name} has no attempt {attempt}.", f"its latest is {latest}", "", "bad_argument")
    if tail is None:
        return OutputFollower(run, collected, attempt)
    if not isinstance(tail, int) or tail < 0:
        raise UsageError(f"`tail` is a number of lines, and cannot be {tail!r}.", code="bad_argument")
    offset = run.channel.call(requests.status.tail(ref=run.ref, attempt=attempt or latest, lines=tail))
    return OutputFollower(run, collected, attempt, offset)
