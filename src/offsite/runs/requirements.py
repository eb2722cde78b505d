"""A requirements file for a cluster: the project's dependencies, less those that its modules provide."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..agent.environments.project import Project
from ..agent.environments.requirements import Requirements, name_of
from ..agent.errors import UsageError
from ..config.keys import Job

HEADER = "# Made from pyproject.toml by `offsite env export`. Do not edit."
# EasyBuild's modules whose names are not those of their packages.
MODULE_PACKAGES = {
    "scipy-bundle": ("numpy", "scipy", "pandas", "mpmath", "numexpr", "bottleneck", "deap"),
    "pytorch": ("torch",),
    "pytorch-bundle": ("torch", "torchvision", "torchaudio", "torchtext"),
    "jax": ("jax", "jaxlib"),
    "opencv": ("opencv-python", "opencv-python-headless"),
}


def export_requirements(root: Path, job: Job, provided: Sequence[str]) -> str:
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
