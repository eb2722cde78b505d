"""Writing below one folder: never through a link, whole files only, and safe beside another writer."""

import contextlib
import errno
import io
import os
import stat
import sys
import time
from typing import IO, Dict, Iterable, List, Optional, Tuple, Union

from offsite.shared.errors import OffsiteError
from offsite.shared.file_names import system_name
from offsite.shared.files import (
    free_bytes,
    list_folder,
    remove,
    remove_tree,
    sync_disk,
    sync_folder,
    unique_word,
    write_all,
)

from .entries import STAGING, Entry, entry_of, file_chunks, hash_text, status_of

STALLED_AFTER = 10
ABANDONED_AFTER = 600
FORGOTTEN_AFTER = 7 * 86400
_TIMES_BY_DESCRIPTOR = os.utime in os.supports_fd
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
_CREATE_NEW = _CREATE | os.O_EXCL


class InTheWay(OSError):
    def __init__(self, path: str) -> None:
        super().__init__(errno.EEXIST, f"{path} is in the way")
        self.path = path


class Folder:
    """Files are written in a staging folder and renamed into place. An interrupted large one waits there.

    Each writer's files there end in its token, and it holds a lock on `writer.TOKEN` until it calls `tidy`.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self._top = os.path.join(location, "")
        self._staging = os.path.join(self._top + STAGING, "")
        self._token = unique_word()
        self._small = self._staging + "small." + self._token
        self._real: Dict[str, bool] = {"": True}
        self._partials: Optional[List[str]] = None
        self._lock: Optional[IO[bytes]] = None

    def at(self, path: str) -> str:
        return self._top + system_name(path)

    def status(self, path: str) -> Optional[os.stat_result]:
        return status_of(self.at(path)) if self._is_real(path.rpartition("/")[0]) else None

    def entry(self, path: str) -> Optional[Entry]:
        status = self.status(path)
        return status and entry_of(self.at(path), status)

    def regular_file(self, path: str) -> Optional[Tuple[str, int]]:
        """Its location and size."""
        status = self.status(path)
        return (self.at(path), status.st_size) if status and stat.S_ISREG(status.st_mode) else None

    def _is_real(self, path: str) -> bool:
        if path not in self._real:
            status = self.status(path)
            # A Windows junction passes for a folder, but has the tag of a mount point.
            junction = getattr(status, "st_reparse_tag", 0) == 0xA0000003
            self._real[path] = bool(status and stat.S_ISDIR(status.st_mode) and not junction)
        return self._real[path]

    def make(self, path: str) -> None:
        if self._real.get(path):
            return
        self.make(path.rpartition("/")[0])
        try:
            os.mkdir(self.at(path))
        except FileExistsError:
            self._real.pop(path, None)
            if not self._is_real(path):
                raise InTheWay(path) from None
        self._real[path] = True

    def date(self, path: str, mtime: int) -> None:
        """Gives a folder a time, if it is there."""
        if self._is_real(path):
            set_time(self.at(path), mtime)

    def forget(self) -> None:
        """For after folders were moved or removed."""
        self._real = {"": True}

    def create(self, mode: int, name: str = "small") -> "Staged":
        self._take_lock()
        return Staged(self._staging + name + "." + self._token, _CREATE, mode)

    def stage(self, parts: Iterable[bytes], mode: int = 0o666, mtime: Optional[int] = None) -> str:
        """A file, ready for `put`. It runs 100,000 times in a row, so it makes no `Staged`."""
        self._take_lock()
        write_file(self._small, parts, mode, mtime, _CREATE)
        return self._small

    def stage_folder(self) -> str:
        """An empty folder, with a slash at its end. Filling it and renaming it takes half the time of `put`s."""
        self._take_lock()
        location = f"{self._staging}small.{unique_word()}.{self._token}"
        os.mkdir(location)
        return location + "/"

    def put_folder(self, staged: str, path: str) -> bool:
        """False if something is there, or the disk refuses."""
        try:
            self.make(path.rpartition("/")[0])
            if os.path.lexists(self.at(path)):
                return False
            os.rename(staged[:-1], self.at(path))
        except OSError:
            return False
        self.forget()
        return True

    def _take_lock(self) -> None:
        while not self._lock:
            os.makedirs(self.location, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._staging)
            if os.path.islink(self._staging[:-1]):
                raise InTheWay(STAGING)
            location = self._staging + "writer." + self._token
            with contextlib.suppress(FileNotFoundError):  # another writer has just tidied the folder away
                lock = open(location, "wb")  # noqa: SIM115
                if _try_lock(lock.fileno()) is not False and os.path.exists(location):
                    self._lock = lock
                else:
                    lock.close()

    def _is_abandoned(self, staged: str) -> bool:
        """Whether the writer of a staged file is gone. If so, its lock's file goes too."""
        lock = self._staging + "writer." + staged.rpartition(".")[2]
        try:
            with open(lock, "r+b") as file:
                free = _try_lock(file.fileno())
                if not (_age(staged) > ABANDONED_AFTER if free is None else free):
                    return False
                if sys.platform != "win32":
                    os.unlink(lock)
            os.unlink(lock)  # which Windows refuses while its writer has it open
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def put(self, staged: str, path: str) -> None:
        self.make(path.rpartition("/")[0])
        try:
            os.replace(staged, self.at(path))
        except IsADirectoryError:
            raise InTheWay("the folder " + path) from None
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            import shutil

            beside = f"{self.at(path)}.{self._token}"
            shutil.copy2(staged, beside, follow_symlinks=False)
            os.replace(beside, self.at(path))
            os.unlink(staged)

    def link(self, target: str, path: str) -> None:
        staged = self.create(0o600, "link." + unique_word())
        staged.discard()
        os.symlink(system_name(target), staged.location)
        self.put(staged.location, path)

    def partial(self, path: str) -> Optional[str]:
        """The longest interrupted copy of a file."""
        if self._partials is None:
            self._partials = list_folder(self._staging)
        return self._longest(path, self._partials)

    def _longest(self, path: str, names: List[str]) -> Optional[str]:
        key = _key(path)
        found = ((self._staging + name, status_of(self._staging + name)) for name in names if key in name)
        return max(((status.st_size, location) for location, status in found if status), default=(0, None))[1]

    def resume(self, path: str, keep: int) -> "Staged":
        """A staged file that begins with up to `keep` bytes of an interrupted copy."""
        # Since the plan, another writer may have taken that copy over, and so renamed it.
        earlier = self._longest(path, list_folder(self._staging)) if keep else None
        staged = self.create(0o666, _key(path))
        if earlier and self._is_abandoned(earlier):
            staged.close()
            with contextlib.suppress(OSError):
                os.replace(earlier, staged.location)
            staged = Staged(staged.location, _CREATE & ~os.O_TRUNC, 0o666)
            staged.truncate(keep)
            staged.seek(keep)
        elif earlier:  # its writer may be alive, if only behind a dead connection
            with contextlib.suppress(FileNotFoundError):
                for data in file_chunks(earlier, keep):
                    staged.append(data)
        return staged

    def tidy(self, finished: List[str]) -> None:
        """Ends this writer's work, and removes the staged files that are of no more use."""
        if self._lock:
            self._lock.close()
            self._lock = None
        keys = {_key(path) for path in finished}
        for name in list_folder(self._staging) if not os.path.islink(self._staging[:-1]) else ():
            location, key, token = self._staging + name, name.partition(".")[0], name.rpartition(".")[2]
            with contextlib.suppress(OSError):
                resumable = key not in ("writer", "small", "link", *keys) and _age(location) < FORGOTTEN_AFTER
                # An agent whose connection was cut can wait for hours before it learns of it.
                stalled = key in keys and name in (self._partials or ()) and _age(location) > STALLED_AFTER
                if not resumable and (token == self._token or stalled or self._is_abandoned(location)):
                    (remove_tree if stat.S_ISDIR(os.lstat(location).st_mode) else remove)(location)
                if stalled:
                    remove(self._staging + "writer." + token)
        with contextlib.suppress(OSError):
            os.rmdir(self._staging)

    def check_space(self, needed: int) -> None:
        existing = os.path.abspath(self.location)
        while not os.path.exists(existing) and existing != os.path.dirname(existing):
            existing = os.path.dirname(existing)
        free = free_bytes(existing)
        if free is not None and free < needed:
            evidence = f"{needed:,} bytes are needed, and {free:,} are free."
            hint = "Free some space or choose another folder, then repeat the command."
            raise OffsiteError(f"There is not enough room in {self.location}.", evidence, hint, "disk_full")

    def flush(self, paths: List[str]) -> None:
        """Makes files and their names outlast a power cut."""
        if len(paths) > 32 and sys.platform != "win32":
            sync_disk(self.location)
            return
        for path in paths:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                descriptor = os.open(self.at(path), os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        for folder in {os.path.dirname(self.at(path)) for path in paths}:
            sync_folder(folder)


class Staged(io.FileIO):
    def __init__(self, location: str, flags: int, mode: int) -> None:
        super().__init__(os.open(location, flags, mode), "w")
        self.location = location

    def append(self, data: bytes) -> None:
        """Unlike `write`, all of it."""
        write_all(self.fileno(), data)

    def start_writeback(self) -> None:
        """Keeps the disk busy meanwhile, so that the final flush is short."""
        if sys.platform == "linux":
            os.posix_fadvise(self.fileno(), max(0, self.tell() - 2**24), 0, os.POSIX_FADV_DONTNEED)

    def discard(self) -> None:
        self.close()
        try_unlink(self.location)


def write_file(
    location: str, parts: Iterable[bytes], mode: int, mtime: Optional[int], flags: int = _CREATE_NEW
) -> None:
    """Or leaves none."""
    descriptor = os.open(location, flags, mode)
    try:
        try:
            for data in parts:
                write_all(descriptor, data)
            if mtime is not None and _TIMES_BY_DESCRIPTOR:
                set_time(descriptor, mtime)
        finally:
            os.close(descriptor)
    except BaseException:
        try_unlink(location)
        raise
    if mtime is not None and not _TIMES_BY_DESCRIPTOR:
        set_time(location, mtime)


def try_unlink(location: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(location)


def set_time(file: Union[int, str], mtime: int) -> None:
    try:  # noqa: SIM105 - suppress() costs too much for each of 100,000 files
        os.utime(file, ns=(mtime, mtime))
    except OSError:  # some network disks refuse; the file is then compared by content next time
        pass


def _key(path: str) -> str:
    return hash_text(ascii(path), 20)


def _try_lock(descriptor: int) -> Optional[bool]:
    """None where there are no locks."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _age(location: str) -> float:
    return time.time() - os.lstat(location).st_mtime
