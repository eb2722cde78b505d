"""Why a run failed: the cause, the lines that prove it, and the cure."""

import re
from typing import NamedTuple

from offsite.shared.logs import failures
from offsite.shared.logs.failure_patterns import SIGNS
from offsite.shared.logs.failures import clipped
from offsite.shared.records.endings import ending_of
from offsite.shared.schema import End, RunStatus

from .cures import LAST_ATTEMPT, for_missing_command, for_missing_module, for_unsent_file, unsent_file
from .details import Details

FULL_BYTES = 2**20


class Cause(NamedTuple):
    code: str
    summary: str
    evidence: list[str]
    cure: str


def diagnose(status: RunStatus, details: Details) -> Cause:
    """For a run that ended badly. Without details, from its view alone."""
    summary, *said = (status["message"] or f"The run is {status['state']}.").splitlines()
    reason, name = status["reason"], status["name"]
    if reason == "exited":
        return _from_log(status, details, re.split(r"(?<=\.) ", summary)[0])
    hint = _hint_of(details.facts.get("end") or {}, reason, said)
    evidence = [line for line in said if line not in hint.splitlines()]
    if known := ending_of(reason).cure:
        last_words = [] if reason == "job_failed" else clipped(details.lines[-2:])
        is_chain = reason == "time_limit" and (details.facts.get("spec") or {}).get("job", {}).get("checkpoint")
        cure = LAST_ATTEMPT if is_chain else known
        return Cause(reason, summary, [*evidence, *last_words], hint or cure.format(name=name))
    own = Cause(reason, summary, evidence, hint)
    if reason != "command_not_found":
        return own
    sign = failures.first_sign(SIGNS, [summary, *said])
    return _sharpened(_named(sign, name) if sign else own, details)


def match_hints(hints: dict[str, str], status: RunStatus, details: Details) -> list[Cause]:
    lines = [*details.facts.get("notes", "").splitlines(), *details.lines, *(status["message"] or "").splitlines()]
    causes = []
    for pattern, cure in hints.items():
        matches = list(filter(re.compile(pattern).search, lines))
        if matches:
            causes.append(Cause("hint", f"The project knows this failure: {pattern}", clipped(matches[-1:]), cure))
    return causes


def _hint_of(end: End, reason: str, said: list[str]) -> str:
    if "hint" in end:
        return str(end["hint"] or "")
    return "" if ending_of(reason).cure else "".join(said[-1:])


def _named(cause: failures.Cause, name: str) -> Cause:
    return Cause(cause.code, cause.summary, cause.evidence, cause.cure.format(name=name))


def _from_log(status: RunStatus, details: Details, exited: str) -> Cause:
    # If the log is out of reach, the message still quotes it.
    quoted = re.findall(r"(?:Its last words|The log says): (.*)", status["message"] or "")
    found = failures.cause_in_log(details.lines or quoted, status["exit_code"])
    evidence = [exited, *found.evidence] if found.summary and not found.proof else found.evidence
    cause = _named(found._replace(summary=found.summary or exited, evidence=evidence), status["name"])
    free = details.facts.get("free_bytes")
    if cause.code in ("exited", "exception") and free is not None and free < FULL_BYTES:
        # On a full disk the job cannot even log its complaint.
        full = next(sign for sign in SIGNS if sign.code == "disk_full")
        return Cause(full.code, full.summary, [*cause.evidence, f"{free} bytes are free in its folder"], full.cure)
    return _sharpened(cause, details)


def _sharpened(cause: Cause, details: Details) -> Cause:
    """Uses what is known of the host, of the snapshot and of the project today."""
    if not details.facts:
        return cause
    spec, python3 = details.facts["spec"], details.facts["python3"]
    if missing := re.fullmatch(r"There is no command (\S+) on the host\.", cause.summary):
        if missing[1] == "python" and python3 and not (details.facts["environment"] or {}).get("image"):
            cure = f"Write python3 in the command ({python3} is there), or name an environment with `venv` or `conda`."
            return cause._replace(summary="The host has python3, but no command called python.", cure=cure)
        return cause._replace(cure=for_missing_command(missing[1]) or cause.cure)
    # A traceback's own lines and a job's last words name files that are not missing.
    complaints = cause.evidence if cause.code in ("missing_file", "missing_module") else []
    if cause.code in ("exception", "exited"):
        is_about_a_file = re.compile(r"(?i)not found|not exist|missing|open").search
        complaints = list(filter(is_about_a_file, cause.evidence[-1:]))
    if unsent := unsent_file(complaints, spec, as_modules=cause.code == "missing_module"):
        summary, cure = for_unsent_file(unsent, spec)
        return Cause("skipped_file", summary, cause.evidence, cure)
    if cause.code == "exception":  # so that an editor here can open the file
        inside = f'File "{spec["work"]}/'
        return cause._replace(evidence=[line.replace(inside, 'File "') for line in cause.evidence])
    if cause.code == "missing_module":
        module = cause.summary.split()[-1].rstrip(".")
        return cause._replace(cure=for_missing_module(module, spec, details.dependency_files) or cause.cure)
    return cause
