"""A requirements file for a cluster: the project's dependencies, less those that its modules provide."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from offsite.config.flags import merge
from offsite.config.keys import Job
from offsite.operations.runs.workspace import Workspace
from offsite.shared.dependencies.indexes import uv_indexes
from offsite.shared.dependencies.manifests import dig, document, name_of
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.dependencies.requirements import Requirements
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

HEADER = "# Made from pyproject.toml by `offsite env export`. Do not edit."
# EasyBuild's modules whose names are not those of their packages.
MODULE_PACKAGES = {
    "scipy-bundle": ("numpy", "scipy", "pandas", "mpmath", "numexpr", "bottleneck", "deap"),
    "pytorch": ("torch",),
    "pytorch-bundle": ("torch", "torchvision", "torchaudio", "torchtext"),
    "jax": ("jax", "jaxlib"),
    "opencv": ("opencv-python", "opencv-python-headless"),
}


class Export(NamedTuple):
    text: str
    path: Path | None

    def _present(self) -> str:
        if self.path is None:
            raise UsageError("There is no file to check.", "", "Name one with --to, or as the job's `requirements`.")
        return self.path.read_text("utf-8", "replace") if self.path.exists() else ""

    def changes(self) -> str:
        lines = difflib.unified_diff(self._present().splitlines(), self.text.splitlines(), lineterm="", n=0)
        return "\n".join(line for line in list(lines)[2:] if not line.startswith("@@"))

    def write(self, forced: bool) -> None:
        if not forced and self._present().strip() and not self._present().startswith(HEADER):
            raise UsageError(f"{self.path} was written by hand.", "", "To replace it, name it with --to.", "not_ours")
        assert self.path
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(self.text.encode())


def plan_export(
    workspace: Workspace, job_name: str | None, flags: Table, path: Path | None, provided: Sequence[str]
) -> Export:
    config, root = workspace.config, workspace.project.root
    table = config.job_table(job_name) if job_name else {}
    job, _ = config.build(workspace.find_targets(merge(table, flags).get("on"))[0], table, flags)
    if path is None and job.requirements and job.requirements.endswith((".txt", ".in")):
        path = root / job.requirements
    return Export(requirements_text(root, job, provided), path)


def requirements_text(root: Path, job: Job, provided: Sequence[str]) -> str:
    """A module provides the package of its own name, and those in a comment such as `# provides: numpy, scipy`."""
    project = ProjectReader(str(root))
    listing = project.text(job.modules_file, "`modules_file`") if job.modules_file else ""
    modules = [name_of(module) for module in [*job.modules, *re.sub("#.*", "", listing).split()]]
    declared = re.findall(r"[\w.-]+", " ".join([*re.findall(r"#\s*provides:(.*)", listing), *provided]))
    there = {*map(name_of, declared), *(name for module in modules for name in MODULE_PACKAGES.get(module, [module]))}
    needs = Requirements(project, "pyproject.toml", job.extras)
    if needs.unlisted:
        hint = "List them under [project] as `dependencies`."
        raise UsageError("pyproject.toml does not spell out its dependencies.", needs.unlisted[0], hint)
    lines = list(dict.fromkeys(needs.lines))
    left_out = sorted({name_of(line) for line in lines} & there)
    comments = [HEADER, *([f"# From modules: {', '.join(left_out)}"] if left_out else [])]
    kept = [line for line in lines if name_of(line) not in there]
    uv = dig(document(project, "."), "tool", "uv") or {}
    shared = [each for each in uv_indexes(uv) if not each.get("explicit")]
    indexes = [f"--{'' if each.get('default') else 'extra-'}index-url {each['url']}" for each in shared]
    return "\n".join([*comments, *indexes, *(_with_source(uv.get("sources") or {}, line) for line in kept), ""])


def _with_source(sources: Table, line: str) -> str:
    """A requirements file can name a repository or a folder, but cannot tie a package to an index."""
    source = next((value for name, value in sources.items() if name_of(name) == name_of(line)), None)
    if source is None:
        return line
    if isinstance(source, dict) and ";" not in line and "[" not in line:
        if set(source) <= {"git", "rev", "tag", "branch"}:
            revision = "".join("@" + source[key] for key in ("rev", "tag", "branch") if key in source)
            return f"{name_of(line)} @ git+{source['git']}{revision}"
        if set(source) <= {"path", "editable"}:
            return "-e " * bool(source.get("editable")) + f"./{source['path']}"
    hint = 'Set requirements = "uv.lock", and uv will install what the modules lack. Or leave it out with --provided.'
    raise UsageError(f"A requirements file cannot say where {name_of(line)} comes from.", str(source), hint)
