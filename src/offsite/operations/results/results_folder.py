"""A local folder that files are pulled into. What offsite did not put there, it never replaces."""

import contextlib
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as quoted
from pathlib import Path
from typing import IO, NamedTuple

from offsite.config.folders import user_folder
from offsite.operations.runs.pulled import RECORD_FOLDER, TRIALS, recorded_id, recorded_status
from offsite.shared.schema import RunStatus
from offsite.shared.tree.disk import InTheWay
from offsite.shared.tree.entries import FILE, FILES, LINK, Entry, Listing, hash_text, holds, scan, stays_inside
from offsite.shared.tree.packets import Packet
from offsite.shared.tree.receiver import Outcome, Receiver
from offsite.shared.tree.source import LEADS_OUT

_NOT_ON_WINDOWS = (
    r'[<>:"\\|?*\x01-\x1f]|[. ](?=/|$)'
    r"|(?<![^/])(?=(?:CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(?:COM|LPT)[\d¹²³]) *(?:[./]|$))."
)


def windows_name(path: str) -> str:
    return re.sub(_NOT_ON_WINDOWS, lambda match: f"%{ord(match.group()):02X}", path, flags=re.IGNORECASE)


def local_name(path: str) -> str:
    if sys.platform == "darwin":  # its disks take only names that are valid UTF-8
        return re.sub("[\udc80-\udcff]", lambda match: f"%{ord(match.group()) & 0xFF:02X}", path)
    return windows_name(path) if sys.platform == "win32" else path


class LedgerLine(NamedTuple):
    """One line of the ledger: which version of whose file was put where."""

    where: str  # empty if under its own path
    origin: str
    size: int
    their_mtime: int
    our_mtime: int
    content: str


def _ledger_file(folder: Path) -> Path:
    return user_folder("state") / "pulls" / hash_text(os.path.realpath(folder), 24)


def _line(path: str, where: str, origin: str, size: int, their_mtime: int, our_mtime: int, content: str) -> str:
    """A JSON array, in a quarter of the time that `json.dumps` takes."""
    return f"[{quoted(path)},{quoted(where)},{quoted(origin)},{size},{their_mtime},{our_mtime},{quoted(content)}]\n"


def _lines(ledger: Path) -> Iterator[tuple[str, LedgerLine]]:
    with contextlib.suppress(OSError), open(ledger, encoding="ascii", errors="replace") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # a line cut short
                path, where, origin, *rest = json.loads(line)
                yield path, LedgerLine(where, sys.intern(origin), *rest)


