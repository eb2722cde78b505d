"""The client's part in environments: choosing one, and what has to happen before a launch."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ..agent.wire import Json
from ..channel.connection import Channel
from ..config.keys import Job, Target
from .report import Reporter

DEPENDENCY_FILES = ("uv.lock", "pyproject.toml", "requirements.txt", "environment.yml", "environment.yaml")
# Each of these says where the packages come from.
DECIDING_KEYS = (
    "python",
    "venv",
    "conda",
    "modules",
    "modules_file",
    "activate",
    "image",
    "dockerfile",
    "environments",
)


def choose_environment(job: Job, target: Target, paths: Sequence[str], project_root: Path) -> tuple[Job, str | None]:
    """Fills in `requirements` where the job leaves it open. `paths` are the snapshot's. Also returns a summary."""
    line = describe(job)
    if target.kind == "local" or job.requirements is not None or any(getattr(job, key) for key in DECIDING_KEYS):
        return job, line
    for name in DEPENDENCY_FILES:
        if name in paths and (name != "pyproject.toml" or _lists_dependencies(project_root / name)):
            line = f"built from {name} and cached (-o requirements=false uses the host as it is)"
            return replace(job, requirements=name), line
    return job, line


def describe(job: Job) -> str | None:
    if job.environments and not (job.image or job.dockerfile):
        return "the first that works of " + ", ".join(job.environments)
    parts = [
        f"{key} {value}" for key in ("image", "dockerfile", "conda", "venv", "python") if (value := getattr(job, key))
    ]
    if modules := [*job.modules, *filter(None, [job.modules_file])]:
        parts.append("modules " + " ".join(modules))
    if job.requirements:
        parts.append(f"built from {job.requirements} and cached")
    return ", ".join(parts) or None


def _lists_dependencies(path: Path) -> bool:
    import tomllib

    with contextlib.suppress(OSError, ValueError):
        project = tomllib.loads(path.read_text("utf-8")).get("project", {})
        return isinstance(project, dict) and bool(project.get("dependencies"))
    return False


def before_launch(channel: Channel, spec: Json, reporter: Reporter) -> None:
    """Does now what the job may be unable to do later, for want of a network."""
