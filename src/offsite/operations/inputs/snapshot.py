"""The code of a launch: taken on the client, named by its content, and sent as a difference."""

import contextlib
import hashlib
import itertools
import json
import os
import stat
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.reporter import Reporter
from offsite.config.folders import user_folder
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.file_names import listed_name, system_name
from offsite.shared.files import json_bytes
from offsite.shared.text import format_size
from offsite.shared.tree import entries as trees
from offsite.shared.tree.entries import CHUNK, FILE, FOLDER, LINK, PROGRAM, Entry, Row, Tree
from offsite.shared.tree.snapshots import NEST, lacking, plain_name, stored_name

from .git import TreeQuery, repository_top
from .git_identity import GitState, git_folder_of
from .project_files import ProjectFiles, export_commit, list_project

HELD_BYTES, HELD_FILES = 32 * 2**20, 10_000
MANY_FILES = 20_000
CACHED_FILES = 200
COARSEST_CLOCK = 2.0


class Snapshot(Struct):
    """Paths count from the project's root, and begin with `../` outside it."""

    id: str = ""
    entries: Tree = {}  # the code
    surroundings: Tree = {}  # what else the copy has: empty folders, and the files of `.git`
    nest: str = ""  # where the project lies in a copy that also has something from outside it
    skipped: list[str] = []
    commit: str | None = None
    changed: list[str] = []
    git: GitState = {}  # of the project's own repository
    mended: list[str] = []  # the scripts whose CRLF line ends were changed to LF
    notices: list[str] = []
    top: str = ""
    elsewhere: dict[str, str] = {}  # the files that are not at their paths under `top`
    held: dict[str, bytes] = {}
    checkouts: list[object] = []  # the temporary folders of commits, which last as long as this

    @property
    def paths(self) -> list[str]:
        return sorted(self.entries)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries.values())

    def stored(self) -> Tree:
        """As a host's store has it."""
        tree = {stored_name(path): entry for part in (self.entries, self.surroundings) for path, entry in part.items()}
        return tree | {NEST: Entry(LINK, content=self.nest)} if self.nest else tree

    def location(self, path: str) -> str:
        return self.elsewhere.get(path) or self.top + system_name(path)

    def read(self, path: str) -> Iterator[bytes]:
        """The content that was hashed, or an error. A file that has only grown since still has it."""
        entry = self.entries.get(path) or self.surroundings[path]
        if path in self.held:
            yield self.held[path]
            return
        digest = hashlib.sha256()
        with contextlib.suppress(OSError):
            yield from trees.hashed(trees.file_chunks(self.location(path), entry.size), digest)
        if digest.hexdigest() != entry.content:
            _write_cache(_hashes_of(self.top), [])
            hint = "Launch again. If it changes all the time, list it in .offsiteignore."
            raise OffsiteError(f"{path} changed while the code was being sent.", hint=hint, code="changed")


def take_snapshot(
    root: Path,
    *,
    ref: str | None,
    limit: int,
    leave_out: Sequence[str],
    extra: Mapping[str, Path],
    beside: Callable[[Path], Sequence[str]] = lambda _: (),
    begun: TreeQuery | None = None,
) -> Snapshot:
    """`leave_out` are paths, or globs below the root; `extra` are files to add, by the name that they get.

    `beside` reads the code in a folder, and names what it needs from outside the root, such as `../lib`.
    The copy has that at the same path.
    """
    not_sent = [root, *(Path(os.path.normpath(root / system_name(path))) for path in leave_out)]
    leave_out = [os.path.normpath(system_name(path)).replace(os.sep, "/") for path in leave_out]
    leave_out = [path for path in leave_out if not os.path.isabs(path) and not path.startswith("..")]
    snapshot = Snapshot()
    listing, source = _list(snapshot, root, ref, leave_out, begun)
    snapshot.top = os.path.join(source, "")
    snapshot.commit, snapshot.changed = listing.commit, listing.changed
    snapshot.skipped = [path for path in listing.skipped if path not in extra]
    outside = [Path(os.path.normpath(root / path)) for path in beside(source)]
    for outer in outside:
        _add_outside(snapshot, listing, root, outer, ref, not_sent)
    for path, file in extra.items():
        if not file.is_file():
            raise UsageError(f"There is no file {file}.", hint="Check the path.")
        snapshot.elsewhere[listed_name(trees.checked((path, FILE, 0, 0, ""))[0])] = os.path.realpath(file)
        listing.modes[path] = ""
    code = {listed_name(path): mode for path, mode in listing.modes.items()}
    _check_size(snapshot, code, limit)
    in_git = _add_repositories(snapshot, listing, root, leave_out)
    folders = map(listed_name, listing.folders)
    snapshot.surroundings |= {path: Entry(FOLDER) for path in folders if path not in code}
    above = [*outside, *(listing.repositories if snapshot.git else ())]
    snapshot.nest = listed_name(_relative(root, Path(os.path.commonpath([root, *above]))).rstrip("/"))
    del listing
    _hash(snapshot, itertools.chain(code.items(), ((path, "100644") for path in in_git)), cache=ref is None)
    snapshot.surroundings |= {path: snapshot.entries.pop(path) for path in in_git}
    snapshot.id = trees.tree_id(snapshot.stored())
    return snapshot


