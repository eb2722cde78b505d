"""Every configuration key. Durations are seconds and sizes are bytes; None and empty mean "not asked for"."""

from typing import Literal

from msgspec import Struct


class GpuRequest(Struct, frozen=True):
    count: int | Literal["all"]
    type: str | None = None


class EnvironmentKeys(Struct, kw_only=True):
    python: str | None = None
    venv: str | None = None
    conda: str | None = None
    modules: list[str] = []
    modules_file: str | None = None
    activate: list[str] = []
    requirements: str | Literal[False] | None = None
    extras: list[str] = []
    pip_args: list[str] = []
    setup: list[str] = []
    prepare: list[str] = []
    image: str | None = None
    dockerfile: str | None = None
    build_args: dict[str, str] = {}
    mounts: list[str] = []
    container_args: list[str] = []
    container_tool: str | None = None
    numa_node: int | None = None


class Job(EnvironmentKeys, kw_only=True):
    command: str | list[str] | None = None
    on: str | None = None
    name: str | None = None
    cwd: str | None = None
    vars: dict[str, str] = {}
    env: dict[str, str] = {}
    secrets: list[str] = []
    env_file: list[str] = []
    config: str | None = None
    ref: str | None = None
    in_place: str | None = None
    tmux: bool = False
    snapshot_limit: int = 500 * 2**20
    data: list[str] = []
    bwlimit: int | None = None

    gpus: GpuRequest | None = None
    gpu_memory: int | None = None
    gpu_ids: list[int] = []
    force: bool = False
    nodes: int = 1
    cpus: int | None = None
    memory: int | None = None
    launcher: Literal["torchrun"] | None = None
    scale_with_gpus: list[str] = []

    time: float | None = None
    grace: float | None = None
    warn_signal: str | None = None
    attempts: int = 1
    checkpoint: str | None = None
    resume_args: str | list[str] | None = None

    output: str | None = None
    results: list[str] = []
    pull: bool = True
    metric: str | None = None
    hints: dict[str, str] = {}
    notify: str | None = None

    sweep: str | None = None
    grid: dict[str, list[str]] = {}
    parallel: int | None = None

    environments: dict[str, EnvironmentKeys] = {}  # the tables that the key names, in order

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    cluster: str | None = None
    scheduler_args: list[str] = []

    tpu: str | None = None
    spot: bool = False
    keep: bool = False
    vm: str | None = None


class Target(Struct, kw_only=True):
    name: str
    kind: Literal["local", "ssh", "slurm", "pbs", "gce", "tpu"]
    hosts: list[str] = []  # patterns expanded, in order of preference; empty is this machine
    configured: bool = True  # False for a bare host, whose scheduler is detected
    root: str = "~/.offsite"
    scratch: str | None = None
    archive: str | None = None
    timeout: float = 10.0
    gpu_busy_percent: float = 10.0

    cluster_command: str | None = None
    gpu_flag: str | None = None
    pbs_form: str | None = None

    gcp_project: str | None = None
    zones: list[str] = []
    machine_type: str | None = None
    boot_image: str | None = None
    disk: int | None = None
    disk_type: str | None = None
    labels: dict[str, str] = {}
    service_account: str | None = None
    scopes: list[str] = []
    iap: bool = False
    runtime: str | None = None
    queued: bool = False
    lifetime: float | None = None
    max_cost: float | None = None
    prices: dict[str, float] = {}

    defaults: dict[str, object] = {}  # job keys, as written
