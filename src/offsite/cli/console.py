"""Everything that reaches the terminal. Results go to stdout, and all else to stderr."""

import contextlib
import json
import os
import re
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import click

from offsite.channel.reporter import Reporter
from offsite.config.units import format_duration
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.records.endings import outcome_of
from offsite.shared.replies import Gpu
from offsite.shared.schema import RunStatus
from offsite.shared.text import format_size, plain

if TYPE_CHECKING:
    from rich.progress import Progress

    from offsite.operations.runs.find import LocatedRun

STATE_COLOURS = {"running": "green", "succeeded": "green", "queued": "yellow", "preparing": "yellow", "stopped": None}
_HOW_IT_ENDED = {
    "timed_out": "reached its time limit",
    "preempted": "was preempted",
    "lost": "was lost",
    "failed": "failed",
}
QUIET_SECONDS, LINE_SECONDS = 0.5, 5.0  # before a transfer is shown, and between its lines
READABLE_WIDTH, LEAST_WIDTH = 24, 12  # of an elastic column
LONGEST_ERROR = 4000  # characters, of each part in JSON
Cell = str | tuple[str, str | None]  # text, or text and its colour
_one_value = threading.Lock()  # never released


def styled(text: object, colour: str | None = None, bold: bool = False) -> str:
    """Safe text, which is coloured if it ends up on a terminal."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not (colour or bold):
        return plain(text)
    return click.style(plain(text), fg=colour, bold=bold or None)


def state_cell(status: RunStatus) -> Cell:
    state = status["state"] or "unknown"
    return state + ("" if status["reachable"] else "?"), STATE_COLOURS.get(state, "red")


def run_cells(run: "LocatedRun") -> list[Cell]:
    """The columns with which `ps` and `top` begin: name, state, hosts and GPUs."""
    status, ids = run.status, run.status["gpu_ids"]
    gpus = f"{_amount(status)}(#{','.join(map(str, ids))})" if ids else "-"  # a bare 0 would read as "no GPU"
    hosts = ",".join(status["hosts"] or [run.endpoint.host])
    return [run.name, state_cell(status), f"{status['hold']}:{hosts}" if status["hold"] else hosts, gpus]


def time_cell(status: RunStatus) -> str:
    since = status["started_at"] or (None if status["ended"] else status["created_at"])
    return format_duration((status["ended_at"] or time.time()) - since) if since else "-"


def gpus_held(status: RunStatus) -> str:
    ids = status["gpu_ids"] or []
    where = f" on {status['hosts'][0]}" if len(status["hosts"] or []) > 1 else ""
    return f"{_amount(status)} ({', '.join(f'#{each}' for each in ids)}){where}" if ids else ""


def _amount(status: RunStatus) -> float:
    return status.get("gpu_fraction") or len(status["gpu_ids"] or [])


def why_busy(gpu: Gpu) -> str:
    return (gpu.get("why") or "busy") + (f"; {gpu['waiting']} waiting" if gpu.get("waiting") else "")


def note_cell(status: RunStatus) -> str:
    """A table is cut at the right, so the cause must come early."""
    if status["is_hold"] and status["deadline"] and status["reachable"]:
        return f"{format_duration(max(0, status['deadline'] - time.time()))} left"
    message = "" if outcome_of(status) == "stopped" and not status.get("_unarchived") else status["message"] or ""
    parts = re.fullmatch(r"The command (exited with status [^.]*\.) (?:Its last words: )?(.+?)\.?", message, re.DOTALL)
    return f"{parts[2]}. It {parts[1]}" if parts else message or status["wandb_run_name"] or status.get("label") or ""


def say(text: str = "") -> None:
    """To stderr. `text` must already be safe: see `plain` and `styled`."""
    click.echo(text, err=True)


def warn(text: str) -> None:
    say(styled(text, "yellow"))


def json_limit() -> int | None:
    context = click.get_current_context(silent=True)
    return context.meta.get("limit") if context else None


def print_json(value: object, urgency: Callable[[Any], Any] | None = None, limit: int | None = None) -> None:
    """`limit` is the default of --limit, by which the entries of a list that sort first by `urgency` stay."""
    if limit := json_limit() or limit:
        from .json_limits import limited

        value = limited(value, limit, urgency)
    write_json(value)


def error_value(error: OffsiteError) -> dict[str, object]:
    parts = {"code": error.code, "fact": error.fact, "evidence": error.evidence, "hint": error.hint}
    cut = {
        key: text[:LONGEST_ERROR] + " (cut; stderr has it all)" for key, text in parts.items() if text[LONGEST_ERROR:]
    }
    return {"error": parts | cut}


def write_json(value: object) -> None:
    """stdout has room for one value, so an error that follows a command's own is told only on stderr."""
    text = json.dumps(value, indent=2 if sys.stdout.isatty() else None)
    if _one_value.acquire(blocking=False):
        click.echo(text)


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[Cell]], elastic: Sequence[int] = (), optional: Sequence[int] = ()
) -> None:
    """A pipe gets every character. A terminal gets what fits.

    First the `elastic` columns are shortened, then the `optional` ones go in their order, and then the last are cut.
    """
    cells = [[(cell, None) if isinstance(cell, str) else cell for cell in row] for row in [header, *rows]]
    texts = [[" ".join(plain(text).split()) for text, _ in row] for row in cells]
    widths = [max(len(row[column]) for row in texts) for column in range(len(header))]
    room = (os.get_terminal_size().columns or 80) if sys.stdout.isatty() else sys.maxsize
    fitted = _fit(dict(enumerate(widths)), room, elastic, optional)
    lines = []
    for number, (row, row_texts) in enumerate(zip(cells, texts, strict=True)):
        line, left = "", room
        for column, width in fitted.items():
            text, colour, most = row_texts[column], row[column][1], min(width, left)
            shown = text if len(text) <= most else text[: max(0, most - 1)] + "~" * (most > 0)
            line += styled(shown, colour, bold=number == 0) + " " * max(0, min(width + 2, left) - len(shown))
            left = max(0, left - width - 2)
        lines.append(line.rstrip())
    click.echo("\n".join(lines))


