"""What the command runs inside. A job with no environment keys imports nothing beyond this file."""

import contextlib
import os
import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from offsite.shared import host, processes
from offsite.shared.dependencies.tools import needs_uv
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec

KEYS = (
    *("python", "venv", "conda", "modules", "modules_file", "activate"),
    *("requirements", "extras", "pip_args", "setup", "prepare"),
    *("image", "dockerfile", "build_args", "mounts", "container_args", "container_tool", "numa_node"),
)
USES_MODULES = r"(?:^|[\s;&|(])(?:module|ml)\s+(?:load|add|swap|purge|use|restore|\w+/)"
USES_CONDA = r"\b(?:conda|mamba)\s+activate\b"


class Context(NamedTuple):
    """One node's part of an attempt. The keys are in `attempt.spec["job"]`, the paths in `attempt.spec`."""

    attempt: Attempt
    inherited: Dict[str, str]  # the host's variables, as the scheduler left them
    gpu_ids: Optional[List[int]]
    gpu_uuids: Optional[List[str]]  # None if the GPUs are not narrowed


class Command(NamedTuple):
    words: List[str]
    env: Dict[str, str]


class Environment:
    """The host as it is found."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def wrap(self, words: Sequence[str], variables: Dict[str, str], terminal: bool = False) -> Command:
        """What to exec, in the job's folder. `variables` are offsite's and the user's, secrets among them."""
        env = dict(self.context.inherited, **variables)
        put_first(env, "PYTHONPATH", *import_roots(self.context.attempt.spec, []))
        return Command(list(words), env)


def put_first(env: Dict[str, str], name: str, *folders: str) -> None:
    if folders:
        rest = [folder for folder in env.get(name, "").split(":") if folder and folder not in folders]
        env[name] = ":".join([*folders, *rest])


def import_roots(spec: Spec, own: List[str]) -> List[str]:
    """Where the run's packages are. They go first, or an editable install would supply another copy of the code."""
    roots: List[str] = []
    named = [os.path.normpath(os.path.join(spec["work"], folder)) for folder in own]
    for folder in [spec["cwd"], spec["work"], *named]:
        installable, source = _is_installable(folder), os.path.join(folder, "src")
        if installable and os.path.isdir(source) and not os.path.exists(os.path.join(source, "__init__.py")):
            roots.append(source)
        if installable or folder in named:
            roots.append(folder)
    return sorted(set(roots), key=roots.index)


def _is_installable(folder: str) -> bool:
    with contextlib.suppress(OSError), open(os.path.join(folder, "pyproject.toml"), "rb") as file:
        if any(re.match(rb"\s*\[?\s*(project|build-system)\s*([].]|=\s*\{)", line) for line in file):
            return True
    return os.path.exists(os.path.join(folder, "setup.py"))


def _is_as_found(spec: Spec) -> bool:
    job, command = spec["job"], spec["command"]
    if job["environments"] or job["numa_node"] is not None or any(job[key] for key in KEYS) or needs_uv(spec):
        return False
    return not (isinstance(command, str) and re.search(USES_MODULES + "|" + USES_CONDA, command))


def prepare(context: Context, variables: Dict[str, str]) -> Environment:
    """Builds what is missing, in the runner, whose output goes to the attempt's notes. Raises OffsiteError."""
    if _is_as_found(context.attempt.spec):
        return Environment(context)
    from . import assembly

    return assembly.prepare(context, variables)


def enter(attempt: Attempt, words: Sequence[str], variables: Dict[str, str], terminal: bool) -> Command:
    """What to exec on the attempt's node to get into its environment, or its running container. Builds nothing."""
    started = attempt.started()
    context = Context(attempt, dict(os.environ), started.get("gpu_ids"), started.get("gpu_uuids"))
    if _is_as_found(attempt.spec):
        return Environment(context).wrap(words, variables, terminal)
    from . import assembly

    return assembly.revisit(context, variables).wrap(words, variables, terminal)


def container_record(attempt: Attempt) -> str:
    """Written before any container of the attempt starts on this node."""
    return attempt.file(f"container-{host.hostname()}.json")


def inner_processes(attempt: Attempt) -> List[int]:
    """The job's topmost processes, if they are not the supervisor's descendants: a container's. Signals go there."""
    if not os.path.exists(container_record(attempt)):
        return []
    from .containers import container

    return container.inner_processes(attempt)


def send(attempt: Attempt, pids: List[int], number: int) -> None:
    """Signals the job's processes, also those that are root's in a container."""
    processes.send(pids, number)
    if pids and os.path.exists(container_record(attempt)):
        from .containers import container

        container.signal_roots(attempt, pids, number)


def clean_up(attempt: Attempt) -> None:
    """Removes the attempt's containers. May be called twice, by any process on the node."""
    if os.path.exists(container_record(attempt)):
        from .containers import container

        container.clean_up(attempt)


def collect(scratch: str, dry_run: bool) -> List[str]:
    """Removes killed builds and long unused environments, and returns a line for each."""
    from . import cache

    return cache.collect(scratch, dry_run)
