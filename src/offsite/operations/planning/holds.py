"""What a hold takes from a job's keys, and what a run in a hold cannot ask for."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from offsite.config.backends import FEATURES, backend_of
from offsite.config.keys import Job, Target
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

OF_ALLOCATION = (*FEATURES["scheduler"].keys, *FEATURES["limits"].keys)
# The other keys are for a command. Each run in the hold has its own.
HOLD_KEYS = ("command", "on", "name", "gpus", "time", "idle", "tags", "note", "notify", "secrets", *OF_ALLOCATION)


def as_hold(job: Job, target: Target, flags: Table, arguments: Sequence[str]) -> tuple[Job, Target]:
    if arguments:
        raise UsageError("A hold has no command to take arguments.", "", "Give them to a run that you launch in it.")
    if not backend_of(target.kind).takes_hosts:  # of the others, a probe tells
        raise no_cluster(target)
    if unused := [key for key in flags if key in Job.__struct_fields__ and key not in HOLD_KEYS]:
        why = "A hold has one node." if unused[0] == "nodes" else "Give it to each run that you launch in the hold."
        raise UsageError(f"A hold has no use for `{unused[0]}`.", "", why, "unsupported")
    if job.gpus and job.gpus.fraction:
        raise UsageError("A hold takes whole GPUs.", "", "Give the share to the runs that you launch in it.")
    return Job(**{key: getattr(job, key) for key in HOLD_KEYS}), replace(target, archive=None, s3_endpoint=None)


def no_cluster(target: Target) -> UsageError:
    name = target.hold["name"] if target.hold else target.name
    hint = "Name a batch cluster with --on. Elsewhere runs start without one, and --keep keeps a cloud machine."
    return UsageError(f"A hold keeps a batch scheduler's allocation, and {name} has none.", "", hint, "unsupported")


def check_in_hold(job: Job, target: Target) -> None:
    if not target.hold:
        return
    name = target.hold["name"]
    if job.name == name:  # --replace would stop the hold
        raise UsageError(f"{name} is the name of the hold itself.", "", "Choose another --name.", "name_taken")
    if name in job.needs:
        fact = f"A run in the hold {name} cannot wait for that hold to end."
        raise UsageError(fact, "", f"Leave out --needs {name}. The run waits by itself until the hold has started.")
    if job.nodes > 1:
        fact = f"--nodes does not work in the hold {name}, which has one node."
        raise UsageError(fact, "", f"Leave it out, or queue a job of its own with --on {target.name}.", "unsupported")


def notices_in_hold(job: Job, target: Target) -> Iterator[str]:
    """The target's own defaults are passed over in silence, since the hold was made with them."""
    keys = [f"`{key}`" for key in OF_ALLOCATION if getattr(job, key) and key not in target.defaults]
    if target.hold and keys:
        have = "has" if len(keys) == 1 else "have"
        yield f"{', '.join(keys)} {have} no effect in the hold {target.hold['name']}, whose runs share one allocation."