def _fit(widths: dict[int, int], room: int, elastic: Sequence[int], optional: Sequence[int]) -> dict[int, int]:
    """The width of each column that stays."""

    def capped(most: int) -> dict[int, int]:
        return {column: min(width, most) if column in elastic else width for column, width in widths.items()}

    def fits(most: int) -> bool:
        return sum(capped(most).values()) + 2 * (len(widths) - 1) <= room

    for column in optional:
        if not fits(READABLE_WIDTH):
            del widths[column]
    return capped(next(filter(fits, range(min(room, max(widths.values())), LEAST_WIDTH, -1)), LEAST_WIDTH))


def print_fields(fields: Sequence[tuple[str, object]], to_stderr: bool = False) -> None:
    """Aligned `name  value` lines, without those that have no value."""
    shown = [(name, plain(value)) for name, value in fields if value not in (None, "")]
    width = max((len(name) for name, _ in shown), default=0) + 2
    stream = sys.stderr if to_stderr else sys.stdout
    room = (os.get_terminal_size(stream.fileno()).columns or 80) - width - 2 if stream.isatty() else sys.maxsize
    for name, value in shown:
        if len(value) > room > 20:
            wrap = textwrap.TextWrapper(room, break_long_words=False, break_on_hyphens=False).fill
            value = "\n".join(map(wrap, value.splitlines()))
        click.echo(f"  {styled(name.ljust(width), 'cyan')}" + value.replace("\n", "\n  " + " " * width), err=to_stderr)


def print_error(error: Exception) -> int:
    """Returns the exit status."""
    if os.environ.get("OFFSITE_DEBUG"):
        import traceback

        traceback.print_exception(error)
    problem = as_error(error)
    say(f"{styled('error:', 'red', bold=True)} {plain(problem.fact)}")
    for line in problem.evidence.splitlines() if problem.code != "internal" else problem.evidence.splitlines()[-1:]:
        say(f"  {plain(line)}")
    if problem.hint:
        say(plain(problem.hint) + (" --debug shows where." if problem.code == "internal" else ""))
    return problem.exit_status


