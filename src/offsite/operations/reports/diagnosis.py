"""Why a run failed: the cause, the lines that prove it, and the cure."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from offsite.shared.logs.failure_patterns import KNOWN_FAILURES
from offsite.shared.logs.failures import Cause, cause_in_log, clipped, first_match
from offsite.shared.records.endings import ending_of
from offsite.shared.replies.details import AttemptFacts
from offsite.shared.schema import RunStatus

from .cures import LAST_ATTEMPT, for_missing_command, for_missing_module, for_unsent_file

FULL_BYTES = 2**20


class Details(NamedTuple):
    facts: AttemptFacts
    lines: list[str]  # the end of the log
    dependency_files: Mapping[str, bytes] = {}  # for a run that has gone wrong


class Diagnosis(Struct):
    code: str | None
    summary: str
    evidence: list[str]
    cure: str


def diagnose(status: RunStatus, details: Details | None) -> Diagnosis:
    """For a run that ended badly. Without details, from its status alone."""
    summary, *said = (status["message"] or f"The run is {status['state']}.").splitlines()
    reason, name = status["reason"], status["name"]
    if reason == "exited":
        return _from_log(status, details, re.split(r"(?<=\.) ", summary)[0])
    cure, end = ending_of(reason).cure, details.facts["end"] if details else None
    # Where the hint is not stored apart, it is the last line of an error's message.
    hint = end["hint"] if end and "hint" in end else "" if cure else "".join(said[-1:])
    evidence = [line for line in said if line not in hint.splitlines()]
    if cure and details and reason != "job_failed":
        evidence += clipped(details.lines[-2:])
    if reason == "time_limit" and details and details.facts["spec"]["job"]["checkpoint"]:
        cure = LAST_ATTEMPT
    own = Diagnosis(reason, summary, evidence, hint or cure.format(name=name))
    if reason != "command_not_found":
        return own
    cause = first_match(KNOWN_FAILURES, [summary, *said])
    return _refined(_for_run(cause, name) if cause else own, details)


def match_hints(hints: dict[str, str], status: RunStatus, details: Details) -> list[Diagnosis]:
    lines = [*details.facts["notes"].splitlines(), *details.lines, *(status["message"] or "").splitlines()]
    return [
        Diagnosis("hint", f"The project knows this failure: {pattern}", clipped(matches[-1:]), cure)
        for pattern, cure in hints.items()
        if (matches := list(filter(re.compile(pattern).search, lines)))
    ]


def _for_run(cause: Cause, name: str) -> Diagnosis:
    return Diagnosis(cause.code, cause.summary, cause.evidence, cause.cure.format(name=name))


def _from_log(status: RunStatus, details: Details | None, exited: str) -> Diagnosis:
    # If the log is out of reach, the message still quotes it.
    quoted = re.findall(r"(?:Its last words|The log says): (.*)", status["message"] or "")
    cause = cause_in_log(details.lines if details and details.lines else quoted, status["exit_code"])
    evidence = [exited, *cause.evidence] if cause.summary and not cause.proof else cause.evidence
    free = details.facts["free_bytes"] if details else None
    if cause.code in ("exited", "exception") and free is not None and free < FULL_BYTES:
        # On a full disk the job cannot even log its complaint.
        full = next(known for known in KNOWN_FAILURES if known.code == "disk_full")
        return Diagnosis(full.code, full.summary, [*evidence, f"{free} bytes are free in its folder"], full.cure)
    cause = cause._replace(summary=cause.summary or exited, evidence=evidence)
    return _refined(_for_run(cause, status["name"]), details)


def _refined(cause: Diagnosis, details: Details | None) -> Diagnosis:
    """Adds what is known of the host, of the snapshot and of the project today."""
    if not details:
        return cause
    spec, python3 = details.facts["spec"], details.facts["python3"]
    if missing := re.fullmatch(r"There is no command (\S+) on the host\.", cause.summary):
        if missing[1] == "python" and python3 and not (details.facts["environment"] or {}).get("image"):
            cure = f"Write python3 in the command ({python3} is there), or name an environment with `venv` or `conda`."
            return Diagnosis(cause.code, "The host has python3, but no command called python.", cause.evidence, cure)
        cause.cure = for_missing_command(missing[1]) or cause.cure
        return cause
    # A traceback's own lines and a job's last words name files that are not missing.
    complaints = cause.evidence if cause.code in ("missing_file", "missing_module") else []
    if cause.code in ("exception", "exited"):
        complaints = [line for line in cause.evidence[-1:] if re.search(r"(?i)not found|not exist|missing|open", line)]
    if unsent := for_unsent_file(complaints, spec, as_modules=cause.code == "missing_module"):
        cause.code, (cause.summary, cause.cure) = "skipped_file", unsent
    elif cause.code == "exception":  # so that an editor here can open the file
        cause.evidence = [line.replace(f'File "{spec["work"]}/', 'File "') for line in cause.evidence]
    elif cause.code == "missing_module":
        module = cause.summary.split()[-1].rstrip(".")
        cause.cure = for_missing_module(module, spec, details.dependency_files) or cause.cure
    return cause
