"""This machine's copy of what each run has used, and the launches that are under way.

With it a host need only tell what has changed, and one that does not answer still counts.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import msgspec
from msgspec import Struct

from offsite.backends.provider import MachineQuote
from offsite.config.folders import user_folder
from offsite.shared import files

if TYPE_CHECKING:
    from offsite.shared.usage import RunUse
else:
    RunUse = dict  # msgspec cannot read the agent's stand-in for TypedDict


class KnownRun(Struct):
    use: RunUse
    site: str  # the host that told of it last, or its cloud target
    is_guess: bool = False  # worked out here, so that whatever a host says of the same attempt replaces it

    @property
    def progress(self) -> tuple[int, bool, int]:
        """Of two reports of one run, the later never has less."""
        live = self.use["live"]
        return self.use["attempt"], not self.is_guess, 2 if not live else int(live["since"] is not None)


class Demand(Struct, kw_only=True):
    """The most that a launch could take."""

    name: str
    runs: dict[str, int] = {}  # by each one's id, the attempt that it starts with
    gpus: float = 0  # of each run
    limit: float | None = None  # of each attempt
    attempts: int = 1
    machine: MachineQuote | None = None
    sites: list[str] = []  # where it may go


class Reservation(Struct):
    demand: Demand
    at: float


class Tally(Struct):
    runs: dict[str, KnownRun] = {}  # by id
    asked_at: dict[str, float] = {}  # for each login and root, by its own clock
    reservations: dict[str, Reservation] = {}


class TallyFile:
    """Its locks are the system's, which a process loses however it ends."""

    def __init__(self, project: str) -> None:
        self._folder = user_folder("state") / "usage" / project
        self._path = self._folder / "tally-1.json"

    def _read(self) -> Tally:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=Tally)
        except (FileNotFoundError, msgspec.DecodeError):
            return Tally()

    @contextlib.contextmanager
    def locked(self, may_write: bool) -> Iterator[Tally]:
        """For one process and thread at a time. What the block changes is saved, unless it raises."""
        if not may_write and not self._folder.exists():
            yield Tally()
            return
        files.make_private_folder(str(self._folder))
        with _lock(self._folder / "tally.lock"):
            tally = self._read()
            before = set(tally.reservations)
            yield tally
            if may_write:
                files.replace_bytes(str(self._path), msgspec.json.encode(tally))
                for key in before - tally.reservations.keys():
                    with contextlib.suppress(OSError):
                        (self._folder / f"{key}.lock").unlink()

    def hold(self, reservation: str) -> filelock.BaseFileLock:
        """Shows that its launch is under way, until the lock is released."""
        lock = _lock(self._folder / f"{reservation}.lock")
        lock.acquire(blocking=False)
        return lock

    def is_held(self, reservation: str) -> bool:
        try:
            self.hold(reservation).release()
        except filelock.Timeout:
            return True
        return False


def _lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path, thread_local=False)
