"""Which tool a dependency file belongs to, and which of the project's folders it draws on.

The tools themselves decide what is installed. This only tells which files to send, and when a build is out of date.
The client uses it too, so paths have forward slashes on every system.
"""

import glob
import posixpath
import re
from fnmatch import fnmatchcase
from typing import Any, Dict, Iterable, Iterator, List, Optional

from offsite.shared.errors import OffsiteError
from offsite.shared.schema import Table

from .indexes import uv_indexes
from .project import ProjectReader
from .toml import parse

DEPENDENCY_FILE = re.compile(
    r"(?:.*/)?(?:.*(?:requirements|constraints).*\.(?:txt|in)|pyproject\.toml|setup\.(?:py|cfg)|.*\.lock|"
    r"(?:environment|conda).*\.ya?ml|Pipfile|package(?:-lock)?\.json|Cargo\.toml)$"
)
TOOL_FILES = {"uv.lock": "uv", "poetry.lock": "poetry", "pixi.lock": "pixi", "pixi.toml": "pixi"}
LOCKED_PATH = {
    "uv.lock": r'(?m)^source = \{ (editable|directory|path|registry) = "(.*?)"',
    "poetry.lock": r'(?m)^type = "(directory|file)"\s+url = "(.*?)"',
}
LOCKED_VERSION = re.compile(r'(?m)^name = "(.*)"\s+(?:version = "(.*)"|source = )')
SETTINGS_FILES = (*TOOL_FILES, "uv.toml", "poetry.toml", ".pixi/config.toml")
WRONG_SHAPE = (ValueError, TypeError, AttributeError, KeyError)  # what a value of the wrong shape in a file leads to


def join(*parts: str) -> str:
    return posixpath.normpath(posixpath.join(*parts))


def folder_of(path: str) -> str:
    return join(posixpath.dirname(path))


def upwards(folder: str) -> List[str]:
    """The folder, and those above it as far as the project's top."""
    folders = [join(folder)]
    while posixpath.basename(folders[-1]) not in (".", "..", ""):
        folders.append(folder_of(folders[-1]))
    return folders


def name_of(requirement: str) -> str:
    """The package's name in the one spelling by which names are compared."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def dig(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def unreadable(path: str, error: Exception) -> OffsiteError:
    return OffsiteError(f"{path} cannot be read.", str(error), "Correct it.", "bad_requirements")


def document(project: ProjectReader, folder: str, name: str = "pyproject.toml") -> Table:
    """Empty if there is no such file."""
    path = join(folder, name)
    try:
        return parse(project.text_if_any(path))
    except ValueError as error:
        raise unreadable(path, error) from None


def tool_for(project: ProjectReader, path: str, called: str = "") -> str:
    """One of uv, poetry, pixi, conda and pip. `called` is the tool that the job's command begins with."""
    folder, name = folder_of(path), posixpath.basename(path)
    if name != "pyproject.toml":
        return TOOL_FILES.get(name) or ("conda" if name.endswith((".yml", ".yaml")) else "pip")
    whole = document(project, folder)
    tools = whole.get("tool")
    is_pixis = dig(tools, "pixi", "workspace") or dig(tools, "pixi", "project")
    can_read = {"uv": whole.get("project"), "poetry": whole.get("project") or dig(tools, "poetry"), "pixi": is_pixis}
    if can_read.get(called):
        return called
    if project.has(join(folder, "uv.lock")) or workspace_top(project, folder) != folder:
        return "uv"
    if is_pixis:
        return "pixi"
    uv_keys = set(dig(tools, "uv") or ()) - {"package", "build-backend", "cache-keys", "managed"}
    if project.has(join(folder, "poetry.lock")):
        return "poetry"
    if uv_keys or project.has(join(folder, "uv.toml")):
        return "uv"
    return "poetry" if any(dig(tools, "poetry", key) for key in ("dependencies", "group", "source")) else "pip"


