"""Keeps two pods from running one run, whatever Kubernetes believes of a node that it cannot reach."""

import contextlib
import os
import threading
import time
from typing import Iterator

from offsite.agent.runs.shared_disk import HEARTBEAT_SECONDS
from offsite.shared import files

from .questions import AGAIN


@contextlib.contextmanager
def holding(path: str, seconds: float) -> Iterator[None]:
    """Touches the file all along. If that has failed or hung for `seconds`, the pod ends, with all its processes."""
    done, renewed_at = threading.Event(), [time.monotonic()]

    def renew() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            began = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(path)
                renewed_at[0] = began

    def enforce() -> None:
        while not done.wait(1):
            if time.monotonic() > renewed_at[0] + seconds:
                os.write(1, b"offsite: this pod has lost its volume, and ends its job.\n")
                os._exit(AGAIN)

    files.touch(path)
    for task in (renew, enforce):
        threading.Thread(target=task, daemon=True).start()
    try:
        yield
    finally:
        done.set()
