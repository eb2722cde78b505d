"""The replies to the requests in agent/requests/tree.py and move.py."""

from typing import Dict, List, Optional

from offsite.shared.compat import TypedDict
from offsite.shared.schema import Spec


class Listed(TypedDict):
    """What the reply to any `list_` request has."""

    problems: Dict[str, str]  # each path that could not be listed, and why


class ListingReply(Listed, total=False):
    latest: str  # the newest match, if one was asked for
    passed: Dict[str, str]  # why each newer one was passed over
    ended: bool  # of a run's results
    location: str  # of a path
    is_folder: bool


class MoveSource(TypedDict):
    spec: Spec
    attempt: int
    move: int
    has_code: bool
    work_fingerprint: Optional[List[int]]
    arrived: bool  # whether the destination has confirmed this move


class MoveDestination(TypedDict):
    spec: Spec  # with this host's paths
    shared_records: bool  # with the source
    shared_work: bool
    draft: str
    known: List[str]  # snapshots
    data_store: str
    left_at: float  # when the run last ended here


class RankFolders(TypedDict):
    work: str
    output: str
    store: str
    known: List[str]  # snapshots
