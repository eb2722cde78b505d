"""A cloud machine as plain data, and what the two APIs have in common."""

import contextlib
import time
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Literal, Protocol

import msgspec
from msgspec import Struct

from offsite.shared.errors import BusyError, UnreachableError
from offsite.shared.wire import Json

from .agent.rest import ApiError

if TYPE_CHECKING:
    from .compute.machine_request import Order

State = Literal["queued", "starting", "running", "stopping", "stopped", "preempted", "deleting"]

ID_LABEL = "offsite-id"
OWNER_LABEL = "offsite-owner"
TERMS_KEY = "offsite-terms"
LOGIN = "offsite"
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

    @property
    def at_deadline(self) -> Literal["stop", "delete"]:
        """Deleting needs the results to be safe, or no other choice."""
        return "delete" if not self.can_stop or (self.archive and not self.keep) else "stop"

    def cost(self, seconds: float) -> float | None:
        if self.hourly is None:
            return None
        return round((self.hourly + self.disk_monthly / HOURS_A_MONTH) * max(seconds, 0) / 3600, 2)


class Worker(Struct, frozen=True):
    internal_ip: str
    external_ip: str | None


class Machine(Struct, kw_only=True):
    name: str
    kind: str
    project: str
    zone: str
    state: State
    status: str  # Google's own word
    terms: MachineSettings
    owner: str
    started: float
    stopped: float | None = None
    workers: list[Worker] = []
    spared: bool = False  # its deadline has been changed from deleting to stopping
    raw: Json = {}

    @property
    def billing(self) -> bool:
        return self.state in ("starting", "running", "stopping")

    def cost_so_far(self) -> float | None:
        """Since its last start."""
        if self.state == "queued":
            return 0.0
        until = time.time() if self.billing else self.stopped
        return self.terms.cost(until - self.started) if until else None

    def bill(self) -> str:
        if not self.billing:
            return (
                f"its disk costs ${self.terms.disk_monthly:.2f} a month"
                if self.terms.disk_monthly
                else "it holds quota"
            )
        return "its price is not known" if self.terms.hourly is None else f"it costs ${self.terms.hourly:.2f} an hour"


class Identity(Struct, frozen=True):
    """What a worker has published about itself."""

    host_keys: list[str]  # "TYPE BASE64"
    instance: str  # the name that IAP knows


class ZoneRefused(BusyError):
    """Another zone may do. Its code is `stock_out`, `quota` (the whole region's), `zone_quota` or `not_offered`."""


class Fleet(Protocol):
    """One project's machines of one kind. Every method is safe to repeat."""

    project: str

    def create(self, order: "Order", zone: str, key_line: str) -> None:
        """Returns once it runs. Raises ZoneRefused if another zone may do, and UnreachableError if none can tell."""

    def get(self, zone: str, name: str) -> Machine | None:
        """None only if Google says that it does not exist."""

    def machines(self, zones: list[str]) -> list[Machine]:
        """All that offsite made, in these zones at least. A closed zone is passed over, unless all are."""

    def delete(self, machine: Machine) -> None: ...

    def stop(self, machine: Machine) -> None: ...

    def start(self, machine: Machine) -> None:
        """Its disk may hold the only copy of results, so from now on its deadline only stops it."""

    def identities(self, machine: Machine) -> list[Identity]:
        """One for each worker, or none until all have published."""

    def notices(self, machine: Machine) -> str | None:
        """What its caretaker has posted of its runs."""

    def uses_os_login(self, machine: Machine) -> bool: ...

    def authorize(self, machine: Machine, line: str) -> None:
        """Makes sure that the machine's `ssh-keys` hold this line."""

    def own_requests(self, machine: Machine) -> Json:
        """The requests by which the machine deletes or stops itself, and tests that it may."""


@contextlib.contextmanager
def accepted() -> Iterator[None]:
    """Google has taken a create request. A refusal to say how it went is no proof that it failed."""
    try:
        yield
    except ApiError as error:
        raise UnreachableError(error.fact, error.evidence, error.hint, error.code) from None


def closed_zone(zone: str, error: ApiError) -> ZoneRefused:
    fact = f"{zone} does not exist, or is closed to the project."
    return ZoneRefused(fact, error.message, "Check `zones` and `gcp_project`.", "not_offered")


def read_terms(text: str | None, labels: dict[str, str]) -> MachineSettings:
    try:
        return msgspec.json.decode(text or "", type=MachineSettings)
    except msgspec.DecodeError:
        return MachineSettings(id=labels.get(ID_LABEL, ""), keep=True)  # unknown terms never lead to a deletion


def timestamp(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def region(zone: str) -> str:
    return zone.rpartition("-")[0]


def polls() -> Iterator[float]:
    """The seconds waited so far, without end. Pauses grow with the wait."""
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        yield waited
        time.sleep(min(0.1 + waited / 5, 15.0))
