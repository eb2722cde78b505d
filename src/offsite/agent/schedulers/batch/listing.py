"""What a batch scheduler says of its jobs and nodes, in a form common to all of them."""

import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from offsite.agent.schedulers.base import count_of
from offsite.shared.errors import UsageError
from offsite.shared.records.endings import make_end
from offsite.shared.replies import Gpu, PartitionSummary
from offsite.shared.schema import End, Gpus, JobKeys
from offsite.shared.shares import how_many

WAITING, RUNNING, ENDED = "waiting", "running", "ended"

_CAUSES = {
    "time_limit": "The scheduler ended the job at its time limit.",
    "preempted": "The scheduler gave the job's place to another.",
    "node_lost": "A node of the job failed.",
    "cancelled": "The job was cancelled through the scheduler.",
    "out_of_memory": "The job used more memory than it was given. Raise --memory.",
}


class ListedJob(NamedTuple):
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
    error: Optional[str] = None  # why it could not be started, if it then waits until someone clears that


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


def end_by(cause: str, evidence: str = "") -> End:
    return make_end(cause, _CAUSES[cause] + (f" ({evidence})" if evidence else ""))


def launch_tag(launch: str, part: int, link: int) -> str:
    """Marks a job, so that it is found without its id and is never mistaken for an older job with the same id."""
    return f"{launch[-8:].zfill(8)}-{part}-{link}"


def tag_in(text: str) -> str:
    tags: List[str] = re.findall(r"[./](\w{8}-\d+-\d+)(?![\w-])", text)
    return tags[-1] if tags else ""


def describe_partition(partition: Partition) -> PartitionSummary:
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


def describe_gpus(partitions: Sequence[Partition]) -> List[Gpu]:
    """A scheduler tells how many of a node's cards are taken. It does not tell which, or their memory."""
    nodes = {node.name: node for partition in partitions for node in partition.nodes}
    cards = [
        (node.name, kind, node.up and number < node.free_gpus[kind])
        for node in nodes.values()
        for kind, count in node.gpus.items()
        for number in range(count)
    ]
    return [
        Gpu(index=n, node=node, name=kind or "GPU", free=free, memory_used_mib=None, memory_total_mib=None)
        for n, (node, kind, free) in enumerate(cards)
    ]


def resolve_gpus(gpus: Gpus, partitions: Sequence[Partition]) -> Gpus:
    """Gives a type its spelling here, and a number to `all`."""
    cards = {card for partition in partitions for node in partition.nodes for card in node.gpus.items()}
    kind = gpus["type"]
    if kind:
        kinds = sorted({name for name, _ in cards})
        matches = [name for name in kinds if name.lower() == kind.lower()] or [n for n in kinds if kind in n.lower()]
        if len(matches) > 1:
            fact = f"The cluster has several types of GPU called {kind}."
            raise UsageError(fact, ", ".join(matches), "Name one of them in full.", "ambiguous_gpu")
        kind = matches[0] if matches else kind
    most = max([number for name, number in cards if not name or kind in (None, name)], default=0)
    if gpus["count"] == "all" and not most and not gpus.get("implied"):
        raise UsageError("The partition has no such GPUs.", "", "See `offsite gpus`, and give --partition.", "no_gpus")
    return {**gpus, "count": count_of(gpus, most), "type": kind}


def room_in(partition: Partition, job: JobKeys, gpus: Optional[Gpus]) -> int:
    """How many such runs would fit on what is idle now."""
    on_each_node = []
    for node in partition.nodes:
        fits = node.free_cpus // (job["cpus"] or 1) if node.up else 0
        if gpus and count_of(gpus):
            free = sum(n for kind, n in node.free_gpus.items() if not kind or gpus["type"] in (None, kind))
            fits = min(fits, free * how_many(gpus.get("fraction")) // count_of(gpus))
        on_each_node.append(fits)
    return sum(on_each_node) if job["nodes"] == 1 else sum(map(bool, on_each_node)) // job["nodes"]
