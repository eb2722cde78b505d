"""`show`."""

import json
import time
from typing import TYPE_CHECKING, cast

import click

from offsite.cli.common import command, json_option, on_option, run_argument, workspace
from offsite.cli.console import gpus_held, print_fields, print_json, state_cell, styled
from offsite.shared.wire import Json

if TYPE_CHECKING:
    from offsite.operations.runs.find import LocatedRun

Fields = list[tuple[str, object]]
NAMES_SHOWN, NOTES_SHOWN = 8, 4


@command("show")
@run_argument()
@on_option
@click.option("--metric", metavar="NAME", help="Show this number from the log, and rank by it: loss, max:accuracy.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a sweep's ranking as CSV.")
@json_option
def show(name: str | None, on: str | None, metric: str | None, as_csv: bool, as_json: bool) -> None:
    """Explain a run: why it failed or waits, how it is doing, and what it ran. For a sweep, rank its trials.

    RUN is a name, a unique prefix or a W&B run name. By default it is the project's latest run.
    """
    from offsite.operations.reports.details import describe
    from offsite.operations.runs.find import select

    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    runs = select(workspace(), name, on)
    if len(runs) > 1 or as_csv or metric:
        from offsite.cli.sweeps import print_ranking

        print_ranking(runs, as_json, as_csv, metric)
    elif as_json:
        print_json(describe(runs[0]))
    else:
        _print_report(describe(runs[0]))


def print_cause(found: "LocatedRun") -> None:
    """After a run has failed and its message has been printed: what there is to add, on stderr."""
    from offsite.operations.reports.details import describe

    report = describe(found)
    said = report["message"] or ""
    fields: Fields = [
        (name, "\n".join(line for line in str(text).splitlines() if line[:300] not in said))
        for name, text in cause_fields(report)
    ]
    print_fields(fields, to_stderr=True)


def cause_fields(report: Json) -> Fields:
    cause = report["cause"]
    if not cause:
        return []
    fields: Fields = [("cause", cause["summary"]), ("evidence", "\n".join(cause["evidence"])), ("cure", cause["cure"])]
    return fields + [("hint", f"{hint['cure']}\n(because of: {hint['evidence'][0]})") for hint in report["hints"]]


def _print_report(run: Json) -> None:
    from offsite.operations.reports.details import idle_warning

    hosts = ", ".join(run["hosts"] or filter(None, [run["host"]]))
    where = f" on {hosts}" if hosts else ""
    status = f", exit status {run['exit_code']}" if run["exit_code"] else ""
    state, colour = cast(tuple[str, str | None], state_cell(run))
    click.echo(f"{styled(run['name'], bold=True)} {styled(state, colour, bold=True)}{styled(where + status)}")
    warnings: Fields = []
    if run["details_error"]:
        warnings.append(("warning", f"{run['details_error']} This is what was last seen."))
    if idle := idle_warning(run, run["gpu_use"]):
        look = f"It may hang, or train on the CPU: see `offsite logs -n 20 {run['name']}`."
        warnings.append(("warning", f"{idle} {look}"))
    label = "waiting" if run["state"] == "queued" else "message"
    told = cause_fields(run) or [(label, run["message"])]
    print_fields([*warnings, *told, *_progress(run), *_recipe(run)])


def _progress(run: Json) -> Fields:
    from offsite.config.units import format_duration, format_size

    started, use, last = run["started_at"], run["gpu_use"], run.get("last_attempt")
    took = started and format_duration((run["ended_at"] or time.time()) - started)
    left = "" if run["time_left"] is None else f", {format_duration(run['time_left'])} left"
    gpus = gpus_held(run)
    if use:
        now = "" if run["ended"] else f"{use['percent']}% busy now, "
        gpus += f", {now}{use['mean_percent']}% on average, {format_size(use['memory_mib'] * 2**20)} in use"
    earlier = ", ".join(f"{each['attempt']} {each['state']}" for each in run["earlier_attempts"] or [])
    attempt = f"{run['attempt']} of {last}" + (f" (before it: {earlier})" if earlier else "")
    notes = [note for note in run["notes"] or [] if not note.startswith("Environment: ")]
    return [
        ("submitted", None if started else _clock(run["created_at"])),
        ("may start", _clock(run["estimated_start"])),
        ("started", _clock(started)),
        ("time", took and took + left),
        ("attempt", attempt if last and last > 1 else None),
        ("GPUs", gpus.removeprefix(", ")),
        ("cost", None if run.get("cost") is None else f"about ${run['cost']:.2f}"),
        ("job id", run["job_id"]),
        ("W&B", run["wandb_run_name"]),
        ("tmux", run["tmux_name"]),
        ("notes", "\n".join(notes[-NOTES_SHOWN:])),
    ]


def _recipe(run: Json) -> Fields:
    variables = [f"{name}={value}" for name, value in (run["variables"] or {}).items()]
    environment = ", ".join(f"{key} {value}" for key, value in (run["environment"] or {}).items() if value)
    return [
        ("command", run["command"] or run["command_name"]),
        ("commit", run["commit"]),
        ("uncommitted", _some(run["changed"]) if run["commit"] else None),
        ("not sent", _some(run["skipped"])),
        ("environment", environment or (run["command"] and run["started_at"] and "the host's own")),
        ("variables", "\n".join([*variables, *(f"{name}=(secret)" for name in run["secrets"] or [])])),
        ("options", " ".join(_option(key, value) for key, value in (run["options"] or {}).items())),
        ("folder", run.get("work_folder")),
        ("log", run["log_file"]),
        ("id", run["id"]),
    ]


def _option(key: str, value: object) -> str:
    """As -o takes it."""
    import shlex

    from offsite.config.units import format_duration, format_size

    if key == "gpus" and isinstance(value, dict):
        value = ":".join(str(part) for part in (value["type"], value["count"]) if part is not None)
    elif key in ("time", "grace") and isinstance(value, int | float):
        value = format_duration(value)
    elif key in ("memory", "gpu_memory", "bwlimit") and isinstance(value, int):
        value = format_size(value).replace(" ", "")
    return f"{key}={shlex.quote(value if isinstance(value, str) else json.dumps(value))}"


def _some(names: list[str] | None) -> str:
    more = len(names or []) - NAMES_SHOWN
    return ", ".join((names or [])[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _clock(at: float | None) -> str | None:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) if at else None
