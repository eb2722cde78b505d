"""When and on which devices an attempt may start. A new scheduler is one module and one line here."""

import importlib

from ..wire import Json
from .base import Scheduler

PLAIN = "direct"
# In the order of detection: Torque's commands can stand in front of Slurm, and `direct` is always present.
REGISTRY = {
    "slurm": ("slurm", "Slurm", "sbatch"),
    "pbs": ("pbs", "Pbs", "qsub"),
    PLAIN: ("direct", "Direct", None),
}


def scheduler_named(name: str, target: Json) -> Scheduler:
    module, kind, _ = REGISTRY[name]
    scheduler: Scheduler = getattr(importlib.import_module("." + module, __package__), kind)(target)
    return scheduler


def scheduler_of(spec: Json) -> Scheduler:
    return scheduler_named(spec["scheduler"], spec["target"])


def choose_scheduler(target: Json) -> str:
    """A bare host that has a scheduler's commands is a login node, where nothing must be trained."""
    if target["kind"] in REGISTRY:
        return str(target["kind"])
    if target["configured"]:
        return PLAIN
    from .commands import working_tool

    names = {tool: name for name, (_, _, tool) in REGISTRY.items() if tool}
    return names.get(working_tool(list(names), target["timeout"]) or "", PLAIN)
