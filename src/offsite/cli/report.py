"""What `show` prints: the report on a run. A launch ends with parts of the same."""

import shlex
import time

import click
import msgspec

from offsite.config.units import format_duration
from offsite.operations.metrics.settings import option_text
from offsite.operations.reports.details import RunReport, describe, idle_warning
from offsite.operations.runs.find import LocatedRun
from offsite.shared.records import stalls
from offsite.shared.replies import EarlierAttempt
from offsite.shared.schema import Input, RunStatus
from offsite.shared.text import format_size, some_of

from .console import gpus_held, print_fields, print_json, state_cell, styled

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
    told = _cause_fields(report, with_code=True)
    told = told or [("waiting" if status["state"] == "queued" else "message", status["message"] or "")]
    print_fields([*warnings, *told, *_progress(status, report), *_settings(status, report)])


def print_cause(run: LocatedRun) -> None:
    """After a run has failed and its message has been printed: what there is to add, on stderr."""
    said = run.status["message"] or ""
    fields = [
        (name, "\n".join(line for line in text.splitlines() if line[:300] not in said))
        for name, text in _cause_fields(describe(run))
    ]
    print_fields(fields, to_stderr=True)


def _cause_fields(report: RunReport, with_code: bool = False) -> list[tuple[str, str]]:
    if not (cause := report.cause):
        return []
    hints = [("hint", f"{hint.cure}\n(because of: {hint.evidence[0]})") for hint in report.hints or []]
    return [
        ("cause", f"{cause.code}: {cause.summary}" if with_code and cause.code else cause.summary),
        ("evidence", "\n".join(cause.evidence)),
        ("stacks", "\n".join(stalls.rows(report.stall)) if report.stall else ""),
        ("cure", cause.cure),
        *hints,
    ]


def _how_it_ended(earlier: EarlierAttempt) -> str:
    if earlier["state"] != "failed":
        return earlier["state"]
    return f"failed with status {earlier['exit_code']}" if earlier["reason"] == "exited" else earlier["reason"]


def _progress(status: RunStatus, report: RunReport) -> Fields:
    started, last, cost = status["started_at"], status.get("last_attempt"), status.get("cost")
    took = started and format_duration((status["ended_at"] or time.time()) - started)
    left = "" if report.time_left is None else f", {format_duration(report.time_left)} left"
    gpus = gpus_held(status)
    if use := report.gpu_use:
        now = "" if status["ended"] else f"{use.percent}% busy now, "
        gpus += f", {now}{use.mean_percent}% on average, {format_size(use.memory_mib * 2**20)} in use"
    earlier = ", ".join(f"{each['attempt']} {_how_it_ended(each)}" for each in report.earlier_attempts or [])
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
        ("in the hold", status["hold"]),
        ("job id", status["job_id"]),
        ("tags", ", ".join(status.get("tags") or [])),
        ("note", status.get("note")),
        ("W&B", status["wandb_run_name"]),
        ("tmux", status["tmux_name"]),
        ("notes", "\n".join(notes[-NOTES_SHOWN:])),
    ]


def _settings(status: RunStatus, report: RunReport) -> Fields:
    variables = [f"{name}={value}" for name, value in (report.variables or {}).items()]
    environment = ", ".join(f"{key} {value}" for key, value in (report.environment or {}).items() if value)
    return [
        ("command", report.command or status["command_name"]),
        ("needs", ", ".join(report.needs or [])),
        ("inputs", "\n".join(_input(path, each) for path, each in (report.inputs or {}).items())),
        ("rerun of", report.rerun_of),
        ("commit", report.commit),
        ("uncommitted", some_of(report.changed or [], NAMES_SHOWN) if report.commit else None),
        ("not sent", some_of(report.skipped or [], NAMES_SHOWN)),
        ("environment", environment or (report.command and status["started_at"] and "the host's own")),
        ("variables", "\n".join([*variables, *(f"{name}=(secret)" for name in report.secrets or [])])),
        (
            "options",
            " ".join(f"{key}={shlex.quote(option_text(key, value))}" for key, value in (report.options or {}).items()),
        ),
        ("folder", status.get("work_folder")),
        ("log", report.log_file),
        ("id", status["id"]),
    ]


def _input(path: str, source: Input) -> str:
    origin = f"{path} from {source['run']}:{source.get('match', source['pattern'])} (id {source['id']}"
    return origin + (f", {format_size(source['size'])}, sha256 {source['checksum']})" if "checksum" in source else ")")


def _clock(at: float | None) -> str | None:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at)) if at else None
