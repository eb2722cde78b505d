"""A project's runs as a bucket has them, for when no host answers for them. It is the same for every kind of target."""

import contextlib
import getpass
import hashlib
import importlib
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transports.local import Local
from offsite.config.folders import user_folder
from offsite.config.keys import Target
from offsite.config.units import format_duration
from offsite.shared import files
from offsite.shared.errors import BusyError, OffsiteError, UsageError
from offsite.shared.records.defaults import load_spec
from offsite.shared.records.endings import make_end
from offsite.shared.schema import End, Moved, RunStatus, Spec
from offsite.shared.stores import backups, marks, package_of
from offsite.shared.stores.backups import RECORDS, Manifest
from offsite.shared.stores.base import Access, Store, StoreLogin, in_threads, open_store
from offsite.shared.stores.marks import HEARD, MOVED, STOP, Marks

from .mirror import RunMirror
from .provider import NewRecords, Provider, RunAt

ENDING_SECONDS = 90.0  # beyond its grace, for a job that has been told to stop, and its last copy


class Head(NamedTuple):
    """Enough of a manifest to tell whether it is wanted."""

    version: str
    id: str
    name: str
    target: str
    host: str
    root: str


class BucketRuns(Provider):
    def __init__(self, url: str, server: str | None, timeout: float, project: str, client: Client) -> None:
        super().__init__(Target(name=url, kind="local", timeout=timeout), project, client)
        self.url, self.keys = url, (url, server)
        folder = "bucket-" + hashlib.sha256(repr(self.keys).encode()).hexdigest()[:16]
        root = str(user_folder("state") / "mirrors" / project / folder)
        self.local = Endpoint(url, "local", url, root, None, Local(), timeout)  # whose agent answers from the mirror
        self._mirror = RunMirror(self.local, project, lambda _: self.store())
        self._login: StoreLogin | None = None
        self._logging_in = threading.Lock()
        self._has_said_source = False
        self._announced: set[str] = set()  # this client's own launches

    def access(self) -> Access:
        with self._logging_in:
            if not self._login:
                module = importlib.import_module(f"{package_of(self.url)}.login")
                self._login = module.Login(*self.keys, self.target.timeout)
            assert self._login
            return {**self._login.access(), "user": _user_name()}

    def store(self) -> Store:
        return open_store(self.access(), self.target.timeout)

    # Reading.

    def refresh(self, is_wanted: Callable[[Head], bool]) -> set[str]:
        """Takes in the records and logs of the wanted runs, and returns their ids."""
        store, folder = self.store(), backups.manifests_folder(self.project)
        blobs, read = store.list(folder), dict[str, Manifest]()
        path = os.path.join(self.local.root, "heads.json")
        known = {name: Head(*row) for name, row in (files.read_cache(path) or {}).items() if name in blobs}

        def head_of(name: str) -> Head | None:
            if name in known and known[name].version == blobs[name].version:
                return known[name]
            with contextlib.suppress(ValueError, TypeError, KeyError):  # removed meanwhile, or not offsite's
                read[name] = manifest = json.loads(store.read(folder + name) or b"")
                at = _spec_of(manifest)["place"]
                return Head(blobs[name].version, manifest["id"], manifest["name"], at["target"], at["host"], at["root"])
            return None

        leaders = [name for name in blobs if name.endswith(".0.json")]
        heads = {name: head for name, head in zip(leaders, in_threads(head_of, leaders), strict=True) if head}
        files.make_private_folder(self.local.root)
        if heads != known:
            files.replace_json(path, heads, sync=False)
        ids = {head.id for head in heads.values() if is_wanted(head)}
        all_marks = sorted(store.list(marks.folder(self.project))) if ids else []
        mirrored = {self._mirror.folder(manifest).name + ".json": manifest for manifest in self._mirror.manifests()}

        def take(name: str) -> Manifest | None:
            run_id, version = name.partition(".")[0], blobs[name].version
            own = [mark.partition(".")[2] for mark in all_marks if mark.startswith(run_id + ".")]
            here = mirrored.get(name)
            if here and (here["generation"], here["marks"]) == (version, own) and self._mirror.has(here):
                return None
            manifest: Manifest | None = read.get(name) or json.loads(store.read(folder + name) or "null")
            if not manifest:
                return None
            manifest = {**manifest, "generation": version, "bucket": self.url, "marks": own}
            self._mirror.download(manifest, RECORDS, Reporter())
            return self._with_move(store, manifest)

        with self.client.lock("mirror", self.local.root):
            for manifest in filter(None, in_threads(take, [name for name in blobs if name.partition(".")[0] in ids])):
                self._mirror.adopt(manifest, _given_up(manifest), keeps_move=False)
            for name in mirrored.keys() - blobs.keys():
                self._mirror.drop(mirrored[name])  # removed from another laptop
        return ids

    def add_cloud_status(self, endpoint: Endpoint, status: RunStatus) -> RunStatus:
        """The mirror gives every attempt an end. Only one that its host recorded, or the user declared, counts."""
        manifest = self._mirror.manifest(str(status["id"]))
        status = {**status, "_from_bucket": True}
        if not manifest or status.get("_unreadable"):
            return status
        status["upload_complete"] = self._mirror.is_whole(status["id"]) and len(self._launches(manifest)) == 1
        status["work_folder"] = f"{self.url}/{manifest['results']}"
        if status["_moved"] or not self._open_launches(manifest):
            if len(self._launches(manifest)) > 1 and not status["_moved"]:
                end = _given_up(manifest)
                status.update({"state": end["state"], "reason": end["reason"], "message": end["message"]})
                status["exit_code"] = None
            return status
        age = format_duration(max(0, time.time() - manifest["saved_at"]))
        status["message"] = (
            f"{status['host']} does not answer for it. Its copy in {self.url} is {age} old, and records no end. "
            f"If the host is gone for good, `offsite stop {status['name']} --force` lets you resume it elsewhere."
        )
        if user := self.other_user(status):
            status["message"] = f"{user} launched it. {status['message']}"
        is_begun = len(self._launches(manifest)) == 1 and status["attempt"] == manifest["attempt"]
        status["state"] = ("running" if status["started_at"] else "preparing") if is_begun else "queued"
        return {**status, "ended": False, "reachable": False, "reason": None, "ended_at": None, "exit_code": None}

    def make_readable(self, run: RunAt, reporter: Reporter) -> Endpoint:
        if not self._has_said_source:
            reporter.note(f"The files of {run.status['name'].partition('/')[0]} come from {self.url}.")
            self._has_said_source = True
        if len(self._launches(self._manifest(run.status))) > 1:
            reporter.note(f"{run.status['name']} was resumed after its last copy. {self.url} has nothing of that.")
        self._mirror.fetch(run.status["id"], reporter)
        return self.local

    def other_user(self, status: RunStatus) -> str | None:
        """Who launched it, if that may be another person with the same project and bucket."""
        user = self._manifest(status).get("user")
        return str(user) if user and user != _user_name() else None

    def add_records(self, runs: Sequence[RunAt], write: Callable[[Endpoint], NewRecords], reporter: Reporter) -> None:
        self.require_work_folder(runs[0])

    def require_work_folder(self, run: RunAt) -> None:
        name = run.status["name"]
        hint = f"`offsite pull {name}` fetches its files, and `offsite resume {name} --on TARGET` carries it on."
        raise UsageError(f"No host answers for {name}, which is only in {self.url}.", "", hint, "not_running")

    # Handing a run on.

    def move_of(self, status: RunStatus) -> Moved | None:
        return self._marks(status["id"]).moved(status["_launch"])

    def announce(self, statuses: Sequence[RunStatus], launch: str) -> Callable[[], None]:
        """Marks each run as about to have a further attempt. Returns what takes that back."""
        kinds = {status["id"]: marks.following(status["attempt"]) for status in statuses}
        self._announced.add(launch)
        list(in_threads(lambda run_id: self._marks(run_id).add(launch, kinds[run_id]), kinds))

        def withdraw() -> None:
            for run_id, kind in kinds.items():
                self._marks(run_id).remove(f"{launch}.{kind}")

        return withdraw

    def give_up(self, status: RunStatus, reporter: Reporter) -> None:
        """On the user's word. A keeper that is alive after all, and reaches the bucket, ends the job first."""
        manifest, own = self._manifest(status), self._marks(status["id"])
        launches, spec = self._open_launches(manifest), _spec_of(manifest)
        for launch in launches:
            own.add(launch, STOP)
        deadline, is_alive = time.monotonic() + 1.5 * spec["target"]["timeout"], False
        while time.monotonic() < deadline:
            if not is_alive and any(own.has(launch, HEARD) for launch in launches):
                reporter.note(f"{status['host']} is alive, and has read in the bucket that {status['name']} must stop.")
                deadline, is_alive = time.monotonic() + (spec["job"]["grace"] or 0) + ENDING_SECONDS, True
            now = backups.stored_manifest(self.store(), manifest) if is_alive else None
            if now and now["ended"] and _spec_of(now)["launch"] in launches:
                break
            time.sleep(0.5)
        if not is_alive:
            reporter.note(
                f"If {status['host']} still runs {status['name']}, that ends as soon as it reaches the bucket."
            )
        self.refresh(lambda head: head.id == status["id"])

    def hand_over(self, run: RunAt, destination: Endpoint) -> None:
        manifest, own, store = self._manifest(run.status), self._marks(run.status["id"]), self.store()
        now: Manifest = {**manifest, "marks": own.names()}
        blob = store.list(backups.manifest_name(manifest)).get("")
        is_same = blob and blob.version == manifest["generation"] and not self._open_launches(now)
        *earlier, last = self._launches(now)
        if not is_same or not own.move(last, destination.location()):
            fact = f"Run {run.status['name']} was resumed, moved or heard from meanwhile."
            raise BusyError(fact, "", f"See `offsite show {run.status['name']}`.", "live")
        for launch in (*earlier, last):
            own.move(launch, destination.location())
            own.add(launch, STOP)
        store.abort_unfinished(run.status["id"] + ".")

    def remove(self, run_ids: Sequence[str]) -> None:
        """The results stay. So do the marks that a host which comes back has yet to read."""

        def remove_one(run_id: str) -> None:
            store, own = self.store(), self._marks(run_id)
            store.abort_unfinished(run_id + ".")
            backups.delete_backup(store, self.project, run_id)
            for name in own.names():
                if name.partition(".")[2] not in (STOP, MOVED):
                    own.remove(name)

        list(in_threads(remove_one, filter(None, run_ids)))
        for manifest in (each for run_id in run_ids for each in self._mirror.ranks(run_id)):
            self._mirror.drop(manifest)

    def release_machines(self, runs: Sequence[RunAt], results_home: bool, reporter: Reporter) -> None:
        """The downloads have served."""
        for folder in self._mirror.downloads() if results_home else ():
            if any(folder.parent.name.startswith(run.status["id"] + ".") for run in runs):
                shutil.rmtree(folder)

    def clean(self, dry_run: bool, reporter: Reporter) -> list[str]:
        folders = self._mirror.downloads()
        for folder in [] if dry_run else folders:
            shutil.rmtree(folder)
        return [f"removed {folder}, which the bucket also has" for folder in folders]

    def _marks(self, run_id: str) -> Marks:
        return Marks(self.store(), self.project, run_id)

    def _manifest(self, status: RunStatus) -> Manifest:
        if manifest := self._mirror.manifest(status["id"]):
            return manifest
        raise OffsiteError(f"{status['name']} is no longer in {self.url}.", "", "See `offsite ps`.", "no_run")

    def _launches(self, manifest: Manifest) -> list[str]:
        """The manifest's, and then any that followed it without a word."""
        later = marks.launches_after(manifest["attempt"], manifest["marks"])
        return list(dict.fromkeys([_spec_of(manifest)["launch"], *(x for x in later if x not in self._announced)]))

    def _open_launches(self, manifest: Manifest) -> list[str]:
        """Those that may be running."""
        launches = self._launches(manifest)[manifest["ended"] :]
        return [launch for launch in launches if f"{launch}.{STOP}" not in manifest["marks"]]

    def _with_move(self, store: Store, manifest: Manifest) -> Manifest:
        last = self._launches(manifest)[-1]
        if not manifest["rank"] and f"{last}.{MOVED}" in manifest["marks"]:
            end = json.loads(manifest["records"].get(f"attempts/{manifest['attempt']}/end.json", "{}"))
            if end.get("next"):  # the mirror adds the attempt that was to follow, and the move comes after that
                manifest["records"][f"attempts/{manifest['attempt'] + 1}/spec.json"] = json.dumps(_spec_of(manifest))
            slot = f"attempts/{manifest['attempt'] + 1 + bool(end.get('next'))}/moved.json"
            manifest["records"][slot] = json.dumps(Marks(store, self.project, manifest["id"]).moved(last))
        return manifest


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""


def _spec_of(manifest: Manifest) -> Spec:
    return load_spec(json.loads(manifest["records"][f"attempts/{manifest['attempt']}/spec.json"]))


def _given_up(manifest: Manifest) -> End:
    message = f"{_spec_of(manifest)['place']['host']} did not answer, and the bucket has no record of the end."
    return {**make_end("written_off", message), "next": False, "at": manifest["saved_at"]}
