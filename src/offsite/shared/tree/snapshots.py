"""A project's code snapshots on a host.

packs/NAME      the contents that one launch added, end to end: one file, so one fsync
snapshots/ID    two lines of JSON: the packs that it needs with their sizes; its entries and where each content lies

Beside the code, a snapshot's entries are its empty folders and the files of its `.git` folders. If any lie outside the
project, the link NEST says where the project is below the top of the copy, and their paths have ABOVE for each `../`.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from typing import IO, Callable, Dict, Iterable, Iterator, List, Match, Optional, Tuple

from offsite.shared.errors import OffsiteError
from offsite.shared.files import list_folder, make_private_folder, replace_bytes

from .disk import Folder, try_unlink
from .entries import FILES, FOLDER, Entry, Tree, chunks, hashed, status_of, tree_id

OFFERED = 3
LAUNCH_SECONDS = 3600
ABOVE, NEST = ".offsite-above/", ".offsite-nest"

Offsets = Dict[str, Tuple[str, int]]  # for each content's hash, its pack and where in it


def stored_name(path: str) -> str:
    return ABOVE + stored_name(path[3:]) if path.startswith("../") else path


def plain_name(path: str) -> str:
    return "../" + plain_name(path[len(ABOVE) :]) if path.startswith(ABOVE) else path


def _in_repository(path: str) -> Optional[Match[str]]:
    return re.match(r"(?s)(|.*?/)\.git/(.*)", path) if ".git/" in path else None


def code_of(stored: Tree) -> Tree:
    """A snapshot's entries less its empty folders and repositories, by their paths from the project's top."""
    return {
        plain_name(name): entry
        for name, entry in stored.items()
        if name != NEST and entry.kind != FOLDER and not _in_repository(name)
    }


def _pack(store: str, name: str) -> str:
    return os.path.join(store, "packs", name)


def _manifest(store: str, snapshot_id: str) -> str:
    return os.path.join(store, "snapshots", snapshot_id)


def _newest_first(folder: str) -> List[Tuple[float, str]]:
    found = ((status_of(os.path.join(folder, name)), name) for name in list_folder(folder))
    return sorted(((status.st_mtime, name) for status, name in found if status), reverse=True)


def _packs_of(store: str, snapshot_id: str) -> Optional[Dict[str, int]]:
    try:
        with open(_manifest(store, snapshot_id), encoding="ascii") as file:
            return dict(json.loads(file.readline()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def has_snapshot(store: str, snapshot_id: str) -> bool:
    """False also when a purge has taken a part of it."""
    packs = _packs_of(store, snapshot_id)
    return packs is not None and all(
        getattr(status_of(_pack(store, name)), "st_size", None) == size for name, size in packs.items()
    )


def files_of(store: str, snapshot_id: str) -> List[str]:
    """The files that hold a snapshot, relative to the store; none if it is gone."""
    packs = _packs_of(store, snapshot_id)
    return [] if packs is None else [*("packs/" + name for name in packs), "snapshots/" + snapshot_id]


def known_snapshots(store: str) -> List[str]:
    """The newest few, against which a client may send a difference."""
    newest = [name for _, name in _newest_first(os.path.join(store, "snapshots")) if name.isalnum()]
    return [name for name in newest[:OFFERED] if has_snapshot(store, name)]


def _gone(store: str, evidence: str) -> OffsiteError:
    hint = "Send the code again: launch anew, or `offsite resume RUN --sync`."
    return OffsiteError(f"The code in {store} is missing or damaged.", evidence, hint, "snapshot_missing")


def load(store: str, snapshot_id: str) -> Tuple[Tree, Offsets]:
    try:
        with open(_manifest(store, snapshot_id), encoding="ascii") as file:
            file.readline()
            rows, offsets = json.loads(file.readline())
    except (FileNotFoundError, ValueError) as error:
        try_unlink(_manifest(store, snapshot_id))
        raise _gone(store, str(error)) from None
    return {row[0]: Entry(*row[1:]) for row in rows}, offsets


def lacking(entries: Tree, base: Tree) -> List[str]:
    """One path for each content that the base has not, in the order in which they travel."""
    seen = {entry.content for entry in base.values() if entry.kind in FILES}
    first_paths: Dict[str, str] = {}
    for path in sorted(entries):
        if entries[path].kind in FILES and entries[path].content not in seen:
            first_paths.setdefault(entries[path].content, path)
    return list(first_paths.values())


def add(
    store: str, snapshot_id: str, base_id: Optional[str], changes: Tree, gone: List[str], data: Iterator[bytes]
) -> None:
    """`data` is the lacking contents, end to end."""
    if base_id == snapshot_id and has_snapshot(store, snapshot_id):
        os.utime(_manifest(store, snapshot_id))
        return
    base, known = load(store, base_id) if base_id else ({}, {})
    entries = {**base, **changes}
    for path in gone:
        entries.pop(path, None)
    if tree_id(entries) != snapshot_id:
        raise _gone(store, "The list of files does not match its checksum.")
    for part in ("packs", "snapshots"):
        make_private_folder(os.path.join(store, part))
    known.update(_write_pack(store, [entries[path] for path in lacking(entries, base)], data))
    offsets = {entry.content: known[entry.content] for entry in entries.values() if entry.kind in FILES}
    packs = {name: os.path.getsize(_pack(store, name)) for name in {name for name, _ in offsets.values()}}
    lines = [packs, [[(path, *entry) for path, entry in entries.items()], offsets]]
    replace_bytes(_manifest(store, snapshot_id), "".join(json.dumps(line) + "\n" for line in lines).encode())


def _write_pack(store: str, entries: List[Entry], data: Iterator[bytes]) -> Offsets:
    name = os.urandom(8).hex()
    offsets: Offsets = {}
    if not entries:
        return offsets
    try:
        with open(_pack(store, name), "xb") as pack:
            rest = memoryview(b"")
            for entry in entries:
                offsets[entry.content] = name, pack.tell()
                digest, left = hashlib.sha256(), entry.size
                while left:
                    rest = rest or memoryview(next(data, b""))
                    if not rest:
                        break
                    part, rest = rest[:left], rest[left:]
                    digest.update(part)
                    left -= pack.write(part)
                if digest.hexdigest() != entry.content:
                    raise _gone(store, "A file did not arrive as it was hashed.")
    except BaseException:
        try_unlink(_pack(store, name))
        raise
    Folder(os.path.join(store, "packs")).flush([name])
    return offsets


class SnapshotReader:
    """Reads a snapshot's files and checks them. Paths count from the project's top, and may begin with `../`."""

    def __init__(self, store: str, snapshot_id: str) -> None:
        self.stored, self._offsets = load(store, snapshot_id)
        self.nest = self.stored.pop(NEST, Entry("")).content
        self.entries = code_of(self.stored)
        self._store = store
        self._open: Dict[str, IO[bytes]] = {}

    def read(self, path: str) -> Iterator[bytes]:
        entry = self.stored[stored_name(path)]
        digest = hashlib.sha256()
        yield from hashed(chunks(self._at(entry), entry.size), digest)
        if digest.hexdigest() != entry.content:
            os.unlink(_pack(self._store, self._offsets[entry.content][0]))  # or no launch would ever send it again
            raise _gone(self._store, f"The stored copy of {path} does not match its checksum.")

    def read_unchecked(self, path: str) -> bytes:
        """For a caller that has a checksum of its own."""
        entry = self.stored[stored_name(path)]
        return self._at(entry).read(entry.size)

    def _at(self, entry: Entry) -> IO[bytes]:
        name, offset = self._offsets[entry.content]
        if name not in self._open:
            if len(self._open) > 32:
                self.close()
            try:
                self._open[name] = open(_pack(self._store, name), "rb", buffering=0)  # noqa: SIM115
            except FileNotFoundError as error:
                raise _gone(self._store, str(error)) from None
        self._open[name].seek(offset)
        return self._open[name]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def collect(store: str, keep_ids: Iterable[str], dry_run: bool = False) -> int:
    """Deletes what no run needs and no launch in progress can refer to. Returns its size."""
    recent = time.time() - LAUNCH_SECONDS
    manifests = _newest_first(os.path.join(store, "snapshots"))
    keep = {*keep_ids, *known_snapshots(store), *(name for changed, name in manifests if changed > recent)}
    needed = {name for snapshot_id in keep for name in _packs_of(store, snapshot_id) or ()}
    unused = [_manifest(store, name) for _, name in manifests if name not in keep]
    packs = _newest_first(os.path.join(store, "packs"))
    unused += [_pack(store, name) for changed, name in packs if name not in needed and changed <= recent]
    freed = 0
    for location in unused:
        with contextlib.suppress(FileNotFoundError):
            size = os.path.getsize(location)
            if not dry_run:
                os.unlink(location)
            freed += size
    return freed


def lay_out(store: str, snapshot_id: str, work: str, state_folder: str, notice: Callable[[str], None]) -> None:
    """Makes `work` the run's own copy of a snapshot. See layout.py."""
    from .layout import CodeWriter
    from .repository import Checkout

    with contextlib.closing(SnapshotReader(store, snapshot_id)) as contents:
        stored, entries = contents.stored, contents.entries
        if contents.nest and not work.endswith("/" + contents.nest):
            stored = {name: entry for name, entry in stored.items() if not name.startswith(ABOVE)}
            entries = code_of(stored)
            text = "This run's folder was made without room for what lies above the project, such as its git repository"
            notice(text + " or a path dependency, so the job lacks that. A run started with --fresh has it.")
        code = Checkout(entries, [], {}, contents.nest, contents.read, contents.read_unchecked)
        for name, entry in stored.items():
            in_git = _in_repository(plain_name(name))
            if in_git:
                code.repositories.setdefault(in_git.group(1), []).append(in_git.group(2))
            elif entry.kind == FOLDER:
                code.folders.append(plain_name(name))
        CodeWriter(work, state_folder, code, notice).apply(snapshot_id)
