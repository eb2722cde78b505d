"""What the agent asks of the client's kubectl, and what it is told. Pods have no rights in the cluster."""

import re
from typing import Dict, List, Optional

from offsite.shared.compat import TypedDict

INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
AGAIN = 75  # the exit status of a pod that wants the Job to make another in its place


class Awaited(TypedDict):
    job: str
    indices: Optional[List[int]]  # None for all of its pods


class JobOrder(TypedDict):
    """All that the agent has to say about a Job. The client makes the manifest."""

    name: str
    run: str
    project: str  # with its root
    words: List[str]
    pods: int
    at_once: int
    nodes: int  # so many pods in a row belong together
    attempts: int
    gpus: int
    gpu_type: Optional[str]
    cpus: Optional[int]
    memory: Optional[int]
    grace: float
    held: bool
    after: List[Awaited]


class Wait(TypedDict):
    reason: str
    message: str


class ListedPod(TypedDict):
    name: str
    index: int
    node: Optional[str]
    is_pending: bool
    is_running: bool  # by the word of a node that answers
    is_leaving: bool  # it has ended, or is being deleted
    exit_code: Optional[int]  # only on proof that its processes are gone
    cause: Optional[str]  # a reason in records/endings.py, if Kubernetes has ended it
    said: str  # how it ended, in Kubernetes' words
    wait: Optional[Wait]


class ListedJob(TypedDict):
    finished: Optional[str]  # how, in Kubernetes' words
    spent: List[int]  # the indices that get no further pod
    wait: Optional[Wait]  # why it lacks pods
    pods: List[ListedPod]  # oldest first


Listing = Dict[str, ListedJob]


def job_name(name: str, launch: str) -> str:
    """A pod's host name adds its index to this, and must stay within 63 characters."""
    stem = re.sub(r"[^a-z0-9]+", "-", name.partition("/")[0].lower())[:28].strip("-")
    return "-".join(filter(None, ["offsite", stem, launch[-8:].lower()]))
