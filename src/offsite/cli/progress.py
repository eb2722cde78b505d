"""The progress of one transfer: a bar on a terminal, and a line now and then elsewhere."""

import time
from typing import TYPE_CHECKING

import click

from offsite.config.units import format_duration, format_size

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS, LINE_SECONDS = 0.5, 5.0


class Bar:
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
            click.echo(f"{self._label}: {amounts}, {format_size(rate)}/s, {left} left", err=True)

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