def members(project: ProjectReader, top: str) -> List[str]:
    """The folders of the uv workspace whose root is `top`, but for that one."""
    table = dig(document(project, top), "tool", "uv", "workspace")
    left_out = [join(glob.escape(project.located(top)), pattern) for pattern in dig(table, "exclude") or ()]
    patterns = (join(top, pattern, "pyproject.toml") for pattern in dig(table, "members") or ())
    found = {folder_of(path) for pattern in patterns for path in project.glob(pattern)} - {top}
    return sorted(each for each in found if not any(fnmatchcase(project.located(each), name) for name in left_out))


def workspace_top(project: ProjectReader, folder: str) -> str:
    """As for uv, only the nearest pyproject.toml above can claim a folder. It may lie outside the project."""
    above = folder
    while project.located(above) != "/":
        above = project.plain(join(above, ".."))
        if project.has(join(above, "pyproject.toml")):
            is_workspace = b"workspace" in (project.read(join(above, "pyproject.toml")) or b"")
            return above if is_workspace and folder in members(project, above) else folder
    return folder


def local_paths(project: ProjectReader, folder: str) -> Dict[str, bool]:
    """The folder, its workspace, and the local code that those depend on, each with whether it is editable."""
    top = workspace_top(project, folder)
    found = dict.fromkeys([folder, top, *members(project, top)], True)
    pending = list(found)
    while pending:
        current = pending.pop()
        for table in _path_tables(_sources(project, current)):
            path = project.plain(join(current, table["path"]))
            if not _is_absolute(path):
                pending += [] if path in found else [path]
                found[path] = bool(found.get(path) or table.get("editable") or table.get("develop"))
    # A lock also knows of paths that are written as addresses, or computed by a build.
    locks = ((pattern, project.text_if_any(join(top, name))) for name, pattern in LOCKED_PATH.items())
    locked = sorted({each for pattern, text in locks for each in re.findall(pattern, text)})
    for kind, written in [*locked, *(("registry", index["url"]) for index in declared_indexes(project, [top], top))]:
        path = project.plain(join(top, written))
        if not _is_absolute(path) and path not in found and project.versions(path, deep=kind == "registry"):
            found[path] = kind == "editable"
    return found


def absolute_paths(project: ProjectReader, folders: List[str]) -> List[str]:
    """Path dependencies that cannot be sent."""
    written = (table["path"] for folder in folders for table in _path_tables(_sources(project, folder)))
    return sorted(set(filter(_is_absolute, written)))


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or ":" in path


def declared_indexes(project: ProjectReader, folders: Iterable[str], top: str) -> List[Table]:
    """Those that the folders of a workspace give uv. Some are folders of wheels."""
    tables = [*(dig(document(project, each), "tool", "uv") for each in folders), document(project, top, "uv.toml")]
    return [index for table in filter(None, tables) for index in uv_indexes(table)]


def _sources(project: ProjectReader, folder: str) -> List[object]:
    tools, pixi = document(project, folder).get("tool"), document(project, folder, "pixi.toml")
    poetry = [dig(tools, "poetry", key) for key in ("dependencies", "dev-dependencies", "group")]
    return [dig(tools, "uv", "sources"), *poetry, dig(tools, "pixi"), pixi]


def _path_tables(value: object) -> Iterator[Table]:
    """All three tools write such a dependency as `name = { path = "..." }`."""
    if isinstance(value, dict):
        for item in value.values():
            for each in item if isinstance(item, list) else [item]:
                # The package that is named `path` has a version there.
                if isinstance(dig(each, "path"), str) and not re.match(r"[*^~<>=!]|\d[\d.*]*$", each["path"]):
                    yield each
                else:
                    yield from _path_tables(each)
    elif isinstance(value, list):
        for item in value:
            yield from _path_tables(item)


def require_paths(project: ProjectReader, paths: Dict[str, bool], named_by: str) -> None:
    for path in paths:
        if not (project.has(join(path, "pyproject.toml")) or project.versions(path, deep=not paths[path])):
            fact = f"{named_by} depends on {path}, which is not among the project's files."
            hint = "Check the path. Files that git ignores are not sent."
            raise OffsiteError(fact, "", hint, "no_file")


