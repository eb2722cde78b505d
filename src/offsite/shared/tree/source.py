"""The sending half."""

import base64
import hashlib
import os
import stat
import time
from typing import IO, Callable, Dict, Generator, Iterable, Iterator, List, Optional, Tuple, Union

from offsite.shared.errors import UsageError
from offsite.shared.file_names import listed_name, system_name

from . import delta
from .entries import CHUNK, FILE, FOLDER, PROGRAM, Listing, Tree, chunks, entry_of, hash_chunks, hashed, refusal, scan
from .packets import Packet, SmallFile, Want

SMALL = 2**18
CHANGED, GONE = "it was being written", "it is no longer there"
# These begin the problems of a listing that no repeat can cure.
LEADS_OUT, VANISHED = "it leads outside the folder, to ", "it is gone or empty, and no archive has its results: "
MOST_HELD_OPEN = 64
FILES_PER_PACKET = 500
# These change all the time, and their beginning is of use.
LOGS = (".log", ".out", ".err", ".txt", ".csv", ".tsv", ".jsonl")
# A pipe that has taken a file's place must not block us.
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)

_Opened = Tuple[Want, int, Union[os.stat_result, str]]  # a file's descriptor and status, or why it has none


class Source:
    """`problems` has what could not be listed. A file must be unchanged for `quiet` seconds before it is read.

    `entries` and `problems` are whole once the listing has been read.
    """

    def __init__(self, entries: Tree, locate: Callable[[str], str], problems: Optional[Dict[str, str]] = None) -> None:
        self.entries = entries
        self.locate = locate
        self.problems = problems or {}
        self.quiet = 0.0

    def listing(self) -> Listing:
        return self.entries.items()

    def read(self, wants: List[Want]) -> Iterator[Packet]:
        rows: List[SmallFile] = []
        parts: List[bytes] = []
        held = 0
        for want, descriptor, before in self._opened(wants):
            if isinstance(before, str):
                yield {"drop": want.path, "why": before}, b""
                continue
            size = before.st_size
            entry = (want.path, PROGRAM if before.st_mode & 0o100 else FILE, size, before.st_mtime_ns)
            try:
                if size > SMALL:
                    with open(descriptor, "rb", buffering=0, closefd=False) as file:
                        digest = yield from large_file(file, want, size)
                    data = b""
                else:
                    data = os.read(descriptor, size)
                    digest = hashlib.sha256(data).hexdigest() if len(data) == size else ""
                why = "" if digest and _unchanged(before, os.fstat(descriptor)) else CHANGED
            except OSError as error:
                why = error.strerror or str(error)
            finally:
                os.close(descriptor)
            if why:
                yield {"drop": want.path, "why": why}, b""
            elif size > SMALL:
                yield {"close": (*entry, digest)}, b""
            else:
                data = b"" if digest == want.have else data
                rows.append((*entry, digest, len(data)))
                parts.append(data)
                held += len(data)
                if held >= CHUNK or len(rows) == FILES_PER_PACKET:
                    yield {"files": rows}, b"".join(parts)
                    rows, parts, held = [], [], 0
        if rows:
            yield {"files": rows}, b"".join(parts)

    def _opened(self, wants: Iterable[Want]) -> Iterator[_Opened]:
        """Fresh files share one wait."""
        fresh: List[Tuple[Want, int, os.stat_result]] = []
        for want in wants:
            if want.path not in self.entries:
                raise refusal(want.path)
            try:
                descriptor = os.open(self.locate(want.path), _READ)
            except OSError as error:
                yield want, -1, GONE if isinstance(error, FileNotFoundError) else error.strerror or str(error)
                continue
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                os.close(descriptor)
                yield want, -1, "it is no longer a file"
            elif self._wait_for(want.path, status):
                fresh.append((want, descriptor, status))
                if len(fresh) == MOST_HELD_OPEN:
                    yield from self._after_waiting(fresh)
            else:
                yield want, descriptor, status
        yield from self._after_waiting(fresh)

    def _wait_for(self, path: str, status: os.stat_result) -> float:
        is_log = self.quiet and (path.endswith(LOGS) or ".tfevents." in path)
        # A second write within one tick of the disk's clock would leave the file's time as it is.
        needed = max(0 if is_log else self.quiet, 0.02 if status.st_mtime_ns % 10**9 else 1.0)
        age = time.time() - status.st_mtime
        return min(needed - age, needed) if -needed < age < needed else 0

    def _after_waiting(self, fresh: List[Tuple[Want, int, os.stat_result]]) -> Iterator[_Opened]:
        time.sleep(max((self._wait_for(want.path, status) for want, _, status in fresh), default=0))
        while fresh:
            want, descriptor, status = fresh.pop(0)
            if _unchanged(status, os.fstat(descriptor)):
                yield want, descriptor, status
            else:
                os.close(descriptor)
                yield want, -1, CHANGED


class Walk(Source):
    """A folder that is scanned only as its listing is read, so that the receiver can compare meanwhile."""

    def __init__(self, location: str, follow: bool) -> None:
        top = os.path.join(location, "")
        super().__init__({}, lambda path: top + system_name(path))
        self._location, self._follow = location, follow

    def listing(self) -> Listing:
        for path, entry in scan(self._location, self.problems, follow=self._follow):
            self.entries[path] = entry
            yield path, entry


def _unchanged(before: os.stat_result, after: os.stat_result) -> bool:
    # Renaming a new checkpoint over an open one changes its ctime and links, but not what we read.
    same_inode_time = before.st_ctime_ns == after.st_ctime_ns or before.st_nlink != after.st_nlink
    return same_inode_time and (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns)


def large_file(file: IO[bytes], want: Want, size: int) -> Generator[Packet, None, str]:
    """Returns the checksum, or "" if the file has shrunk."""
    digest = hash_chunks(chunks(file, min(want.kept, size)))
    if digest.hexdigest() != want.kept_hash:
        digest = hashlib.sha256()
        file.seek(0)
    keep = file.tell()
    yield {"open": want.path, "size": size, "keep": keep}, b""
    parts = hashed(chunks(file, size - keep), digest)
    if want.signature:
        for offset, length, data in delta.joined(delta.compare(parts, want.block, base64.b64decode(want.signature))):
            yield ({"data": length} if offset is None else {"copy": length, "offset": offset}), data
    else:
        for data in parts:
            yield {"data": len(data)}, data
    return digest.hexdigest() if file.tell() == size else ""


def source_of(location: str, name: str = "", follow: bool = False) -> Source:
    """What is in a folder, or one file under `name`, by default its own."""
    try:
        entry = entry_of(location, os.stat(location))
    except (FileNotFoundError, NotADirectoryError):
        entry = None
    if entry is None:
        raise UsageError(f"There is no file or folder {location}.", "", "Check the path.", "no_such_path")
    if entry.kind != FOLDER:
        return Source({listed_name(name or os.path.basename(location)): entry}, lambda _: location)
    walk = Walk(location, follow)
    return Source(dict(walk.listing()), walk.locate, walk.problems)
