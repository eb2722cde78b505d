"""What the supervisor reads from a job's log: the W&B run name, and the line that says why it failed."""

import os
import re
from typing import Iterable, Optional

COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
NAME = re.compile(rb"wandb(?:: (?:Syncing|Resuming) run| run name:) +([^\r\n]+?) *[\r\n]")
EXCEPTION = re.compile(r"^(\[rank\d+\]: )?[\w.]+(Error|Exception): ")
# What torchrun, and the ranks that survive, say after one rank has failed.
AFTERMATH = re.compile(r"ChildFailedError|SignalException|DistBackendError|by peer")
# W&B prints it at the start, so a huge log need not be read to its end.
SEARCHED_BYTES = 16 * 2**20


def last_error_line(log: str, secrets: Iterable[str]) -> str:
    """The last line that names an exception, else the very last. It goes into a record, so secrets are blanked."""
    with open(log, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
        text = COLOUR.sub(b"", file.read(2**14)).decode("utf-8", "replace")
    for secret in filter(None, secrets):
        text = text.replace(secret, "***")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    errors = [line for line in lines[-80:] if EXCEPTION.search(line)]
    return ([line for line in errors if not AFTERMATH.search(line)] or errors or lines or [""])[-1][:300]


class NameFinder:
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
                match = b"wandb" in text and NAME.search(COLOUR.sub(b"", text))
                if match:
                    self._offset = SEARCHED_BYTES
                    return match.group(1).decode("utf-8", "replace")[:200]
        return None
