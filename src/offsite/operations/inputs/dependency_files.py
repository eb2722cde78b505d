"""Which dependency file a job is built from, which others are passed over, and what it needs from outside."""

import contextlib
import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from offsite.config.keys import Job
from offsite.shared.dependencies import manifests
from offsite.shared.dependencies.manifests import dig, folder_of, join, upwards
from offsite.shared.dependencies.project import ProjectReader
from offsite.shared.dependencies.requirements import Requirements
from offsite.shared.dependencies.tools import tool_in
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.tree.entries import Entry

LISTS_PACKAGES = re.compile(
    r"(?:.*/)?(?:[^/]*requirements[^/]*\.(?:txt|in)|requirements/[^/]*\.(?:txt|in)|pyproject\.toml|setup\.py|Pipfile|"
    r"(?:uv|poetry|pixi|pdm|Pipfile|conda[^/]*|requirements[^/]*)\.lock|pixi\.toml|pylock(?:\.[^/]*)?\.toml|"
    r"(?:[^/]*[-_.])?(?:environment|conda)(?:[-_.][^/]*)?\.ya?ml|env\.ya?ml)"
)
CONDA_FILES = ("environment.yml", "environment.yaml")
PART_OF_A_PROJECT = ("pyproject.toml", "setup.py")
UNREADABLE = (OffsiteError, OSError, *manifests.WRONG_SHAPE)  # the host reads the file too, and reports it


class LaunchFiles(ProjectReader):
    """A launch's files. With `--ref`, they are in a `checkout`, but for those outside the project's `root`."""

    def __init__(self, root: Path, checkout: Path | None, subfolder: str, job: Job) -> None:
        super().__init__(str(root))
        self.root, self._checkout = root, checkout or root
        start = posixpath.normpath(job.cwd or subfolder)
        self.start = "." if start.startswith(("/", "~", "$", "..")) else start  # the command's, if in the project
        self.called = tool_in(job.command)

    def _base(self, path: str) -> str:
        return str(self.root if is_outside(path) else self._checkout)


def is_outside(path: str) -> bool:
    return path.partition("/")[0] == ".."


def dependency_files(entries: Mapping[str, Entry]) -> dict[str, str]:
    """The content hash of each such file in a snapshot."""
    return {path: entry.content for path, entry in entries.items() if LISTS_PACKAGES.fullmatch(path)}


def nearest_file(project: LaunchFiles, is_sent: Callable[[str], bool]) -> str | None:
    """The first that can be built from, in the folder where the command starts or else above it."""
    for folder in upwards(project.start):
        listed, tool = _kind_of_pyproject(project, folder)
        names = ["pixi.toml"] * (project.called == "pixi")
        if project.called in ("poetry", "pixi") and tool_of(project, join(folder, "pyproject.toml")) == project.called:
            names += ["pyproject.toml"]
        names += ["uv.lock", *["pyproject.toml"] * (listed or tool == "uv"), "requirements.txt", *CONDA_FILES]
        names += ["pixi.toml", *["pyproject.toml"] * (tool in ("poetry", "pixi"))]
        if found := next(filter(is_sent, (join(folder, name) for name in names)), None):
            return found
    return None


def _kind_of_pyproject(project: ProjectReader, folder: str) -> tuple[bool, str]:
    """Whether it has dependencies under [project], and whose file it is."""
    path = join(folder, "pyproject.toml")
    with contextlib.suppress(*UNREADABLE):
        whole = manifests.document(project, folder)
        tool = manifests.tool_for(project, path) if whole else "pip"
        is_project = whole.get("project") or dig(whole, "tool", "uv", "workspace")
        return bool(dig(whole, "project", "dependencies")), "pip" if tool == "uv" and not is_project else tool
    return False, "pip"


def tool_of(project: LaunchFiles, path: str) -> str:
    with contextlib.suppress(*UNREADABLE):
        return manifests.tool_for(project, join(path), project.called)
    return "pip"


def _drawn_on(project: LaunchFiles, path: str) -> tuple[list[str], list[str]]:
    """The files that a build from `path` reads, and the local code that it installs."""
    tool, folder = tool_of(project, path), folder_of(path)
    with contextlib.suppress(*UNREADABLE):
        if names := [name for name, owner in manifests.TOOL_FILES.items() if owner == tool]:
            top = manifests.workspace_top(project, folder)
            return [join(top, name) for name in names], list(manifests.local_paths(project, folder))
        needs = Requirements(project, path, start=project.start)
        return needs.files, list(needs.paths)
    return [], []


def outside_paths(project: LaunchFiles, path: str) -> list[str]:
    """What a build from `path` needs from beyond the project's top, and is there to be sent."""
    files, code = _drawn_on(project, path)
    return sorted(each for each in {*files, *code} if is_outside(each) and (project.root / each).exists())


def passed_over(project: LaunchFiles, chosen: str | None, sent: Collection[str]) -> list[str]:
    """The nearest first."""
    files, code = _drawn_on(project, chosen) if chosen else ([], [])
    used = {join(chosen or "."), *files, *(join(folder, name) for folder in code for name in PART_OF_A_PROJECT)}
    others = [path for path in sent if path not in used and not is_outside(path) and _lists_any(project, path)]
    near = upwards(project.start)

    def distance(path: str) -> tuple[int, str]:
        return near.index(folder_of(path)) if folder_of(path) in near else len(near) + path.count("/"), path

    return sorted(others, key=distance)


def _lists_any(project: LaunchFiles, path: str) -> bool:
    """These names are also those of files that hold only settings."""
    name = posixpath.basename(path)
    signs = {"pyproject.toml": rb"dependenc|\bdynamic\b", "setup.py": rb"require|scm_version|\*\*"}
    sign = rb"(?m)^(dependencies|package)\s*:" if name.endswith((".yml", ".yaml")) else signs.get(name)
    with contextlib.suppress(OSError):
        return not sign or bool(re.search(sign, (project.read(path) or b"").replace(b"dependencies = []", b"")))
    return True


def not_sent(project: LaunchFiles, chosen: str, sent: Collection[str]) -> list[str]:
    """A line for each thing that the build would use at home, and will not have. Missing code is an error."""
    files, code = _drawn_on(project, chosen)
    for path in code:
        if is_outside(path) and not (project.root / path).exists():
            hint = "Put it there, correct the path, or use the host as it is with -o requirements=false."
            fact = f"{chosen} depends on {path}, which does not exist."
            raise UsageError(fact, str(project.root / path), hint, "no_file")
    locks = [path for path in files if path.endswith(".lock") and path not in sent and project.has(path)]
    lines = [f"{path} is ignored and so not sent: the versions are chosen afresh" for path in locks]
    with contextlib.suppress(*UNREADABLE):
        absolute = manifests.absolute_paths(project, code)
        lines += [f"{path} is an absolute path and so not sent: the host must have it" for path in absolute]
    return lines
