"""What `offsite vm` asks of a provider that makes machines."""

import abc
from collections.abc import Callable
from typing import Protocol, TypedDict

from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.shared.errors import OffsiteError

from .provider import Provider


class WorkerAddresses(TypedDict):
    internal_ip: str
    external_ip: str | None


class MachineStatus(TypedDict):
    """The keys are those of --json."""

    name: str
    kind: str
    target: str
    project: str
    zone: str
    state: str
    status: str  # the cloud's own word
    machine_type: str
    workers: list[WorkerAddresses]
    spot: bool
    kept: bool
    archive: str | None
    started_at: float
    deadline: float | None
    at_deadline: str
    price_per_hour: float | None
    disk_price_per_month: float | None
    cost: float | None


class KeptMachine(Protocol):
    """Also one that a launch has made, or left behind."""

    id: str

    def status(self) -> MachineStatus: ...

    def endpoints(self) -> list[Endpoint]:
        """One for each worker, for a caller that connects by itself. None unless it runs."""

    def start(self, reporter: Reporter) -> None: ...

    def stop(self, reporter: Reporter) -> None: ...

    def delete(self, reporter: Reporter, force: bool) -> None:
        """Whoever has a bucket counts on it, so losing what it lacks takes `force`."""


class MachineProvider(Provider, abc.ABC):
    @abc.abstractmethod
    def list_machines(self) -> tuple[list[KeptMachine], list[OffsiteError]]:
        """The user's machines, and an error for each one that cannot be looked up."""

    @abc.abstractmethod
    def plan_machine(self, job: Job) -> list[str]:
        """Lines that describe the machine `job.vm`, which lives for exactly `job.time`. Needs no login or network."""

    @abc.abstractmethod
    def create_machine(self, job: Job, remember: Callable[[], None], reporter: Reporter) -> KeptMachine:
        """Calls `remember` before anything can exist."""
