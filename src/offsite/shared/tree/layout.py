"""Code in a work folder. Whatever differs from the code that was laid out is a result."""

import contextlib
import os
import stat
import time
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Set

from offsite.shared.files import read_cache, replace_json

from .disk import Folder, InTheWay, write_file
from .entries import FILES, LINK, PROGRAM, Entry, holds, mode_of, status_of
from .repository import Checkout, lay_out_repository, remove_repository

SET_ASIDE = "offsite-set-aside"
EARLIER_NODES = "nodes-of-attempt-{}"
RECORD = "laid-out.json"
PREPARED = "prepared-files"
DATA_FOLDER = "offsite-data"
PURGED_AFTER = 5 * 86400  # no scratch disk is taken to purge younger files


class LayoutRecord(NamedTuple):
    """While new code replaces old, `snapshot` is empty and a path may hold either.

    Once unchanged code has been `removed`, each entry has the time that its file had. If nothing stayed, none is kept.
    """

    snapshot: Optional[str]
    code: Dict[str, List[Entry]]
    folders: Sequence[str] = ()
    repositories: Sequence[str] = ()
    removed: bool = False
    left_files: bool = False  # whether the job's own files stayed behind

    def is_code(self, path: str, location: str) -> bool:
        """Also if it is no longer there, since code can be removed while it is being listed."""
        versions = self.code.get(path, ())
        return any(holds(location, entry) for entry in versions) or bool(versions and not os.path.lexists(location))


def read_layout(state_folder: str) -> LayoutRecord:
    found = read_cache(os.path.join(state_folder, RECORD)) or {"snapshot": "", "code": {}}
    for rows in found["code"].values():
        rows[:] = [Entry(*row) for row in rows]
    return LayoutRecord(**{field: found[field] for field in LayoutRecord._fields if field in found})


def record(state_folder: str, layout: LayoutRecord) -> None:
    # If a power cut takes this, code passes for results, and nothing is lost.
    replace_json(os.path.join(state_folder, RECORD), layout._asdict(), sync=False)


def is_data_link(location: str) -> bool:
    return os.path.islink(location) and f"/{DATA_FOLDER}/" in os.readlink(location)


class WorkFolder(Folder):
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
        return self._aside + "/" + path.replace("../", "")

    def tell_aside(self, path: str) -> None:
        self._notice(f"The result {path} was in the way, and is now {self.aside(path)}.")

    def make_room_above(self, path: str) -> None:
        try:
            self.make(path.rpartition("/")[0])
        except InTheWay as obstacle:
            self.clear(obstacle.path)
            self.make(path.rpartition("/")[0])


