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
    seen: str | None = None  # its last state; once Google has shown it, its absence means that it is gone
    restarted: float = 0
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


def reminder(entry: Entry) -> str | None:
    """For a machine that only a person ends. Google is not asked, so that every command can say it."""
    terms = entry.terms
    disk = f"its disk costs ${terms.disk_monthly:.2f} a month" if terms.disk_monthly else "it holds quota"
    if terms.keep:
        return f"{entry.name} is stopped, and {disk}. See `offsite vm list`." if entry.seen == "stopped" else None
    if terms.archive and entry.seen != "stopped":
        return None
    return f"{entry.name} stays until `offsite pull` has brought its results home; even when stopped, {disk}."


def _home() -> Path:
    return platformdirs.user_state_path("offsite", appauthor=False) / "machines"
