"""What `show` prints: the report on a run, or the ranking of a sweep. A launch ends with parts of the same."""

import csv
import json
import re
import shlex
import sys
import time
from collections.abc import Sequence

import click
import msgspec

from offsite.config.units import format_duration
from offsite.operations.reports.details import RunReport, describe, idle_warning
from offsite.operations.reports.ranking import Ranking, rank_trials
from offsite.operations.runs.find import LocatedRun, last_seen_at, runs_named
from offsite.operations.runs.names import varying_keys
from offsite.shared.schema import RunStatus
from offsite.shared.text import format_size, some_of

from .console import Cell, gpus_held, plain, print_fields, print_json, print_table, state_cell, styled, warn

Fields = list[tuple[str, object]]
NAMES_SHOWN, NOTES_SHOWN = 8, 4


def print_report(run: LocatedRun, as_json: bool) -> None:
    status, report = run.status, describe(run)
    if as_json:
        print_json({**msgspec.to_builtins(report), **run.public()})
        return
    name, hosts = status["name"], ", ".join(status["hosts"] or filter(None, [status["host"]]))
    where = f" on {hosts}" if hosts else ""
    exited = f", exit status {status['exit_code']}" if status["exit_code"] else ""
    state = state_cell(status)
    click.echo(f"{styled(name, bold=True)} {styled(state[0], state[1], bold=True)}{styled(where + exited)}")
    idle = idle_warning(status, report.gpu_use)
    warnings = [
        ("warning", report.details_error and f"{report.details_error} This is what was last seen."),
        ("warning", idle and f"{idle} It may hang, or train on the CPU: see `offsite logs -n 20 {name}`."),
    ]
    told = _cause_fields(report) or [("waiting" if status["state"] == "queued" else "message", status["message"] or "")]
    print_fields([*warnings, *told, *_progress(status, report), *_settings(status, report)])


def print_cause(run: LocatedRun) -> None:
    """After a run has failed and its message has been printed: what there is to add, on stderr."""
    said = run.status["message"] or ""
    fields = [
        (name, "\n".join(line for line in text.splitlines() if line[:300] not in said))
        for name, text in _cause_fields(describe(run))
    ]
    print_fields(fields, to_stderr=True)


def _cause_fields(report: RunReport) -> list[tuple[str, str]]:
    if not (cause := report.cause):
        return []
    hints = [("hint", f"{hint.cure}\n(because of: {hint.evidence[0]})") for hint in report.hints or []]
    return [("cause", cause.summary), ("evidence", "\n".join(cause.evidence)), ("cure", cause.cure), *hints]


def _progress(status: RunStatus, report: RunReport) -> Fields:
    started, last, cost = status["started_at"], status.get("last_attempt"), status.get("cost")
    took = started and format_duration((status["ended_at"] or time.time()) - started)
    left = "" if report.time_left is None else f", {format_duration(report.time_left)} left"
    gpus = gpus_held(status)
    if use := report.gpu_use:
        now = "" if status["ended"] else f"{use.percent}% busy now, "
        gpus += f", {now}{use.mean_percent}% on average, {format_size(use.memory_mib * 2**20)} in use"
    earlier = ", ".join(f"{each['attempt']} {each['state']}" for each in report.earlier_attempts or [])
    attempt = f"{status['attempt']} of {last}" + (f" (before it: {earlier})" if earlier else "")
    notes = [note for note in report.notes or [] if not note.startswith("Environment: ")]
    return [
        ("submitted", None if started else _clock(status["created_at"])),
        ("may start", _clock(status["estimated_start"])),
        ("started", _clock(started)),
        ("time", took and took + left),
        ("attempt", attempt if last and last > 1 else None),
        ("GPUs", gpus.removeprefix(", ")),
        ("cost", None if cost is None else f"about ${cost:.2f}"),
        ("job id", status["job_id"]),
        ("W&B", status["wandb_run_name"]),
        ("tmux", status["tmux_name"]),
        ("notes", "\n".join(notes[-NOTES_SHOWN:])),
    ]