def _is_anothers(folder: Path, origin: str, created: float | None) -> bool:
    if first := next(_lines(_ledger_file(folder)), None):
        return first[1].origin != origin
    if recorded := recorded_id(folder / RECORD_FOLDER):
        return recorded != origin
    if created and os.path.isfile(folder / RECORD_FOLDER / TRIALS):
        return True  # a sweep's
    # The ledger is lost when a project is renamed or copied. Pulled files keep the times of the host's clock.
    times = sorted(entry.mtime for _, entry in _results_in(folder) if entry.kind in FILES) if created else []
    return bool(created and times and times[(len(times) - 1) // 2] < int(created) * 10**9)


def _results_in(folder: Path) -> Listing:
    return scan(str(folder), {}, leave_out=lambda path, *_: path.rpartition("/")[2] == RECORD_FOLDER)


def holds_results(folder: Path) -> bool:
    """Whether it has more than records."""
    return folder.is_dir() and any(_results_in(folder))


def spare_name(folder: Path) -> Path:
    names = (folder.with_name(f"{folder.name}.{number}") for number in range(1, 10**6))
    return next(name for name in names if not os.path.lexists(name))


def set_aside_another(folder: Path, origin: str, created: float | None) -> Path | None:
    """Renames a folder that holds the results of an earlier run of the same name. `created` is this run's time."""
    if not _is_anothers(folder, origin, created):
        return None
    return _set_aside(folder)


def set_aside_earlier_trials(sweep: Path, first: RunStatus) -> list[Path]:
    """Renames the folders of an earlier sweep's trials, which are older than `first`, this sweep's first trial."""
    own = first["name"].partition("/")[2]
    if not sweep.is_dir() or recorded_id(sweep / own / RECORD_FOLDER) == first["id"]:
        return []
    trials = {each: recorded_status(each / RECORD_FOLDER) for each in sorted(sweep.iterdir()) if each.name.isdigit()}
    earlier = [
        folder
        for folder, status in trials.items()
        if status
        and status.get("_launch") != first["_launch"]
        and (status.get("created_at") or 0) < (first["created_at"] or 0)
    ]
    return list(filter(None, map(_set_aside, earlier)))


def _set_aside(folder: Path) -> Path | None:
    aside = spare_name(folder) if folder.is_dir() else None
    ledger = _ledger_file(folder)
    if aside:
        folder.rename(aside)
    ledger.unlink(missing_ok=True)
    return aside


class PullReceiver(Receiver):
    """The ledger of what was written is a cache: without it, files are compared by content and none is replaced.

    `origin` says whose files these are. `beside` gets each path whose name was taken, and where it went instead.
    """

    def __init__(
        self, folder: Path, origin: str, durable: bool = True, ledger: Path | None = None, whole_folders: bool = False
    ) -> None:
        # On other systems a file's `local_name` may differ from its path.
        super().__init__(str(folder), durable, whole_folders=whole_folders and sys.platform == "linux")
        self.beside: dict[str, str] = {}
        self.skipped_links: dict[str, str] = {}
        self._origin = origin
        self._ledger_file = ledger or _ledger_file(folder)
        self._ledger: dict[str, LedgerLine] = {}
        self._ledger_lines = 0
        self._journal: IO[str] | None = None
        self._keeps_times = False
        self._is_new = not folder.is_dir()  # what the ledger says of a deleted folder is void
        for path, written in () if self._is_new else _lines(self._ledger_file):
            self._ledger[path] = written
            self._ledger_lines += 1

    def where(self, path: str) -> str:
        written = self._ledger.get(path)
        return (written and written.where) or local_name(path)

    def receive(self, packets: Iterable[Packet]) -> Outcome:
        with contextlib.suppress(OSError):
            self._open_journal()
        try:
            return super().receive(packets)
        finally:
            with contextlib.suppress(OSError):
                if self._journal:
                    self._journal.close()

    def _open_journal(self) -> None:
        self._ledger_file.parent.mkdir(parents=True, exist_ok=True)
        # Always appended to, since another pull may be writing to it too.
        self._journal = open(self._ledger_file, "a", encoding="ascii")  # noqa: SIM115
        if self._is_new or self._ledger_lines > 2 * len(self._ledger) + 100:
            self._journal.truncate(0)
            self._journal.writelines(_line(path, *written) for path, written in self._ledger.items())

    def _is_ours(self, path: str) -> LedgerLine | None:
        """The ledger's line, if the file is still as we wrote it for this origin."""
        written = self._ledger.get(path)
        status = written and written.origin == self._origin and self.folder.status(self.where(path))
        if not written or not status:
            return None
        kind = LINK if stat.S_ISLNK(status.st_mode) else FILE
        if kind == FILE and (status.st_size, status.st_mtime_ns) == (written.size, written.our_mtime):
            return written
        as_written = Entry(kind, written.size, content=written.content)
        return written if holds(self.folder.at(self.where(path)), as_written) else None

    def is_current(self, path: str, entry: Entry) -> bool:
        written = self._is_ours(path)
        return bool(written and (written.size, written.their_mtime) == (entry.size, entry.mtime))

    def older(self, path: str) -> tuple[str, int] | None:
        return super().older(self.where(path))

    def place(self, path: str, entry: Entry, staged: str) -> str:
        where = self._free_name(path, entry)
        self.folder.put(staged, where)
        self._record_file(path, where, entry)
        return where

    def note_new_files(self, files: list[tuple[str, Entry]]) -> None:
        for path, entry in files:
            self._record_file(path, path, entry)

    def _record_file(self, path: str, where: str, entry: Entry) -> None:
        our_mtime = entry.mtime if self._keeps_times else os.lstat(self.folder.at(where)).st_mtime_ns
        # One time kept to the nanosecond speaks for the disk. A wrong guess only costs a comparison by content.
        self._keeps_times |= our_mtime == entry.mtime and our_mtime % 100 != 0
        self._record(path, where, entry, our_mtime)

    def place_link_or_folder(self, path: str, entry: Entry) -> None:
        if entry.kind != LINK:
            self.folder.make(local_name(path))
        elif not stays_inside(path, entry.content):
            self.skipped_links[path] = LEADS_OUT + entry.content
        else:
            target = "/".join(step if step in (".", "..") else local_name(step) for step in entry.content.split("/"))
            entry = entry._replace(content=target)
            try:
                where = self._free_name(path, entry)
                self.folder.link(target, where)
            except (OSError, ValueError) as error:  # Windows, as a rule
                self.skipped_links[path] = f"a link to {target} cannot be made here: {error}"
            else:
                self._record(path, where, entry, 0)

    def date_folder(self, path: str, mtime: int) -> None:
        super().date_folder(local_name(path), mtime)

    def _free_name(self, path: str, entry: Entry) -> str:
        """Its own name, unless something else is there: an edit, another run's file, or a name in other case."""
        own = local_name(path)
        if not self.folder.status(own):
            return own
        stem, suffix = os.path.splitext(own)
        for number in range(100):
            where = own if not number else f"{stem}.remote{number if number > 1 else ''}{suffix}"
            free = not self.folder.status(where) or (where == self.where(path) and self._is_ours(path))
            if free or holds(self.folder.at(where), entry):
                if number:
                    self.beside[path] = where
                return where
        raise InTheWay(own)

    def _record(self, path: str, where: str, entry: Entry, our_mtime: int) -> None:
        written = ("" if where == path else where, self._origin, entry.size, entry.mtime, our_mtime, entry.content)
        # 100,000 new files need not be kept in memory, unless they get another name.
        if where != path or path in self._ledger:
            self._ledger[path] = LedgerLine(*written)
        if self._journal:
            try:
                self._journal.write(_line(path, *written))
                if entry.kind in FILES and (entry.size > 2**16 or path in self._ledger):
                    self._journal.flush()
            except OSError:
                pass
