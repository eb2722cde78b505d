"""Code in a work folder. Whatever differs from the code that was laid out is a result."""

import contextlib
import os
import stat
import time
from typing import TYPE_CHECKING, Callable, Dict, List, NamedTuple, Optional

from ..files import read_cache, replace_json
from .disk import Folder, InTheWay
from .entries import FILES, LINK, PROGRAM, Entry, holds, status_of

if TYPE_CHECKING:
    from .store import Contents

SET_ASIDE = "offsite-set-aside"
EARLIER_NODES = "nodes-of-attempt-{}"
RECORD = "laid-out.json"
PREPARED = "prepared-files"
DATA_FOLDER = "offsite-data"


class Laid(NamedTuple):
    """While new code replaces old, `snapshot` is empty and a path may hold either."""

    snapshot: str
    code: Dict[str, List[Entry]]

    def is_code(self, path: str, location: str) -> bool:
        return any(holds(location, entry) for entry in self.code.get(path, ()))


def _record(state_folder: str) -> str:
    return os.path.join(state_folder, RECORD)


def laid_out(state_folder: str) -> Laid:
    found = read_cache(_record(state_folder)) or {"snapshot": "", "code": {}}
    return Laid(found["snapshot"], {path: [Entry(*row) for row in rows] for path, rows in found["code"].items()})


def record(state_folder: str, laid: Laid) -> None:
    # If a power cut takes this, code passes for results, and nothing is lost.
    replace_json(_record(state_folder), {"snapshot": laid.snapshot, "code": laid.code}, sync=False)


def is_data_link(location: str) -> bool:
    return os.path.islink(location) and "/{}/".format(DATA_FOLDER) in os.readlink(location)


class Work(Folder):
    def __init__(self, work: str, notice: Callable[[str], None]) -> None:
        super().__init__(work)
        self._notice = notice
        self._aside = "{}/{}-{}".format(SET_ASIDE, time.strftime("%Y%m%d-%H%M%S"), os.urandom(2).hex())

    def clear(self, path: str) -> None:
        """Frees a path, and loses nothing."""
        location = self.at(path)
        self.forget()
        with contextlib.suppress(OSError):
            return os.unlink(location) if is_data_link(location) else os.rmdir(location)
        with contextlib.suppress(FileNotFoundError):  # another node of this run was first
            self.put(location, self.aside(path))
            self.tell_aside(path)
        return None

    def aside(self, path: str) -> str:
        return self._aside + "/" + path

    def tell_aside(self, path: str) -> None:
        self._notice("The result {} was in the way, and is now {}.".format(path, self.aside(path)))

    def make_room_above(self, path: str) -> None:
        try:
            self.make(path.rpartition("/")[0])
        except InTheWay as obstacle:
            self.clear(obstacle.path)
            self.make(path.rpartition("/")[0])


class Layout:
    """Can be repeated after a kill at any point, and by several nodes at once."""

    def __init__(self, work: str, state_folder: str, notice: Callable[[str], None]) -> None:
        self._work = Work(work, notice)
        self._state_folder = state_folder

    def apply(self, snapshot_id: str, contents: "Contents") -> None:
        work, entries = self._work, contents.entries
        os.makedirs(work.location, exist_ok=True)
        before = laid_out(self._state_folder)
        if before.snapshot == snapshot_id:
            self._repair(contents)
            return
        either = {path: list(versions) for path, versions in before.code.items()}
        for path, entry in entries.items():
            either.setdefault(path, []).append(entry)
        laid = Laid("", either)
        record(self._state_folder, laid)
        work.check_space(sum(entry.size for path, entry in entries.items() if not work.status(path)))
        for path in before.code:
            if path not in entries and work.status(path) and laid.is_code(path, work.at(path)):
                self._remove(path)
        for path, entry in entries.items():
            status = work.status(path)
            if status and holds(work.at(path), entry):
                if entry.kind not in FILES or bool(status.st_mode & 0o100) == (entry.kind == PROGRAM):
                    continue
            elif status and not laid.is_code(path, work.at(path)):
                work.clear(path)
            self._write(path, contents, status)
        work.tidy([])
        record(self._state_folder, Laid(snapshot_id, {path: [entry] for path, entry in entries.items()}))

    def _repair(self, contents: "Contents") -> None:
        """What the job changed stays. Code is not synced to disk here, so a power cut can leave it empty."""
        for path, entry in contents.entries.items():
            status = status_of(self._work.at(path))
            if status is None or (entry.size and not status.st_size and stat.S_ISREG(status.st_mode)):
                self._write(path, contents, None)
        self._work.tidy([])

    def _remove(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._work.at(path))
            while "/" in path:
                path = path.rpartition("/")[0]
                self._drop_bytecode(self._work.at(path))
                os.rmdir(self._work.at(path))
        self._work.forget()

    @staticmethod
    def _drop_bytecode(folder: str) -> None:
        # A folder left with only this would still be imported, as a namespace package.
        if os.listdir(folder) == ["__pycache__"]:
            import shutil

            shutil.rmtree(os.path.join(folder, "__pycache__"), ignore_errors=True)

    def _write(self, path: str, contents: "Contents", replaced: Optional[os.stat_result]) -> None:
        entry = contents.entries[path]
        self._work.make_room_above(path)
        if entry.kind == LINK:
            self._work.link(entry.content, path)
            return
        staged = self._work.create(0o777 if entry.kind == PROGRAM else 0o666)
        try:
            for data in contents.read(path):
                staged.write(data)
            staged.close()
        except BaseException:
            staged.discard()
            raise
        if replaced and time.time() < replaced.st_mtime + 2:
            # Python trusts bytecode whose source has the same size and the same second.
            os.utime(staged.location, (replaced.st_mtime + 2,) * 2)
        self._work.put(staged.location, path)
