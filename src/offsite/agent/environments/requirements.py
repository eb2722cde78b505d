"""What a project asks to have installed, with its own code set apart."""

import os
import re
import shlex
from typing import Any, Dict, List, Optional, Sequence, Set, Tuple

from ..errors import OffsiteError
from ..wire import Json
from .project import Project

DEPENDENCY_FILE = re.compile(
    r"(?:.*/)?(?:.*(?:requirements|constraints).*\.(?:txt|in)|pyproject\.toml|setup\.(?:py|cfg)|.*\.lock|"
    r"(?:environment|conda).*\.ya?ml|Pipfile|package(?:-lock)?\.json|Cargo\.toml)$"
)
LONG_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
NAME_AND_EXTRAS = re.compile(r"\s*([\w.-]*)\s*(?:\[([^]]*)\])?")


def name_of(requirement: str) -> str:
    """The package's name in the one spelling by which names are compared."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def read_toml(project: Project, path: str) -> Json:
    from .toml import parse

    try:
        return parse(project.text(path, "`requirements`"))
    except ValueError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: str, error: Exception) -> OffsiteError:
    return OffsiteError("{} cannot be read.".format(path), str(error), "Correct it.", "bad_requirements")


def dig(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


class Requirements:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._seen: Set[Tuple[str, ...]] = set()
        self.lines: List[str] = []
        self.constraints: List[str] = []
        self.options: List[str] = []
        self.own: Dict[str, Json] = {}  # folders that go on the import path, with their name, version and scripts
        self.borrowed: List[str] = []  # own code that only an install can tell the dependencies of
        self.vendored: List[str] = []  # other people's code in the project's tree, which is installed
        self.versions: Dict[str, str] = {}  # of other files that the result depends on
        self.lock: Optional[str] = None
        self.lock_options: List[str] = []

    def inputs(self) -> List[object]:
        return [value for name, value in sorted(vars(self).items()) if not name.startswith("_")]

    def add_file(self, path: str, extras: Sequence[str]) -> None:
        folder, name = os.path.split(os.path.normpath(path))
        self._project.text(path, "`requirements`")
        try:
            if name == "uv.lock":
                self._add_lock(os.path.normpath(path), extras)
            elif name in ("pyproject.toml", "setup.py", "setup.cfg"):
                self._add_own(folder, extras)
            else:
                self._add_listing(path, self.lines)
                if extras:
                    self._add_own(folder, extras)
        except (ValueError, TypeError, AttributeError, KeyError) as error:  # a value of the wrong shape
            raise _unreadable(path, error) from None

    def add_lines(self, lines: Sequence[str], folder: str, into: List[str]) -> None:
        """`folder` is where the files that they include are looked for."""
        for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
            option = re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line)
            flag, value = (
                (LONG_OPTIONS.get(option.group(1), option.group(1)), option.group(2)) if option else ("", line)
            )
            if flag in ("--requirement", "--constraint") and "://" not in value:
                self._add_listing(os.path.join(folder, value), self.constraints if flag == "--constraint" else into)
            elif flag not in ("", "--editable"):
                self.options += [flag, *shlex.split(value)]
            elif not self._add_local(value, editable=bool(flag)):
                into.append(value)  # an editable checkout would lie outside the environment

    def _add_listing(self, path: str, into: List[str]) -> None:
        if self._is_new(os.path.normpath(path), str(into is self.lines)):
            text = self._project.text(os.path.normpath(path), "`requirements`").replace("\\\n", " ")
            self.add_lines(text.splitlines(), os.path.dirname(path), into)

    def _is_new(self, *key: str) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _add_local(self, text: str, editable: bool) -> bool:
        found = re.fullmatch(r"(?:[\w.-]+\s*@\s*)?(?:file:)?([^\s\[:;=<>~]+)(?:\[(.*)\])?", text)
        if not found or found.group(1).startswith("/"):
            return False
        path, extras = os.path.normpath(found.group(1)), re.findall(r"[\w.-]+", found.group(2) or "")
        if not (editable or "/" in found.group(1) or path.startswith(".") or path.endswith(".whl")):
            return False
        if editable or path == ".":
            self._add_own(path, extras)
        else:
            self.vendored.append("./" + path + ("[{}]".format(",".join(extras)) if extras else ""))
            self.versions.update(self._project.versions(path))
        return True

    def _add_own(self, folder: str, extras: Sequence[str]) -> None:
        folder = os.path.normpath(folder)
        if not self._is_new("own", folder, *extras):
            return
        path = os.path.normpath(os.path.join(folder, "pyproject.toml"))
        document = read_toml(self._project, path) if self._project.read(path) is not None else {}
        table = document.get("project") or {}
        if not table or {"dependencies", *(["optional-dependencies"] if extras else [])} & set(
            table.get("dynamic", ())
        ):
            beside = self._project.versions(folder, deep=False)
            if not any(re.search(r"(^|/)(setup\.py|pyproject\.toml)$", name) for name in beside):
                self._project.text(path, "`requirements`")
            self.versions.update({name: version for name, version in beside.items() if DEPENDENCY_FILE.match(name)})
            self.borrowed.append("./" + folder + ("[{}]".format(",".join(extras)) if extras else ""))
            self.own[folder] = {}
            return
        self.own[folder] = {key: table.get(key) for key in ("name", "version", "scripts")}
        for index in dig(document, "tool", "uv", "index") or []:
            self.options += ["--index-url" if index.get("default") else "--extra-index-url", index["url"]]
        wanted = list(table.get("dependencies", []))
        for extra in extras:
            wanted += _extra(document, extra, path)
        for line in wanted:
            self._add_dependency(line, document, folder)

    def _add_dependency(self, line: str, document: Json, folder: str) -> None:
        sources = {name_of(name): source for name, source in (dig(document, "tool", "uv", "sources") or {}).items()}
        source: Any = sources.get(name_of(line))
        head = NAME_AND_EXTRAS.match(line)
        assert head
        extras = re.findall(r"[\w.-]+", head.group(2) or "")
        members = {name_of(facts.get("name") or ""): path for path, facts in self.own.items()}
        if name_of(line) in members:
            self._add_own(members[name_of(line)], extras)
        elif dig(source, "path"):
            path = "./{}[{}]".format(os.path.join(folder, source["path"]), ",".join(extras))
            self._add_local(path, editable=bool(source.get("editable")))
        elif dig(source, "workspace"):
            for path in (path for path in self._project.versions(".") if path.endswith("/pyproject.toml")):
                if name_of(dig(read_toml(self._project, path), "project", "name") or "") == name_of(line):
                    self._add_own(os.path.dirname(path), extras)
        elif dig(source, "git") and not self.lock:
            revision = "".join("@" + source[key] for key in ("rev", "tag", "branch") if key in source)
            self.lines.append("{} @ git+{}{}".format(head.group().strip(), source["git"], revision))
        else:
            self.lines.append(line)

    def _add_lock(self, path: str, extras: Sequence[str]) -> None:
        self.lock = path
        self.versions.update(self._project.versions(path))
        folder = os.path.dirname(path)
        document = read_toml(self._project, os.path.join(folder, "pyproject.toml"))
        self._add_own(folder, extras)
        self.versions.update(self._project.versions(os.path.join(folder, ".python-version")))
        groups = document.get("dependency-groups") or {}
        self.lock_options = [("--group=" if extra in groups else "--extra=") + extra for extra in extras]

    def pin(self) -> List[str]:
        """Turns the lock into constraints, for when uv cannot install from it. Returns the names of own packages."""
        assert self.lock
        packages = read_toml(self._project, self.lock).get("package", [])
        missing = {name_of(line) for line in self.lines} - {name_of(package["name"]) for package in packages}
        if missing:
            evidence = "it lacks " + ", ".join(sorted(missing))
            raise OffsiteError("{} is out of date.".format(self.lock), evidence, "Run `uv lock`.", "bad_requirements")
        for package in packages:
            source = package.get("source", {})
            markers = " or ".join("({})".format(marker) for marker in package.get("resolution-markers", []))
            if "registry" in source:
                self.constraints.append("{name}=={version}".format(**package) + (markers and " ; " + markers))
            elif "git" in source:
                address, _, commit = source["git"].partition("#")
                self.constraints.append("{} @ git+{}@{}".format(package["name"], address.partition("?")[0], commit))
            elif "url" in source:
                self.constraints.append("{} @ {}".format(package["name"], source["url"]))
        return [package["name"] for package in packages if {"editable", "virtual"} & set(package.get("source", {}))]


def _extra(document: Json, name: str, path: str, depth: int = 0) -> List[str]:
    choices = {**(document.get("dependency-groups") or {}), **(dig(document, "project", "optional-dependencies") or {})}
    listed = {name_of(key): value for key, value in choices.items()}.get(name_of(name))
    if listed is None or depth > len(choices):
        evidence = "it has: " + (", ".join(sorted(choices)) or "none")
        raise OffsiteError(
            "{} has no extra `{}`.".format(path, name), evidence, "Correct `extras`.", "bad_requirements"
        )
    nested = (
        [item] if isinstance(item, str) else _extra(document, item["include-group"], path, depth + 1) for item in listed
    )
    return [line for lines in nested for line in lines]
