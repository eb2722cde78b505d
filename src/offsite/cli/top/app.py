"""The screen. It only reads the poller, and whatever needs a host runs in a thread.

Everything on it is a `Text` of safe characters, so no name is read as markup or as a code.
"""

import contextlib
import math
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import DataTable, Footer, Static

from offsite.channel.reporter import Reporter
from offsite.cli.console import note_cell, run_cells, time_cell, why_busy
from offsite.config.units import format_duration
from offsite.operations.metrics.numbers import number_text
from offsite.operations.reports import details
from offsite.operations.results.pull import Pull
from offsite.operations.runs.control import stop
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.workspace import Workspace
from offsite.shared import nvidia
from offsite.shared.errors import as_error
from offsite.shared.relay import in_background
from offsite.shared.replies import Gpu, HostGpus, PartitionSummary
from offsite.shared.text import plain

from .poller import Poller, RunDetails

DRAW_SECONDS = 0.2
NARROW, LOW = 80, 28
RUN_COLUMNS = ("NAME", "STATE", "HOST", "GPUS", "TIME", "LEFT", "NOTE")
BAR_WIDTH = 10


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)"), ("n,escape,q", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        yield Static(_safe(f"{self.question}  (y/n)"))


class Plot(Static):
    """Textual's Sparkline always stretches its data, which would make 97% and 99% look like idle and busy."""

    _series: tuple[Sequence[float], float, float] = ((), 0, 0)

    def show(self, title: str, values: Sequence[float], low: float, high: float) -> None:
        self.border_title, self._series = _safe(title), (values, low, high)
        self.refresh()

    def render(self) -> Text:
        return _bars(*self._series, self.size.width, self.size.height)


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
    #alert { padding: 0 1; max-height: 3; }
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

    def __init__(self, workspace: Workspace, on: str | None) -> None:
        super().__init__()
        self.poller = Poller(workspace, on)
        self.gpus, self.output, self.alert = Static(), Static(), Static(id="alert")
        self.table: DataTable[Text] = DataTable(id="runs", cursor_type="row", cursor_foreground_priority="renderable")
        self.pane = VerticalScroll(self.output, id="log")
        self.use, self.curve = Plot(), Plot()
        self.plots = Horizontal(self.use, self.curve, id="plots")
        self._runs: list[LocatedRun] = []
        self._drawn: object = None

    def compose(self) -> ComposeResult:
        yield from (VerticalScroll(self.gpus, id="gpus"), self.table, self.plots, self.alert, self.pane, Footer())

    def on_mount(self) -> None:
        self.query_one("#gpus").border_title = "GPUs"
        self.table.border_title = _safe(f"Runs of {self.poller.workspace.project.name}")
        for column in RUN_COLUMNS:
            self.table.add_column(column, key=column)
        in_background(self.poller.find_endpoints)
        self.set_interval(DRAW_SECONDS, self._draw)

    def on_unmount(self) -> None:
        self.poller.close()

    def on_data_table_row_highlighted(self) -> None:
        self._choose()
        self._draw_chosen()

    def action_stop(self) -> None:
        def end(run: LocatedRun) -> str:
            return f"{run.name} {stop([run], Reporter())[0].status['state']}."

        if run := self._live_run():
            question = Confirm(f"Stop {run.name}?")
            self.push_screen(question, lambda yes: self._act("Stopping", run, end) if yes else None)

    def action_pull(self) -> None:
        def pull(run: LocatedRun) -> str:
            (pulled,) = Pull(Reporter()).runs([run])
            problems = f" {len(pulled.problems)} could not be fetched: see `offsite pull`." if pulled.problems else ""
            return f"Pulled {pulled.files} files into {pulled.folder}.{problems}"

        if run := self.poller.chosen:
            self._act("Pulling", run, pull)

    def action_shell(self) -> None:
        if run := self._live_run():
            with self.suspend():
                # Ctrl-C is for the shell. A handler, unlike SIG_IGN, is not inherited.
                before = signal.signal(signal.SIGINT, lambda *_: None)
                on = ["--on", self.poller.on] if self.poller.on else []
                if subprocess.call([sys.executable, "-m", "offsite", "shell", *on, run.name]) in (2, 125):
                    with contextlib.suppress(EOFError):
                        input("Press Enter to go back.")
                signal.signal(signal.SIGINT, before)

    def action_enlarge(self) -> None:
        self.screen.toggle_class("enlarged")
        (self.pane if self.screen.has_class("enlarged") else self.table).focus()
        self._draw_chosen()

    def _live_run(self) -> LocatedRun | None:
        run = self.poller.chosen
        if run and run.status["ended"]:
            self.notify(f"{run.name} has ended.", markup=False)
            return None
        return run

    def _act(self, doing: str, run: LocatedRun, work: Callable[[LocatedRun], str]) -> None:
        """In a daemon thread, unlike Textual's own workers, so that quitting never waits for a host."""

        def task() -> None:
            try:
                self.notify(plain(work(run)), markup=False)
            except Exception as error:
                self.notify(plain(as_error(error)), severity="error", timeout=20, markup=False)
            self.poller.refresh(run.endpoint)

        self.notify(f"{doing} {run.name}...", markup=False)
        in_background(task)

    def _draw(self) -> None:
        if self._drawn == (self.poller.version, self.size):
            return
        self._drawn = (self.poller.version, self.size)
        problem = [_safe(self.poller.problem, "red")] if self.poller.problem else []
        self.gpus.update(_joined(problem + _gpu_lines(self.poller.surveys(), self.size.width < NARROW)))
        self._draw_runs(self.poller.runs())
        self._choose()
        self._draw_chosen()

    def _draw_runs(self, runs: list[LocatedRun]) -> None:
        """The cursor stays on its run when the order changes."""
        before, row = [_key(run) for run in self._runs], self.table.cursor_row
        keys, self._runs = [_key(run) for run in runs], runs
        if keys != before:
            self.table.clear()
            for key, run in zip(keys, runs, strict=True):
                self.table.add_row(*_run_row(run), key=key)
            self.table.move_cursor(row=keys.index(before[row]) if before and before[row] in keys else 0)
            return
        for key, run in zip(keys, runs, strict=True):
            cells = zip(RUN_COLUMNS, self.table.get_row(key), _run_row(run), strict=True)
            for column, old, new in cells:
                if old.plain != new.plain:
                    self.table.update_cell(key, column, new, update_width=len(new) > len(old))

    def _choose(self) -> None:
        self.poller.choose(self._runs[self.table.cursor_row] if self._runs else None)

    def _draw_chosen(self) -> None:
        run, chosen = self.poller.chosen, self.poller.chosen_details()
        self.pane.border_title = _safe(f"Log of {run.name}" if run else "Log")
        alert = _alert(run, chosen) if run and chosen else Text()
        self.alert.update(alert)
        self.alert.display = bool(alert)
        self.plots.display = bool(chosen) and self.size.height >= LOW and not self.screen.has_class("enlarged")
        if not chosen:
            waiting = f"Waiting for {run.endpoint.host}..." if run else "No runs yet. Start one with `offsite run`."
            self.output.update(_safe(waiting, "dim"))
            return
        lines = chosen.details.lines or chosen.details.facts["notes"].splitlines()
        if self.pane.is_vertical_scroll_end or not self.pane.has_focus:
            self.pane.scroll_end(animate=False)
        self.output.update(_joined([_safe(line) for line in lines[-300:]]))
        percents = [sample[1] for sample in chosen.details.facts["samples"]]
        self.use.show(f"GPU use: {percents[-1]}%" if percents else "GPU use: no reading", percents, 0, 100)
        self.curve.show(*_curve(chosen))


