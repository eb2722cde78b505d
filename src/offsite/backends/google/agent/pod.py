"""How the workers of a TPU pod agree that it may go."""

import threading
import time
from typing import Dict, Tuple

from offsite.shared.stores.backups import reports_folder
from offsite.shared.stores.base import Store

SILENCE_SECONDS = 600.0  # after which a worker is no longer awaited


class Pod:
    """As one worker sees it. A pod goes as a whole, and its workers tell each other through the bucket when it may.

    Worker 0 never reports, so the others end the pod only if it falls silent.
    """

    def __init__(self, store: Store, machine_id: str, worker: int, workers: int) -> None:
        self.has_reported = False
        self._store, self._folder, self._own = store, reports_folder(machine_id), str(worker)
        self._others = [str(other) for other in range(workers) if other != worker]
        self._heartbeats: Dict[str, Tuple[str, float]] = {}  # each worker's last beat, and when it was first seen
        self._writing = threading.Lock()

    def heartbeat(self) -> None:
        with self._writing:
            if not self.has_reported:
                self._store.write(self._folder + self._own + ".alive", b"")

    def report(self) -> None:
        self._store.write(self._folder + self._own, b"")
        self.has_reported = True

    def retract(self) -> None:
        if self.has_reported:
            self._store.delete(self._folder + self._own)
            self.has_reported = False

    def others_are_done(self) -> bool:
        """A worker that has restarted, or was never reached, has no monitor and would be awaited for ever."""
        listed, now = self._store.list(self._folder), time.monotonic()
        awaited = [other for other in self._others if other not in listed]
        for other in awaited:
            beat = listed[other + ".alive"].version if other + ".alive" in listed else ""
            if other not in self._heartbeats or self._heartbeats[other][0] != beat:
                self._heartbeats[other] = (beat, now)
        return all(now - self._heartbeats[other][1] > SILENCE_SECONDS for other in awaited)

    def clear(self) -> None:
        with self._writing:
            self.has_reported = True
            self._store.delete_all(self._folder)
