"""Everything that is known of one run: what it ran, how it is doing, and why it ended."""

import contextlib
import os
import posixpath
import re
import shlex
import time
from collections.abc import Mapping

import msgspec

from offsite.channel import requests
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.units import format_duration
from offsite.operations.runs.find import LocatedRun
from offsite.shared.calls import is_call
from offsite.shared.commands.placeholders import Words, fill_shell, fill_text, fill_words
from offsite.shared.errors import OffsiteError
from offsite.shared.logs.lines import CAUSE_BYTES, log_lines
from offsite.shared.records.stalls import Stall
from offsite.shared.replies import AttemptFacts, EarlierAttempt
from offsite.shared.schema import Command, EnvironmentFacts, Input, JobKeys, RunStatus, Spec

from .diagnosis import Details, Diagnosis, diagnose, match_hints

IDLE_PERCENT, IDLE_SECONDS = 2, 15 * 60
# Shown in other ways, or, as a webhook's address is, not at all.
NOT_OPTIONS = (
    "command",
    "name",
    "on",
    "vars",
    "env",
    "secrets",
    "hints",
    "notify",
    "snapshot_limit",
    "tags",
    "note",
    "needs",
    "inputs",
)
_DEPENDENCY_FILES = ("requirements.txt", "pyproject.toml", "setup.py", "environment.yml", "pixi.toml", "Pipfile")


class GpuUse(msgspec.Struct):
    percent: int
    mean_percent: int
    memory_mib: int
    idle_seconds: int  # by the host's clock, up to its last reading


class RunReport(msgspec.Struct):
    """What `show --json` adds to a run's status. What needs a host that does not answer is None."""

    cause: Diagnosis | None = None
    hints: list[Diagnosis] | None = None
    stall: Stall | None = None
    time_left: int | None = None
    gpu_use: GpuUse | None = None
    command: str | None = None
    commit: str | None = None
    changed: list[str] | None = None
    skipped: list[str] | None = None
    variables: dict[str, str] | None = None
    secrets: list[str] | None = None
    options: dict[str, object] | None = None  # the job's keys that differ from their defaults
    needs: list[str] | None = None
    inputs: dict[str, Input] | None = None
    rerun_of: str | None = None  # an id
    environment: EnvironmentFacts | None = None
    earlier_attempts: list[EarlierAttempt] | None = None
    notes: list[str] | None = None
    log_file: str | None = None
    details_error: str | None = None


def fetch(run: LocatedRun, log_bytes: int) -> Details:
    ((facts, log),) = run.channel.stream(requests.details.read(ref=run.ref, log_bytes=log_bytes))
    files = _dependency_files(run.workspace.project, facts["spec"]) if has_gone_wrong(run.status) else {}
    return Details(facts, log_lines(log), files)


def _dependency_files(project: Project, spec: Spec) -> dict[str, bytes]:
    """As they are today. A lock also names what the project never asked for, so it is left out."""
    usual = [posixpath.join(folder, name) for folder in (spec["subfolder"], "") for name in _DEPENDENCY_FILES]
    files = {}
    for path in dict.fromkeys([spec["job"]["requirements"], *spec["dependency_files"], *usual]):
        if path and not re.search(r"^[/\\]|\.\.|:|\.lock$", path) and os.path.isfile(project.root / path):
            with contextlib.suppress(OSError), open(project.root / path, "rb") as file:
                files[path] = file.read(2**20)
    return files


def command_text(command: Command, values: Mapping[str, str], words: Words) -> str:
    """With what is known filled in, and as a shell would take it."""
    if isinstance(command, str):
        return fill_shell(command, values, words)
    return shlex.join(fill_words(command, values, words))


def has_gone_wrong(status: RunStatus) -> bool:
    return status["ended"] and status["state"] not in ("succeeded", "stopped")


def describe(run: LocatedRun) -> RunReport:
    status, details, report = run.status, None, RunReport()
    if run.copy:
        report = describe(run.copy)
        report.details_error = f"{run.endpoint.host} does not answer."
        return report
    if status.get("_cached"):
        # The status is from the index. A host that has just failed to answer is not waited for twice.
        report.details_error = f"{run.endpoint.host} does not answer."
    elif not status.get("_unreadable"):
        try:
            details = fetch(run, CAUSE_BYTES if has_gone_wrong(status) else 0)
            report = _from_host(details.facts)
        except OffsiteError as error:
            report.details_error = error.fact
    if status["deadline"] and not status["ended"]:
        report.time_left = max(0, round(status["deadline"] - time.time()))
    if has_gone_wrong(status):
        report.cause = diagnose(status, details)
        report.hints = match_hints(_hints(run, details.facts["spec"]), status, details) if details else []
    return report


def gpu_use(samples: list[list[int]]) -> GpuUse | None:
    if not samples:
        return None
    at, percent, memory = samples[-1]
    idle_since = at
    for taken, used, _ in reversed(samples):
        if used > IDLE_PERCENT:
            break
        idle_since = taken
    return GpuUse(percent, round(sum(sample[1] for sample in samples) / len(samples)), memory, at - idle_since)


def idle_warning(status: RunStatus, use: GpuUse | None) -> str | None:
    if status["state"] != "running" or not use or use.idle_seconds < IDLE_SECONDS:
        return None
    return f"Its GPUs have been idle for {format_duration(use.idle_seconds)}."


def changed_options(job: JobKeys) -> dict[str, object]:
    """The keys that differ from their defaults."""
    usual = msgspec.to_builtins(Job())
    return {key: value for key, value in job.items() if key not in NOT_OPTIONS and value != usual.get(key)}


def _call_text(spec: Spec) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in (spec["settings"] or {}).items())
    return f"a call of {spec['command_name']}" + f", with {settings}" * bool(settings)


def _from_host(facts: AttemptFacts) -> RunReport:
    spec, job, git = facts["spec"], facts["spec"]["job"], facts["spec"]["git"]
    values = {**spec["vars"], "name": spec["name"]}
    return RunReport(
        stall=facts["stall"],
        gpu_use=gpu_use(facts["samples"]),
        command=_call_text(spec) if is_call(spec["command"]) else command_text(spec["command"], values, spec["words"]),
        commit=git["commit"] if git else None,
        changed=git["changed"] if git else None,
        skipped=spec["skipped"],
        variables={name: fill_text(value, values) for name, value in job["env"].items()},
        secrets=job["secrets"],
        options=changed_options(job),
        needs=job["needs"],
        inputs=spec["inputs"],
        rerun_of=spec["original"]["id"] if spec["original"] else None,
        environment=facts["environment"],
        earlier_attempts=facts["earlier"],
        notes=log_lines(facts["notes"].encode()),
        log_file=facts["log_file"],
    )


def _hints(run: LocatedRun, spec: Spec) -> dict[str, str]:
    """Those of the launch, and those that its job has been given since."""
    name, config = spec["request"]["job_name"], run.workspace.config
    today = config.job_table(name).get("hints", {}) if name in config.job_names else {}
    return {**spec["job"]["hints"], **today}
