"""What each panel says. Everything is a `Text` of safe characters, so no name is read as markup or as a code."""

import time
from collections.abc import Sequence

from rich.text import Text

from offsite.cli.console import note_cell, plain, run_cells, time_cell, why_busy
from offsite.config.units import format_duration
from offsite.operations.reports import details
from offsite.operations.runs.find import LocatedRun
from offsite.shared import nvidia
from offsite.shared.replies.gpus import Gpu, HostGpus, PartitionSummary

from .poller import RunDetails

RUN_COLUMNS = ("NAME", "STATE", "HOST", "GPUS", "TIME", "LEFT", "NOTE")
BAR_WIDTH = 10


def safe(text: object, style: str | None = None) -> Text:
    return Text(plain(text).replace("\n", " ").expandtabs(4), style or "", no_wrap=True, overflow="ellipsis")


def joined(lines: list[Text]) -> Text:
    return Text("\n", no_wrap=True, overflow="ellipsis").join(lines)


def gpu_lines(surveys: list[HostGpus], compact: bool) -> list[Text]:
    """`compact` leaves out the model and the bar."""
    width = max((len(host["host"]) for host in surveys), default=0)
    models = max((len(_model(gpu)) for host in surveys for gpu in host["gpus"]), default=0)
    lines = []
    for host in surveys:
        rows = [_partition(each) for each in host.get("partitions") or []]
        rows = rows or [_gpu(gpu, 0 if compact else models) for gpu in host["gpus"]]
        if not rows:
            quiet = "asking..." if host["reachable"] is None else "no GPUs"
            rows = [safe(host["error"], "red") if host["error"] else safe(quiet, "dim")]
        for number, row in enumerate(rows):
            lines.append(Text.assemble(safe(("" if number else host["host"]).ljust(width + 2), "bold"), row))
    return lines


def run_row(run: LocatedRun) -> list[Text]:
    status = run.status
    left = format_duration(status["deadline"] - time.time()) if status["deadline"] else "-"
    cells = [*run_cells(run), time_cell(status), left, (note_cell(status) or status["command_name"] or "")[:200]]
    return [safe(cell) if isinstance(cell, str) else safe(*cell) for cell in cells]


def alert(run: LocatedRun, chosen: RunDetails) -> Text:
    """The cause and the cure of a failure, or a warning. Empty if all is well."""
    if cause := chosen.cause:
        return Text.assemble((plain(cause.summary), "bold red"), " ", plain(cause.cure))
    use = details.gpu_use(chosen.details.facts["samples"])
    return safe(details.idle_warning(run.status, use) or "", "bold yellow")


def bars(values: Sequence[float], low: float, high: float, width: int, height: int) -> Text:
    """Each column is the mean of its share of the values. The lowest still shows, as one eighth of a cell."""
    shares = [values[x * len(values) // width : -(-(x + 1) * len(values) // width)] for x in range(width) if values]
    levels = [(sum(share) / len(share) - low) / (high - low or 1) for share in shares]
    eighths = [1 + round(level * (8 * height - 1)) for level in levels]
    rows = ("".join(" ▁▂▃▄▅▆▇█"[min(8, max(0, each - 8 * row))] for each in eighths) for row in reversed(range(height)))
    return joined([Text(row) for row in rows])


def _model(gpu: Gpu) -> str:
    return nvidia.short_name(gpu["name"])


def _gpu(gpu: Gpu, model_width: int) -> Text:
    used, total, use = gpu["memory_used_mib"], gpu["memory_total_mib"], gpu.get("utilization")
    line = safe(f"{gpu['index']} ")
    if model_width:
        filled = min(BAR_WIDTH, round(BAR_WIDTH * used / total)) if used and total else 0
        line += safe(f" {_model(gpu):{model_width}}  ") + safe("━" * filled, "cyan")
        line += safe("─" * (BAR_WIDTH - filled), "dim")
    memory = f"{used / 1024:.0f}/{total / 1024:.0f} GB" if used is not None and total else "?"
    line += safe(f" {memory:>9} {'?' if use is None else use:>4}%  ")
    if gpu["free"]:
        return line + safe("free", "green")
    programs = ", ".join(dict.fromkeys(process["name"] for process in gpu.get("processes") or []))
    return line + safe(why_busy(gpu), "red" if gpu.get("fault") else None) + safe(f"  {programs}", "dim")


def _partition(partition: PartitionSummary) -> Text:
    count = partition["gpus_free"]
    free = safe(f"{count} of {partition['gpus_total']} free", "green" if count else None)
    jobs = f", {partition['running']} running, {partition['pending']} waiting"
    return safe(f"{partition['name']}: {partition['gpu_type'] or 'GPUs'} ") + free + safe(jobs)
