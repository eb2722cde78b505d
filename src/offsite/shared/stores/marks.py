"""What clients and keepers tell each other through a bucket, which a host may reach while no client reaches the host.

A mark is an object named RUN_ID.LAUNCH.KIND. It belongs to a launch, since a silent host may go on numbering attempts.
  after-N-TIME  the launch is about to follow attempt N. It may be running, though no manifest says so
  stop          the user has given the launch up
  heard         its keeper is alive after all, and is ending the job
  moved         the run has gone on from the bucket. It holds a `Moved`. The launch may no longer write
"""

import json
import time
from typing import Iterable, List, Optional

from offsite.shared import files
from offsite.shared.records.run_folder import FORMAT
from offsite.shared.schema import Location, Moved

from .base import Store

STOP, HEARD, MOVED = "stop", "heard", "moved"


def folder(project: str) -> str:
    return f".offsite/{project}/marks/"


def following(attempt: int) -> str:
    return f"after-{attempt}-{time.time() * 1000:.0f}"


def launches_after(attempt: int, names: Iterable[str]) -> List[str]:
    """Oldest first. `names` are one run's marks, as LAUNCH.KIND."""
    kinds = ((launch, kind.split("-")) for launch, _, kind in (name.partition(".") for name in names))
    return [
        launch
        for _, launch in sorted(
            (int(words[2]), launch)
            for launch, words in kinds
            if len(words) == 3 and "".join(words[1:]).isdigit() and int(words[1]) >= attempt
        )
    ]


class Marks:
    """Of one run."""

    def __init__(self, store: Store, project: str, run_id: str) -> None:
        self._store, self._prefix = store, f"{folder(project)}{run_id}."

    def names(self) -> List[str]:
        return sorted(self._store.list(self._prefix))

    def has(self, launch: str, kind: str) -> bool:
        return self._store.read(f"{self._prefix}{launch}.{kind}") is not None

    def add(self, launch: str, kind: str) -> None:
        self._store.write(f"{self._prefix}{launch}.{kind}", b"")

    def remove(self, name: str) -> None:
        self._store.delete(self._prefix + name)

    def moved(self, launch: str) -> Optional[Moved]:
        record: Optional[Moved] = json.loads(self._store.read(f"{self._prefix}{launch}.{MOVED}") or "null")
        return record

    def move(self, launch: str, place: Location) -> bool:
        """False if it has already moved to another place."""
        record = Moved(format=FORMAT, place=place)
        self._store.write_if(f"{self._prefix}{launch}.{MOVED}", files.json_bytes(record), None)
        return self.moved(launch) == record
