"""Reads from the end of a failed job's log why it failed. The run's message and `show` both come from here."""

import re
from typing import Iterable, List, NamedTuple, Optional, Sequence

from .failure_patterns import KNOWN_FAILURES, OFTEN_SURVIVED, SECONDARY_FAILURES, KnownFailure

LAST_WORDS = 30  # an error among these lines counts without further proof
AFTERMATH = 400  # lines that launchers and other ranks usually print after the one that matters
EVIDENCE_LINES, EVIDENCE_WIDTH = 3, 400
FULL_BYTES = 2**20
_RANK = re.compile(r"^(\[(rank|default)\d+\]: ?)+")
_RELAYED = re.compile(r"ChildFailedError|CalledProcessError|SignalException|ProcessExitedException")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct cause")
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---")
_WARNING = re.compile(r"Warning: |\bWARNING\b|\b[Ww]arning:|: W \w+/")
_SURVIVED = re.compile(r"(?i)\b(re)?try(ing| again)\b|\bretry\b|fall(ing)? ?back|skipping|continuing|ignor(ed|ing)")
_COMPLAINT = re.compile(r"(Error|Exception): |(?i:\b(error|fatal)(:|\]| - ))|^(ERROR|FATAL|CRITICAL)\b")
_PASSED_ON = re.compile(r"(?i)^(srun|make\S*|wandb): |exit(ed)? ?(with|code|status)|by peer|elastic")
_PROGRESS = re.compile(r"(?i)\b(loss|epoch)\b")


class Cause(NamedTuple):
    """`cure` may hold {name}, for the run. `proof` is the one line that says most."""

    code: str
    summary: str
    evidence: List[str]
    cure: str
    proof: str = ""


class Raised(NamedTuple):
    """A traceback, as line numbers."""

    start: int
    frame: int  # the innermost
    error: int


def cause_in_log(log: Sequence[str], status: Optional[int]) -> Cause:
    """Errors that the job survived are passed over. Where nothing is recognised, the summary is empty."""
    lines = [_RANK.sub("", line) for line in log]
    for known in KNOWN_FAILURES:
        if known.signal and status == 128 + known.signal:
            told = first_match([each for each in KNOWN_FAILURES if each.code == "host_out_of_memory"], lines[-3:])
            return told or Cause(known.code, known.summary, clipped(lines[-2:]), known.cure)
    tracebacks = _tracebacks(lines)
    quiet = {number for each in tracebacks for number in range(each.start, each.error)}
    quiet.update(each.error for each in tracebacks if _is_passed_over(lines, each))
    said = ["" if number in quiet or _WARNING.search(line) else line for number, line in enumerate(lines)]
    own = [each for each in tracebacks if said[each.error] and not _is_secondary(said[each.error])]
    last_words = max(0, len(lines) - LAST_WORDS)
    complaints = [number for number, line in enumerate(said) if _is_complaint(line)]
    # One or two closing complaints are the job's own. Many are the noise of its shutdown.
    has_last_word = 0 < len([number for number in complaints if number >= last_words]) <= 3
    if own and (own[-1].error >= len(lines) - AFTERMATH or not has_last_word):
        return _raised(lines, said, tracebacks, own[-1])
    recent = [each.start - LAST_WORDS for each in tracebacks if each.error >= len(lines) - AFTERMATH]
    start = max(0, min([last_words, *recent[:1]]))
    cause = first_match(KNOWN_FAILURES, said[start:]) or (None if has_last_word else _earlier_match(said, start))
    cause = cause or first_match(SECONDARY_FAILURES, said[-AFTERMATH:])
    if cause:
        return cause
    last = next((number for number in complaints[-1:] if number >= start or not _went_on(said, number)), None)
    evidence = lines[-3:] if last is None or last >= len(lines) - 3 else [lines[last], "...", *lines[-2:]]
    proof = "".join(lines[-1:]) if last is None else lines[last]
    return Cause("exited", "", clipped(evidence), "`offsite logs {name}` has the whole output.", proof)


def is_disk_to_blame(cause: Cause, free_bytes: Optional[int]) -> bool:
    """On a full disk the job cannot even log its complaint."""
    return cause.code in ("exited", "exception") and free_bytes is not None and free_bytes < FULL_BYTES


