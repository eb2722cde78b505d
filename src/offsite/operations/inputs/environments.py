"""The client's part in environments: choosing one, and what has to happen before a launch."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.reporter import Reporter
from offsite.config.folders import user_folder
from offsite.config.keys import EnvironmentTable, Job, Target
from offsite.config.project import Project
from offsite.operations.runs.index import Index
from offsite.shared.dependencies.tools import needs_uv, tool_in
from offsite.shared.errors import UsageError
from offsite.shared.files import replace_bytes, touch
from offsite.shared.replies import LookAhead
from offsite.shared.schema import DraftSpec, Spec
from offsite.shared.text import some_of
from offsite.shared.tree.entries import hash_text

from . import dependency_files as files

Keys = TypeVar("Keys", bound=EnvironmentTable)

NAMED_FILES = 6
TOOL_NAMES = {"uv": " by uv", "poetry": " by Poetry", "pixi": " by pixi"}
TRUSTED_SECONDS = 3600
# Each of these says where the packages come from.
DECIDING_KEYS = ("python", "venv", "conda", "modules", "modules_file", "activate", "image", "dockerfile")


def leaves_it_open(job: Job) -> bool:
    return job.requirements is None and not job.environments and not any(getattr(job, key) for key in DECIDING_KEYS)


def paths_beside(job: Job, project: Project, checkout: Path | None = None) -> list[str]:
    """The path dependencies outside the project, which are sent with it. A local run may be moved later."""
    code = files.LaunchFiles(project.root, checkout, project.subfolder, job)
    named = [keys.requirements for keys in (job, *job.environments.values())]
    if leaves_it_open(job):
        named.append(files.nearest_file(code, code.has))
    return sorted({path for file in named if file for path in files.outside_paths(code, file)})


def choose_environment(
    job: Job,
    target: Target,
    paths: Collection[str],
    project_root: Path,
    subfolder: str = "",
    earlier: Spec | None = None,
    checkout: Path | None = None,
) -> tuple[Job, str | None]:
    """Fills in `requirements` where the job leaves it open, and returns a summary. `paths` are the snapshot's.

    `earlier` is the spec of a run that is resumed with its own code, which today's files may no longer describe.
    `checkout` has the files of the job's `ref`.
    """
    if target.kind == "local" and not job.in_place:
        environments = {name: _anchored(keys, project_root) for name, keys in job.environments.items()}
        job = replace(_anchored(job, project_root), environments=environments)
    line = _describe(job)
    is_settled = job.requirements is False or job.environments or job.dockerfile
    if not paths or is_settled or (target.kind == "local" and not job.requirements):
        return job, line
    code = files.LaunchFiles(project_root, checkout, subfolder, job)
    kept = earlier["job"]["requirements"] if earlier else None
    if leaves_it_open(job) and (found := kept or files.nearest_file(code, paths.__contains__)):
        job, tool = replace(job, requirements=found), TOOL_NAMES.get(files.tool_of(code, found), "")
        line = f"built from {found}{tool} and cached (-o requirements=false uses the host as it is)"
    lines = [line] if line else []
    if job.requirements and not earlier:
        lines += files.not_sent(code, job.requirements, paths)
    if others := files.passed_over(code, job.requirements or None, paths):
        lines = lines or ["the host as it is"]
        lines.append(f"passed over: {some_of(others, NAMED_FILES)}" + _advice(job, others))
    return job, "\n".join(lines) or None


def _advice(job: Job, others: list[str]) -> str:
    if job.requirements:
        return ""
    usable = [path for path in others if not re.search(r"Pipfile|pdm\.lock|pylock|conda.*lock|lock\.ya?ml", path)]
    if usable:
        return f" (to build from one: -o requirements={shlex.quote(usable[0])})"
    return " (export it as requirements.txt, and that will be installed)"


def _anchored(keys: Keys, project_root: Path) -> Keys:
    """A venv in the project is not in the snapshot, but on this machine it can be used where it is."""
    paths = {key: project_root / value for key in ("venv", "python", "conda", "image") if (value := getattr(keys, key))}
    meant = {key: path for key, path in paths.items() if key == "venv" or re.search(r"/|\.sif$", getattr(keys, key))}
    return replace(keys, **{key: str(path) for key, path in meant.items() if path.exists()})


def _describe(job: Job) -> str | None:
    if job.environments and not (job.image or job.dockerfile):
        return "the first that works of " + ", ".join(job.environments)
    keys = ("image", "dockerfile", "conda", "venv", "python")
    parts = [f"{key} {value}" for key in keys if (value := getattr(job, key))]
    if modules := [*job.modules, *filter(None, [job.modules_file])]:
        parts.append("modules " + " ".join(modules))
    if job.requirements:
        parts.append(f"built from {job.requirements} and cached")
    return ", ".join(parts) or None


def default_index() -> str | None:
    """pip's, for a host to try before it relies on it. The host may have no pip, and starting ours is slow."""
    file = user_folder("cache") / "default-index"
    with contextlib.suppress(OSError):
        return file.read_text("ascii") or None
    words, env = [sys.executable, "-m", "pip", "--isolated", "download", "--help"], {"PIP_CONFIG_FILE": os.devnull}
    said = subprocess.run(words, env=os.environ | env | {"COLUMNS": "500"}, capture_output=True, text=True).stdout
    found = re.search(r"--index-url[^(]*\(default\s+(https://[^\s)]+)", said)
    with contextlib.suppress(OSError):
        if found:
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_bytes(str(file), found[1].encode(), sync=False)
    return found[1] if found else None


