"""The screen. It only reads the feed, and whatever needs a host runs in a thread."""

import contextlib
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import DataTable, Footer, Static

from offsite.channel.reporter import Reporter
from offsite.cli.console import plain
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import as_error

from . import panels
from .feed import Feed

DRAW_SECONDS = 0.2
NARROW, LOW = 80, 28


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)"), ("n,escape,q", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        yield Static(panels.safe(f"{self.question}  (y/n)"))


class Plot(Static):
    """Textual's Sparkline always stretches its data, which would make 97% and 99% look like idle and busy."""

    _series: tuple[Sequence[float], float, float] = ((), 0, 0)

    def show(self, title: str, values: Sequence[float], low: float, high: float) -> None:
        self.border_title, self._series = panels.safe(title), (values, low, high)
        self.refresh()

    def render(self) -> Text:
        return panels.bars(*self._series, self.size.width, self.size.height)


class Top(App[None]):
    TITLE = "offsite top"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#runs"
    CSS = """
    #gpus, #runs, #log, Plot { border: round $primary 50%; border-title-color: $text; background: $background; }
    #gpus, #runs, #log { padding: 0 1; scrollbar-size: 1 1; }
    #gpus:focus, #runs:focus, #log:focus { border: round $accent; background-tint: transparent; }
    #gpus { height: auto; max-height: 35%; }
    #runs { height: auto; max-height: 27%; min-height: 4; overflow-x: hidden; }
    #gpus Static, #log Static { text-wrap: nowrap; text-overflow: ellipsis; }
    #plots { height: 5; }
    Plot { width: 1fr; height: 5; color: $accent; }
    #verdict { padding: 0 1; max-height: 3; }
    #log { height: 1fr; }
    .enlarged #gpus, .enlarged #runs { display: none; }
    Confirm { align: center middle; }
    Confirm Static { width: auto; padding: 1 3; border: round $warning; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("s", "stop", "Stop"),
        ("p", "pull", "Pull"),
        ("o", "shell", "Shell"),
        ("l", "enlarge", "Log"),
        ("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.feed = feed
        self.gpus, self.output, self.verdict = Static(), Static(), Static(id="verdict")
        self.table: DataTable[Text] = DataTable(id="runs", cursor_type="row", cursor_foreground_priority="renderable")
        self.pane = VerticalScroll(self.output, id="log")
        self.use, self.curve = Plot(), Plot()
        self.plots = Horizontal(self.use, self.curve, id="plots")
        self._runs: list[LocatedRun] = []
        self._drawn: object = None

    def compose(self) -> ComposeResult:
        yield from (VerticalScroll(self.gpus, id="gpus"), self.table, self.plots, self.verdict, self.pane, Footer())

    def on_mount(self) -> None:
        self.query_one("#gpus").border_title = "GPUs"
        self.table.border_title = panels.safe(f"Runs of {self.feed.workspace.project.name}")
        for column in panels.RUN_COLUMNS:
            self.table.add_column(column, key=column)
        self.feed.start()
        self.set_interval(DRAW_SECONDS, self._draw)

    def on_unmount(self) -> None:
        self.feed.close()

    def on_data_table_row_highlighted(self) -> None:
        self._choose()
        self._draw_closeup()

    def action_stop(self) -> None:
        from offsite.operations.runs.control import stop

        def end(run: LocatedRun) -> str:
            return f"{run.name} {stop([run], Reporter())[0].status['state']}."

        if found := self._live_run():
            self.push_screen(
                Confirm(f"Stop {found.name}?"), lambda yes: self._act("Stopping", found, end) if yes else None
            )

    def action_pull(self) -> None:
        from offsite.operations.results.pull import pull_runs

        def pull(run: LocatedRun) -> str:
            (pulled,) = pull_runs([run], Reporter())
            problems = f" {len(pulled.problems)} could not be fetched: see `offsite pull`." if pulled.problems else ""
            return f"Pulled {pulled.files} files into {pulled.folder}.{problems}"

        if found := self.feed.chosen:
            self._act("Pulling", found, pull)

    def action_shell(self) -> None:
        if found := self._live_run():
            with self.suspend():
                # Ctrl-C is for the shell. A handler, unlike SIG_IGN, is not inherited.
                before = signal.signal(signal.SIGINT, lambda *_: None)
                words = [sys.executable, "-m", "offsite", "shell", *(["--on", self.feed.on] if self.feed.on else [])]
                if subprocess.call([*words, found.name]) in (2, 125):
                    with contextlib.suppress(EOFError):
                        input("Press Enter to go back.")
                signal.signal(signal.SIGINT, before)

    def action_enlarge(self) -> None:
        self.screen.toggle_class("enlarged")
        (self.pane if self.screen.has_class("enlarged") else self.table).focus()
        self._draw_closeup()

    def _live_run(self) -> LocatedRun | None:
        found = self.feed.chosen
        if found and found.status["ended"]:
            self.notify(f"{found.name} has ended.", markup=False)
            return None
        return found

    def _act(self, doing: str, found: LocatedRun, work: Callable[[LocatedRun], str]) -> None:
        """In a daemon thread, unlike Textual's own workers, so that quitting never waits for a host."""

        def run() -> None:
            try:
                self.notify(plain(work(found)), markup=False)
            except Exception as error:
                self.notify(plain(as_error(error)), severity="error", timeout=20, markup=False)
            self.feed.refresh(found.endpoint)

        self.notify(f"{doing} {found.name}...", markup=False)
        threading.Thread(target=run, daemon=True).start()

    def _draw(self) -> None:
        if self._drawn == (self.feed.version, self.size):
            return
        self._drawn = (self.feed.version, self.size)
        problem = [panels.safe(self.feed.problem, "red")] if self.feed.problem else []
        self.gpus.update(panels.joined(problem + panels.gpu_lines(self.feed.surveys(), self.size.width < NARROW)))
        self._draw_runs(self.feed.runs())
        self._choose()
        self._draw_closeup()

    def _draw_runs(self, runs: list[LocatedRun]) -> None:
        """The cursor stays on its run when the order changes."""
        before, row = [_key(found) for found in self._runs], self.table.cursor_row
        keys, self._runs = [_key(found) for found in runs], runs
        if keys != before:
            self.table.clear()
            for key, found in zip(keys, runs, strict=True):
                self.table.add_row(*panels.run_cells(found), key=key)
            self.table.move_cursor(row=keys.index(before[row]) if before and before[row] in keys else 0)
            return
        for key, found in zip(keys, runs, strict=True):
            for column, old, new in zip(
                panels.RUN_COLUMNS, self.table.get_row(key), panels.run_cells(found), strict=True
            ):
                if old.plain != new.plain:
                    self.table.update_cell(key, column, new, update_width=len(new) > len(old))

    def _choose(self) -> None:
        self.feed.choose(self._runs[self.table.cursor_row] if self._runs else None)

    def _draw_closeup(self) -> None:
        found, closeup = self.feed.chosen, self.feed.closeup()
        self.pane.border_title = panels.safe(f"Log of {found.name}" if found else "Log")
        verdict = panels.verdict(found, closeup) if found and closeup else Text()
        self.verdict.update(verdict)
        self.verdict.display = bool(verdict)
        self.plots.display = bool(closeup) and self.size.height >= LOW and not self.screen.has_class("enlarged")
        if not closeup:
            waiting = f"Waiting for {found.endpoint.host}..." if found else "No runs yet. Start one with `offsite run`."
            self.output.update(panels.safe(waiting, "dim"))
            return
        lines = closeup.details.lines or closeup.details.facts["notes"].splitlines()
        if self.pane.is_vertical_scroll_end or not self.pane.has_focus:
            self.pane.scroll_end(animate=False)
        self.output.update(panels.joined([panels.safe(line) for line in lines[-300:]]))
        percents = [sample[1] for sample in closeup.details.facts["samples"]]
        self.use.show(f"GPU use: {percents[-1]}%" if percents else "GPU use: no reading", percents, 0, 100)
        values = [value for value in closeup.values if value is not None]
        latest = (
            "not in the log" if not closeup.values else "nan" if closeup.values[-1] is None else f"{values[-1]:.4g}"
        )
        low, high = min(values, default=0), max(values, default=0)
        span = f" (between {low:.4g} and {high:.4g})" if values else ""
        self.curve.show(f"{closeup.metric}: {latest}{span}", values, low, high)


def _key(found: LocatedRun) -> str:
    return str(found.status["id"] or (found.name, found.endpoint))
