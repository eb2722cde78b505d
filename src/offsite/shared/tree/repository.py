"""The `.git` folder of a run's copy, which needs no git on the host.

The client sends the commits, the tags and the index (operations/git_identity.py). Two things are added here, because
only the host has them: each file's time in the index, and the code itself as git's objects.
"""

import hashlib
import itertools
import json
import os
import struct
import zlib
from typing import TYPE_CHECKING, Callable, Dict, Iterator, List, Optional, Tuple

from offsite.shared import files

from .disk import Folder
from .entries import FILE, FILES, LINK, PROGRAM, chunks, scan, status_of

if TYPE_CHECKING:
    from .snapshots import Contents

MARK = "offsite"  # in .git. As sent, it has the name of the `hash` and the paths that are `changed` at home.
LARGEST_OBJECT, ALL_OBJECTS = 4 * 2**20, 64 * 2**20
ASSUME_UNCHANGED = 0x80
MODES = {FILE: 0o100644, PROGRAM: 0o100755, LINK: 0o120000}


def is_ours(git: str) -> bool:
    return os.path.isfile(os.path.join(git, MARK)) and not os.path.islink(git)


def remove_repository(git: str) -> bool:
    """True if it is gone. One that the job has made, or has committed to, stays."""
    if not is_ours(git):
        return not os.path.lexists(git)
    mark = os.path.join(git, MARK)
    made = (files.read_cache(mark) or {}).get("refs")
    refs = _refs(git)
    if made and any(refs[name] != made.get(name) for name in refs):
        return False
    # The mark goes last, so that what a crash leaves is still known to be ours.
    for location in (os.path.join(git, name) for name in os.listdir(git) if name != MARK):
        (files.remove_tree if os.path.isdir(location) and not os.path.islink(location) else files.remove)(location)
    files.remove_tree(git)
    return True


def _refs(git: str) -> Dict[str, int]:
    """A checksum for each file that names a commit, but for those that a fetch brings."""
    names = ["HEAD", "packed-refs", *(path for path, entry in scan(git + "/refs", {}, "refs/") if entry.kind in FILES)]
    found = {}
    for name in names:
        status = status_of(os.path.join(git, name))
        if status and status.st_size and not name.startswith("refs/remotes/"):
            with open(os.path.join(git, name), "rb") as file:
                found[name] = zlib.crc32(file.read())
    return found


def lay_out_repository(work: Folder, prefix: str, contents: "Contents", is_intact: Callable[[str], bool]) -> None:
    """Makes PREFIX.git, where there is none. `is_intact` says whether a path in the work folder holds the code."""
    git = prefix + ".git/"
    facts = json.loads(b"".join(contents.read(git + MARK)).decode())
    _put(work, git + MARK, iter([b"{}"]))
    for folder in ("refs", "objects/pack"):
        work.make(git + folder)
    for name in contents.repositories[prefix]:
        if name == "index":
            pack = _Pack(work, facts["hash"])
            pack.add(b"", hashlib.new(pack.hash, b"blob 0\0").digest())  # what `git add -N` puts in the index
            index = _completed_index(work, prefix, contents, is_intact, facts["changed"], pack)
            pack.finish(git + "objects/pack/")
            _put(work, git + name, iter([index]))
        elif name != MARK:
            _put(work, git + name, contents.read(git + name))
    _put(work, git + MARK, iter([files.json_bytes({"refs": _refs(work.at(git))})]))


def _put(work: Folder, path: str, parts: Iterator[bytes]) -> None:
    staged = work.create(0o666)
    try:
        for part in parts:
            staged.write(part)
    finally:
        staged.close()
    work.put(staged.location, path)


def _completed_index(
    work: Folder, prefix: str, contents: "Contents", is_intact: Callable[[str], bool], changed: List[str], pack: "_Pack"
) -> bytes:
    """See gitformat-index(5), version 2.

    A file that git at home takes for unchanged may be absent here, or have other bytes: data, LFS files, other line
    ends. git is told not to look at those, or at files too large to keep twice.
    """
    index = bytearray(b"".join(contents.read(prefix + ".git/index")))
    paths = {os.path.normpath(os.path.join(contents.nest, path)): path for path in contents.entries}
    top, differing = os.path.normpath(os.path.join(contents.nest, prefix)), set(changed)
    start = 12
    for _ in range(struct.unpack_from(">L", index, 8)[0]):
        flags = start + 40 + hashlib.new(pack.hash).digest_size
        end = index.index(0, flags + 2)
        name = os.fsdecode(bytes(index[flags + 2 : end]))
        path = paths.get(name if top == "." else top + "/" + name)
        data = _content(contents, path, struct.unpack_from(">L", index, start + 24)[0]) if path else None
        if path and data is not None and pack.add(data, bytes(index[start + 40 : flags])):
            status = work.status(path) if is_intact(path) else None
            if status:  # the repository's core.checkStat has git compare only these two
                struct.pack_into(">L", index, start + 8, int(status.st_mtime) % 2**32)
                struct.pack_into(">L", index, start + 36, status.st_size)
        elif name not in differing:
            index[flags] |= ASSUME_UNCHANGED
        start += (end - start + 8) // 8 * 8
    return bytes(index[:start]) + hashlib.new(pack.hash, index[:start]).digest()


def _content(contents: "Contents", path: str, mode: int) -> Optional[bytes]:
    entry = contents.entries[path]
    if MODES[entry.kind] != mode or entry.size > LARGEST_OBJECT:
        return None
    return b"".join(contents.read(path)) if entry.kind in FILES else os.fsencode(entry.content)


class _Pack:
    """Any number of objects in two files. See gitformat-pack(5)."""

    def __init__(self, work: Folder, hash_name: str) -> None:
        self.hash, self._work = hash_name, work
        self._file = work.create(0o666, "small.pack")
        self._file.write(bytes(12))
        self._length = 12
        self._places: Dict[bytes, Tuple[int, int]] = {}

    def add(self, data: bytes, name: bytes) -> bool:
        """False if that is not the object's content, or there is no more room."""
        if self._length > ALL_OBJECTS or hashlib.new(self.hash, b"blob %d\0%b" % (len(data), data)).digest() != name:
            return False
        if name not in self._places:
            header, rest = bytearray([0x30 | len(data) & 15]), len(data) >> 4
            while rest:
                header[-1] |= 0x80
                header.append(rest & 0x7F)
                rest >>= 7
            stored = bytes(header) + zlib.compress(data, 0)  # the job waits for this, and it goes when the job ends
            self._file.write(stored)
            self._places[name] = zlib.crc32(stored), self._length
            self._length += len(stored)
        return True

    def finish(self, folder: str) -> None:
        names = sorted(self._places)
        os.pwrite(self._file.descriptor, struct.pack(">4sLL", b"PACK", 2, len(names)), 0)
        checksum = hashlib.new(self.hash)
        with self._file.reader() as file:
            for data in chunks(file, self._length):
                checksum.update(data)
        self._file.write(checksum.digest())
        self._file.close()
        path = folder + "pack-" + checksum.hexdigest()
        self._work.put(self._file.location, path + ".pack")
        firsts = bytes(name[0] for name in names)
        counts = list(itertools.accumulate(firsts.count(byte) for byte in range(256)))
        table = [struct.pack(">4s257L", b"\xfftOc", 2, *counts), *names]
        table += [struct.pack(">L", self._places[name][column]) for column in (0, 1) for name in names]
        whole = b"".join([*table, checksum.digest()])
        _put(self._work, path + ".idx", iter([whole, hashlib.new(self.hash, whole).digest()]))
