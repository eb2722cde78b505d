"""Data that runs share. A version never changes: an edit makes a new one, which links to the files that it keeps.

offsite-data/KEY/VERSION/       the files of one `data` path or input, read-only
offsite-data/KEY/VERSION.json   their list, written last
"""

import contextlib
import glob
import os
import re
import stat
import time
from typing import Callable, Dict, Iterable, Iterator, List, Optional, Tuple

from offsite.shared.calls import CALLS
from offsite.shared.errors import OffsiteError
from offsite.shared.file_names import system_name
from offsite.shared.files import list_folder, read_cache, remove, replace_json, touch
from offsite.shared.schema import Spec

from .disk import Folder
from .entries import FILES, PROGRAM, Entry, Listing, Tree, hash_chunks, hash_file, hash_text, scan
from .layout import DATA_FOLDER, WorkFolder
from .packets import Packet, Want
from .receiver import Outcome, Receiver, listed, matches
from .snapshots import LAUNCH_SECONDS
from .source import GONE, Source

LOCKS = ("lock.mdb", "-lock")  # LMDB's readers write to these
INPUT_KEY = "input_"  # begins the KEY of another run's result


def data_version(path: str, content: str) -> str:
    """KEY/VERSION for a path of the `data` key."""
    return hash_text(ascii(path), 12) + "/" + content


def input_version(run_id: str, match: str, content: str) -> str:
    return INPUT_KEY + data_version(run_id + "/" + match, content)


def version_folder(store: str, version: str) -> str:
    return os.path.join(store, DATA_FOLDER, version)


def split_location(location: str) -> Optional[Tuple[str, str]]:
    """Of a value of spec["data"]: its version's folder, and the rest."""
    match = re.fullmatch(rf"(.*/{DATA_FOLDER}/\w+/\w+)(.*)", location, re.DOTALL)
    return (match.group(1), match.group(2)) if match else None


def _listing(folder: str) -> Optional[Tree]:
    listing = read_cache(folder + ".json")
    return {row[0]: Entry(*row[1:]) for row in listing["entries"]} if listing else None


def _holds(disk: Folder, path: str, entry: Entry) -> bool:
    return bool(disk.status(path)) if path.endswith(LOCKS) else matches(disk, path, entry)


def is_ready(folder: str) -> bool:
    """Whole, and neither purged nor changed since. Asking keeps it from being collected for a while."""
    entries, disk = _listing(folder), Folder(folder)
    if entries is None or not all(_holds(disk, path, entry) for path, entry in entries.items()):
        return False
    touch(folder + ".json")
    return True


def as_sent(folder: str) -> Source:
    """A version without what jobs have added to it."""
    return Source(_listing(folder) or {}, Folder(folder).at)


def checksum_of(folder: str, name: str) -> Tuple[str, int]:
    """And the size, of a version that is ready: of its one file `name`, or else of all. It is read only once."""
    listing = read_cache(folder + ".json") or {"entries": []}
    if "checksum" not in listing:
        listing["checksum"] = _read_checksum(folder, name)
        replace_json(folder + ".json", listing)
    return listing["checksum"], sum(Entry(*row[1:]).size for row in listing["entries"])


def is_intact(folder: str, name: str, checksum: str) -> bool:
    """It is read only if a file's time has changed, as it does where users touch their files against a purge."""
    try:
        return is_ready(folder) or _read_checksum(folder, name) == checksum
    except FileNotFoundError:
        return False


def _read_checksum(folder: str, name: str) -> str:
    places = {path: Folder(folder).at(path) for path, entry in as_sent(folder).entries.items() if entry.kind in FILES}
    sums = {path: hash_file(place, os.path.getsize(place)) for path, place in places.items()}
    lines = (os.fsencode(system_name(f"{sums[path]}  {path}\n")) for path in sorted(sums))
    return sums.get(name, "") if name else hash_chunks(lines).hexdigest()


def _lost_from(folder: str) -> Dict[str, str]:
    """Reads each folder once, since a purge takes whole files and the job is waiting."""
    entries = _listing(folder)
    if entries is None:
        return {folder + ".json": GONE}
    folders = {path.rpartition("/")[0] for path in entries}
    names = {above: set(list_folder(os.path.join(folder, above))) for above in folders}
    unlisted = (path for path in entries if path.rpartition("/")[2] not in names[path.rpartition("/")[0]])
    return {path: GONE for path in unlisted if not os.path.lexists(os.path.join(folder, path))}


