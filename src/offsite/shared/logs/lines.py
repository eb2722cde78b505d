"""What the supervisor reads from a job's log: the W&B run name, and the line that says why it failed."""

import os
import re
from typing import TYPE_CHECKING, Iterable, List, Optional

if TYPE_CHECKING:
    from .failures import Cause

COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_WANDB_NAME = re.compile(rb"wandb(?:: (?:Syncing|Resuming) run| run name:) +([^\r\n]+?) *[\r\n]")
_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]{0,500}(?:\x07|\x1b\\)|\x00+")
_OTHER_NODE = re.compile(r"\[node \d+\]")
LONGEST_LINE = 2000
CAUSE_BYTES = 2**20  # of a failed job's log, the end that is searched for the cause
# W&B prints it at the start, so a huge log need not be read to its end.
SEARCHED_BYTES = 16 * 2**20


def log_lines(data: bytes) -> List[str]:
    """As a terminal would have left them: without colours, and with only the last state of a progress bar."""
    text = _CODES.sub("", data.decode("utf-8", "replace"))
    text = re.sub(r"\r(?=[:'\"])", r"\\r", text)  # a shell quoting a word from a CRLF script
    lines = (line.rstrip().rpartition("\r")[2][:LONGEST_LINE] for line in text.split("\n"))
    return [line for line in lines if line]


def read_end(path: str, most: int) -> bytes:
    """The last whole lines of a file."""
    try:
        with open(path, "rb") as file:
            start = max(0, file.seek(0, os.SEEK_END) - most)
            file.seek(start)
            data = file.read(most)
    except FileNotFoundError:
        return b""
    return (data.partition(b"\n")[2] or data) if start else data


def last_error_line(log: str, secrets: Iterable[str]) -> str:
    """The line that says most about why the job failed."""
    return _cause(log, None, secrets).proof.strip()[:300]


def why_it_failed(log: str, status: int, secrets: Iterable[str]) -> str:
    """Sentences for the run's message, or none. It goes into a record, so secrets are blanked."""
    cause = _cause(log, status, secrets)
    proof = cause.proof.strip()[:300]
    if cause.code in ("exited", "exception"):
        return proof and "Its last words: " + proof
    return cause.summary + (proof and " The log says: " + proof)


def cause_code(log: str, status: Optional[int], free_bytes: Optional[int]) -> str:
    """The word by which `show` names the job's own failure."""
    from .failures import is_disk_to_blame

    cause = _cause(log, status, ())
    return "disk_full" if is_disk_to_blame(cause, free_bytes) else cause.code


def has_lost_another_rank(log: str) -> bool:
    """Whether this node's own lines show nothing but a failure to reach the others."""
    from .failure_patterns import SECONDARY_FAILURES
    from .failures import cause_in_log

    own = [line for line in log_lines(read_end(log, CAUSE_BYTES)) if not _OTHER_NODE.match(line)]
    return cause_in_log(own, None).code in {known.code for known in SECONDARY_FAILURES}


def _cause(log: str, status: Optional[int], secrets: Iterable[str]) -> "Cause":
    from .failures import cause_in_log

    data = COLOUR.sub(b"", read_end(log, CAUSE_BYTES))
    for secret in filter(None, secrets):
        data = data.replace(secret.encode("utf-8", "surrogateescape"), b"***")
    return cause_in_log(log_lines(data), status)


class WandbNameFinder:
    def __init__(self, log: str) -> None:
        self._log = log
        self._offset = 0

    def look(self) -> Optional[str]:
        """The name, the first time that it is there."""
        if self._offset >= SEARCHED_BYTES:
            return None
        with open(self._log, "rb", buffering=0) as log:
            while self._offset < SEARCHED_BYTES:
                log.seek(max(0, self._offset - 512))  # a line may have been cut
                text = log.read(2**18)
                if log.tell() <= self._offset:
                    break
                self._offset = log.tell()
                match = b"wandb" in text and _WANDB_NAME.search(COLOUR.sub(b"", text))
                if match:
                    self._offset = SEARCHED_BYTES
                    return match.group(1).decode("utf-8", "replace")[:200]
        return None
