"""Things that are built once and shared, under SCRATCH/environments.

KIND-KEY/BUILD/       one try. It is made where it stays, because environments hold their own path.
KIND-KEY/ready.json   names the try that finished, and its files. A killed one is named nowhere, so it is never used.
KIND-KEY/lock.N       who is building. It saves work and guards nothing: two builders never share a folder.
KIND-KEY/users/       links to the attempts that used it
"""

import contextlib
import os
import re
import threading
import time
from typing import Callable, Dict, Iterator, List, Mapping, Optional, Tuple

from offsite.agent.runs.shared_disk import start_heartbeat
from offsite.shared import files, host, processes
from offsite.shared.compat import TypedDict
from offsite.shared.schema import ProcessId
from offsite.shared.tools import run_tool
from offsite.shared.tree.entries import hash_inputs

STALE_SECONDS = 120  # NFS may hide a heartbeat for a minute
UNUSED_DAYS = 30

Inventory = Dict[str, Tuple[int, str]]  # each folder's time and names


class BuildRecord(TypedDict, total=False):
    """ready.json, and the `folder` of its build."""

    build: str
    folder: str
    inventory: Inventory
    launch: str
    days: int  # how long it is kept unused
    machine: str  # the only one that can run its `removal`
    removal: List[str]
    # Of an environment.
    venv: str
    packages: str
    layered: bool
    modules: List[str]
    own: List[str]  # the project's folders for the import path
    editable: Mapping[str, Optional[str]]  # those among them that need a build, each with its marker
    wheels: Optional[str]  # those that a client had to send
    offline: bool
    keeps_code: bool
    # For one installer each.
    conda: bool
    poetry: str
    uv: str
    index: Optional[str]
    pixi: str
    hook: str
    code: str
    nest: str  # of own packages: where the project lay in the copy that was built


def cache_folder(scratch: str) -> str:
    return os.path.join(scratch, "environments")


def read_record(entry_path: str) -> Optional[BuildRecord]:
    return files.read_cache(os.path.join(entry_path, "ready.json"))


def _inventory(build: str) -> Inventory:
    """A folder's time is 0 if a deletion could still fall in the same clock tick."""
    found = {}
    for parent, folders, names in os.walk(build):
        folders[:] = [name for name in folders if name != "__pycache__"]
        changed = os.lstat(parent).st_mtime_ns
        is_settled = time.time() - changed / 10**9 > (0.02 if changed % 10**9 else 1)
        found[parent[len(build) + 1 :]] = changed * is_settled, "/".join(folders + names)
    return found


def _first_lost(build: str, inventory: Inventory) -> Optional[str]:
    """A deletion changes its folder's time, so this looks at each folder but at no file."""
    for path, (changed, names) in inventory.items():
        folder = os.path.join(build, path)
        try:
            lost = os.lstat(folder).st_mtime_ns != changed and set(names.split("/")) - {"", *os.listdir(folder)}
        except (FileNotFoundError, NotADirectoryError):
            return folder
        if lost:
            return os.path.join(folder, min(lost))
    return None


