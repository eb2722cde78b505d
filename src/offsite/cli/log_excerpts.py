"""What `logs --json` prints: the end of each log."""

from collections.abc import Callable, Sequence

from offsite.channel import requests
from offsite.operations.runs.find import LocatedRun
from offsite.shared.text import format_size

from .console import json_limit, write_json
from .json_limits import with_count
from .summary import failures_first, is_sweep

LINES, LINES_OF_A_TRIAL, MOST_LINES, TRIALS = 100, 10, 10_000, 20
CHARACTERS_A_LINE, FEWEST_CHARACTERS = 200, 2000


def print_excerpts(
    runs: Sequence[LocatedRun], name: str | None, lines: int | None, attempt_of: Callable[[LocatedRun], int]
) -> None:
    if not is_sweep(runs, name):
        write_json(_excerpt(runs[0], attempt_of(runs[0]), LINES if lines is None else lines))
        return
    chosen = sorted(runs, key=lambda run: failures_first(run.public()))[: json_limit() or TRIALS]
    lines = LINES_OF_A_TRIAL if lines is None else lines
    values = [_excerpt(run, attempt_of(run), lines) for run in sorted(chosen, key=lambda run: run.name)]
    write_json(with_count(values, len(runs)))


def _excerpt(run: LocatedRun, attempt: int, lines: int) -> dict[str, object]:
    lines = min(lines, MOST_LINES)
    most = max(FEWEST_CHARACTERS, lines * CHARACTERS_A_LINE)
    ends = run.channel.call(requests.status.excerpts(ref=run.ref, attempt=attempt, lines=lines, most=most))
    value: dict[str, object] = {"name": run.name, "state": run.status["state"], "attempt": attempt}
    value |= {stream: end["text"] for stream, end in ends.items()}
    more = f"Raise -n for more, or save all with `offsite logs {run.name} --attempt {attempt} > FILE 2>&1`."
    cut = [f"`{key}` is the end of {format_size(end['size'])}. {more}" for key, end in ends.items() if end["is_cut"]]
    return {**value, "cut": cut} if cut else value