def fingerprint(project: ProjectReader, paths: Dict[str, bool]) -> List[object]:
    """What the installed packages depend on. Editable code, and the settings of other tools, are not part of it."""
    found: List[object] = []
    for path, editable in sorted(paths.items()):
        if not editable:
            found.append([path, project.versions(path)])
            continue
        whole = document(project, path)
        tables = [whole.get(key) for key in ("project", "dependency-groups", "build-system")]
        tables += [dig(whole, "tool", tool) for tool in ("uv", "poetry", "pixi")]
        names = [join(path, name) for name in SETTINGS_FILES]
        names += [join(above, ".python-version") for above in upwards(path)]
        if not spells_out_dependencies(whole):
            names += filter(DEPENDENCY_FILE.match, project.versions(path, deep=False))
            names += [join(path, "requirements")]
        found.append([path, tables, [project.versions(name) for name in sorted(names)]])
    return found


def image_inputs(project: ProjectReader, path: str) -> List[object]:
    """What an image depends on. Code is mounted at run time, so code that is merely copied in does not count."""
    text = project.text(path, "`dockerfile`")
    instructions = re.sub(r"(?m)^\s*#.*\n", "", text).replace("\\\n", " ")
    commands = re.findall(r"(?im)^\s*RUN\s+(.*)", instructions)
    named = {posixpath.basename(word) for command in commands for word in re.findall(r"[\w./+-]+", command)}
    sources = [source for command in commands for source in re.findall(r"\b(?:source|src)=([^,\s]+)", command)]
    for line in re.findall(r"(?im)^\s*(?:COPY|ADD)\s+(.*)", instructions):
        if "--from" not in line:
            sources += [word for word in re.findall(r'[^\s"\[\],]+', line) if not word.startswith("--")][:-1]
    counted: Dict[str, str] = {}
    for source in (posixpath.normpath(source.lstrip("/") or ".") for source in sources):
        pattern = re.sub(r"\$\{?\w+\}?", "*", source)
        fixed = posixpath.dirname(re.split(r"[*?]", pattern)[0]) if re.search(r"[*?]", pattern) else source
        # A folder that is used in place may hold a great deal of data.
        for name, version in project.versions(fixed or ".", deep=project.is_small).items():
            by_name = fnmatchcase(name, pattern)
            if by_name or fixed == source or fnmatchcase(name, pattern + "/*"):
                needed = DEPENDENCY_FILE.match(name) or posixpath.basename(name) in named
                if needed or (by_name and not name.endswith(".py")):
                    counted[name] = version
    return [text, counted]


def spells_out_dependencies(whole: Table) -> bool:
    dynamic = dig(whole, "project", "dynamic") or ()
    return bool(whole.get("project")) and not {"dependencies", "optional-dependencies"} & set(dynamic)


def package_table(project: ProjectReader, folder: str) -> Optional[Table]:
    """The table with its name, version and scripts, if they can be told without a build."""
    whole = document(project, folder)
    table = dict(dig(whole, "tool", "poetry") or {}, **whole.get("project", {}))
    if not table.get("name") or ("version" in table.get("dynamic", ()) and not table.get("version")):
        return None
    return table


def has_build_system(project: ProjectReader, folder: str) -> bool:
    whole = document(project, folder)
    if dig(whole, "tool", "poetry", "package-mode") is False or dig(whole, "tool", "uv", "package") is False:
        return False
    is_dynamic = bool(dig(whole, "project", "dynamic"))
    return bool(whole.get("build-system")) or is_dynamic or project.has(join(folder, "setup.py"))


def build_requirements(project: ProjectReader, folders: List[str]) -> List[str]:
    lines: List[str] = []
    for folder in (each for each in folders if not each.endswith((".whl", ".tar.gz", ".zip"))):
        lines += dig(document(project, folder), "build-system", "requires") or ["setuptools", "wheel"]
    # These two ask for it only once an editable build has begun.
    return sorted({*lines, *(["editables"] if {"hatchling", "pdm-backend"} & set(map(name_of, lines)) else [])})


def changed_packages(before: str, after: str) -> str:
    """The names that differ between two texts of a uv.lock or a poetry.lock. None do if there was no lock."""
    old, new = set(LOCKED_VERSION.findall(before)), set(LOCKED_VERSION.findall(after))
    return ", ".join(sorted({name for name, _ in old ^ new})) if old else ""
