"""Everything that reaches the terminal. Results go to stdout, and all else to stderr."""

import contextlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

import click

from offsite.channel.reporter import Reporter
from offsite.shared.errors import as_error
from offsite.shared.schema import RunStatus

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
STATE_COLOURS = {"running": "green", "succeeded": "green", "queued": "yellow", "preparing": "yellow", "stopped": None}
_HOW_IT_ENDED = {"timed_out": "reached its time limit", "preempted": "was preempted", "lost": "was lost"}
Cell = str | tuple[str, str | None]  # text, or text and its colour


def plain(text: object) -> str:
    """Names and messages come from other people's machines, so codes in them must not reach the terminal."""
    return CONTROL.sub("?", re.sub(r"\x1b\[[0-9;]*m|\r(?=\n|$)", "", str(text)))


def styled(text: object, colour: str | None = None, bold: bool = False) -> str:
    """Safe text, which is coloured if it ends up on a terminal."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not (colour or bold):
        return plain(text)
    return click.style(plain(text), fg=colour, bold=bold or None)


def state_cell(status: RunStatus) -> Cell:
    state = status["state"] or "unknown"
    return state + ("" if status["reachable"] else "?"), STATE_COLOURS.get(state, "red")


def gpus_cell(status: RunStatus) -> str:
    """The count comes first, because a bare 0 reads as "no GPU"."""
    ids = status["gpu_ids"]
    return f"{len(ids)}(#{','.join(map(str, ids))})" if ids else "-"


def gpus_held(status: RunStatus) -> str:
    ids = status["gpu_ids"] or []
    where = f" on {status['hosts'][0]}" if len(status["hosts"] or []) > 1 else ""
    return f"{len(ids)} ({', '.join(f'#{each}' for each in ids)}){where}" if ids else ""


def note_cell(status: RunStatus) -> str:
    """A table is cut at the right, so the cause must come early."""
    message = "" if status["state"] == "stopped" else status["message"] or ""
    parts = re.fullmatch(r"The command (exited with status [^.]*\.) (?:Its last words: )?(.+?)\.?", message, re.DOTALL)
    return f"{parts[2]}. It {parts[1]}" if parts else message


def say(text: str = "") -> None:
    """To stderr. `text` must already be safe: see `plain` and `styled`."""
    click.echo(text, err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2 if sys.stdout.isatty() else None))


def print_table(header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    """On a terminal the last columns are cut to its width. A pipe gets every character."""
    cells = [[(cell, None) if isinstance(cell, str) else cell for cell in row] for row in [header, *rows]]
    texts = [[" ".join(plain(text).split()) for text, _ in row] for row in cells]
    widths = [max(len(row[column]) for row in texts) for column in range(len(header))]
    room = (os.get_terminal_size().columns or 80) if sys.stdout.isatty() else sys.maxsize
    lines = []
    for number, (row, row_texts) in enumerate(zip(cells, texts, strict=True)):
        line, left = "", room
        for (_, colour), text, width in zip(row, row_texts, widths, strict=True):
            shown = text if len(text) <= left else text[: max(0, left - 1)] + "~" * (left > 0)
            line += styled(shown, colour, bold=number == 0) + " " * max(0, min(width + 2, left) - len(shown))
            left = max(0, left - width - 2)
        lines.append(line.rstrip())
    click.echo("\n".join(lines))


def print_fields(fields: Sequence[tuple[str, object]], to_stderr: bool = False) -> None:
    """Aligned `name  value` lines, without those that have no value."""
    shown = [(name, plain(value)) for name, value in fields if value not in (None, "")]
    width = max((len(name) for name, _ in shown), default=0) + 2
    stream = sys.stderr if to_stderr else sys.stdout
    room = (os.get_terminal_size(stream.fileno()).columns or 80) - width - 2 if stream.isatty() else sys.maxsize
    for name, value in shown:
        if len(value) > room > 20:
            import textwrap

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

    def __init__(self, stdout_is_taken: bool = False, tell_changes: bool = True) -> None:
        self._output = sys.stderr if stdout_is_taken else sys.stdout
        self._tell_changes = tell_changes
        self.has_one_run = False  # then its end is told by whoever follows it, even if it is a trial
        self._one_bar = threading.Lock()

    def note(self, text: str) -> None:
        say(plain(text))

    def output(self, data: bytes) -> None:
        _write(self._output, data)

    def notes(self, data: bytes) -> None:
        _write(sys.stderr, data)

    def changed(self, before: RunStatus, now: RunStatus) -> None:
        if not self._tell_changes:
            return
        name = now["name"]
        is_trial = "/" in name and not self.has_one_run
        if now["attempt"] != before["attempt"]:
            how = _HOW_IT_ENDED.get(now.get("_follows") or "")
            why = f"attempt {now['attempt'] - 1} {how}, and " if how else ""
            self.note(f"{name}: {why}attempt {now['attempt']} follows.")
        if now["ended"] and not before["ended"] and is_trial:
            self.note(f"{name} {now['state']}")
        elif not now["ended"] and now["message"] and now["message"] != before["message"] and not is_trial:
            self.note(f"{name}: {now['message']}")
        elif before["state"] == "queued" and now["state"] in ("preparing", "running") and not is_trial:
            self.note(f"{name} has started on {', '.join(now['hosts'])}.")

    @contextlib.contextmanager
    def transfer(self, label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Shown only once it has taken a moment, so that a quick one costs nothing."""
        from .progress import Bar

        has_bar = self._one_bar.acquire(blocking=False)
        bar = Bar(plain(label), total_bytes, time.monotonic(), animated=has_bar and sys.stderr.isatty())
        try:
            yield bar.advance
        finally:
            bar.close()
            if has_bar:
                self._one_bar.release()


def _write(stream: TextIO, data: bytes) -> None:
    stream.flush()
    stream.buffer.write(data)
    stream.buffer.flush()
