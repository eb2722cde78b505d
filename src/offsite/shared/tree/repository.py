"""The `.git` folder of a run's copy, which needs no git on the host.

The client sends the commits, the tags and the index (operations/inputs/git_identity.py). Two things are added here,
because only the host has them: each file's time in the index, and the code itself as git's objects.
"""

import hashlib
import itertools
import json
import os
import struct
import zlib
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

from offsite.shared import files
from offsite.shared.compat import TypedDict

from .disk import Folder
from .entries import CHUNK, FILE, FILES, LINK, PROGRAM, Tree, file_chunks, scan, status_of

MARK = "offsite"  # in .git
LARGEST_OBJECT, ALL_OBJECTS = 4 * 2**20, 64 * 2**20
ASSUME_UNCHANGED = 0x80
MODES = {FILE: 0o100644, PROGRAM: 0o100755, LINK: 0o120000}


class SentMark(TypedDict):
    hash: str  # the algorithm's name
    changed: List[str]  # the paths that differ from HEAD


class Checkout(NamedTuple):
    """What a snapshot puts in a work folder. Paths count from the project's top, and may begin with `../`."""

    entries: Tree  # the code
    folders: List[str]
    repositories: Dict[str, List[str]]  # for each PREFIX.git, its files
    nest: str
    read: Callable[[str], Iterator[bytes]]
    read_unchecked: Callable[[str], bytes]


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


def lay_out_repository(work: Folder, prefix: str, code: Checkout, is_intact: Callable[[str], bool]) -> None:
    """Makes PREFIX.git, where there is none. `is_intact` says whether a path in the work folder holds the code."""
    git = prefix + ".git/"
    mark: SentMark = json.loads(b"".join(code.read(git + MARK)).decode())
    work.put(work.stage([b"{}"]), git + MARK)
    for folder in ("refs", "objects/pack"):
        work.make(git + folder)
    for name in code.repositories[prefix]:
        if name == "index":
            pack = _Pack(work, mark["hash"])
            pack.add(b"", hashlib.new(pack.hash, b"blob 0\0").digest())  # what `git add -N` puts in the index
            index = _completed_index(work, prefix, code, is_intact, mark["changed"], pack)
            pack.finish(git + "objects/pack/")
            work.put(work.stage([index]), git + name)
        elif name != MARK:
            work.put(work.stage(code.read(git + name)), git + name)
    work.put(work.stage([files.json_bytes({"refs": _refs(work.at(git))})]), git + MARK)


def _completed_index(
    work: Folder, prefix: str, code: Checkout, is_intact: Callable[[str], bool], changed: List[str], pack: "_Pack"
) -> bytes:
    """See gitformat-index(5), version 2.

    A file that the client's git takes for unchanged may be absent here, or have other bytes: data, LFS files, other
    line ends. git is told not to look at those, or at files too large to keep twice.
    """
    index = bytearray(b"".join(code.read(prefix + ".git/index")))
    paths = {os.path.normpath(os.path.join(code.nest, path)) if code.nest else path: path for path in code.entries}
    top, differing = os.path.normpath(os.path.join(code.nest, prefix)), set(changed)
    start, name_size = 12, hashlib.new(pack.hash).digest_size
    for _ in range(struct.unpack_from(">L", index, 8)[0]):
        flags = start + 40 + name_size
        end = index.index(0, flags + 2)
        name = os.fsdecode(bytes(index[flags + 2 : end]))
        path = paths.get(name if top == "." else top + "/" + name)
        data = _content(code, path, struct.unpack_from(">L", index, start + 24)[0]) if path else None
        if path and data is not None and pack.add(data, bytes(index[start + 40 : flags])):
            status = work.status(path) if is_intact(path) else None
            if status:  # the repository's core.checkStat has git compare only these two
                struct.pack_into(">L", index, start + 8, int(status.st_mtime) % 2**32)
                struct.pack_into(">L", index, start + 36, status.st_size)
        elif name not in differing:
            index[flags] |= ASSUME_UNCHANGED
        start += (end - start + 8) // 8 * 8
    return bytes(index[:start]) + hashlib.new(pack.hash, index[:start]).digest()


def _content(code: Checkout, path: str, mode: int) -> Optional[bytes]:
    entry = code.entries[path]
    if MODES[entry.kind] != mode or entry.size > LARGEST_OBJECT:
        return None
    return code.read_unchecked(path) if entry.kind in FILES else os.fsencode(entry.content)


class _Pack:
    """Any number of objects in two files. See gitformat-pack(5)."""

    def __init__(self, work: Folder, hash_name: str) -> None:
        self.hash, self._work = hash_name, work
        self._file = work.create(0o666, "small.pack")
        self._pending = bytearray(12)
        self._length = 12
        self._objects: Dict[bytes, Tuple[int, int]] = {}  # each one's CRC and offset

    def add(self, data: bytes, name: bytes) -> bool:
        """False if that is not the object's content, or there is no more room."""
        if self._length > ALL_OBJECTS or hashlib.new(self.hash, b"blob %d\0%b" % (len(data), data)).digest() != name:
            return False
        if name not in self._objects:
            header, rest = bytearray([0x30 | len(data) & 15]), len(data) >> 4
            while rest:
                header[-1] |= 0x80
                header.append(rest & 0x7F)
                rest >>= 7
            stored = bytes(header) + zlib.compress(data, 0)  # the job waits for this, and it goes when the job ends
            self._pending += stored
            if len(self._pending) > CHUNK:
                self._flush()
            self._objects[name] = zlib.crc32(stored), self._length
            self._length += len(stored)
        return True

    def _flush(self) -> None:
        self._file.append(bytes(self._pending))
        self._pending.clear()

    def finish(self, folder: str) -> None:
        self._flush()
        names = sorted(self._objects)
        os.pwrite(self._file.fileno(), struct.pack(">4sLL", b"PACK", 2, len(names)), 0)
        checksum = hashlib.new(self.hash)
        for data in file_chunks(self._file.location, self._length):
            checksum.update(data)
        self._file.append(checksum.digest())
        self._file.close()
        path = folder + "pack-" + checksum.hexdigest()
        self._work.put(self._file.location, path + ".pack")
        firsts = bytes(name[0] for name in names)
        counts = list(itertools.accumulate(firsts.count(byte) for byte in range(256)))
        table = [struct.pack(">4s257L", b"\xfftOc", 2, *counts), *names]
        table += [struct.pack(">L", self._objects[name][column]) for column in (0, 1) for name in names]
        whole = b"".join([*table, checksum.digest()])
        self._work.put(self._work.stage([whole, hashlib.new(self.hash, whole).digest()]), path + ".idx")
