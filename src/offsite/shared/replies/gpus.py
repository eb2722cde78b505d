"""What a host says of its GPUs, and a cluster of its partitions."""

from typing import List, Optional

from offsite.shared.compat import NotRequired, TypedDict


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
    why: NotRequired[Optional[str]]  # it is not free
    fault: NotRequired[Optional[str]]  # why it never will be


class PartitionSummary(TypedDict):
    name: str
    gpu_type: Optional[str]
    gpus_total: int
    gpus_free: int
    nodes: int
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