def _curve(chosen: RunDetails) -> tuple[str, list[float], float, float]:
    """Its title, its values and their range."""
    readings = chosen.readings
    if not readings or not readings["curve"] or not readings["curve"]["points"]:
        return f"{chosen.metric}: no reading" if chosen.metric else "No metric found", [], 0, 0
    axis, points = readings["curve"]["axis"], readings["curve"]["points"]
    values = [value for _, _, value in points if math.isfinite(value)]
    low, high = min(values, default=0), max(values, default=0)
    title = f"{readings['summary']['name']}: {number_text(points[-1][2], 4)}" + (
        f" at {axis} {round(points[-1][1], 2):.10g}" if axis else ""
    )
    span = " (still reading)" if chosen.is_reading else f" (between {low:.4g} and {high:.4g})" if values else ""
    return title + span, values, low, high


def _key(run: LocatedRun) -> str:
    return str(run.status["id"] or (run.name, run.endpoint))


def _safe(text: object, style: str | None = None) -> Text:
    return Text(plain(text).replace("\n", " ").expandtabs(4), style or "", no_wrap=True, overflow="ellipsis")


def _joined(lines: list[Text]) -> Text:
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def _gpu_lines(surveys: list[HostGpus], compact: bool) -> list[Text]:
    """`compact` leaves out the model and the bar."""
    width = max((len(host["host"]) for host in surveys), default=0)
    models = max((len(_model(gpu)) for host in surveys for gpu in host["gpus"]), default=0)
    lines = []
    for host in surveys:
        rows = [_partition(each) for each in host.get("partitions") or []]
        rows = rows or [_gpu(gpu, 0 if compact else models) for gpu in host["gpus"]]
        if not rows:
            quiet = "asking..." if host["reachable"] is None else "no GPUs"
            rows = [_safe(host["error"], "red") if host["error"] else _safe(quiet, "dim")]
        for number, row in enumerate(rows):
            lines.append(Text.assemble(_safe(("" if number else host["host"]).ljust(width + 2), "bold"), row))
    return lines