def _list(
    snapshot: Snapshot, folder: Path, ref: str | None, leave_out: Sequence[str], begun: TreeQuery | None = None
) -> tuple[ProjectFiles, Path]:
    """And where the files are."""
    if ref is None:
        return list_project(folder, leave_out, begun), folder
    import tempfile

    checkout = tempfile.TemporaryDirectory(prefix="offsite-", ignore_cleanup_errors=True)
    snapshot.checkouts.append(checkout)
    return export_commit(folder, ref, Path(checkout.name), leave_out), Path(checkout.name, "tree")


def _relative(path: Path, start: Path) -> str:
    """As a prefix: empty, or with a slash at its end."""
    return "".join(step + "/" for step in Path(os.path.relpath(path, start)).parts)


def _add_outside(
    snapshot: Snapshot, listing: ProjectFiles, root: Path, outer: Path, ref: str | None, leave_out: Sequence[Path]
) -> None:
    if outer.is_file():
        theirs, source, outer = ProjectFiles({outer.name: ""}), outer.parent, outer.parent
    elif outer.is_dir():
        inner = [_relative(path, outer).rstrip("/") for path in leave_out if path.is_relative_to(outer)]
        theirs, source = _list(snapshot, outer, ref if repository_top(outer) == repository_top(root) else None, inner)
    else:
        raise UsageError(f"There is no file or folder {outer}.", hint="Check the path.")
    for path, mode in theirs.modes.items():
        name = _relative(outer / path, root).rstrip("/")
        listing.modes[name], snapshot.elsewhere[listed_name(name)] = mode, str(source / path)
    snapshot.skipped += [_relative(outer, root) + path for path in theirs.skipped]
    listing.deleted += [_relative(outer / path, root).rstrip("/") for path in theirs.deleted]
    listing.repositories = theirs.repositories | listing.repositories


def _add_repositories(snapshot: Snapshot, listing: ProjectFiles, root: Path, leave_out: Sequence[str]) -> list[str]:
    """Returns the paths of the files that are yet to be hashed."""
    if not listing.repositories:
        return []
    own = repository_top(root)
    in_use = trees.folders_above(listing.modes)
    tops = {top: _relative(top, root) for top in listing.repositories}
    tops = {top: prefix for top, prefix in tops.items() if top == own or prefix[:-1] in in_use}
    also_sent = {*listing.deleted, *(prefix[:-1] for prefix in tops.values())}
    unhashed = []
    for top, prefix in tops.items():

        def is_sent(path: str, top: Path = top) -> bool:
            name = _relative(top / path, root).rstrip("/")
            return name in listing.modes or name in also_sent

        not_code = [_relative(root / path, top).rstrip("/") for path in leave_out if (root / path).is_relative_to(top)]
        try:
            git_files, state = git_folder_of(top, listing.repositories[top], is_sent, not_code, listing.states.get(top))
        except (OffsiteError, OSError) as error:
            why = error.evidence.strip() if isinstance(error, OffsiteError) else error
            snapshot.notices.append(f"git will not work in the job's copy of {top}: {why}")
            continue
        if top == own or not snapshot.git:
            snapshot.git = state
        for name, content in git_files.items():
            path = listed_name(f"{prefix}.git/{name}")
            if isinstance(content, bytes):
                snapshot.held[path] = content
                snapshot.surroundings[path] = Entry(FILE, len(content), 0, hashlib.sha256(content).hexdigest())
            else:
                snapshot.elsewhere[path] = str(content)
                unhashed.append(path)
    return unhashed


