"""The receiving half. It trusts nothing that it is sent, and deletes nothing."""

import base64
import contextlib
import errno
import hashlib
import os
import stat
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple

from offsite.shared.errors import OffsiteError
from offsite.shared.file_names import system_name

from . import delta, entries
from .disk import Folder, set_time, try_unlink, write_file
from .entries import FILES, FOLDER, LINK, PROGRAM, Entry, Listing, Tree, chunks, hash_file, holds, parents, refusal
from .packets import Packet, PacketHeader, SmallFile, Want
from .source import SMALL, Source

SIGNATURE_BUDGET = 16 * 2**20
MOST_LISTED = 5
MOST_DRAFTED = 5000  # files that a killed receiver may have to be sent again
_BAD_NAME = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
# Any other error, such as a full disk, would only repeat itself with the next file.
_ONE_FILES_FAULT = (errno.EEXIST, errno.EACCES, errno.EPERM, errno.ENOTSUP, errno.ENOTDIR)


class Outcome(NamedTuple):
    """`problems` has each path that did not arrive, and why."""

    files: int
    bytes: int
    problems: Dict[str, str]


class Receiver:
    """Makes a folder hold a tree. A file of the same size and time is taken to be the same.

    With `whole_folders`, a new folder comes into place with its small files, and `place` is not called for those.
    """

    def __init__(
        self, folder: str, durable: bool = True, checks_space: bool = True, whole_folders: bool = False
    ) -> None:
        self.folder = Folder(folder)
        self.problems: Dict[str, str] = {}
        self._durable, self._checks_space, self._whole_folders = durable, checks_space, whole_folders
        self._awaited: Set[str] = set()
        self._links_and_folders: Tree = {}
        self.placed: List[str] = []
        self._bytes = 0
        self._folder_times: Dict[str, int] = {}
        self._last_folder = ""  # of the small files
        self._new_folder = ""  # where they wait, if that folder is new
        self._drafted: List[Tuple[str, Entry]] = []

    def plan(self, listing: Listing) -> List[Want]:
        """The files to send. Changes nothing."""
        wants = []
        growth, largest_replaced, budget = 0, 0, SIGNATURE_BUDGET
        times = self._folder_times
        for path, entry in listing:
            above = path if entry.kind == FOLDER else path.rpartition("/")[0]
            if entry.mtime > times.get(above, 0) and entry.kind != LINK:
                times[above] = entry.mtime
            if self.is_current(path, entry):
                continue
            if entry.kind not in FILES:
                self._links_and_folders[path] = entry
                continue
            older = self.older(path)
            try:
                want = self._want(path, entry, older, budget > 0) if older or entry.size > SMALL else Want(path)
            except OSError:
                want = Want(path)
            wants.append(want)
            budget -= len(want.signature)
            replaced = min(older[1], entry.size) if older else 0
            growth, largest_replaced = growth + entry.size - want.kept - replaced, max(largest_replaced, replaced)
        if self._checks_space:
            self.folder.check_space(growth + largest_replaced)
        self._awaited = {want.path for want in wants}
        return wants

    def receive(self, packets: Iterable[Packet]) -> Outcome:
        large: List[str] = []
        os.makedirs(self.folder.location, exist_ok=True)
        try:
            stream = iter(packets)
            for item, blob in stream:
                if "files" in item:
                    self._receive_small(item["files"], blob)
                elif "open" in item:
                    self._place_draft()
                    large.append(item["open"])
                    self._receive_large(item, stream)
                else:
                    self._dropped(item)
            self._place_draft()
            for path, entry in self._links_and_folders.items():
                try:
                    self.place_link_or_folder(path, entry)
                except OSError as error:
                    self._note(path, error)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise refusal(error) from error
        finally:
            with contextlib.suppress(OSError):  # what has arrived before a break is kept
                self._place_draft()
            self.folder.tidy([path for path in large if isinstance(path, str) and path not in self._awaited])
        self._date_folders()
        if self._durable:
            self.folder.flush(self.placed)
        self.problems.update(dict.fromkeys(self._awaited, "it was not sent"))
        return Outcome(len(self.placed), self._bytes, self.problems)

    # What a kind of receiver may decide otherwise.

    def is_current(self, path: str, entry: Entry) -> bool:
        return matches(self.folder, path, entry)

    def older(self, path: str) -> Optional[Tuple[str, int]]:
        """Where an older version lies, and its size."""
        return self.folder.regular_file(path)

    def mode(self, path: str, entry: Entry) -> int:
        return entries.mode_of(entry)

    def place(self, path: str, entry: Entry, staged: str) -> str:
        """Renames a verified file into place. Returns the path that it got, or "" to refuse it."""
        self.folder.put(staged, path)
        return path

    def note_new_files(self, files: List[Tuple[str, Entry]]) -> None:
        """They have come into place with their folder."""

    def place_link_or_folder(self, path: str, entry: Entry) -> None:
        if entry.kind == LINK:
            self.folder.link(entry.content, path)
        else:
            self.folder.make(path)

    def date_folder(self, path: str, mtime: int) -> None:
        self.folder.date(path, mtime)

    def _date_folders(self) -> None:
        """Each gets the time of the newest file below it, so that the newest checkpoint is not the last one copied."""
        times: Dict[str, int] = {}
        for path, mtime in self._folder_times.items():
            for folder in (*parents(path), path) if path else ():
                times[folder] = max(mtime, times.get(folder, 0))
        for path, mtime in times.items():
            self.date_folder(path, mtime)

    def _want(self, path: str, entry: Entry, older: Optional[Tuple[str, int]], sign: bool) -> Want:
        if entry.size <= SMALL:
            return Want(path, hash_file(*older) if older and older[1] == entry.size else "")
        want = Want(path)
        partial = self.folder.partial(path)
        if partial:
            kept = min(os.path.getsize(partial), entry.size)
            want = want._replace(kept=kept, kept_hash=hash_file(partial, kept))
        if older and sign and older[1] // delta.LARGEST_BLOCK * delta.RECORD < SIGNATURE_BUDGET:
            block = delta.block_size(older[1])
            with open(older[0], "rb") as file:
                want = want._replace(block=block, signature=base64.b64encode(delta.signature(file, block)).decode())
        return want

    def _expect(self, path: str) -> None:
        if path not in self._awaited:
            raise refusal(path)

    def _dropped(self, item: PacketHeader) -> None:
        self._expect(item["drop"])
        self._awaited.remove(item["drop"])
        self.problems[item["drop"]] = str(item["why"])[:200]

    def _receive_small(self, rows: List[SmallFile], blob: bytes) -> None:
        end = 0
        for path, kind, size, mtime, digest, length in rows:
            self._expect(path)  # so it is one of the plan's, and needs no other check
            entry = entries.checked_entry(kind, size, mtime, digest)
            start, end = end, end + length
            data = blob[start:end]
            if len(data) == size and self._add_to_draft(path, entry, data):
                continue
            older = self.older(path) if size and not data else None
            if older:
                with open(older[0], "rb") as file:
                    data = file.read(SMALL)
            staged = self.folder.stage((data,), self.mode(path, entry), mtime)
            self._finish(path, entry, staged, hashlib.sha256(data).hexdigest())

    def _add_to_draft(self, path: str, entry: Entry, data: bytes) -> bool:
        """False if the file is to be placed by itself, which also finds out what is wrong with it."""
        folder, _, name = path.rpartition("/")
        if folder != self._last_folder or len(self._drafted) == MOST_DRAFTED:
            self._place_draft()
            self._last_folder = folder
            if folder and self._whole_folders and not self.folder.status(folder):
                self._new_folder = self.folder.stage_folder()
        if not self._new_folder or entry.kind not in FILES or hashlib.sha256(data).hexdigest() != entry.content:
            return False
        try:
            write_file(self._new_folder + system_name(name), (data,), self.mode(path, entry), entry.mtime)
        except OSError:
            self._place_draft()
            return False
        self._awaited.remove(path)
        self._drafted.append((path, entry))
        return True

    def _place_draft(self) -> None:
        draft, files, self._new_folder, self._drafted = self._new_folder, self._drafted, "", []
        if files and self.folder.put_folder(draft, self._last_folder):
            self.note_new_files(files)
            self.placed += [path for path, _ in files]
            self._bytes += sum(entry.size for _, entry in files)
            return
        for path, entry in files:
            self._awaited.add(path)
            self._finish(path, entry, draft + system_name(path.rpartition("/")[2]), entry.content)

    def _receive_large(self, opening: PacketHeader, stream: Iterator[Packet]) -> None:
        path, length = opening["open"], opening["keep"]
        self._expect(path)
        older = self.older(path)
        with contextlib.ExitStack() as stack:
            staged = stack.enter_context(self.folder.resume(path, length))
            digest = entries.hash_chunks(entries.file_chunks(staged.location, length))
            basis, flushed = None, length
            for item, blob in stream:
                parts: Iterable[bytes] = [blob]
                if "copy" in item and older:
                    basis = basis or stack.enter_context(open(older[0], "rb"))
                    basis.seek(item["offset"])
                    parts = chunks(basis, item["copy"])
                elif "drop" in item and item["drop"] == path:
                    staged.discard()
                    return self._dropped(item)
                elif "close" in item:
                    break
                for data in parts:
                    length += len(data)
                    if length > opening["size"]:
                        staged.discard()
                        raise refusal(f"more of {path} than its size")
                    digest.update(data)
                    staged.append(data)
                if self._durable and length - flushed >= 2**23:
                    staged.start_writeback()
                    flushed = length
            else:
                return None
            if self._durable:
                os.fsync(staged.fileno())  # before it replaces a good older version
        entry = entries.checked(item["close"])[1]
        with contextlib.suppress(OSError):
            allowed = os.stat(staged.location).st_mode & 0o666
            os.chmod(staged.location, self.mode(path, entry) & (allowed | (allowed & 0o444) >> 2))
        set_time(staged.location, entry.mtime)
        return self._finish(path, entry, staged.location, digest.hexdigest())

    def _finish(self, path: str, entry: Entry, staged: str, digest: str) -> None:
        self._awaited.remove(path)
        placed = ""
        if digest != entry.content or entry.kind not in FILES:
            # Another writer of the same file may have finished first, and taken away what this copy built on.
            if entry.kind not in FILES or not (self.folder.status(path) and holds(self.folder.at(path), entry)):
                self.problems[path] = "its checksum differs"
        else:
            try:
                placed = self.place(path, entry, staged)
            except OSError as error:
                self._note(path, error)
        if placed:
            self.placed.append(placed)
            self._bytes += entry.size
        else:
            try_unlink(staged)

    def _note(self, path: str, error: OSError) -> None:
        # Windows shares answer "no such file" to a name that they cannot hold.
        is_bad_name = error.errno in _BAD_NAME or (error.errno == errno.ENOENT and os.path.isdir(self.folder.location))
        if not is_bad_name and error.errno not in _ONE_FILES_FAULT:
            raise error
        why = error.strerror or str(error)
        self.problems[path] = (
            f"it cannot be written under that name in {self.folder.location} ({why})" if is_bad_name else why
        )


