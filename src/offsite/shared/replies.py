"""What a host answers to requests: about its GPUs, a launch, an environment, its runs and itself."""

from typing import Dict, List, Optional

from .compat import Literal, NotRequired, TypedDict
from .errors import OffsiteError
from .records.stalls import Stall
from .schema import DraftSpec, End, EnvironmentFacts, Gpus, RankGroupSpec, RunStatus, Spec, State

OutputFile = Literal["notes", "log"]
Severity = Literal["ok", "warning", "fault"]


class GpuProcess(TypedDict):
    pid: Optional[int]
    memory_mib: Optional[int]
    name: str
    user: NotRequired[Optional[str]]


class Gpu(TypedDict):
    index: int
    name: str
    memory_used_mib: Optional[int]
    memory_total_mib: Optional[int]
    free: bool
    node: NotRequired[str]  # on a cluster, which tells none of what follows
    uuid: NotRequired[str]
    utilization: NotRequired[Optional[int]]
    processes: NotRequired[List[GpuProcess]]
    claims: NotRequired[List[str]]  # USER:RUN of each run that holds it
    waiting: NotRequired[int]  # how many runs do
    share_left: NotRequired[float]  # of a shared card: how much of it this user's further runs may have
    why: NotRequired[Optional[str]]  # it is not free
    fault: NotRequired[Optional[str]]  # why it never will be


class PartitionSummary(TypedDict):
    name: str
    gpu_type: Optional[str]
    gpus_total: Optional[int]  # None where the user may not know
    gpus_free: Optional[int]
    nodes: Optional[int]
    running: int
    pending: int
    time_limit: Optional[float]


class Survey(TypedDict):
    gpus: List[Gpu]
    error: Optional[str]
    partitions: NotRequired[List[PartitionSummary]]  # of a cluster


class HostGpus(Survey):
    """One entry of `offsite gpus --json`."""

    host: str
    target: str
    reachable: Optional[bool]  # None only in `top`, until the host has been asked


class RunDraft(DraftSpec, total=False):
    """A `PlannedRun` on top of its `LaunchFields`."""

    after: int
    supersedes: bool
    resumed: bool


class Offer(TypedDict):
    """What a host can do for a request."""

    capacity: int  # how many such runs it could hold at once; 0 if it can never fit
    room: int  # how many could start now
    why: str  # what it has, if it never fits or has no room
    gpus: Optional[Gpus]  # the request, with this host's default filled in
    preferred: bool  # whether it has the very GPUs that were asked for
    waiting: int  # runs ahead in its queue


class Probe(TypedDict):
    """It has an `offer` or an `error`."""

    scheduler: str
    is_cluster: bool  # whether the scheduler finds a job's other nodes
    store: str
    data_store: str
    snapshots: List[str]  # the newest in the store
    existing: List[RunStatus]  # the runs that have the launch's name
    storage: NotRequired[str]  # where the files go, if the user could not tell from the target's keys
    notices: NotRequired[List[str]]  # for a launch that goes there
    offer: NotRequired[Offer]
    error: NotRequired[Dict[str, str]]


class Rendered(TypedDict):
    script: Optional[str]
    work: NotRequired[str]  # unknown for a machine that is yet to be made


class Launched(TypedDict):
    statuses: List[RunStatus]
    notices: List[str]
    gang: RankGroupSpec  # what further ranks need to know of this one


class Platform(TypedDict):
    machine: str
    glibc: str
    macos: str
    python: str
    markers: Dict[str, str]


class LockedPackage(TypedDict):
    name: str
    version: str
    kind: str  # of its source: registry, git, url, path, directory or editable
    source: str  # an address, or a path from the project's top
    marker: str


class WantedWheels(Platform, total=False):
    """Its digest names the folder of wheels, on the host and on the client."""

    lines: List[str]
    constraints: List[str]
    locked: List[LockedPackage]
    tools: List[str]
    builds: List[str]  # what the project's own build needs
    options: List[str]


class Missing(TypedDict):
    """What the client can fetch for a host, and send to `folder`."""

    is_uv: bool  # or else wheels
    wanted: WantedWheels
    folder: str
    why: str


class LookAhead(TypedDict, total=False):
    missing: Missing
    builds: bool  # once it has what is missing
    error: str  # which the run will probably meet
    notices: List[str]
    self_sufficient: bool  # it builds in the run, and has needed no help


class OutputPosition(TypedDict):
    """An attempt, and an offset in each of its two files."""

    attempt: int
    notes: int
    log: int


class RunUpdate(TypedDict, total=False):
    """Statuses, or else a piece of one `stream` as the item's blob, and the `position` after it."""

    views: List[RunStatus]
    stream: OutputFile
    position: OutputPosition


class EarlierAttempt(TypedDict):
    attempt: int
    state: State
    reason: str
    exit_code: Optional[int]


class AttemptFacts(TypedDict):
    spec: Spec
    end: Optional[End]
    stall: Optional[Stall]
    notes: str
    environment: Optional[EnvironmentFacts]
    samples: List[List[int]]  # of its GPUs: the time, percent busy and MiB
    earlier: List[EarlierAttempt]
    log_file: str
    free_bytes: Optional[int]  # in its output folder
    python3: Optional[str]  # the host's


class Unread(TypedDict):
    """In place of an answer about one run's metrics."""

    unread: str  # why


class Finding(TypedDict):
    check: str
    status: Severity
    detail: str
    cure: Optional[str]


class HostFindings(TypedDict):
    """One entry of `offsite doctor --json`."""

    target: str
    host: Optional[str]  # None for a cloud, and for a target whose keys are wrong
    ok: bool
    checks: List[Finding]


def finding(check: str, status: Severity, detail: str, cure: Optional[str] = None) -> Finding:
    return {"check": check, "status": status, "detail": detail, "cure": None if status == "ok" else cure}


def fault_from(check: str, error: OffsiteError, status: Severity = "fault") -> Finding:
    return finding(check, status, "\n".join(filter(None, [error.fact, error.evidence])), error.hint)