def _check_size(snapshot: Snapshot, paths: Iterable[str], limit: int) -> None:
    sizes = {path: status.st_size for path in paths if (status := trees.status_of(snapshot.location(path)))}
    total = sum(sizes.values())
    if total > limit:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise UsageError(
            f"The code is {format_size(total)} in {len(sizes):,} files, over the limit of {format_size(limit)}.",
            "\n".join(["The largest:", *(f"  {format_size(sizes[path]):>9}  {path}" for path in largest)]),
            "Name data with the `data` key, list the rest in .offsiteignore, or raise `snapshot_limit`.",
            "snapshot_limit",
        )
    if len(sizes) > MANY_FILES:
        folders = Counter(path.partition("/")[0] + "/" if "/" in path else "./" for path in sizes)
        [(folder, count)] = folders.most_common(1)
        snapshot.notices.append(
            f"The code has {len(sizes):,} files, {count:,} of them in {folder}. Each run waits for its own copy,"
            " which counts against a quota of files while it runs."
            " Name inputs with the `data` key, which runs share, or list them in .offsiteignore."
        )


def _hashes_of(top: str) -> str:
    return "digests-" + trees.hash_text(top, 16)


def _hash(snapshot: Snapshot, modes: Iterable[tuple[str, str]], cache: bool) -> None:
    known: dict[str, str] = dict(_read_cache(_hashes_of(snapshot.top))) if cache else {}
    still_known, is_news = {}, False
    room = HELD_BYTES
    settled = time.time() - COARSEST_CLOCK
    for path, mode in modes:
        location = snapshot.location(path)
        status = trees.status_of(location)
        if status and stat.S_ISLNK(status.st_mode):
            snapshot.entries[path] = Entry(LINK, content=listed_name(os.readlink(location)).replace(os.sep, "/"))
        if not status or not stat.S_ISREG(status.st_mode):
            continue
        size, stamp = status.st_size, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} "
        row = known.pop(path, "")
        digest, script = row[len(stamp) :].rstrip("!"), row.endswith("!")
        is_known = row.startswith(stamp) and mode != "120000"
        if not is_known:
            try:
                with open(location, "rb") as file:
                    data = file.read(min(size, CHUNK))
                    rest = trees.chunks(file, size - len(data))
                    digest, size = trees.hash_chunks(itertools.chain([data], rest)).hexdigest(), file.tell()
            except FileNotFoundError:
                continue
            except OSError as error:
                hint = "Make it readable, or list it in .offsiteignore."
                raise UsageError(f"Cannot read {location}.", error.strerror or "", hint) from None
            script = data.startswith((b"#!/", b"#! /"))
            if mode == "120000":  # where there are no links, git writes the target into a file
                snapshot.entries[path] = Entry(LINK, content=data.decode("utf-8", "surrogateescape"))
                continue
            if len(data) == size and (script or path.endswith(".sh")) and _has_crlf(data):
                snapshot.held[path] = data = data.replace(b"\r\n", b"\n")
                snapshot.entries[path] = Entry(PROGRAM, len(data), 0, hashlib.sha256(data).hexdigest())
                snapshot.mended.append(path)
                continue
            if len(data) == size <= room and len(snapshot.held) < HELD_FILES:
                snapshot.held[path] = data
                room -= size
        # A file edited again within one tick of the disk's clock would keep its stamp.
        if max(status.st_mtime, status.st_ctime) < settled and size == status.st_size:
            still_known[path] = stamp + digest + "!" * script
            is_news = is_news or not is_known
        runnable = script if sys.platform == "win32" else not mode and status.st_mode & 0o100
        snapshot.entries[path] = Entry(PROGRAM if runnable or mode == "100755" else FILE, size, 0, digest)
    if cache and (is_news or known):
        _write_cache(_hashes_of(snapshot.top), still_known.items())


