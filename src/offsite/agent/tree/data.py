"""Data that runs share. A version never changes: an edit makes a new one, which links to the files that it keeps.

offsite-data/KEY/VERSION/       the files of one `data` path, read-only
offsite-data/KEY/VERSION.json   their list, written last
"""

import contextlib
import os
import stat
import time
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Tuple

from ..errors import OffsiteError
from ..files import list_folder, read_cache, remove, replace_json
from ..wire import Json
from .disk import Folder
from .entries import FILES, PROGRAM, Entry, Packet, Tree, hash_chunks, scan
from .layout import DATA_FOLDER, Work
from .receiver import Outcome, Receiver, matches
from .source import Want
from .store import LAUNCH_SECONDS


def version_folder(store: str, path: str, version: str) -> str:
    return os.path.join(store, DATA_FOLDER, hash_chunks([ascii(path).encode()]).hexdigest()[:12], version)


def is_ready(folder: str) -> bool:
    """Whole, and neither purged nor changed since. Asking keeps it from being collected for a while."""
    listing = read_cache(folder + ".json")
    disk = Folder(folder)
    if not listing or not all(matches(disk, row[0], Entry(*row[1:])) for row in listing["entries"]):
        return False
    os.utime(folder + ".json")
    return True


class VersionReceiver(Receiver):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        versions = os.path.dirname(folder)
        listings = [os.path.join(versions, name) for name in list_folder(versions) if name.endswith(".json")]
        self._earlier = Folder(max(listings, key=os.path.getmtime)[: -len(".json")]) if listings else self.folder
        self._entries: Tree = {}

    def plan(self, entries: Tree) -> List[Want]:
        self._entries = entries
        os.makedirs(self.folder.location, exist_ok=True)
        return super().plan(entries)

    def is_current(self, path: str, entry: Entry) -> bool:
        if entry.kind in FILES and not self.folder.status(path) and matches(self._earlier, path, entry):
            with contextlib.suppress(OSError):  # without hard links it is copied, still on the host
                self.folder.make(path.rpartition("/")[0])
                os.link(self._earlier.at(path), self.folder.at(path))
        return super().is_current(path, entry)

    def older(self, path: str) -> Optional[Tuple[str, int]]:
        status = self._earlier.status(path)
        return (self._earlier.at(path), status.st_size) if status and stat.S_ISREG(status.st_mode) else None

    def mode(self, path: str, entry: Entry) -> int:
        if path.endswith(("lock.mdb", "-lock")):
            return 0o666  # LMDB's readers write to it
        return 0o555 if entry.kind == PROGRAM else 0o444

    def place(self, path: str, entry: Entry, staged: str) -> str:
        if (entry.size, entry.mtime) != self._entries[path][1:3]:
            self.problems[path] = "it changed while the data was sent"
            return ""
        return super().place(path, entry, staged)

    def receive(self, packets: Iterable[Packet]) -> Outcome:
        outcome = super().receive(packets)
        if not outcome.problems:
            replace_json(self.folder.location + ".json", {"entries": [(p, *e) for p, e in self._entries.items()]})
        return outcome


def link_data(spec: Json, notice: Callable[[str], None]) -> None:
    """spec["data"] maps paths in the work folder to places on this host."""
    work = Work(spec["work"], notice)
    for path, location in sorted((spec.get("data") or {}).items()):
        if not os.path.exists(location):
            hint = "Send it again with `offsite resume RUN --sync`."
            raise OffsiteError("The data {} is no longer on this host.".format(path), location, hint, "data_missing")
        work.make_room_above(path)
        status = work.status(path)
        if status and stat.S_ISLNK(status.st_mode) and os.readlink(work.at(path)) == location:
            continue
        if status:
            work.clear(path)
        work.link(location, path)
    work.tidy([])


def collect_data(store: str, in_use: Iterable[str], dry_run: bool = False) -> int:
    """Deletes the versions that no run uses, but the newest of each path. `in_use`: values of every spec["data"]."""
    import shutil

    freed = 0
    links_gone: Dict[int, int] = {}
    for version in _unused_versions(store, [location + "/" for location in in_use]):
        for status in (os.lstat(os.path.join(version, p)) for p, entry in scan(version, {}) if entry.kind in FILES):
            # A file that versions share is freed with its last link.
            links_gone[status.st_ino] = links_gone.get(status.st_ino, 0) + 1 if dry_run else 1
            freed += status.st_size if links_gone[status.st_ino] == status.st_nlink else 0
        if not dry_run:
            remove(version + ".json")
            shutil.rmtree(version, ignore_errors=True)
    return freed


def _unused_versions(store: str, used: List[str]) -> Iterator[str]:
    import glob

    for versions in glob.glob(os.path.join(glob.escape(store), DATA_FOLDER, "*")):
        touched: Dict[str, float] = {}
        for item in os.scandir(versions):
            version = os.path.splitext(item.path)[0]
            touched[version] = max(touched.get(version, 0), item.stat().st_mtime)
        whole = [version for version in touched if os.path.exists(version + ".json")]
        newest = max(whole, key=touched.__getitem__, default=None)
        for version, changed in touched.items():
            # An upload may take days, and changes nothing at its top meanwhile.
            patience = LAUNCH_SECONDS if version in whole else 7 * 86400
            is_used = version == newest or any(location.startswith(version + "/") for location in used)
            if not is_used and time.time() - changed >= patience:
                yield version
