"""What a host answers to a launch."""

from typing import Dict, List, Optional

from offsite.shared.compat import NotRequired, TypedDict
from offsite.shared.schema import DraftSpec, Gpus, RankGroupSpec, RunStatus


class RunDraft(DraftSpec, total=False):
    """A `PlannedRun` on top of its `LaunchFields`."""

    after: int
    supersedes: bool


class HostOffer(TypedDict):
    """The scheduler's `Offer`."""

    capacity: int
    room: int
    why: str
    gpus: Optional[Gpus]
    preferred: bool
    waiting: int


class Probe(TypedDict):
    """It has an `offer` or an `error`."""

    scheduler: str
    is_cluster: bool  # whether the scheduler finds a job's other nodes
    store: str
    data_store: str
    snapshots: List[str]  # the newest in the store
    existing: List[RunStatus]  # the runs that have the launch's name
    offer: NotRequired[HostOffer]
    error: NotRequired[Dict[str, str]]


class Rendered(TypedDict):
    script: Optional[str]
    work: NotRequired[str]  # unknown for a machine that is yet to be made


class Launched(TypedDict):
    statuses: List[RunStatus]
    notices: List[str]
    gang: RankGroupSpec  # what further ranks need to know of this one
