"""The client's part in environments: choosing one, and what has to happen before a launch."""

import contextlib
import os
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from ..agent.errors import UsageError, decode_error, encode_error
from ..agent.files import touch
from ..agent.tree.entries import hash_text
from ..agent.wire import Json
from ..channel.connection import Channel
from ..config.folders import user_folder
from ..config.keys import EnvironmentKeys, Job, Target
from .index import Index
from .report import Reporter

Keys = TypeVar("Keys", bound=EnvironmentKeys)

DEPENDENCY_FILES = ("uv.lock", "pyproject.toml", "requirements.txt", "environment.yml", "environment.yaml")
TRUSTED_SECONDS = 3600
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


def choose_environment(job: Job, target: Target, paths: Collection[str], project_root: Path) -> tuple[Job, str | None]:
    """Fills in `requirements` where the job leaves it open. `paths` are the snapshot's. Also returns a summary."""
    if target.kind == "local" and not job.in_place:
        job = _anchored(job, project_root)
        job = replace(
            job, environments={name: _anchored(keys, project_root) for name, keys in job.environments.items()}
        )
    line = describe(job)
    if target.kind == "local" or job.requirements is not None or any(getattr(job, key) for key in DECIDING_KEYS):
        return job, line
    for name in DEPENDENCY_FILES:
        if name in paths and (name != "pyproject.toml" or _lists_dependencies(project_root / name)):
            line = f"built from {name} and cached (-o requirements=false uses the host as it is)"
            return replace(job, requirements=name), line
    return job, line


def _anchored(keys: Keys, project_root: Path) -> Keys:
    """A venv in the project is not in the snapshot, but on this machine it can be used where it is."""
    paths = {key: project_root / value for key in ("venv", "python", "conda", "image") if (value := getattr(keys, key))}
    meant = {key: path for key, path in paths.items() if key == "venv" or re.search(r"/|\.sif$", getattr(keys, key))}
    return replace(keys, **{key: str(path) for key, path in meant.items() if path.exists()})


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


def default_index() -> str | None:
    """pip's, for a host to try before it relies on it. The host may have no pip, and importing ours is slow."""
    from importlib.util import find_spec

    pip = find_spec("pip")
    source = Path((pip and pip.origin) or "", "..", "_internal/models/index.py").resolve()
    found = source.is_file() and re.search(r'(?m)^PyPI = PackageIndex\(\s*"(.+?)"', source.read_text("utf-8"))
    return found[1] if found else None


def _stamp_of(spec: Json) -> Path:
    keys = EnvironmentKeys.__struct_fields__
    asked = [spec["place"], spec["dependency_files"], spec["job"]["environments"], *(spec["job"][key] for key in keys)]
    return user_folder("cache") / "unaided" / hash_text(ascii(asked), 32)


def _was_cut_off(spec: Json) -> bool:
    return any(view.get("reason") == "no_index" for view in Index(spec["project"]).all_views())


def before_launch(channel: Channel, spec: Json, reporter: Reporter) -> None:
    """Does now what the job may be unable to do later, for want of a network."""
    job = spec["job"]
    keys = ("requirements", "setup", "image")
    if not any(table.get(key) for table in (job, *job["environments"].values()) for key in keys):
        return
    # A plain host that installs for itself needs nothing from here, and is not asked again for a while.
    stamp = _stamp_of(spec)
    with contextlib.suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < TRUSTED_SECONDS and not _was_cut_off(spec):
            return
    secrets = {name: os.environ[name] for name in job["secrets"] if name in os.environ}

    def look_ahead(wheels_sent: bool) -> Json:
        for line, _ in channel.stream("environments.look_ahead", draft=spec, secrets=secrets, wheels_sent=wheels_sent):
            reporter.note(str(line))
        return channel.result or {}

    answer = look_ahead(wheels_sent=False)
    if answer.get("self_sufficient"):
        with contextlib.suppress(OSError):
            stamp.parent.mkdir(parents=True, exist_ok=True)
        touch(str(stamp))
    if "wheels" in answer:
        from .wheels import send_wheels

        try:
            send_wheels(channel, answer["wheels"], reporter)
        except UsageError as error:
            answer = {"error": encode_error(error)}
        else:
            answer = look_ahead(wheels_sent=True) if answer["builds"] else {}
    if "error" in answer:
        reporter.note(f"{decode_error(answer['error'])}\nThe run will try for itself, and will probably fail.")
