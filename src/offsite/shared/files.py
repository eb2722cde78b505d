"""Small files that appear whole or not at all. Shared disks may lack flock, so exclusion uses link or mkdir."""

import contextlib
import errno
import json
import os
import sys
import time
from typing import Any, List, Optional

DEAD_LOCK_SECONDS = 30.0
_NO_HARD_LINKS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMLINK, errno.EXDEV)


def unique_word() -> str:
    return os.urandom(6).hex()


def make_private_folder(path: str) -> None:
    """Missing parents are private too, which os.makedirs would leave to the umask."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        if parent and parent != path:
            make_private_folder(parent)
        os.makedirs(path, 0o700, exist_ok=True)


def write_new(path: str, data: bytes, sync: bool = True) -> None:
    """An owner-only file, written in place: for folders that nobody can see yet."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600), "wb") as f:
        f.write(data)
        if sync:
            f.flush()
            os.fsync(f.fileno())


def replace_bytes(path: str, data: bytes, sync: bool = True) -> None:
    draft = f"{path}.{unique_word()}.tmp"
    try:
        write_new(draft, data, sync)
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise
    if sync:
        sync_folder(os.path.dirname(path))


def replace_json(path: str, value: object, sync: bool = True) -> None:
    replace_bytes(path, json_bytes(value), sync)


def create_json(path: str, value: object) -> bool:
    """True for exactly one of any number of callers, on any number of hosts."""
    draft = f"{path}.{unique_word()}.tmp"
    try:
        write_new(draft, json_bytes(value))
        try:
            os.link(draft, path)
        except FileExistsError:
            # NFS can lose the reply to a link that it made.
            return os.stat(draft).st_nlink == 2
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            if not _rename_if_absent(draft, path):
                return False
        sync_folder(os.path.dirname(path))
        return True
    finally:
        remove(draft)


def _rename_if_absent(draft: str, path: str) -> bool:
    """For disks without hard links, such as SMB shares. The lock is a folder, and is held only for the rename."""
    lock, since = path + ".lock.tmp", time.monotonic()
    while True:
        try:
            os.mkdir(lock, 0o700)
            break
        except FileExistsError:
            time.sleep(0.01)
        if time.monotonic() > since + DEAD_LOCK_SECONDS:
            since = time.monotonic()
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(lock)
    try:
        if exists_now(path):
            return False
        os.rename(draft, path)
        return True
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(lock)


def json_bytes(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode("ascii") + b"\n"


def read_json(path: str) -> Optional[Any]:
    """None if there is no such file. Raises ValueError if it is damaged. The caller declares the record's type."""
    try:
        with open(path, "rb", buffering=0) as file:
            value = json.loads(file.read().decode("utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds no JSON object")
    return value


def read_cache(path: str) -> Optional[Any]:
    """For files that can be done without: None if it is absent or damaged."""
    try:
        return read_json(path)
    except (ValueError, OSError):
        return None


def bytes_or_empty(path: str) -> bytes:
    """For what can be done without, such as a file in /proc."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""


def text_or_empty(path: str) -> str:
    return bytes_or_empty(path).decode("utf-8", "replace")


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def replace_program(path: str, text: str) -> None:
    draft = f"{path}.{unique_word()}"
    write_new(draft, os.fsencode(text))
    os.chmod(draft, 0o755)
    os.replace(draft, path)


def touch(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "ab"):
        os.utime(path)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_tree(path: str) -> None:
    """Also removes folders that a job left read-only, and files that a network disk remembers as missing."""
    import shutil

    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        for parent, folders, names in os.walk(path):
            for name in folders + names:
                look_up_again(os.path.join(parent, name))
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(path)


def list_folder(path: str) -> List[str]:
    try:
        return os.listdir(path)
    except (FileNotFoundError, NotADirectoryError):
        return []


def free_bytes(path: str) -> Optional[int]:
    """What this user can still write on the disk of `path`. None if it reports no size, as some network disks do."""
    try:
        if sys.platform == "win32":
            import shutil  # which brings three compression libraries, so other systems do without

            return shutil.disk_usage(path).free
        disk = os.statvfs(path)
    except OSError:
        return None
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else None


def exists_now(path: str) -> bool:
    """Network disks remember for up to a minute that a file was missing, and its size. This makes them ask again."""
    folder, name = os.path.split(path)
    try:
        if name not in os.listdir(folder):  # for NFS, reading the folder is enough
            return False
    except OSError:
        return os.path.exists(path)
    look_up_again(path)
    return os.path.exists(path)


def read_cache_now(path: str) -> Optional[Any]:
    """As `read_cache`, for a file that another host may just have written or replaced."""
    return read_cache(path) if exists_now(path) else None


def look_up_again(path: str) -> None:
    """Linux does not trust its cache for a name that is about to be made. Nothing is: a folder cannot be linked."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.link(os.path.dirname(path), path)


def sync_folder(path: str) -> None:
    # Windows and some network disks cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sync_disk(path: str) -> None:
    """Makes everything written to the disk of `path` durable: one wait in place of thousands."""
    try:
        import ctypes

        syncfs = ctypes.CDLL(None).syncfs
    except (ImportError, AttributeError, OSError, TypeError):
        getattr(os, "sync", lambda: None)()
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        syncfs(descriptor)
    finally:
        os.close(descriptor)
