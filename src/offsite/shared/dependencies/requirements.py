"""What a project asks of pip. pip reads the files itself: this finds the code that they name, and lists their lines."""

import posixpath
import re
import shlex
from typing import Dict, List, Sequence, Set, Tuple

from offsite.shared.errors import OffsiteError
from offsite.shared.schema import Table

from . import manifests
from .manifests import dig, document, folder_of, join, name_of
from .project import ProjectReader

LONG_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
LOCAL_PATH = re.compile(r"(?:[\w.-]+\s*@\s*)?(?:file:)?([^\s\[:;=<>~#]+)(?:#egg=[\w.-]+)?(?:\[(.*)\])?\s*(?:;.*)?")
WHOLE_FILE_OPTION = re.compile(r"\s(?:-[if]|--index-url|--extra-index-url|--find-links|--pre)(?:[\s=].*|$)")


class Requirements:
    """Of an environment.yml, only the pip section counts. `start` is the folder in which the command starts."""

    def __init__(self, project: ProjectReader, path: str, extras: Sequence[str] = (), start: str = ".") -> None:
        self._project, self._path = project, join(path)
        self._seen: Set[Tuple[str, ...]] = set()
        # Where one would run pip by hand, and so where paths in the lines count from.
        self.folder = folder_of(path) if folder_of(path) in manifests.upwards(start) else "."
        self.arguments: List[str] = []  # for pip
        self.files: List[str] = []  # every requirements file that it will read
        self.lines: List[str] = []
        self.constraints: List[str] = []
        self.options: List[str] = []
        self.ignored: List[str] = []  # lines with an option that pip heeds only on a line of its own
        self.paths: Dict[str, bool] = {}  # local code, and whether it is the project's own
        self.unlisted: List[str] = []  # own code that only a build can tell the dependencies of
        # Whether only uv can find own code's dependencies. pip would look for a workspace's members on an index.
        self.has_uv_sources = False
        try:
            self._read(extras)
        except manifests.WRONG_SHAPE as error:
            raise manifests.unreadable(self._path, error) from None

    def _read(self, extras: Sequence[str]) -> None:
        folder, name, text = folder_of(self._path), posixpath.basename(self._path), self._project.text(self._path)
        if name.endswith((".yml", ".yaml")):
            self._add_lines(split_pip(text)[1], folder, self.lines)
            return
        if name not in ("pyproject.toml", "setup.py", "setup.cfg"):
            self._add_listing(self._path, self.lines)
            self.arguments += ["--requirement", posixpath.relpath(self._path, self.folder)]
            if not extras:
                return
        listed = len(self.lines)
        self._add_own(folder, extras)
        if folder in self.unlisted:
            chosen = "[{}]".format(",".join(extras)) if extras else ""
            self.arguments += ["--editable", "./" + posixpath.relpath(folder, self.folder) + chosen]
        else:
            self.arguments += self.lines[listed:]

    def _add_lines(self, lines: Sequence[str], folder: str, into: List[str]) -> None:
        """`folder` is where the files that they include are looked for."""
        for line in filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)):
            option = re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line)
            flag, value = option.groups() if option else ("", line)
            flag = LONG_OPTIONS.get(flag, flag)
            if flag in ("--requirement", "--constraint") and "://" not in value:
                self._add_listing(join(folder, value), self.constraints if flag == "--constraint" else into)
            elif flag not in ("", "--editable"):
                self.options += [flag, *shlex.split(value)]
                if flag == "--find-links":
                    self._add_wheel_folder(folder, self.options[-1])
            elif not self._add_local(value, editable=bool(flag)):
                self.ignored += [line] if WHOLE_FILE_OPTION.search(value) else []
                into.append(WHOLE_FILE_OPTION.sub("", value).strip())

    def _add_wheel_folder(self, folder: str, written: str) -> None:
        """pip looks beside the file first."""
        folders = (join(each, written) for each in (folder, self.folder) if not re.search(r"^[/~]|[:$]", written))
        path = next((each for each in folders if self._project.versions(each, deep=False)), None)
        if path and path != ".":
            self.paths.setdefault(path, False)

    def _add_listing(self, path: str, into: List[str]) -> None:
        if self._is_new(path, str(into is self.lines)):
            self.files.append(path)
            text = self._project.text(path).replace("\\\n", " ")
            self._add_lines(text.splitlines(), folder_of(path), into)

    def _is_new(self, *key: str) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _add_local(self, text: str, editable: bool) -> bool:
        found = LOCAL_PATH.fullmatch(text)
        if not found or found.group(1).startswith(("/", "$")):
            return False
        written, extras = found.group(1), re.findall(r"[\w.-]+", found.group(2) or "")
        if not (editable or "/" in written or written.startswith(".") or written.endswith(".whl")):
            return False
        path = self._project.plain(join(self.folder, written))
        if editable or path in (".", self.folder):
            self._add_own(path, extras)
        else:
            self.paths.setdefault(path, False)
        return True

    def _add_own(self, folder: str, extras: Sequence[str]) -> None:
        if not self._is_new("own", folder, *extras):
            return
        path, whole = join(folder, "pyproject.toml"), document(self._project, folder)
        if not self._project.has(join(folder, "setup.py")):
            self._project.text(path)
        self.paths[folder] = True
        if dig(whole, "tool", "uv", "sources"):
            self.has_uv_sources = True
            self.paths = {**manifests.local_paths(self._project, folder), **self.paths}
        groups = whole.get("dependency-groups") or {}
        if not manifests.spells_out_dependencies(whole) and (not groups or whole.get("project")):
            self.unlisted.append(folder)
            return
        wanted = list(dig(whole, "project", "dependencies") or [])
        for extra in extras:
            wanted += _extra(whole, extra, path)
        own = (each for each, is_own in self.paths.items() if is_own)
        names = {name_of(dig(document(self._project, each), "project", "name") or ""): each for each in own}
        for line in wanted:
            if name_of(line) in names:  # as in `all = ["mine[plot]"]`
                inner = re.match(r"[^[;]*\[([^]]*)", line)
                self._add_own(names[name_of(line)], re.findall(r"[\w.-]+", inner.group(1) if inner else ""))
            else:
                self._add_local(line, editable=False)  # as in `lib @ file:../lib`
                self.lines.append(line)