def _run_row(run: LocatedRun) -> list[Text]:
    status = run.status
    left = format_duration(status["deadline"] - time.time()) if status["deadline"] else "-"
    cells = [*run_cells(run), time_cell(status), left, (note_cell(status) or status["command_name"] or "")[:200]]
    return [_safe(cell) if isinstance(cell, str) else _safe(*cell) for cell in cells]


def _alert(run: LocatedRun, chosen: RunDetails) -> Text:
    """The cause and the cure of a failure, or a warning. Empty if all is well."""
    if cause := chosen.cause:
        return Text.assemble((plain(cause.summary), "bold red"), " ", plain(cause.cure))
    use = details.gpu_use(chosen.details.facts["samples"])
    return _safe(details.idle_warning(run.status, use) or "", "bold yellow")


def _bars(values: Sequence[float], low: float, high: float, width: int, height: int) -> Text:
    """Each column is the mean of its share of the values. The lowest still shows, as one eighth of a cell."""
    shares = [values[x * len(values) // width : -(-(x + 1) * len(values) // width)] for x in range(width) if values]
    levels = [(sum(share) / len(share) - low) / (high - low or 1) for share in shares]
    eighths = [1 + round(level * (8 * height - 1)) for level in levels]
    rows = ("".join(" ▁▂▃▄▅▆▇█"[min(8, max(0, each - 8 * row))] for each in eighths) for row in reversed(range(height)))
    return _joined([Text(row) for row in rows])


def _model(gpu: Gpu) -> str:
    return nvidia.short_name(gpu["name"])


def _gpu(gpu: Gpu, model_width: int) -> Text:
    used, total, use = gpu["memory_used_mib"], gpu["memory_total_mib"], gpu.get("utilization")
    line = _safe(f"{gpu['index']} ")
    if model_width:
        filled = min(BAR_WIDTH, round(BAR_WIDTH * used / total)) if used and total else 0
        line += _safe(f" {_model(gpu):{model_width}}  ") + _safe("━" * filled, "cyan")
        line += _safe("─" * (BAR_WIDTH - filled), "dim")
    memory = f"{used / 1024:.0f}/{total / 1024:.0f} GB" if used is not None and total else "?"
    line += _safe(f" {memory:>9} {'?' if use is None else use:>4}%  ")
    if gpu["free"]:
        return line + _safe("free", "green")
    programs = ", ".join(dict.fromkeys(process["name"] for process in gpu.get("processes") or []))
    return line + _safe(why_busy(gpu), "red" if gpu.get("fault") else None) + _safe(f"  {programs}", "dim")


def _partition(partition: PartitionSummary) -> Text:
    count, total = ("?" if number is None else number for number in (partition["gpus_free"], partition["gpus_total"]))
    free = _safe(f"{count} of {total} free", "green" if partition["gpus_free"] else None)
    jobs = f", {partition['running']} running, {partition['pending']} waiting"
    return _safe(f"{partition['name']}: {partition['gpu_type'] or 'GPUs'} ") + free + _safe(jobs)
