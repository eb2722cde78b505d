"""The project's files as they were sent, read without laying them out."""

import glob
import os
import posixpath
import re
from fnmatch import fnmatchcase
from typing import Dict, Iterable, List, Optional

from offsite.shared import files
from offsite.shared.errors import OffsiteError
from offsite.shared.schema import PlacedSpec
from offsite.shared.text import decode_text
from offsite.shared.tree.snapshots import SnapshotReader, lay_out


class ProjectReader:
    """Paths count from the project's top. This class reads a folder that is used in place."""

    is_small = False  # whether every file can be listed in no time

    def __init__(self, work: str) -> None:
        self._work = work

    def _base(self, path: str) -> str:
        """The folder from which a path counts."""
        return self._work

    def located(self, path: str) -> str:
        """With the names of the folders above the project, for comparing paths that lead out of it."""
        return posixpath.normpath(posixpath.join("/", self._work.replace(os.sep, "/").lstrip("/"), path))

    def plain(self, path: str) -> str:
        """The one spelling of a path, which may have led out of the project and back in."""
        return posixpath.relpath(self.located(path), self.located(".")) if path.startswith("..") else path

    def read(self, path: str) -> Optional[bytes]:
        try:
            with open(os.path.join(self._base(path), path), "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def has(self, path: str) -> bool:
        return os.path.isfile(os.path.join(self._base(path), path))

    def glob(self, pattern: str) -> List[str]:
        base = self._base(pattern)
        found = glob.glob(os.path.join(glob.escape(base), pattern), recursive=True)
        return [os.path.relpath(path, base).replace(os.sep, "/") for path in found]

    def versions(self, path: str, deep: bool = True) -> Dict[str, str]:
        """For the file, or each file in the folder, a word that changes when it does."""
        base = self._base(path)
        location = os.path.join(base, path)
        found = [location] if os.path.isfile(location) else []
        for parent, folders, names in os.walk(location):
            folders[:] = [name for name in folders if deep and not re.match(r"\.|build$|__py|.*\.egg-info$", name)]
            found += filter(os.path.isfile, (os.path.join(parent, name) for name in names))
        return {os.path.relpath(each, base): "{0.st_size} {0.st_mtime}".format(os.stat(each)) for each in found}

    def checkout(self, folder: str) -> str:
        """Where a build finds the files. They are put under FOLDER/code unless they are somewhere already."""
        return self._work

    def text(self, path: str, key: str = "`requirements`") -> str:
        content = self.read(path)
        if content is None:
            hint = "Paths count from the project's top, and files that git ignores are not sent."
            raise OffsiteError(f"{path} is not among the project's files.", "named by " + key, hint, "no_file")
        return decode_text(content)

    def text_if_any(self, path: str) -> str:
        return self.text(path) if self.has(path) else ""

    def mentioned(self, lines: Iterable[str]) -> List[Dict[str, str]]:
        """The versions of the files that shell lines name."""
        words = {word for line in lines for word in re.findall(r"[\w.][\w./+-]*", re.sub(r"\$\{?\w+\}?/", " ", line))}
        paths = sorted(os.path.normpath(word) for word in words)
        versions = (self.versions(path, deep=False) for path in paths)
        return [found for found in versions if found and set(found) <= set(paths)]


class _SnapshotProject(ProjectReader):
    is_small = True

    def __init__(self, spec: PlacedSpec) -> None:
        super().__init__(os.path.join(spec["store"], spec["nest"]))
        self._spec, self._id = spec, spec["snapshot"] or ""
        self._contents = SnapshotReader(spec["store"], self._id)

    def read(self, path: str) -> Optional[bytes]:
        path = os.path.normpath(path)
        for _ in range(8):
            entry = self._contents.entries.get(path)
            if entry is None or entry.kind != "l":
                break
            path = os.path.normpath(os.path.join(os.path.dirname(path), entry.content))
        if entry is None or entry.kind not in "fx":
            return None
        try:
            return b"".join(self._contents.read(path))
        finally:
            self._contents.close()

    def has(self, path: str) -> bool:
        return self.read(path) is not None

    def glob(self, pattern: str) -> List[str]:
        whole, name = os.path.normpath(os.path.join(glob.escape(self.located(".")), pattern)), os.path.basename(pattern)
        located = {path: self.located(path) for path in self._contents.entries if fnmatchcase(path, "*" + name)}
        found = (path for path, location in located.items() if fnmatchcase(location, whole.replace("**/", "*")))
        return [path for path in found if "**" in pattern or located[path].count("/") == whole.count("/")]

    def versions(self, path: str, deep: bool = True) -> Dict[str, str]:
        path, entries = os.path.normpath(path), self._contents.entries
        if path in entries:
            return {path: entries[path].content}
        prefix = "" if path == "." else path + "/"
        inside = (name for name in entries if name.startswith(prefix) and (deep or "/" not in name[len(prefix) :]))
        return {name: entries[name].content for name in inside if not name.startswith(prefix + "../")}

    def checkout(self, folder: str) -> str:
        code = os.path.normpath(os.path.join(folder, "code", self._spec["nest"]))
        files.make_private_folder(folder)
        lay_out(self._spec["store"], self._id, code, folder, lambda _: None)
        return code


def project_of(spec: PlacedSpec) -> ProjectReader:
    return ProjectReader(spec["work"]) if spec["in_place"] else _SnapshotProject(spec)
