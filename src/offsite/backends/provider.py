"""What every provider answers: which hosts there are, and how they go away."""

import abc
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypedDict

from msgspec.structs import asdict

from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transports.base import Transport
from offsite.channel.transports.local import Local
from offsite.channel.transports.ssh import Ssh
from offsite.config.backends import backend_of, cannot_load
from offsite.config.keys import Job, Target
from offsite.shared.errors import OffsiteError
from offsite.shared.schema import RunStatus

NewRecords = dict[str, dict[str, str]]  # by a run's id: the text of each new file, by its path in the run's folder


class RunAt(Protocol):
    """A run, and where its records can be read."""

    @property
    def endpoint(self) -> Endpoint: ...

    @property
    def status(self) -> RunStatus: ...


class MachineQuote(NamedTuple):
    """What a machine takes from one start."""

    id: str
    shape: str
    gpus: int  # or TPU chips
    seconds: float  # at most
    hourly: float | None  # in US dollars, with its disk; None if the price is not known
    price_cure: str  # how the user gives one


class MachineSpan(NamedTuple):
    """A stretch of time for which a machine, or only its disk, is billed."""

    name: str
    terms: MachineQuote
    since: float
    until: float | None  # None while the machine is up


class Provider:
    """This class serves hosts that are simply there. A provider that makes machines overrides the rest."""

    trouble: OffsiteError | None = None  # why `endpoints` could give only what was last known
    find_file: Callable[[str], Path] = Path  # one that a key of the target names
    may_run_image = True  # to reach its hosts, for a back end that `runs_images`

    def __init__(self, target: Target, project: str, client: Client) -> None:
        """`target` is of the class that the back end declares."""
        self.target, self.project, self.client = target, project, client
        self.backend = backend_of(target.kind)
        # Each launch then gets machines of its own. They are not remembered, but asked for each time, a launch does
        # not probe them, and a resumed run is moved to what `acquire` returns.
        self.makes_machines = "machines" in self.backend.supports

    @property
    def is_here(self) -> bool:
        """Whether jobs see this machine's files, as they do on it and on its cluster."""
        return not self.target.hosts and not self.makes_machines

    def endpoints(self) -> list[Endpoint]:
        """Where the project's runs may be, in order of preference. Must start nothing."""
        if not self.target.hosts:
            return [self.endpoint(self.target.name, Local())]
        return [self.endpoint(host, Ssh(["--", host])) for host in self.target.hosts]

    def endpoint(self, host: str, transport: Transport) -> Endpoint:
        target, package = self.target, self.backend.agent_package
        return Endpoint(target.name, target.kind, host, target.root, target.scratch, transport, target.timeout, package)

    def adapt(self, job: Job) -> Job:
        """Refuses bad usage and fills in what the machines imply, such as `nodes`. Needs no login or network."""
        return job

    def decides_gpus(self, job: Job) -> bool:
        """Whether the keys name a machine, so that a resumed run does not ask for the GPUs that it had."""
        return False

    def has_machine(self, name: str) -> bool:
        """Whether it keeps a machine of that name. From local files only."""
        return False

    def describe(self, job: Job, runs: int) -> list[str]:
        """Lines for the plan and the summary, such as the price. Needs no login or network."""
        return []

    def quote(self, job: Job, runs: int) -> MachineQuote | None:
        """The machine that `acquire` would use, or with no runs the one that `vm create` would make."""
        return None

    def machine_spans(self) -> list[MachineSpan]:
        """Of the project's machines, also deleted ones. From local files, which `endpoints` brings up to date."""
        return []

    def acquire(self, job: Job, launch: str, names: Sequence[str], reporter: Reporter) -> list[Endpoint]:
        """The hosts for a launch of the named runs: candidates, or for machines one for each node, in rank order."""
        return self.endpoints()

    def await_host(self, endpoint: Endpoint, reporter: Reporter) -> None:
        """Before a launch connects, which may wait longer for that than other commands."""

    def way_in(self, run: RunAt, node: int | None) -> Endpoint:
        """Where `exec` goes for a node of a live run, or for an ended run's folder."""
        return run.endpoint

    def launched(self, launch: str, runs: Sequence[RunAt], reporter: Reporter) -> None:
        """The launch has been accepted."""

    def abandon(self, launch: str, reporter: Reporter) -> None:
        """The launch failed or was interrupted, at any point after `acquire` began."""

    def add_cloud_status(self, endpoint: Endpoint, status: RunStatus) -> RunStatus:
        """Adds what only the provider knows to a run's status, such as a preemption or the cost so far."""
        return status

    def make_readable(self, run: RunAt, reporter: Reporter) -> Endpoint:
        """Where a run's files can be read, for `pull`, `resume` and `rm`. May start a stopped machine."""
        return run.endpoint

    def add_records(self, runs: Sequence[RunAt], write: Callable[[Endpoint], NewRecords], reporter: Reporter) -> None:
        """Has `write` add files to the folders of one host's runs, and makes them last. Raises if they would not."""
        write(runs[0].endpoint)

    def require_work_folder(self, run: RunAt) -> None:
        """Raises if an ended run's work folder is not on a host that stays."""

    def hand_over(self, run: RunAt, destination: Endpoint) -> None:
        """A move is about to mark its source. Raises if the run may not go."""

    def release_machines(self, runs: Sequence[RunAt], results_home: bool, reporter: Reporter) -> None:
        """These runs have ended, and were followed, pulled, stopped or moved away. Their machines may now go."""

    def forget(self, runs: Sequence[RunAt], reporter: Reporter) -> None:
        """The user has removed these runs."""

    def carries_on(self, run: RunAt) -> bool:
        """Whether a following client should resume a run whose machine has gone, and which has attempts left."""
        return False

    def clean(self, dry_run: bool, reporter: Reporter) -> list[str]:
        """Collects leftovers, and returns a line for each."""
        return []

    def clean_host(self, endpoint: Endpoint, dry_run: bool) -> list[str]:
        """As `clean`, for what lies outside the disk of a host that stays."""
        return []

    def check(self) -> list[str]:
        """For `doctor`, where there is no host to ask: what is in order. Raises what is not. Creates nothing."""
        return []

    def warnings(self) -> list[OffsiteError]:
        """For `doctor`, after `check`: what works, but may cost more than the user expects."""
        return []

    def reminders(self) -> list[str]:
        """What costs money unattended, for every command to mention. From local files only."""
        return []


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
        """One for each worker, for a caller that connects by itself. Empty unless it runs."""

    def quote(self) -> MachineQuote: ...

    def start(self, reporter: Reporter) -> None: ...

    def stop(self, reporter: Reporter) -> None: ...

    def delete(self, reporter: Reporter, force: bool) -> None:
        """Whoever has a bucket counts on it, so losing what it lacks takes `force`."""


class MachineProvider(Provider, abc.ABC):
    """What `offsite vm` asks of a provider that makes machines."""

    @abc.abstractmethod
    def list_machines(self) -> tuple[list[KeptMachine], list[OffsiteError]]:
        """The user's machines, and an error for each one that cannot be looked up."""

    @abc.abstractmethod
    def plan_machine(self, job: Job) -> list[str]:
        """Lines that describe the machine `job.vm`, which lives for exactly `job.time`. Needs no login or network."""

    @abc.abstractmethod
    def create_machine(self, job: Job, remember: Callable[[], None], reporter: Reporter) -> KeptMachine:
        """Calls `remember` before anything can exist."""


def provider_for(target: Target, project: str, client: Client) -> Provider:
    backend = backend_of(target.kind)
    own: dict[str, Any] = {key: target.backend_keys[key] for key in backend.keys if key in target.backend_keys}
    try:
        kind = pkgutil.resolve_name(backend.provider)
    except (ImportError, AttributeError) as error:
        raise cannot_load(backend.kind, backend.provider, error) from error
    provider: Provider = kind(backend.target(**asdict(target) | own), project, client)
    return provider
