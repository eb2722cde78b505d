"""This laptop's note of each machine, written before the machine is asked for. Its folder also holds the SSH key."""

import os
import shutil
from pathlib import Path

import msgspec
import platformdirs
from msgspec import Struct

from .machine import Terms


class Entry(Struct, kw_only=True):
    name: str
    kind: str
    project: str
    zone: str
    terms: Terms
    written: float
    seen: bool = False  # Google has shown the machine, so its absence means that it is gone
    login: str = ""  # empty until keys have been exchanged
    login_expires: float = 0
    instances: list[str] = []  # each worker, as IAP names it

    @property
    def folder(self) -> Path:
        return _home() / f"{self.name}-{self.terms.id}"

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        partial = self.folder / f"entry.{os.getpid()}"
        with partial.open("wb") as file:
            file.write(msgspec.json.encode(self))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / "entry.json")

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def entries() -> list[Entry]:
    found = []
    for path in sorted(_home().glob("*/entry.json")):
        try:
            found.append(msgspec.json.decode(path.read_bytes(), type=Entry))
        except (OSError, msgspec.DecodeError):
            continue  # another command is removing it; labels find the machine anyway
    return found


def reminders() -> list[str]:
    """The machines that wait for a person. Google is not asked, so that every command can say it."""
    return [
        f"{entry.name} ({entry.zone}) is kept until its results are pulled"
        + (
            f"; its disk costs ${entry.terms.disk_monthly:.2f} a month, also when stopped"
            if entry.terms.disk_monthly
            else ""
        )
        + ". See `offsite vm list`."
        for entry in entries()
        if not entry.terms.keep and not entry.terms.archive
    ]


def _home() -> Path:
    return platformdirs.user_state_path("offsite") / "machines"