class VersionReceiver(Receiver):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        versions = os.path.dirname(folder)
        listings = [os.path.join(versions, name) for name in list_folder(versions) if name.endswith(".json")]
        self._earlier = Folder(max(listings, key=os.path.getmtime)[: -len(".json")]) if listings else self.folder
        self._entries: Tree = {}

    def plan(self, listing: Listing) -> List[Want]:
        self._entries = dict(listing)
        os.makedirs(self.folder.location, exist_ok=True)
        return super().plan(self._entries.items())

    def is_current(self, path: str, entry: Entry) -> bool:
        if path.endswith(LOCKS):  # jobs may have it open, and it belongs to one version of its database
            return _holds(self.folder, path, entry)
        if entry.kind in FILES and not self.folder.status(path) and matches(self._earlier, path, entry):
            with contextlib.suppress(OSError):  # without hard links it is copied, still on the host
                self.folder.make(path.rpartition("/")[0])
                os.link(self._earlier.at(path), self.folder.at(path))
        return super().is_current(path, entry)

    def older(self, path: str) -> Optional[Tuple[str, int]]:
        return self._earlier.regular_file(path)

    def mode(self, path: str, entry: Entry) -> int:
        if path.endswith(LOCKS):
            return 0o666
        return 0o555 if entry.kind == PROGRAM else 0o444

    def place(self, path: str, entry: Entry, staged: str) -> str:
        if (entry.size, entry.mtime) != self._entries[path][1:3] and not path.endswith(LOCKS):
            self.problems[path] = "it changed while the data was sent"
            return ""
        return super().place(path, entry, staged)

    def receive(self, packets: Iterable[Packet]) -> Outcome:
        outcome = super().receive(packets)
        if not outcome.problems:
            replace_json(self.folder.location + ".json", {"entries": [(p, *e) for p, e in self._entries.items()]})
        return outcome


def _require_whole(path: str, location: str) -> None:
    """A purge may have come since the launch, or since the attempt before."""
    hint = "Send it again with `offsite resume RUN --sync`."
    if not os.path.exists(location):
        raise OffsiteError(f"The data {path} is no longer on this host.", location, hint, "data_missing")
    parts = split_location(location)
    lost = _lost_from(parts[0]) if parts else {}
    if lost:
        evidence = f"in {location}\n{listed(lost)}"
        raise OffsiteError(f"Part of the data {path} is no longer on this host.", evidence, hint, "data_missing")


def link_data(spec: Spec, notice: Callable[[str], None]) -> None:
    """spec["data"] maps paths in the work folder to locations on this host. Inputs are laid out in their own way."""
    work = WorkFolder(spec["work"], notice)
    for path, location in sorted(spec["data"].items()):
        if path == CALLS and not os.path.exists(location + ".json"):
            fact = "The run's function and arguments are no longer on this host."
            raise OffsiteError(fact, location, "Submit the call again.", "data_missing")
        if path != CALLS and path not in spec["inputs"]:
            _require_whole(path, location)
            link_into(work, path, location)
    work.tidy([])


def link_into(work: WorkFolder, path: str, location: str) -> None:
    work.make_room_above(path)
    status = work.status(path)
    if status and stat.S_ISLNK(status.st_mode) and os.readlink(work.at(path)) == location:
        return
    if status:
        work.clear(path)
    work.link(location, path)


def collect_data(store: str, in_use: Iterable[str], dry_run: bool = False) -> int:
    """Deletes the versions that no run uses, but the newest of each `data` path. `in_use` has locations."""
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
    for versions in glob.glob(os.path.join(glob.escape(store), DATA_FOLDER, "*")):
        touched: Dict[str, float] = {}
        for item in os.scandir(versions):
            version = os.path.splitext(item.path)[0]
            touched[version] = max(touched.get(version, 0), item.stat().st_mtime)
        whole = [version for version in touched if os.path.exists(version + ".json")]
        is_input = os.path.basename(versions).startswith(INPUT_KEY)  # whose original is still with its run
        newest = None if is_input else max(whole, key=touched.__getitem__, default=None)
        for version, changed in touched.items():
            # An upload may take days, and changes nothing at its top meanwhile.
            kept_for = LAUNCH_SECONDS if version in whole else 7 * 86400
            is_used = version == newest or any(location.startswith(version + "/") for location in used)
            if not is_used and time.time() - changed >= kept_for:
                yield version
