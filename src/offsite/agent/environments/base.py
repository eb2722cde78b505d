"""The host as it is, which is all that a job with no environment keys needs."""

import os
import re
from typing import Dict, List, NamedTuple, Optional, Sequence

from offsite.shared import files, host
from offsite.shared.dependencies.tools import needs_uv
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import CONTAINER_TOOL_KEYS, EnvironmentKeys, PlacedSpec, Spec

KEYS = tuple(EnvironmentKeys.__annotations__)
USES_MODULES = r"(?:^|[\s;&|(])(?:module|ml)\s+(?:load|add|swap|purge|use|restore|\w+/)"
USES_CONDA = r"\b(?:conda|mamba)\s+activate\b"


class Context(NamedTuple):
    """One node's part of an attempt."""

    attempt: Attempt
    inherited: Dict[str, str]  # the host's variables, as the scheduler left them
    gpu_ids: Optional[List[int]]
    gpu_uuids: Optional[List[str]]  # None if the GPUs are not narrowed


class ExecCommand(NamedTuple):
    words: List[str]
    env: Dict[str, str]


class Environment:
    first_on_path: Optional[str] = None  # a folder of offsite's own, for PYTHONPATH

    def __init__(self, spec: PlacedSpec, inherited: Dict[str, str]) -> None:
        self.spec, self.inherited = spec, inherited

    def wrap(self, words: Sequence[str], variables: Dict[str, str], terminal: bool = False) -> ExecCommand:
        """What to exec, in the job's folder. `variables` are offsite's and the user's, secrets among them."""
        env = {**self.inherited, **variables}
        put_first(env, "PYTHONPATH", *import_roots(self.spec, []))
        return self._command(words, env)

    def _command(self, words: Sequence[str], env: Dict[str, str]) -> ExecCommand:
        if self.first_on_path:  # the rest stays as it is, since an empty entry means the current folder
            env["PYTHONPATH"] = ":".join(filter(None, [self.first_on_path, env.get("PYTHONPATH")]))
        return ExecCommand(list(words), env)


def put_first(env: Dict[str, str], name: str, *folders: str) -> None:
    if folders:
        rest = [folder for folder in env.get(name, "").split(":") if folder and folder not in folders]
        env[name] = ":".join([*folders, *rest])


def import_roots(spec: PlacedSpec, own: List[str]) -> List[str]:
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
    lines = files.bytes_or_empty(os.path.join(folder, "pyproject.toml")).splitlines()
    declares = any(re.match(rb"\s*\[?\s*(project|build-system)\s*([].]|=\s*\{)", line) for line in lines)
    return declares or os.path.exists(os.path.join(folder, "setup.py"))


def uses_host_as_it_is(spec: Spec) -> bool:
    job, command = spec["job"], spec["command"]
    keys = set(KEYS) - ({"image", *CONTAINER_TOOL_KEYS} if spec["target"]["runs_images"] else set())
    if job["environments"] or job["numa_node"] is not None or any(map(job.get, keys)) or needs_uv(spec):
        return False
    return not (isinstance(command, str) and re.search(USES_MODULES + "|" + USES_CONDA, command))


def stacks_folder(attempt: Attempt) -> str:
    """With `stall`: where the job's Pythons find offsite's sitecustomize, and write their stacks."""
    return attempt.file("stacks")


def container_record(attempt: Attempt) -> str:
    """Written before any container of the attempt starts on this node."""
    return attempt.file(f"container-{host.hostname()}.json")


def container_scripts(attempt: Attempt) -> str:
    """A folder that the attempt's containers on this node can write to."""
    return container_record(attempt)[: -len(".json")]


def container_listing(attempt: Attempt) -> str:
    """Where the job's container lists its packages, before it starts the command."""
    return os.path.join(container_scripts(attempt), "packages")
