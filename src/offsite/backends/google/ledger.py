"""This laptop's note of each machine, written before the machine is asked for. Its folder also holds the SSH key."""

import os
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from offsite.backends.provider import WorkerAddresses
from offsite.config.folders import user_folder
from offsite.shared import files, processes

from . import machine_history
from .compute.machine import MachineSettings


class LedgerEntry(Struct, kw_only=True):
    name: str
    kind: str
    project: str
    zone: str
    settings: MachineSettings = msgspec.field(name="terms")
    written: float
    seen: str | None = None  # its last state; once Google has shown it, its absence means that it is gone
    login: str = ""  # empty until keys have been exchanged
    login_expires: float = 0
    started: float = 0
    workers: list[WorkerAddresses] = []
    removed: list[str] = []  # ids of runs that were removed while it was stopped
    instances: list[str] = []  # each worker, as IAP names it
    is_opaque: bool = False  # it is stopped without a bucket, and Google does not say which runs it holds

    @property
    def folder(self) -> Path:
        return user_folder("state") / "machines" / f"{self.name}-{self.settings.id}"

    def save(self) -> None:
        files.make_private_folder(str(self.folder))
        files.replace_bytes(str(self.folder / "entry.json"), msgspec.json.encode(self))

    def record_intent(self) -> None:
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

    def forget(self, has_just_gone: bool = False) -> None:
        machine_history.note_gone(self.name, self.settings, has_just_gone)
        shutil.rmtree(self.folder, ignore_errors=True)


def entries() -> list[LedgerEntry]:
    found = []
    for path in sorted(user_folder("state").glob("machines/*/entry.json")):
        try:
            found.append(msgspec.json.decode(path.read_bytes(), type=LedgerEntry))
        except (OSError, msgspec.DecodeError):
            continue  # another command is removing it; labels find the machine anyway
    return found


def reminder(entry: LedgerEntry, has_archive: bool = False) -> str | None:
    """For a machine that only a person ends. Google is not asked, so that every command can say it."""
    settings, disk = entry.settings, entry.settings.idle_bill()
    if settings.keep:
        return f"{entry.name} is stopped, and {disk}. See `offsite vm list`." if entry.seen == "stopped" else None
    if (settings.archive or has_archive) and entry.seen != "stopped":
        return None
    if entry.is_opaque and entry.seen == "stopped":
        cure = f"`offsite vm start {entry.name}` fetches them for `offsite pull`, and `offsite vm delete` then ends it"
        return f"{entry.name} is stopped, and {disk}. Google does not say which runs it holds: {cure}."
    return f"{entry.name} stays until `offsite pull` has brought its results home; even when stopped, {disk}."