def _stamp_of(spec: DraftSpec) -> Path:
    job, keys = spec["job"], EnvironmentTable.__struct_fields__
    asked = [spec["place"], spec["dependency_files"], job["environments"], *map(job.get, keys)]
    return user_folder("cache") / "unaided" / hash_text(ascii([*asked, tool_in(spec["command"])]), 32)


def _was_cut_off(spec: DraftSpec) -> bool:
    return any(status.get("reason") == "no_index" for status in Index(spec["project"]).all_statuses())


def before_launch(channel: Channel, spec: DraftSpec, reporter: Reporter, secrets: dict[str, str]) -> None:
    """Does now what the job may be unable to do later, for want of a network."""
    tables = (spec["job"], *spec["job"]["environments"].values())
    if not any(keys["requirements"] or keys["setup"] or keys["image"] for keys in tables) and not needs_uv(spec):
        return
    # A plain host that installs for itself needs nothing from here, and is not asked again for a while.
    stamp = _stamp_of(spec)
    with contextlib.suppress(OSError):
        if 0 <= time.time() - stamp.stat().st_mtime < TRUSTED_SECONDS and not _was_cut_off(spec):
            return

    def look_ahead(wheels_sent: bool) -> LookAhead:
        stream = channel.stream(requests.environments.look_ahead(draft=spec, secrets=secrets, wheels_sent=wheels_sent))
        for line, _ in stream:
            reporter.note(line)
        return stream.reply

    answer = look_ahead(wheels_sent=False)
    if "missing" in answer:
        from . import wheels  # slow to load

        try:
            if answer["missing"]["is_uv"]:
                wheels.send_uv(channel, answer["missing"], reporter)
                answer = look_ahead(wheels_sent=False)
            if "missing" in answer:
                wheels.send_wheels(channel, answer["missing"], default_index() or "", reporter)
                answer = look_ahead(wheels_sent=True) if answer["builds"] else {}
        except UsageError as error:
            answer = {"error": str(error)}
    for notice in answer.get("notices", []):
        reporter.note(notice)
    if answer.get("self_sufficient"):
        with contextlib.suppress(OSError):
            stamp.parent.mkdir(parents=True, exist_ok=True)
        touch(str(stamp))
    if "error" in answer:
        reporter.note(f"{answer['error']}\nThe run will try for itself, and will probably fail.")
