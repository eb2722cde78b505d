"""This laptop's note of each machine, written before the machine is asked for. Its folder also holds the SSH key."""

import os
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from offsite.config.folders import user_folder
from offsite.shared import files, processes

from .machine import MachineSettings, Worker


class Entry(Struct, kw_only=True):
    name: str
    kind: str
    project: str
    zone: str
    terms: MachineSettings
    written: float
    seen: str | None = None  # its last state; once Google has shown it, its absence means that it is gone
    login: str = ""  # empty until keys have been exchanged
    login_expires: float = 0
    started: float = 0
    workers: list[Worker] = []
    removed: list[str] = []  # ids of runs that were removed while it was stopped
    instances: list[str] = []  # each worker, as IAP names it
    is_opaque: bool = False  # it is stopped without a bucket, and Google does not say which runs it holds

    @property
    def folder(self) -> Path:
        return _home() / f"{self.name}-{self.terms.id}"

    def save(self) -> None:
        files.make_private_folder(str(self.folder))
        files.replace_bytes(str(self.folder / "entry.json"), msgspec.json.encode(self))

    def intend(self) -> None:
        """Before the create request."""
        self.save()
        if os.name == "posix":
            files.replace_json(str(self.folder / "maker.json"), processes.identify(), sync=False)

    def hand_over(self) -> None:
        """From here on the machine may hold a run."""
        files.remove(str(self.folder / "maker.json"))
        files.sync_folder(str(self.folder))

    def is_abandoned(self) -> bool:
        """Whether the process that asked for it died before it could launch anything there."""
        maker = files.read_cache(str(self.folder / "maker.json"))
        return bool(maker and processes.is_alive(maker) is False)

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
    if entry.is_opaque and entry.seen == "stopped":
        cure = f"`offsite vm start {entry.name}` fetches them for `offsite pull`, and `offsite vm delete` then ends it"
        return f"{entry.name} is stopped, and {disk}. Google does not say which runs it holds: {cure}."
    return f"{entry.name} stays until `offsite pull` has brought its results home; even when stopped, {disk}."


def state_folder() -> Path:
    return user_folder("state")


def _home() -> Path:
    return state_folder() / "machines"