def _extra(whole: Table, name: str, path: str, depth: int = 0) -> List[str]:
    choices = {**(whole.get("dependency-groups") or {}), **(dig(whole, "project", "optional-dependencies") or {})}
    listed = {name_of(key): value for key, value in choices.items()}.get(name_of(name))
    if listed is None or depth > len(choices):
        evidence = "it has: " + (", ".join(sorted(choices)) or "none")
        raise OffsiteError(f"{path} has no extra `{name}`.", evidence, "Correct `extras`.", "bad_requirements")
    lines: List[str] = []
    for item in listed:
        lines += [item] if isinstance(item, str) else _extra(whole, item["include-group"], path, depth + 1)
    return lines


def split_pip(text: str) -> Tuple[str, List[str]]:
    """An environment.yml without its pip section, name and prefix, and that section's lines."""
    kept: List[str] = []
    pip: List[str] = []
    depth = None
    for line in text.splitlines():
        content = re.sub(r"(^|\s)#.*", "", line).strip()
        indent = len(line) - len(line.lstrip())
        opening = re.fullmatch(r"-\s*pip\s*:\s*(?:\[(.*)\])?", content)
        if opening:
            depth = indent
            pip += re.findall(r'"[^"]*"|\'[^\']*\'|[^,\s][^,]*', opening.group(1) or "")
        elif depth is not None and (indent > depth or not content):
            pip.append(content[1:].strip())
        else:
            depth = None
            kept += [] if re.match(r"(name|prefix)\s*:", line) else [line]
    return "\n".join(kept) + "\n", [re.sub(r"^([\"'])(.*)\1$", r"\2", line) for line in pip if line]
