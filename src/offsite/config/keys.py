"""The keys of a job, of every target and of a budget. Durations are seconds, sizes are bytes, None is "not given"."""

from functools import cache
from inspect import get_annotations
from typing import Annotated, Any, Literal

from msgspec import Struct

from offsite.shared.schema import HoldRef

# Each tag names the reader in values.py that takes the value as people write it.
Duration = Annotated[float, "duration"]
TimeLimit = Annotated[float, "time_limit"]
Size = Annotated[int, "size"]
Count = Annotated[int, "count"]
Percent = Annotated[float, "percent"]
Signal = Annotated[str, "signal"]  # "SIGUSR1"
Variable = Annotated[str, "variable"]
Pattern = Annotated[str, "pattern"]
Kind = Annotated[str, "kind"]
Host = Annotated[str, "host"]
# One string stands for a list of one, except in these, where it is split.
Names = Annotated[list[str], "commas"]
Variables = Annotated[list[Variable], "commas"]
Words = Annotated[list[str], "words"]

TRIAL_KEYS = ("sweep", "grid", "search", "trials", "seed")  # they decide which trials a sweep has
# For a run whose command is offsite's own, which is not to be judged or tried again as the job's would be.
UNJUDGED = {"attempts": 1, "stall": "", "retry_on": [], "early_stop": False, "mean_over": []}


class GpuRequest(Struct, frozen=True):
    count: int | Literal["all"]
    type: str | None = None
    fraction: float | None = None  # of one card


class EnvironmentTable(Struct, kw_only=True):
    python: str | None = None
    venv: str | None = None
    conda: str | None = None
    modules: Names = []
    modules_file: str | None = None
    activate: list[str] = []
    requirements: str | Literal[False] | None = None
    extras: Names = []
    pip_args: Words = []
    setup: list[str] = []
    prepare: list[str] = []
    image: str | None = None
    dockerfile: str | None = None
    build_args: dict[str, str] = {}
    mounts: list[str] = []
    container_args: Words = []
    container_tool: str | None = None
    numa_node: int | None = None


class Job(EnvironmentTable, kw_only=True):
    command: str | list[str] | None = None
    on: str | None = None
    name: str | None = None
    cwd: str | None = None
    vars: dict[str, str] = {}
    env: dict[Variable, str] = {}
    secrets: Variables = []
    env_file: list[str] = []
    config: str | None = None
    ref: str | None = None
    in_place: str | None = None
    tmux: bool = False
    snapshot_limit: Size = 500 * 2**20
    data: list[str] = []
    needs: Names = []
    inputs: dict[str, str] = {}  # for each path in the work folder, RUN:GLOB
    bwlimit: Size | None = None

    gpus: GpuRequest | None = None
    gpu_memory: Size | None = None
    gpu_ids: Annotated[list[int], "commas"] = []
    force: bool = False
    nodes: Count = 1
    cpus: Count | None = None
    memory: Size | None = None
    launcher: Literal["torchrun"] | None = None
    scale_with_gpus: Names = []

    time: TimeLimit | None = None
    grace: Duration | None = None
    warn_signal: Signal | None = None
    attempts: Count = 1
    stall: TimeLimit | None = None
    retry_on: Names = []
    checkpoint: str | None = None
    resume_args: str | list[str] | None = None

    output: str | None = None
    results: list[str] = []
    pull: bool = True
    metric: str | None = None
    metrics_file: str | None = None
    tags: Names = []
    note: str | None = None
    hints: dict[Pattern, str] = {}
    notify: str | None = None

    sweep: str | None = None
    grid: dict[str, Annotated[list[str], "choices"]] = {}
    search: dict[str, str] = {}  # for each setting, DISTRIBUTION:ARGUMENTS
    trials: Count | None = None
    seed: int | None = None
    parallel: Count | None = None
    mean_over: Names = []
    early_stop: bool = False
    early_stop_after: Count = 3
    early_stop_factor: float = 3.0

    environments: dict[str, EnvironmentTable] = {}  # the tables that the key names, in order

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    cluster: str | None = None
    scheduler_args: Words = []
    idle: TimeLimit = 1800.0

    tpu: str | None = None
    spot: bool = False
    keep: bool = False
    vm: str | None = None

    @property
    def is_sweep(self) -> bool:
        return bool(self.sweep or self.grid or self.search)


class Target(Struct, kw_only=True):
    name: str
    kind: Kind
    hosts: Annotated[list[Host], "commas"] = []  # patterns expanded, in order of preference; empty is this machine
    configured: bool = True  # False where no kind was given, and a scheduler is detected
    root: str = "~/.offsite"
    scratch: str | None = None
    archive: str | None = None
    s3_endpoint: str | None = None
    timeout: TimeLimit = 10.0
    gpu_busy_percent: Percent = 10.0

    hold: HoldRef | None = None  # where --on names a hold on this target
    backend_keys: dict[str, object] = {}  # those that were given, of any back end
    defaults: dict[str, object] = {}  # job keys, as written


class Budget(Struct, kw_only=True):
    gpu_hours: float | None = None
    cost: float | None = None
    live_runs: int | None = None
    per: TimeLimit = 7 * 86400.0


@cache
def key_types(struct: type) -> dict[str, Any]:
    return {key: kind for base in reversed(struct.__mro__) for key, kind in get_annotations(base).items()}
