"""Finds the W&B run name in a job's log."""

import re
from typing import Optional

COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
NAME = re.compile(rb"wandb(?:: (?:Syncing|Resuming) run| run name:) +([^\r\n]+?) *[\r\n]")
# W&B prints it at the start, so a huge log need not be read to its end.
SEARCHED_BYTES = 16 * 2**20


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