def first_match(failures: Iterable[KnownFailure], lines: Sequence[str]) -> Optional[Cause]:
    for known in failures:
        matches = list(filter(None, map(re.compile(known.regex).search, lines)))
        if matches:
            groups = {key.rstrip("_"): value for key, value in matches[0].groupdict().items() if value}
            evidence = clipped(dict.fromkeys(match.string for match in matches))[:EVIDENCE_LINES]
            return Cause(known.code, known.summary.format(**groups), evidence, known.cure, evidence[0])
    return None


def clipped(lines: Iterable[str]) -> List[str]:
    return [line.strip()[:EVIDENCE_WIDTH] for line in lines]


def _raised(lines: List[str], said: List[str], tracebacks: List[Raised], last: Raised) -> Cause:
    start = last.start
    for earlier in reversed(tracebacks):
        if earlier.error < start and _CHAINED.search(lines[start - 1]):
            start = earlier.start
            said[earlier.error] = lines[earlier.error]
    # What a long aftermath complains of, such as a file that was never written, follows from the error.
    end = len(said) if last.error >= len(said) - LAST_WORDS else last.error + LAST_WORDS
    grave = [known for known in KNOWN_FAILURES if known.code not in OFTEN_SURVIVED]
    cause = first_match(KNOWN_FAILURES, said[start:end]) or first_match(grave, said[end:])
    error = lines[last.error]
    return cause or Cause(
        "exception",
        f"The program raised {error.partition(':')[0][:80]}.",
        clipped([*lines[last.frame : last.error][:2], error]),
        "Fix it, then `offsite resume {name} --sync` runs the new code.",
        error,
    )


def _earlier_match(said: List[str], end: int) -> Optional[Cause]:
    """The latest that the job is not seen to have survived."""
    trained = max((number for number, line in enumerate(said) if _PROGRESS.search(line)), default=-1)
    matches = []
    for known in KNOWN_FAILURES:
        start = max(trained + 1, end - 1000) if known.code in OFTEN_SURVIVED else 0
        search = re.compile(known.regex).search
        numbers = (number for number in range(end - 1, start - 1, -1) if search(said[number]))
        matches += [(next((number for number in numbers if not _is_survived(said, number)), -1), known)]
    # Of those that lie together, the order of KNOWN_FAILURES decides, as it does among the last words.
    latest = max(number for number, _ in matches)
    close = [(number, known) for number, known in matches if number >= max(0, latest - LAST_WORDS)]
    grave = [(number, known) for number, known in matches if number >= 0 and known.code not in OFTEN_SURVIVED]
    for number, known in [each for each in close if each in grave] or grave or close:
        return first_match([known], [said[number]])
    return None


def _is_passed_over(lines: List[str], raised: Raised) -> bool:
    if raised.start and _IGNORED.match(lines[raised.start - 1]):
        return True
    return raised.error < len(lines) - LAST_WORDS and _is_survived(lines, raised.error)


def _is_survived(lines: List[str], number: int) -> bool:
    """An error's own text often says "try again", so after its colon only the next line counts."""
    own = "" if _COMPLAINT.search(lines[number]) else lines[number]
    return any(map(_SURVIVED.search, [own, *lines[number + 1 : number + 2]]))


def _went_on(said: List[str], number: int) -> bool:
    return _is_survived(said, number) or any(map(_PROGRESS.search, said[number + 1 :]))


def _is_secondary(line: str) -> bool:
    return bool(_RELAYED.search(line) or first_match(SECONDARY_FAILURES, [line]))


def _is_complaint(line: str) -> bool:
    return bool(_COMPLAINT.search(line)) and not _PASSED_ON.search(line) and not _is_secondary(line)


def _tracebacks(lines: List[str]) -> List[Raised]:
    tracebacks, frame = [], 0
    start: Optional[int] = None
    for number, line in enumerate(lines):
        if line.startswith('  File "'):
            # A syntax error has no heading.
            heading = number > 0 and "Traceback (most" in lines[number - 1]
            start, frame = number - heading if start is None else start, number
        elif start is not None and re.match(r"[A-Za-z_][\w.]*(: |:?$)", line):
            tracebacks.append(Raised(start, frame, number))
            start = None
    return tracebacks
