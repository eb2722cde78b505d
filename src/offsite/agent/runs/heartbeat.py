"""A file whose age shows other hosts that a process is alive."""

import contextlib
import os
import threading
import time
from typing import Optional

from offsite.shared import files

HEARTBEAT_SECONDS = 2.0


def start_heartbeat(path: str, stop: threading.Event) -> None:
    def beat() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(path)

    files.touch(path)
    threading.Thread(target=beat, daemon=True).start()


def age_of(path: str) -> Optional[float]:
    try:
        # Opening a file makes NFS ask its server.
        with open(path, "rb") as file:
            return max(0.0, time.time() - os.fstat(file.fileno()).st_mtime)
    except OSError:
        return None