class CacheEntry:
    def __init__(self, scratch: str, name: str) -> None:
        self.name = name
        self.path = os.path.join(cache_folder(scratch), name)
        self._ready = os.path.join(self.path, "ready.json")
        self.lost: Optional[str] = None  # a file that the last build was found to lack

    def ready(self, whole: bool = True) -> Optional[BuildRecord]:
        """What the build returned, and its `folder`. None also if it must be `whole`, and a purge has taken a file."""
        built = read_record(self.path)
        if not built:
            return None
        folder, inventory = os.path.join(self.path, built["build"]), built.pop("inventory", {})
        self.lost = _first_lost(folder, inventory if whole and inventory else {"": (0, "")})
        return None if self.lost else {**built, "folder": folder}

    def build(self, make: Callable[[str], BuildRecord], wanted: Callable[[], bool], say: Callable[[str], None]) -> None:
        """Calls `make` with an empty folder, if that is still `wanted` once no one else is building."""
        files.make_private_folder(self.path)
        with self._locked(say):
            if not wanted():
                return
            name = files.unique_word()[:8]
            folder = os.path.join(self.path, name)
            os.mkdir(folder)
            try:
                built = make(folder)
            except BaseException:
                files.remove_tree(folder)
                raise
            files.sync_disk(folder)
            files.replace_json(self._ready, {**built, "build": name, "inventory": _inventory(folder)})

    def mark_used(self, attempt_folder: Optional[str]) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._ready)
            if attempt_folder:
                files.make_private_folder(os.path.join(self.path, "users"))
                os.symlink(attempt_folder, os.path.join(self.path, "users", hash_inputs(attempt_folder)))

    def _newest_lock(self) -> Tuple[int, Optional[ProcessId], float]:
        """Its number, its holder and its last heartbeat."""
        endings = (name[len("lock.") :] for name in files.list_folder(self.path) if name.startswith("lock."))
        number = max((int(ending) for ending in endings if ending.isdigit()), default=0)
        path = os.path.join(self.path, f"lock.{number}")
        try:
            return number, files.read_cache(path), os.stat(path).st_mtime
        except FileNotFoundError:
            return number, None, 0

    @contextlib.contextmanager
    def _locked(self, say: Callable[[str], None]) -> Iterator[None]:
        last_seen, since = None, 0.0
        while True:
            number, holder, beat = self._newest_lock()
            # Only this machine's clock is read, since another's may be off.
            if (number, beat) != last_seen:
                since = time.monotonic()
            alive = processes.is_alive(holder) if holder else False
            if alive or (alive is None and time.monotonic() - since < STALE_SECONDS):
                if holder and last_seen is None:
                    say(f"Waiting for another run on {holder['machine'].split()[0]} to build {self.name}.")
                last_seen = (number, beat)
                time.sleep(0.2)
                continue
            lock = os.path.join(self.path, f"lock.{number + 1}")
            if files.create_json(lock, processes.identify()):
                break
        released = threading.Event()
        start_heartbeat(lock, released)
        try:
            yield
        finally:
            released.set()
            for older in range(1, number + 2):
                files.remove(os.path.join(self.path, f"lock.{older}"))

    def leftovers(self) -> List[Tuple[str, str]]:
        """Folders that can go, and why."""
        _, holder, beat = self._newest_lock()
        alive = processes.is_alive(holder) if holder else False
        if alive or (alive is None and time.time() - beat < 3600):
            return []
        built = read_record(self.path) or {}
        users = [os.path.join(self.path, "users", name) for name in files.list_folder(os.path.join(self.path, "users"))]
        in_use = any(os.path.isdir(user) and not os.path.exists(os.path.join(user, "end.json")) for user in users)
        days = built.get("days", UNUSED_DAYS)
        idle = time.time() - os.stat(self._ready if built else self.path).st_mtime > days * 86400
        if idle and not in_use and built.get("machine") in (None, host.machine()):
            return [(self.path, f"unused for {days} days")]
        if in_use and built:
            return []  # perhaps in an earlier build, which a purge or `env build --fresh` has replaced
        tries = {name for name in os.listdir(self.path) if re.fullmatch("[0-9a-f]{8}", name)} - {built.get("build", "")}
        return [(os.path.join(self.path, name), "unfinished or replaced") for name in sorted(tries)]


def collect(scratch: str, dry_run: bool) -> List[str]:
    """Removes killed builds and long unused environments, and returns a line for each."""
    lines = []
    for name in sorted(files.list_folder(cache_folder(scratch))):
        entry = CacheEntry(scratch, name)
        for folder, why in entry.leftovers() if os.path.isdir(entry.path) else []:
            lines.append("{} environment {} ({})".format("would remove" if dry_run else "removed", folder, why))
            if dry_run:
                continue
            if folder == entry.path:
                removal = (entry.ready(whole=False) or {}).get("removal")
                files.remove(os.path.join(folder, "ready.json"))
                if removal:
                    run_tool(removal, 120)
            files.remove_tree(folder)
    return lines
