"""The files through which clients and the machine monitor talk. A restart begins with a clean set."""

import json
import os
import time
from typing import Dict, Optional, Tuple

from offsite.shared import files, host, processes
from offsite.shared.compat import Literal, TypedDict
from offsite.shared.schema import Table
from offsite.shared.stores.backups import MachineRecord

HOLD_SECONDS = 60.0  # a closed laptop's connection can stay open for hours, so a hold must be renewed
LONGEST_MARGIN = 300.0

EndAction = Literal["stop", "delete"]


class OwnRequests(TypedDict):
    """The method and the URL by which a machine ends itself, and by which it tests that it may."""

    delete: Tuple[str, str]
    stop: Tuple[str, str]
    test: Tuple[str, str, Optional[Table]]  # with its body
    role: str  # one that grants them


class MonitorSettings(TypedDict):
    machine: MachineRecord
    worker: int
    workers: int
    keep: bool
    ending: EndAction
    can_stop: bool
    requests: OwnRequests
    archive: Optional[str]
    storage: str  # the address of that API


class SaveAnswer(TypedDict):
    asked: Optional[Dict[str, str]]  # the latest request that the save covers
    error: Optional[Dict[str, str]]


def upload_margin(machine: MachineRecord) -> float:
    """The time before its deadline that a machine keeps for the last upload."""
    return min(LONGEST_MARGIN, machine["lifetime"] / 5)


class MonitorFiles:
    def __init__(self, root: str) -> None:
        at = os.path.join(root, "cloud", host.boot(), "")
        self.settings, self.process, self.checked = at + "orders", at + "caretaker", at + "checked"
        self.holds, self.visits = at + "holds", at + "visits"  # folders, with a file for each session
        self.closing, self.closed = at + "closing", at + "closed"  # before and after the last save
        self.asked, self.saved = at + "asked", at + "saved"

    def read_settings(self) -> MonitorSettings:
        with open(self.settings, "rb") as file:
            settings: MonitorSettings = json.load(file)
        return settings

    def hold(self) -> bool:
        """False if the machine is already going."""
        self.add_session(self.holds)
        return not os.path.exists(self.closing)

    def add_session(self, folder: str) -> None:
        files.make_private_folder(folder)
        visitor = {**processes.identify(), "at": time.time()}
        files.replace_json(os.path.join(folder, str(os.getpid())), visitor, sync=False)

    def has_session(self, folder: str, within: float) -> bool:
        """One that is still there."""
        visitors = (files.read_cache(os.path.join(folder, name)) for name in files.list_folder(folder))
        return any(each and time.time() - each["at"] < within and processes.is_alive(each) for each in visitors)

    def is_running(self) -> bool:
        process = files.read_cache(self.process)
        return bool(process and processes.is_alive(process))
