"""When and on which devices an attempt may start. A back end's scheduler is the SCHEDULER of its agent/scheduler.py."""

import importlib
from typing import Optional, Type

from offsite.shared.errors import OffsiteError
from offsite.shared.schema import IN_HOLD, NO_SCHEDULER, LaunchFields, TargetKeys

from .base import Scheduler


def scheduler_named(name: str, target: TargetKeys) -> Scheduler:
    kind = _scheduler_class(name)
    if kind is None:
        fact = f"Its scheduler, {name}, belongs to a back end that was not sent with this request."
        raise OffsiteError(fact, "", "Install that back end, and name its target with --on.", "unknown_scheduler")
    return kind(target)


def scheduler_of(spec: LaunchFields) -> Scheduler:
    return scheduler_named(spec["scheduler"], spec["target"])


def choose_scheduler(target: TargetKeys) -> str:
    """A bare host that has a scheduler's commands is a login node, where nothing must be trained."""
    if target["hold"]:
        return IN_HOLD
    if _scheduler_class(target["kind"]):
        return target["kind"]
    if target["configured"] or target["kind"] == "local":
        return NO_SCHEDULER
    from .detection import cluster_here

    cluster = cluster_here(target["timeout"])
    return cluster.kind if cluster and cluster.kind else NO_SCHEDULER  # which refuses other schedulers' login nodes


def _scheduler_class(name: str) -> Optional[Type[Scheduler]]:
    module = f"{__name__}.{name}" if name in (NO_SCHEDULER, IN_HOLD) else f"offsite.backends.{name}.agent.scheduler"
    try:
        kind: Type[Scheduler] = importlib.import_module(module).SCHEDULER
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or " "):
            raise
        return None
    return kind
