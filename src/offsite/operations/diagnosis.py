"""Why a run failed: the cause, the lines that prove it, and the cure."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..agent.wire import Json
from .details import Details
from .diagnosis_signs import CURES, ECHOES, NAME_THE_ENVIRONMENT, SIGNS, Sign

LAST_WORDS = 30  # lines that count when there is no traceback
AFTERMATH = 400  # lines that launchers and other ranks may print after the one that matters
EVIDENCE_LINES, EVIDENCE_WIDTH = 3, 400
FULL_BYTES = 2**20
_RANK = re.compile(r"^(\[(rank|default)\d+\]: ?)+")
_RELAYED = re.compile(r"ChildFailedError|CalledProcessError|SignalException|ProcessExitedException")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct cause")
_WARNING = re.compile(r"Warning: |\bWARNING\b|\b[Ww]arning:")


class Cause(NamedTuple):
    code: str
    summary: str
    evidence: list[str]
    cure: str


class Raised(NamedTuple):
    """A traceback, as line numbers."""

    start: int
    frame: int  # the innermost
    error: int


def diagnose(view: Json, details: Details) -> Cause:
    """For a run that ended badly. Without details, from its view alone."""
    summary, *said = (view["message"] or f"The run is {view['state']}.").splitlines()
    reason, name = view["reason"], view["name"]
    if reason in CURES:
        return Cause(reason, summary, [*said, *_clipped(details.lines[-2:])], CURES[reason].format(name=name))
    if reason != "exited":
        # offsite's own errors end with their cure.
        own = Cause(reason, summary, said[:-1], "".join(said[-1:]))
        if reason != "command_not_found":
            return own
        return _sharpened(_first_sign(SIGNS, [summary, *said], name) or own, details)
    cause = _from_log([_RANK.sub("", line) for line in details.lines], view, summary.partition(" Its last words")[0])
    free = details.facts.get("free_bytes")
    if cause.code in ("exited", "exception") and free is not None and free < FULL_BYTES:
        # On a full disk the job cannot even log its complaint.
        full = next(sign for sign in SIGNS if sign.code == "disk_full")
        return Cause(full.code, full.summary, [*cause.evidence, f"{free} bytes are free in its folder"], full.cure)
    return _sharpened(cause, details)


def match_hints(hints: dict[str, str], view: Json, details: Details) -> list[Cause]:
    lines = [*details.facts.get("notes", "").splitlines(), *details.lines, *(view["message"] or "").splitlines()]
    causes = []
    for pattern, cure in hints.items():
        matches = list(filter(re.compile(pattern).search, lines))
        if matches:
            causes.append(Cause("hint", f"The project knows this failure: {pattern}", _clipped(matches[-1:]), cure))
    return causes


def _from_log(lines: list[str], view: Json, summary: str) -> Cause:
    """Errors that the job survived are passed over: only its last traceback and its last words count."""
    name, status = view["name"], view["exit_code"]
    lines = lines[-AFTERMATH:]
    for sign in SIGNS:
        if sign.signal and status == 128 + sign.signal:
            told = _first_sign([each for each in SIGNS if each.code == "host_out_of_memory"], lines[-3:], name)
            return told or Cause(sign.code, sign.summary, [summary, *_clipped(lines[-2:])], sign.cure.format(name=name))
    tracebacks = _tracebacks(lines)
    own = [t for t in tracebacks if not _RELAYED.search(lines[t.error]) and not _first_sign(ECHOES, [lines[t.error]])]
    start = min([max(0, len(lines) - LAST_WORDS), *(t.start - LAST_WORDS for t in tracebacks[:1])])
    if own:
        start = own[-1].start
        for earlier in reversed(tracebacks):
            if earlier.error < start and _CHAINED.search(lines[start - 1]):
                start = earlier.start
    source = {number for each in tracebacks for number in range(each.start, each.error)}
    said = [line for n, line in enumerate(lines) if n >= start and n not in source and not _WARNING.search(line)]
    cause = _first_sign(SIGNS, said, name)
    if cause or not own:
        cure = f"`offsite logs {name}` has the whole output."
        return cause or _first_sign(ECHOES, said, name) or Cause("exited", summary, _clipped(lines[-3:]), cure)
    last = own[-1]
    evidence = _clipped([*lines[last.frame : last.error][:2], lines[last.error]])
    cure = f"Fix it, then `offsite resume {name} --sync` runs the new code."
    return Cause("exception", f"The program raised {lines[last.error].partition(':')[0][:80]}.", evidence, cure)


def _tracebacks(lines: list[str]) -> list[Raised]:
    found, start, frame = [], None, 0
    for number, line in enumerate(lines):
        if line.startswith('  File "'):
            # A syntax error has no heading.
            heading = number > 0 and "Traceback (most" in lines[number - 1]
            start, frame = number - heading if start is None else start, number
        elif start is not None and re.match(r"[A-Za-z_][\w.]*(: |:?$)", line):
            found.append(Raised(start, frame, number))
            start = None
    return found


def _first_sign(signs: Iterable[Sign], lines: Sequence[str], name: str = "") -> Cause | None:
    for sign in signs:
        matches = list(filter(None, map(re.compile(sign.pattern).search, lines)))
        if matches:
            groups = {key.rstrip("_"): value for key, value in matches[0].groupdict().items() if value}
            evidence = _clipped(dict.fromkeys(match.string for match in matches))[:EVIDENCE_LINES]
            return Cause(sign.code, sign.summary.format(**groups), evidence, sign.cure.format(name=name))
    return None


def _sharpened(cause: Cause, details: Details) -> Cause:
    """Uses what is known of the host and of the snapshot."""
    if not details.facts:
        return cause
    spec, python3 = details.facts["spec"], details.facts["python3"]
    in_container = (details.facts["environment"] or {}).get("image")
    if cause.code == "missing_command" and " python on " in cause.summary and python3 and not in_container:
        cure = f"Write python3 in the command ({python3} is there), or name an environment with `venv` or `conda`."
        return cause._replace(summary="The host has python3, but no command called python.", cure=cure)
    if cause.code not in ("missing_file", "missing_module", "exception", "exited"):
        return cause
    # A traceback's own lines and a job's last words name files that are not missing.
    complaints = cause.evidence if cause.code.startswith("missing") else cause.evidence[-1:]
    if cause.code in ("exception", "exited") and not re.search(
        r"(?i)not found|not exist|missing|open", str(complaints)
    ):
        return cause
    skipped = _skipped_among(complaints, spec, as_modules=cause.code == "missing_module")
    if skipped is None:
        return cause
    again = f"`offsite resume {spec['name']} --sync -o data={skipped}`"
    cure = (
        f'Add data = ["{skipped}"] to the job in offsite.toml, or run {again}. Data is sent once, and shared by runs.'
    )
    if posixpath.basename(skipped) == ".env":
        cure = f"Pass --env-file {skipped}, which hands its variables to the job as secrets."
    elif re.search(r"venv$", skipped):
        cure = "An environment cannot be copied. For each package that the job needs, " + NAME_THE_ENVIRONMENT
    return Cause("skipped_file", f"{skipped} was not sent, because it is ignored.", cause.evidence, cure)


def _skipped_among(lines: list[str], spec: Json, as_modules: bool) -> str | None:
    text = "\n".join(lines)
    words = [*re.findall(r"'([^'\n]+)'", text), *re.findall(r'"([^"\n]+)"', text), *re.findall(r"[^\s'\":,()]+", text)]
    if as_modules:
        words = [name.replace(".", "/") + end for name in re.findall(r"named '?([\w.]+)", text) for end in ("", ".py")]
    paths = [posixpath.normpath(posixpath.join(spec["cwd"], word.rstrip("."))) + "/" for word in words]
    for path in paths:
        for skipped in (each.rstrip("/") for each in spec["skipped"]):
            if path.startswith(posixpath.join(spec["work"], skipped, "")):
                return str(skipped)
    return None


def _clipped(lines: Iterable[str]) -> list[str]:
    return [line.strip()[:EVIDENCE_WIDTH] for line in lines]