def matches(folder: Folder, path: str, entry: Entry) -> bool:
    status = folder.status(path)
    if status is None:
        return False
    if entry.kind == FOLDER:
        return stat.S_ISDIR(status.st_mode)
    if entry.kind == LINK:
        return stat.S_ISLNK(status.st_mode) and os.readlink(folder.at(path)) == system_name(entry.content)
    if not stat.S_ISREG(status.st_mode) or status.st_size != entry.size:
        return False
    if entry.kind == PROGRAM and entry.size <= SMALL and not status.st_mode & 0o100 and os.name != "nt":
        return False
    # Disks keep times to 1 ns, 100 ns, 1 us or 1 s.
    time = status.st_mtime_ns
    return time == entry.mtime or any(time == entry.mtime - entry.mtime % tick for tick in (100, 1000, 10**9))


def split_problems(problems: Dict[str, str], *beginnings: str) -> Tuple[Dict[str, str], Dict[str, str]]:
    """Those whose reason has one of these beginnings, and the others."""
    chosen = {path: why for path, why in problems.items() if why.startswith(beginnings)}
    return chosen, {path: why for path, why in problems.items() if path not in chosen}


def listed(problems: Dict[str, str]) -> str:
    lines = [f"{path}: {problems[path]}" for path in sorted(problems)[:MOST_LISTED]]
    if len(problems) > MOST_LISTED:
        lines.append(f"and {len(problems) - MOST_LISTED} more")
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def require_all(problems: Dict[str, str], what: str) -> None:
    if problems:
        hint = "The rest has arrived. Repeat the command to finish."
        raise OffsiteError(f"Not all of {what} could be copied.", listed(problems), hint, "incomplete")


def copy(source: Source, receiver: Receiver) -> Outcome:
    """Both halves on one machine."""
    outcome = receiver.receive(source.read(receiver.plan(source.listing())))
    outcome.problems.update(source.problems)
    return outcome