def _has_crlf(data: bytes) -> bool:
    return data.partition(b"\n")[0].endswith(b"\r") and b"\0" not in data


def send_snapshot(
    channel: Channel, snapshot: Snapshot, store: str, known: Sequence[str], reporter: Reporter
) -> list[int]:
    """Does not wait for the host: a failure there is raised by the channel's next call. Returns the sizes sent."""
    sent = []

    def read(names: list[str]) -> Iterator[bytes]:
        for path in map(plain_name, names):
            if path in snapshot.entries:
                sent.append(snapshot.entries[path].size)
            yield from snapshot.read(path)

    send_code(channel, snapshot.stored(), read, store, known, reporter, snapshot.id)
    return sent


def send_code(
    channel: Channel,
    entries: Tree,
    read: Callable[[list[str]], Iterable[bytes]],
    store: str,
    known: Sequence[str],
    reporter: Reporter,
    snapshot_id: str,
) -> None:
    base_id, base = (snapshot_id, entries) if snapshot_id in known else _base(channel, store, known, entries)
    paths = lacking(entries, base)

    def packets(advance: Callable[[int], None]) -> Iterator[tuple[list[Row] | None, bytes]]:
        yield from trees.listing_packets((path, entry) for path, entry in entries.items() if base.get(path) != entry)
        pending = bytearray()
        for data in read(paths):
            pending += data
            if len(pending) >= CHUNK:
                yield None, bytes(pending)
                advance(len(pending))
                pending.clear()
        yield None, bytes(pending)
        advance(len(pending))

    gone = [path for path in base if path not in entries]
    with reporter.transfer("code", sum(entries[path].size for path in paths)) as advance:
        request = requests.tree.add_snapshot(store=store, snapshot=snapshot_id, base=base_id, gone=gone)
        channel.post(request, packets(advance))
    _write_cache("entries-" + snapshot_id, ((path, *entry) for path, entry in entries.items()))


def _base(channel: Channel, store: str, known: Sequence[str], entries: Tree) -> tuple[str | None, Tree]:
    def shared(listing: trees.Listing) -> Tree:
        """Most entries are the same, and need not be in memory twice."""
        return {path: entries[path] if entries.get(path) == entry else entry for path, entry in listing}

    for snapshot_id in filter(str.isalnum, known):
        base = shared((path, Entry(*row)) for path, *row in _read_cache("entries-" + snapshot_id))
        if base:
            return snapshot_id, base
    if not known:
        return None, {}
    packets = channel.stream(requests.tree.snapshot_entries(store=store, snapshot=known[0]))
    return known[0], shared(trees.read_listing(packets))


def entries_sent(snapshot_id: str) -> Tree:
    """Those of a snapshot that this machine has sent lately. Otherwise there are none."""
    rows = _read_cache("entries-" + snapshot_id) if snapshot_id.isalnum() else ()
    return {path: Entry(*row) for path, *row in rows}


def _cache() -> Path:
    return user_folder("cache") / "snapshots"


def _read_cache(name: str) -> Iterator[Any]:
    """All the rows or none. The last line is a checksum of the others."""
    with contextlib.suppress(OSError), open(_cache() / name, "rb") as file:
        digest = trees.hash_chunks(trees.chunks(file, os.fstat(file.fileno()).st_size - 64))
        if file.read() == digest.hexdigest().encode():
            file.seek(0)
            yield from (row for line in file if line.endswith(b"\n") for row in json.loads(line))


def _write_cache(name: str, rows: Iterable[object]) -> None:
    """Only a cache: neither synced to disk nor worth an error."""
    with contextlib.suppress(OSError):
        folder = _cache()
        folder.mkdir(parents=True, exist_ok=True)
        fresh, digest = folder / f"new-{os.urandom(4).hex()}", hashlib.sha256()
        with fresh.open("wb") as file:
            file.writelines(trees.hashed(map(json_bytes, trees.in_batches(rows)), digest))
            file.write(digest.hexdigest().encode())
        fresh.replace(folder / name)
        files = list(os.scandir(folder))
        if len(files) > CACHED_FILES:
            for old in sorted(files, key=lambda each: each.stat().st_mtime)[: CACHED_FILES // 2]:
                os.unlink(old)
