"""Everything that is known of one run: what it ran, how it is doing, and why it ended."""

import contextlib
import os
import posixpath
import re
import shlex
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from offsite.channel import requests
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.runs.find import LocatedRun
from offsite.shared.commands.placeholders import Words, fill_shell, fill_text, fill_words
from offsite.shared.errors import OffsiteError
from offsite.shared.logs.lines import CAUSE_BYTES, log_lines
from offsite.shared.schema import RunStatus, Spec
from offsite.shared.wire import Json

IDLE_PERCENT, IDLE_SECONDS = 2, 15 * 60
# Shown in other ways, or, as a webhook's address is, not at all.
NOT_OPTIONS = ("command", "name", "on", "vars", "env", "secrets", "hints", "notify", "snapshot_limit")
FIELDS = (
    *("cause", "hints", "time_left", "gpu_use", "command", "commit", "changed", "skipped", "variables", "secrets"),
    *("options", "environment", "earlier_attempts", "notes", "log_file", "details_error"),
)
_DEPENDENCY_FILES = ("requirements.txt", "pyproject.toml", "setup.py", "environment.yml", "pixi.toml", "Pipfile")


class Details(NamedTuple):
    """`facts` is the reply of agent/ops/details.py, and empty if the host gave none."""

    facts: Json
    lines: list[str]  # the end of the log
    dependency_files: Mapping[str, bytes] = {}  # for a run that has gone wrong


def fetch(found: LocatedRun, log_bytes: int) -> Details:
    ((facts, log),) = found.channel.stream(requests.details.read(ref=found.ref, log_bytes=log_bytes))
    files = _dependency_files(found.workspace.project, facts["spec"]) if has_gone_wrong(found.status) else {}
    return Details(facts, log_lines(log), files)


def _dependency_files(project: Project, spec: Spec) -> dict[str, bytes]:
    """As they are today. A lock also names what the project never asked for, so it is left out."""
    usual = [posixpath.join(folder, name) for folder in (spec["subfolder"], "") for name in _DEPENDENCY_FILES]
    files = {}
    for path in dict.fromkeys([spec["job"]["requirements"], *(spec.get("dependency_files") or ()), *usual]):
        is_inside = isinstance(path, str) and not re.search(r"^[/\\]|\.\.|:|\.lock$", path)
        if is_inside and os.path.isfile(project.root / path):
            with contextlib.suppress(OSError), open(project.root / path, "rb") as file:
                files[path] = file.read(2**20)
    return files


def command_text(command: str | list[str], values: Mapping[str, str], words: Words) -> str:
    """With what is known filled in, and as a shell would take it."""
    if isinstance(command, str):
        return fill_shell(command, values, words)
    return shlex.join(fill_words(command, values, words))


def has_gone_wrong(status: RunStatus) -> bool:
    return bool(status["ended"]) and status["state"] not in ("succeeded", "stopped")


def describe(found: LocatedRun) -> Json:
    """The run's public view with FIELDS added. Those that need a host that does not answer are None."""
    status = found.status
    details, report = Details({}, []), {**dict.fromkeys(FIELDS), **found.public()}
    if status.get("_cached"):
        # The view is from the index. A host that has just failed to answer is not waited for twice.
        report["details_error"] = f"{found.endpoint.host} does not answer."
    elif not status.get("_unreadable"):
        try:
            details = fetch(found, CAUSE_BYTES if has_gone_wrong(status) else 0)
            report.update(_from_host(details.facts))
        except OffsiteError as error:
            report["details_error"] = error.fact
    if status["deadline"] and not status["ended"]:
        report["time_left"] = max(0, round(status["deadline"] - time.time()))
    if has_gone_wrong(status):
        from .diagnosis import diagnose, match_hints

        report["cause"] = diagnose(status, details)._asdict()
        report["hints"] = [hint._asdict() for hint in match_hints(_hints(found, details), status, details)]
    return report


def gpu_use(samples: list[list[int]]) -> Json | None:
    """`idle_seconds` is by the host's clock, up to its last reading."""
    if not samples:
        return None
    at, percent, memory = samples[-1]
    idle_since = at
    for taken, used, _ in reversed(samples):
        if used > IDLE_PERCENT:
            break
        idle_since = taken
    mean = round(sum(sample[1] for sample in samples) / len(samples))
    return {"percent": percent, "mean_percent": mean, "memory_mib": memory, "idle_seconds": at - idle_since}


def idle_warning(status: RunStatus, use: Json | None) -> str | None:
    from offsite.config.units import format_duration

    if status["state"] != "running" or not use or use["idle_seconds"] < IDLE_SECONDS:
        return None
    return f"Its GPUs have been idle for {format_duration(use['idle_seconds'])}."


def _from_host(facts: Json) -> Json:
    spec, job = facts["spec"], facts["spec"]["job"]
    values = {**spec["vars"], "name": spec["name"]}
    usual = msgspec.to_builtins(Job())
    git = spec["git"] or {}
    return {
        "gpu_use": gpu_use(facts["samples"]),
        "command": command_text(spec["command"], values, spec["words"]),
        "commit": git.get("commit"),
        "changed": git.get("changed"),
        "skipped": spec["skipped"],
        "variables": {name: fill_text(value, values) for name, value in job["env"].items()},
        "secrets": job["secrets"],
        "options": {key: job[key] for key in job if key not in NOT_OPTIONS and job[key] != usual.get(key)},
        "environment": facts["environment"],
        "earlier_attempts": [
            {field: end.get(field) for field in ("attempt", "state", "reason", "exit_code")} for end in facts["earlier"]
        ],
        "notes": log_lines(facts["notes"].encode()),
        "log_file": facts["log_file"],
    }


def _hints(found: LocatedRun, details: Details) -> dict[str, str]:
    """Those of the launch, and those that its job has been given since."""
    if not details.facts:
        return {}
    spec, config = details.facts["spec"], found.workspace.config
    name = spec["request"]["job_name"]
    today = config.job_table(name).get("hints", {}) if name in config.job_names else {}
    return {**spec["job"]["hints"], **today}
