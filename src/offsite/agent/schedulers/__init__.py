"""When and on which devices an attempt may start. A new scheduler is a module, a line here and one in detection.py."""

import importlib

from offsite.shared.wire import Json

from .base import Scheduler

PLAIN = "direct"
REGISTRY = {
    "slurm": ("offsite.backends.slurm.agent.scheduler", "Slurm"),
    "pbs": ("offsite.backends.pbs.agent.scheduler", "Pbs"),
    PLAIN: (".direct", "Direct"),
}


def scheduler_named(name: str, target: Json) -> Scheduler:
    module, kind = REGISTRY[name]
    scheduler: Scheduler = getattr(importlib.import_module(module, __package__), kind)(target)
    return scheduler


def scheduler_of(spec: Json) -> Scheduler:
    return scheduler_named(spec["scheduler"], spec["target"])


def choose_scheduler(target: Json) -> str:
    """A bare host that has a scheduler's commands is a login node, where nothing must be trained."""
    if target["kind"] in REGISTRY:
        return str(target["kind"])
    if target["configured"] or target["kind"] == "local":
        return PLAIN
    from .detection import cluster_here

    cluster = cluster_here(target["timeout"])
    return cluster.kind if cluster and cluster.kind else PLAIN  # which refuses the login nodes of other schedulers