def _settings(status: RunStatus, report: RunReport) -> Fields:
    variables = [f"{name}={value}" for name, value in (report.variables or {}).items()]
    environment = ", ".join(f"{key} {value}" for key, value in (report.environment or {}).items() if value)
    return [
        ("command", report.command or status["command_name"]),
        ("commit", report.commit),
        ("uncommitted", some_of(report.changed or [], NAMES_SHOWN) if report.commit else None),
        ("not sent", some_of(report.skipped or [], NAMES_SHOWN)),
        ("environment", environment or (report.command and status["started_at"] and "the host's own")),
        ("variables", "\n".join([*variables, *(f"{name}=(secret)" for name in report.secrets or [])])),
        ("options", " ".join(_option(key, value) for key, value in (report.options or {}).items())),
        ("folder", status.get("work_folder")),
        ("log", report.log_file),
        ("id", status["id"]),
    ]


def _option(key: str, value: object) -> str:
    """As -o takes it."""
    if key == "gpus" and isinstance(value, dict):
        value = ":".join(str(part) for part in (value["type"], value["count"]) if part is not None)
    elif key in ("time", "grace") and isinstance(value, int | float):
        value = format_duration(value)
    elif key in ("memory", "gpu_memory", "bwlimit") and isinstance(value, int):
        value = format_size(value).replace(" ", "")
    return f"{key}={shlex.quote(value if isinstance(value, str) else json.dumps(value))}"


def _clock(at: float | None) -> str | None:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) if at else None


def print_ranking(runs: Sequence[LocatedRun], as_json: bool, as_csv: bool, metric: str | None = None) -> None:
    ranking = rank_trials(runs, metric)
    for error in ranking.errors:
        warn(f"{error.fact} Its trials are not ranked.")
    if as_json:
        print_json([{**each.run.public(), **each.fields(ranking.metric)} for each in ranking.trials])
    elif as_csv:
        _print_csv(ranking)
    else:
        _print_ranking_table(ranking)
    succeeded = [each for each in ranking.trials if each.run.status["state"] == "succeeded"]
    if ranking.metric and succeeded and not ranking.errors and not any(each.reading for each in succeeded):
        warn(f"No trial's log has a number after `{ranking.metric}`, as in {ranking.metric}=0.25.")


def with_earlier_trials(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """A launch may run only some of a sweep's trials. The others are taken into its ranking."""
    workspace, name = runs[0].workspace, runs[0].group
    own, endpoints = {run.name for run in runs}, last_seen_at(workspace, name)
    seen = {status["name"] for endpoint in endpoints for status in workspace.index.statuses(endpoint)}
    if not any(each.startswith(name + "/") for each in seen - own):
        return list(runs)
    others = [run for run in runs_named(workspace, name, endpoints).runs if run.name not in own]
    return sorted([*runs, *others], key=lambda run: run.name)


def _print_ranking_table(ranking: Ranking) -> None:
    """Only the settings that differ, and no column that is empty."""
    settings = [each.settings for each in ranking.trials]
    keys = varying_keys(settings) if len(settings) > 1 else list(settings[0])
    header = ["RANK", "TRIAL", "LABEL", "STATE", ranking.metric or "", "TIME", *keys]
    rows: list[list[Cell]] = [
        [
            str(each.rank or ""),
            each.run.name,
            each.run.status.get("label") or "",
            state_cell(each.run.status),
            each.reading,
            format_duration(each.seconds) if each.seconds else "",
            *(each.settings.get(key, "") for key in keys),
        ]
        for each in ranking.trials
    ]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    print_table([header[column] for column in used], [[row[column] or "-" for column in used] for row in rows])


def _print_csv(ranking: Ranking) -> None:
    keys = list(dict.fromkeys(key for each in ranking.trials for key in each.settings))
    rows: list[list[object]] = [["rank", "trial", "label", "state", ranking.metric or "metric", "seconds", *keys]]
    for each in ranking.trials:
        status, seconds = each.run.status, each.seconds and round(each.seconds, 1)
        settings = [each.settings.get(key) for key in keys]
        value = each.not_finite or each.value
        rows.append([each.rank, status["name"], status.get("label"), status["state"], value, seconds, *settings])
    csv.writer(sys.stdout, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = "" if cell is None else plain(cell)
    is_number = re.fullmatch(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-inf", text)
    return f"'{text}" if re.match(r"\s*[=+@-]|\t", text) and not is_number else text
