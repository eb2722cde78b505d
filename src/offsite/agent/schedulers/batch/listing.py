"""What a batch scheduler says of its jobs and nodes, in terms common to all of them."""

import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from offsite.shared.records.endings import make_end
from offsite.shared.schema import Gpus, JobKeys
from offsite.shared.wire import Json

WAITING, RUNNING, ENDED = "waiting", "running", "ended"

_CAUSES = {
    "time_limit": "The scheduler ended the job at its time limit.",
    "preempted": "The scheduler gave the job's place to another.",
    "node_lost": "A node of the job failed.",
    "cancelled": "The job was cancelled through the scheduler.",
    "out_of_memory": "The job used more memory than it was given. Raise --memory.",
}


class Listed(NamedTuple):
    """A job, or one element of an array."""

    id: str
    phase: str
    state: str = ""  # in the scheduler's own words
    name: str = ""
    tag: str = ""
    element: Optional[int] = None
    cause: Optional[str] = None  # of its end, if that was the scheduler's doing
    reason: Optional[str] = None  # a code for why it waits
    message: Optional[str] = None
    submitted: Optional[float] = None
    start: Optional[float] = None
    ended: Optional[float] = None
    limit: Optional[float] = None
    explained: bool = True  # False where the scheduler says only that it is over


class Node(NamedTuple):
    name: str
    up: bool
    gpus: Dict[str, int]  # by type, which may be ""
    free_gpus: Dict[str, int]
    free_cpus: int


class Partition(NamedTuple):
    name: str
    default: bool
    time_limit: Optional[float]
    nodes: List[Node]
    running: int
    pending: int


def end_by(cause: str, evidence: str = "") -> Json:
    return make_end(cause, _CAUSES[cause] + (f" ({evidence})" if evidence else ""))


def launch_tag(launch: str, part: int, link: int) -> str:
    """Marks a job, so that it is found without its id and is never mistaken for an older job with the same id."""
    return f"{launch[-8:].zfill(8)}-{part}-{link}"


def tag_in(text: str) -> str:
    found = re.findall(r"[./](\w{8}-\d+-\d+)(?![\w-])", text)
    return str(found[-1]) if found else ""


def describe_partition(partition: Partition) -> Json:
    kinds = sorted({kind for node in partition.nodes for kind in node.gpus if kind})
    return {
        "name": partition.name,
        "gpu_type": ", ".join(kinds) or None,
        "gpus_total": sum(sum(node.gpus.values()) for node in partition.nodes),
        "gpus_free": sum(sum(node.free_gpus.values()) for node in partition.nodes if node.up),
        "nodes": len(partition.nodes),
        "running": partition.running,
        "pending": partition.pending,
        "time_limit": partition.time_limit,
    }


def describe_gpus(partitions: Sequence[Partition]) -> List[Json]:
    """A scheduler tells how many of a node's cards are taken. It does not tell which, or their memory."""
    nodes = {node.name: node for partition in partitions for node in partition.nodes}
    cards = [
        (node.name, kind, node.up and number < node.free_gpus[kind])
        for node in nodes.values()
        for kind, count in node.gpus.items()
        for number in range(count)
    ]
    unknown = {"memory_used_mib": None, "memory_total_mib": None}
    return [
        dict(unknown, index=n, node=node, name=kind or "GPU", free=free) for n, (node, kind, free) in enumerate(cards)
    ]


def room_in(partition: Partition, job: JobKeys, gpus: Optional[Gpus]) -> int:
    """How many such runs would fit on what is idle now."""
    places = []
    for node in partition.nodes:
        fits = node.free_cpus // (job["cpus"] or 1) if node.up else 0
        if gpus and gpus["count"]:
            free = sum(n for kind, n in node.free_gpus.items() if not kind or gpus["type"] in (None, kind))
            fits = min(fits, free // gpus["count"])
        places.append(fits)
    return sum(places) if job["nodes"] == 1 else int(sum(map(bool, places)) // job["nodes"])
