"""A requirements file for a cluster: the project's dependencies, less those that its modules provide."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..agent.environments.project import Project
from ..agent.environments.requirements import Requirements, name_of
from ..agent.errors import UsageError
from ..agent.wire import Json
from ..config.flags import merge
from ..config.keys import Job
from .workspace import Workspace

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
    workspace: Workspace, job_name: str | None, flags: Json, path: Path | None, provided: Sequence[str]
) -> Export:
    config, root = workspace.config, workspace.project.root
    table = config.job_table(job_name) if job_name else {}
    job, _ = config.build(config.find_targets(merge(table, flags).get("on"))[0], table, flags)
    if path is None and job.requirements and job.requirements.endswith((".txt", ".in")):
        path = root / job.requirements
    return Export(requirements_text(root, job, provided), path)


def requirements_text(root: Path, job: Job, provided: Sequence[str]) -> str:
    """A module provides the package of its own name, and those in a comment such as `# provides: numpy, scipy`."""
    project = Project(str(root))
    listing = project.text(job.modules_file, "`modules_file`") if job.modules_file else ""
    modules = [name_of(module) for module in [*job.modules, *re.sub("#.*", "", listing).split()]]
    declared = re.findall(r"[\w.-]+", " ".join([*re.findall(r"#\s*provides:(.*)", listing), *provided]))
    there = {*map(name_of, declared), *(name for module in modules for name in MODULE_PACKAGES.get(module, [module]))}
    needs = Requirements(project)
    needs.add_file("pyproject.toml", job.extras)
    if needs.borrowed:
        hint = "List them under [project] as `dependencies`."
        raise UsageError("pyproject.toml does not spell out its dependencies.", needs.borrowed[0], hint)
    lines = list(dict.fromkeys(needs.lines))
    left_out = sorted({name_of(line) for line in lines} & there)
    comments = [HEADER, *([f"# From modules: {', '.join(left_out)}"] if left_out else [])]
    options = [" ".join(pair) for pair in zip(needs.options[::2], needs.options[1::2], strict=True)]
    kept = [line for line in lines if name_of(line) not in there]
    return "\n".join([*comments, *dict.fromkeys(options), *kept, *needs.vendored, ""])
