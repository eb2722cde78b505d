"""How a kind of target declares itself, and where the declarations are found."""

import functools
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from offsite.shared.errors import UsageError

from .keys import Job, Target, key_types
from .text import suggestion

ENTRY_POINTS = "offsite.backends"
BUILT_IN = (
    *("offsite.backends.hosts:LOCAL", "offsite.backends.hosts:SSH"),
    *("offsite.backends.slurm:SLURM", "offsite.backends.pbs:PBS", "offsite.backends.sge:SGE"),
    *("offsite.backends.google:GCE", "offsite.backends.google:TPU"),
    "offsite.backends.kubernetes:KUBERNETES",
)

FeatureName = Literal[
    "machines", "tpus", "scheduler", "limits", "gpu_claims", "tmux", "several_nodes", "bucket_archive"
]


class Feature(NamedTuple):
    """Something that only some kinds of target do. On the others its keys get a notice, or are refused."""

    description: str
    lack: str  # completes "... has no effect on TARGET, "
    keys: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()  # keys without whose effect the run would be another than was asked for
    hint: str = ""


FEATURES: dict[FeatureName, Feature] = {
    "machines": Feature(
        "Makes a machine for each launch, or keeps one",
        "which makes no cloud machines",
        keys=("spot", "keep"),
        refused=("vm", "tpu"),
        hint="Name a cloud target with --on. `offsite vm list` shows kept machines.",
    ),
    "tpus": Feature("Makes TPUs", "which makes no TPUs"),
    "scheduler": Feature(
        "Passes options to a batch scheduler",
        "which has no batch scheduler",
        keys=("partition", "account", "qos", "cluster", "scheduler_args"),
    ),
    "limits": Feature(
        "Limits a run's CPUs and memory", "which does not limit a run's share of the machine", keys=("cpus", "memory")
    ),
    "gpu_claims": Feature(
        "Lets you choose among the GPUs",
        "where offsite does not choose the GPUs",
        keys=("gpu_ids", "gpu_memory", "force", "gpu_busy_percent"),
    ),
    "tmux": Feature(
        "Runs the job in a tmux session",
        "which starts no terminal for a job",
        refused=("tmux",),
        hint="Leave it out (-o tmux=false). `offsite shell RUN` gives you a terminal inside the running job.",
    ),
    "several_nodes": Feature(
        "Runs one job on several nodes",
        "which runs a job on one node",
        refused=("nodes",),
        hint="Leave it out, or choose another target.",
    ),
    "bucket_archive": Feature("Archives to its own cloud's buckets", "which archives only to a folder or to S3"),
}


class Backend(NamedTuple):
    """One kind of target. Every command loads this, so whatever is slow to import is given by name."""

    kind: str
    supports: frozenset[FeatureName]
    target: type[Target] = Target  # the fields that a subclass adds are the back end's own keys
    descriptions: Mapping[str, str] = {}  # one line for each of those keys
    pinned: tuple[str, ...] = ()  # those that say where a target points or whose rights it uses
    account_key: str | None = None  # the one that names a cloud's account, as `hosts` names other targets' machines
    takes_hosts: bool = True
    provider: str = "offsite.backends.provider:Provider"
    directive: str | None = None  # how the lines begin that its scheduler reads in a script, such as "#SBATCH"
    machine_class: str | None = None  # the agent's CloudMachine, if it makes machines
    agent_package: str | None = None  # of a back end in another package: what is sent to hosts with the agent
    runs_images: bool = False  # whether it starts the job's `image` itself, with the agent inside

    @property
    def keys(self) -> dict[str, Any]:
        return {key: kind for key, kind in key_types(self.target).items() if key not in Target.__struct_fields__}


@functools.cache
def built_in() -> dict[str, Backend]:
    return {backend.kind: backend for backend in map(pkgutil.resolve_name, BUILT_IN)}


@functools.cache
def installed() -> dict[str, Backend]:
    """Also those of other packages. Looking for them is slow, so it waits for a kind or a key that is unknown."""
    from importlib.metadata import entry_points

    backends = dict(built_in())
    for point in entry_points(group=ENTRY_POINTS):
        try:
            backend = point.load()
            if backend.kind not in backends:
                _check_keys(backend, backends.values())
                backends[backend.kind] = backend
        except Exception as error:
            raise cannot_load(point.name, point.value, error) from error
    return backends


def cannot_load(name: str, reference: str, error: Exception) -> UsageError:
    fact = f"The back end {name} ({reference}) cannot be loaded."
    return UsageError(fact, repr(error), "Upgrade its package, or uninstall it.", "bad_backend")


def _check_keys(backend: Backend, others: Iterable[Backend]) -> None:
    """A job may hold any back end's key, and is read before its target is known. So a name has only one type."""
    for key, kind in backend.keys.items():
        if key in key_types(Job) or any(other.keys.get(key, kind) != kind for other in others):
            raise TypeError(f"the key `{key}` already has another meaning")


def backend_of(kind: str) -> Backend:
    backends = built_in() if kind in built_in() else installed()
    if kind not in backends:
        hint = f"{suggestion(kind, backends)} If it comes from another package, install that beside offsite."
        raise UsageError(f"{kind[:80]!r} is not a kind of target.", hint=hint)
    return backends[kind]
