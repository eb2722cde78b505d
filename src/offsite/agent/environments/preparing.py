"""`prepare` lines run once for a snapshot. Later runs of it are given the files that they made."""

import contextlib
import os
import shutil
from typing import List, cast

from offsite.agent.results.listing import list_results
from offsite.shared import files
from offsite.shared.calls import CALLS
from offsite.shared.compat import TypedDict
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tree.disk import Folder
from offsite.shared.tree.entries import FILES, FOLDER, LINK, Entry, Tree, hash_file, hash_inputs, holds, scan, status_of
from offsite.shared.tree.layout import PREPARED, WorkFolder, read_layout
from offsite.shared.tree.receiver import matches

from .builder import EnvironmentBuilder
from .building import run_lines
from .cache import BuildRecord

LINKED_FROM_BYTES = 8 * 2**20
KEPT_DAYS = 3  # each edit of the code makes another


class PreparedFiles(TypedDict):
    code: str  # a digest of the snapshot and the lines
    files: Tree  # each entry is stored as a list


def prepare_code(builder: EnvironmentBuilder, attempt: Attempt) -> None:
    spec, work = builder.spec, builder.spec["work"]
    data = sorted(location for path, location in spec["data"].items() if path != CALLS)
    inputs = (builder.keys["prepare"], spec["snapshot"], data)
    entry = builder.entry("prepared", *inputs, spec["launch"] if spec["in_place"] else None)
    what = "this code with `prepare`"
    made_here: List[str] = []
    products = None if spec["in_place"] else _Products(builder, attempt)

    def make(folder: str) -> BuildRecord:
        if products:
            _copy_all(work, folder, products.make(), may_link=False)
        else:
            run_lines(builder, "prepare", work)
        made_here.append(folder)
        return {"days": KEPT_DAYS}

    if not products:
        builder.obtain(entry, what, make)
        return
    stamp_file, stamp = os.path.join(attempt.run.path, "prepared.json"), {"as": [entry.name, work]}
    has_it = files.read_cache(stamp_file) == stamp
    # What an earlier build left here would be missing from the list of what this one made, so it is not kept.
    built = builder.cached(entry) if attempt.number > 1 else builder.obtain(entry, what, make)
    if built and not made_here:
        products.take(built["folder"], has_it)
    elif not built and not (has_it and products.are_there()):
        products.make()
    products.record()
    files.replace_json(stamp_file, stamp, sync=False)


class _Products:
    """What `prepare` has left in a work folder, by which the job's own files are told from those.

    Where both want a path, the job's file stays as long as the code is the same. New code sets it aside.
    """

    def __init__(self, builder: EnvironmentBuilder, attempt: Attempt) -> None:
        self._builder, self._attempt = builder, attempt
        self._work = WorkFolder(builder.spec["work"], attempt.note)
        self._record = os.path.join(attempt.run.path, PREPARED)
        self._code = hash_inputs(builder.keys["prepare"], builder.spec["snapshot"])
        self._layout = read_layout(attempt.run.path)
        earlier = cast(PreparedFiles, files.read_cache(self._record) or {"code": "", "files": {}})
        self._same_code = earlier["code"] == self._code
        self._made = {path: Entry(*row) for path, row in earlier["files"].items()}

    def _jobs_own(self) -> Tree:
        if self._attempt.number == 1:
            return {}
        results = list_results(self._attempt.spec, self._attempt.run.path, everything=True)
        return {
            path: entry
            for path, entry in results.entries.items()
            if entry.kind != FOLDER and results.locate(path) == self._work.at(path)
            if not self._is_as_made(path)
        }

    def _is_as_made(self, path: str) -> bool:
        return path in self._made and matches(self._work, path, self._made[path])

    def _is_undone(self, path: str) -> bool:
        """After a purge it is missing, or has been laid out again as plain code."""
        location = self._work.at(path)
        return not status_of(location) or (not self._is_as_made(path) and self._layout.is_code(path, location))

    def are_there(self) -> bool:
        return not any(map(self._is_undone, self._made))

    def take(self, build: str, has_it: bool) -> None:
        kept, own = _listing(build), self._jobs_own()
        wanted = {path: made for path, made in kept.items() if not has_it or self._is_undone(path)}
        for path in sorted(wanted.keys() & own.keys()):
            if self._same_code:
                del wanted[path]
            elif not _is_same(self._work.at(path), own[path], os.path.join(build, path)):
                self._work.clear(path)
        _copy_all(build, self._work.location, wanted, may_link=True)
        self._made.update({path: made for path, made in kept.items() if path in wanted or path not in self._made})

    def make(self) -> Tree:
        """Runs the lines. The job's versions of what they wrote last time are copied aside first."""
        work, own = self._work, self._jobs_own()
        aside = {path: work.at(work.aside(path)) for path in own if path in self._made and own[path].kind in FILES}
        for path, copy in aside.items():
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copy2(work.at(path), copy)
        before = _listing(work.location)
        try:
            run_lines(self._builder, "prepare", work.location)
            after = _listing(work.location)
        finally:
            work.forget()
            for path, copy in aside.items():
                if self._same_code or _is_same(copy, own[path], work.at(path)):
                    work.put(copy, path)
                    with contextlib.suppress(OSError):
                        os.removedirs(os.path.dirname(copy))
                else:
                    work.tell_aside(path)
        made = {path: entry for path, entry in after.items() if before.get(path) != entry}
        self._made.update(made)
        return made

    def record(self) -> None:
        present = {path: made for path, made in self._made.items() if not self._is_undone(path)}
        files.replace_json(self._record, {"code": self._code, "files": present}, sync=False)


def _is_same(location: str, entry: Entry, other: str) -> bool:
    return holds(other, entry._replace(content=hash_file(location, entry.size)) if entry.kind in FILES else entry)


def _listing(folder: str) -> Tree:
    # `git status` rewrites the index.
    return dict(scan(folder, {}, leave_out=lambda path, *_: os.path.basename(path) == ".git"))


def _copy_all(source: str, destination: str, entries: Tree, may_link: bool) -> None:
    folder = Folder(destination)
    for path, entry in entries.items():
        if entry.kind == FOLDER:
            folder.make(path)
        elif entry.kind == LINK:
            folder.link(entry.content, path)
        else:
            _copy_file(os.path.join(source, path), folder, path, may_link and entry.size >= LINKED_FROM_BYTES)
    folder.tidy([])


def _copy_file(origin: str, destination: Folder, path: str, link: bool) -> None:
    """Times are kept, so that make and cargo find nothing to do. Large files are shared, and so made read-only."""
    staged = destination.create(0o600)
    staged.discard()
    if link:
        with contextlib.suppress(OSError):
            os.chmod(origin, os.stat(origin).st_mode & 0o555)
            os.link(origin, staged.location)
    if not os.path.exists(staged.location):
        shutil.copy2(origin, staged.location)
    destination.put(staged.location, path)
    files.remove(staged.location)  # a rename onto another link to the same file leaves both