class CodeWriter:
    """Can be repeated after a kill at any point."""

    def __init__(self, work: str, state_folder: str, code: Checkout, notice: Callable[[str], None]) -> None:
        self._work, self._code = WorkFolder(work, notice), code
        self._state_folder = state_folder
        self._before = read_layout(state_folder)
        self._written: Set[str] = set()

    def apply(self, snapshot_id: str) -> None:
        work, before = self._work, self._before
        os.makedirs(work.location, exist_ok=True)
        code = {path: [entry] for path, entry in self._code.entries.items()}
        after = LayoutRecord(snapshot_id, code, self._code.folders, sorted(self._code.repositories))
        is_same = before.snapshot == snapshot_id
        # A new commit of the same files makes a new snapshot, but no new code.
        if before.snapshot and len(before.code) == len(code) and all(map(self._had, code, code.values())):
            self._repair()
        else:
            self._replace()
        for folder in self._code.folders:
            with contextlib.suppress(InTheWay):
                work.make(folder)
        for prefix in sorted({*before.repositories, *after.repositories}):
            self._renew_repository(prefix, is_same)
        work.tidy([])
        if before.removed or not is_same:
            record(self._state_folder, after)

    def _had(self, path: str, versions: List[Entry]) -> bool:
        return [entry._replace(mtime=0) for entry in self._before.code.get(path, ())] == versions

    def _replace(self) -> None:
        work, before, entries = self._work, self._before, self._code.entries
        either = {path: list(versions) for path, versions in before.code.items()}
        for path, entry in entries.items():
            either.setdefault(path, []).append(entry)
        between = LayoutRecord("", either, repositories=before.repositories)
        record(self._state_folder, between)
        work.check_space(sum(entry.size for path, entry in entries.items() if not work.status(path)))
        for path in before.code:
            if path not in entries and work.status(path) and between.is_code(path, work.at(path)):
                self._remove(path)
        if not before.code:  # or `_write` has the times of earlier files to mind
            self._write_new_folders()
        for path, entry in entries.items():
            if path in self._written:
                continue
            status = work.status(path)
            if status and holds(work.at(path), entry):
                if entry.kind not in FILES or bool(status.st_mode & 0o100) == (entry.kind == PROGRAM):
                    continue
            elif status and not between.is_code(path, work.at(path)):
                work.clear(path)
            self._write(path, status)

    def _write_new_folders(self) -> None:
        """Each appears whole. One that fails is left to be written file by file, which can say what is wrong."""
        below: Dict[str, List[str]] = {}
        for path, entry in self._code.entries.items():
            if entry.kind in FILES and "/" in path and not path.startswith("../"):
                below.setdefault(path.partition("/")[0], []).append(path)
        for top, paths in below.items():
            if self._work.status(top):
                continue
            staged, start = self._work.stage_folder(), len(top) + 1
            with contextlib.suppress(OSError):
                for folder in {path[start:].rpartition("/")[0] for path in paths} - {""}:
                    os.makedirs(staged + folder, exist_ok=True)
                for path in paths:
                    write_file(staged + path[start:], self._code.read(path), mode_of(self._code.entries[path]), None)
                if self._work.put_folder(staged, top):
                    self._written.update(paths)

    def _repair(self) -> None:
        """What the job changed stays. Code is not synced to disk here, so a power cut can leave it empty."""
        for path, entry in self._code.entries.items():
            status = status_of(self._work.at(path))
            is_empty = status and entry.size and not status.st_size and stat.S_ISREG(status.st_mode)
            if not status or (is_empty and not self._before.removed):
                self._write(path, None)

    def _renew_repository(self, prefix: str, is_same: bool) -> None:
        work, git = self._work, prefix + ".git"
        is_free = not work.status(git) or remove_repository(work.at(git))
        work.forget()
        if prefix not in self._code.repositories or (is_same and not is_free):
            return
        if not is_free:
            work.clear(git)
        with contextlib.suppress(InTheWay):  # the job has put something else in a submodule's place
            work.make(git)
            lay_out_repository(work, prefix, self._code, self._is_intact)

    def _is_intact(self, path: str) -> bool:
        return path in self._written or holds(self._work.at(path), self._code.entries[path])

    def _remove(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._work.at(path))
            while "/" in path:
                path = path.rpartition("/")[0]
                folder = self._work.at(path)
                # A folder left with only this would still be imported, as a namespace package.
                if os.listdir(folder) == ["__pycache__"]:
                    import shutil

                    shutil.rmtree(os.path.join(folder, "__pycache__"), ignore_errors=True)
                os.rmdir(folder)
        self._work.forget()

    def _write(self, path: str, replaced: Optional[os.stat_result]) -> None:
        entry = self._code.entries[path]
        self._work.make_room_above(path)
        self._written.add(path)
        if entry.kind == LINK:
            self._work.link(entry.content, path)
            return
        staged = self._work.stage(self._code.read(path), mode_of(entry))
        now, earlier = time.time(), self._before.code.get(path, [entry])[0].mtime
        if earlier > (now - PURGED_AFTER) * 10**9 and self._had(path, [entry]):
            os.utime(staged, ns=(int(now * 10**9), earlier))  # so that make finds nothing to do
        elif replaced and now < replaced.st_mtime + 2:
            # Python trusts bytecode whose source has the same size and the same second.
            os.utime(staged, (replaced.st_mtime + 2,) * 2)
        self._work.put(staged, path)