class Console(Reporter):
    """With `stdout_is_taken`, as by --json, the job's output goes to stderr."""

    def __init__(self, stdout_is_taken: bool = False, has_one_run: bool = False) -> None:
        self._output = sys.stderr if stdout_is_taken else sys.stdout
        self.has_one_run = has_one_run  # then its end is told by whoever follows it, even if it is a trial
        self._one_bar = threading.Lock()
        self._most_trials, self._trials_told = json_limit(), 0

    def note(self, text: str) -> None:
        say(plain(text))

    def output(self, data: bytes) -> None:
        _write(self._output, data)

    def notes(self, data: bytes) -> None:
        _write(sys.stderr, data)

    def changed(self, before: RunStatus, now: RunStatus) -> None:
        name = now["name"]
        is_trial = "/" in name and not self.has_one_run
        tell = self._note_of_trial if is_trial else self.note
        if now["attempt"] != before["attempt"]:
            how = _HOW_IT_ENDED.get(now.get("_follows") or "")
            why = f"attempt {now['attempt'] - 1} {how}, and " if how else ""
            tell(f"{name}: {why}attempt {now['attempt']} follows.")
        if now["ended"] and not before["ended"] and is_trial:
            tell(f"{name} {outcome_of(now)}")
        elif not now["ended"] and now["message"] and now["message"] != before["message"] and not is_trial:
            self.note(f"{name}: {now['message']}")
        elif before["state"] == "queued" and now["state"] in ("preparing", "running") and not is_trial:
            self.note(f"{name} has started on {', '.join(now['hosts'])}.")

    def _note_of_trial(self, text: str) -> None:
        """Whoever needs --limit has stderr in front of them too."""
        self._trials_told += 1
        if not self._most_trials or self._trials_told <= self._most_trials:
            self.note(text)
        elif self._trials_told == self._most_trials + 1:
            self.note("Further news of single trials is left out, because of --limit.")

    @contextlib.contextmanager
    def transfer(self, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Shown only once it has taken a moment, so that a quick one costs nothing."""
        has_bar = self._one_bar.acquire(blocking=False)
        bar = Bar(plain(label), total_bytes, time.monotonic(), animated=has_bar and sys.stderr.isatty())
        try:
            yield bar.advance
        finally:
            bar.close()
            if has_bar:
                self._one_bar.release()


class Bar:
    """The progress of one transfer: a bar on a terminal, and a line now and then elsewhere."""

    def __init__(self, label: str, total: int, started: float, animated: bool) -> None:
        self._label, self._total, self._started, self._animated = label, total, started, animated
        self._done = 0
        self._next_at = started + QUIET_SECONDS
        self._progress: Progress | None = None

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if now < self._next_at:
            return
        self._next_at = now + (0.1 if self._animated else LINE_SECONDS)
        if self._animated:
            self._progress = self._progress or self._start()
            self._progress.update(self._progress.task_ids[0], completed=self._done)
        elif self._done:
            rate = self._done / (now - self._started)
            left = format_duration(max(0, self._total - self._done) / rate)
            amounts = f"{format_size(self._done)} of {format_size(self._total)}"
            say(f"{self._label}: {amounts}, {format_size(rate)}/s, {left} left")

    def close(self) -> None:
        if self._progress:
            self._progress.stop()

    def _start(self) -> "Progress":
        from rich import console, progress

        label = progress.TextColumn("{task.description}", markup=False)
        amounts = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
        columns = label, progress.BarColumn(), *amounts, progress.TimeRemainingColumn()
        shown = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
        shown.add_task(self._label, total=self._total)
        shown.start()
        return shown


def _write(stream: TextIO, data: bytes) -> None:
    stream.flush()
    stream.buffer.write(data)
    stream.buffer.flush()
