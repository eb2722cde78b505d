"""A cloud machine as plain data."""

import time
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from offsite.backends.google.agent.monitor_files import EndAction
from offsite.backends.provider import WorkerAddresses
from offsite.shared.errors import BusyError
from offsite.shared.schema import Table

State = Literal["queued", "starting", "running", "stopping", "stopped", "preempted", "deleting"]

ID_LABEL = "offsite-id"
OWNER_LABEL = "offsite-owner"
SETTINGS_KEY = "offsite-terms"
HOURS_A_MONTH = 730


class MachineSettings(Struct, frozen=True, kw_only=True):
    """What a machine was made for. It carries them in its metadata, so any laptop can read them."""

    id: str = ""
    target: str = ""
    shape: str = ""
    gpus: int = 0
    lifetime: float = 0
    hourly: float | None = None
    disk_monthly: float = 0
    spot: bool = False
    keep: bool = False
    archive: str | None = None
    can_stop: bool = True
    root: str = ""  # where its records are, whatever the target says later
    made_for: str = ""  # the offsite project whose budget it counts for

    @property
    def at_deadline(self) -> EndAction:
        """Deleting needs the results to be safe, or no other choice."""
        return "delete" if not self.can_stop or (self.archive and not self.keep) else "stop"

    def cost(self, seconds: float) -> float | None:
        if self.hourly is None:
            return None
        return round((self.hourly + self.disk_monthly / HOURS_A_MONTH) * max(seconds, 0) / 3600, 2)

    def idle_bill(self) -> str:
        return f"its disk costs ${self.disk_monthly:.2f} a month" if self.disk_monthly else "it holds quota"


class Machine(Struct, kw_only=True):
    name: str
    project: str
    zone: str
    state: State
    status: str  # Google's own word
    settings: MachineSettings
    labels: dict[str, str]
    started: float
    stopped: float | None = None
    workers: list[WorkerAddresses]
    stops_at_deadline: bool  # which may have been changed since `settings` were written
    metadata: dict[str, str]
    raw: Table

    @property
    def id(self) -> str:
        return self.settings.id

    @property
    def owner(self) -> str:
        return self.labels.get(OWNER_LABEL, "")

    @property
    def billing(self) -> bool:
        return self.state in ("starting", "running", "stopping")

    def cost_so_far(self) -> float | None:
        """Since its last start."""
        if self.state == "queued":
            return 0.0
        until = time.time() if self.billing else self.stopped
        return self.settings.cost(until - self.started) if until else None

    def bill(self) -> str:
        if not self.billing:
            return self.settings.idle_bill()
        hourly = self.settings.hourly
        return "its price is not known" if hourly is None else f"it costs ${hourly:.2f} an hour"


class ZoneRefused(BusyError):
    """Another zone may do. Its code is `stock_out`, `quota` (the whole region's), `zone_quota` or `not_offered`."""


def read_settings(metadata: dict[str, str], labels: dict[str, str]) -> MachineSettings:
    try:
        return msgspec.json.decode(metadata.get(SETTINGS_KEY, ""), type=MachineSettings)
    except msgspec.DecodeError:
        return MachineSettings(id=labels.get(ID_LABEL, ""), keep=True)  # unknown settings never lead to a deletion


def timestamp(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def region(zone: str) -> str:
    return zone.rpartition("-")[0]
