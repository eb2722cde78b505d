"""What the APIs for VMs and for TPUs have in common."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from offsite.backends.google.agent.monitor_files import OwnRequests
from offsite.backends.google.agent.rest import ApiError, Rest
from offsite.backends.google.gcloud import Login
from offsite.shared.errors import OffsiteError, UnreachableError

from .machine import Machine, ZoneRefused, region
from .machine_request import MachineRequest


class WorkerIdentity(NamedTuple):
    """What a worker has published about itself."""

    host_keys: list[str]  # "TYPE BASE64"
    instance: str  # the name that IAP knows


class Fleet(Protocol):
    """One project's machines of one kind. Every method is safe to repeat."""

    login: Login
    project: str
    _rest: Rest
    _compute: str

    def __init__(self, login: Login, project: str) -> None:
        self.login, self.project, self._rest = login, project, login.rest
        self._compute = f"{login.endpoint('compute')}projects/{project}"

    def create(self, request: MachineRequest, zone: str, key_line: str) -> None:
        """Returns once it runs. Raises ZoneRefused if another zone may do, and UnreachableError if none can tell."""

    def get(self, zone: str, name: str) -> Machine | None:
        """None only if Google says that it does not exist."""

    def machines(self, zones: list[str]) -> list[Machine]:
        """All that offsite made, in these zones at least. A closed zone is passed over, unless all are."""

    def delete(self, machine: Machine) -> None: ...

    def stop(self, machine: Machine) -> None: ...

    def start(self, machine: Machine) -> None:
        """Its disk may hold the only copy of results, so from now on its deadline only stops it."""

    def identities(self, machine: Machine) -> list[WorkerIdentity]:
        """One for each worker, or none until all have published."""

    def notices(self, machine: Machine) -> str | None:
        """What its monitor has posted of its runs."""

    def uses_os_login(self, machine: Machine) -> bool: ...

    def set_metadata(self, machine: Machine, key: str, value: str) -> None: ...

    def own_requests(self, machine: Machine) -> OwnRequests: ...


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


def network_failure(zone: str, message: str) -> OffsiteError | None:
    """If Google's message says that the network is wrong."""
    if not re.search(r"(?i)not found|cannot be found|does not exist|invalid value|should be specified", message):
        return None
    hint = "Set `network` and `subnetwork`; `gcloud compute networks subnets list-usable` shows them."
    if re.search(r"(?i)\bsubnetworks?\b", message):
        return ZoneRefused(f"The target has no usable subnetwork in {region(zone)}.", message, hint, "not_offered")
    if re.search(r"(?i)\bnetworks?\b", message):
        return OffsiteError("The project has no such network.", message, hint, "no_network")
    return None


def other_failure(evidence: str) -> OffsiteError:
    hint = "`offsite vm list` shows what exists."
    return OffsiteError("Google Cloud could not do it.", evidence, hint, "cloud_refused")


def polls() -> Iterator[float]:
    """The seconds waited so far, without end. Pauses grow with the wait."""
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        yield waited
        time.sleep(min(0.1 + waited / 5, 15.0))
