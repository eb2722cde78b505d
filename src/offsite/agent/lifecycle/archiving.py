"""Keeps an attempt's copy in its bucket, on any kind of target, and hears from there if the run has been taken away.

It works in threads of the keeper, and whoever records the attempt's end makes the last copy first. So no process of it
outlives the scheduler's job.
"""

import contextlib
import json
import os
import re
import threading
import time
from typing import ClassVar, Dict, List, Optional

from offsite.agent.backup import Uploader, has_all_work
from offsite.agent.results.listing import has_vanished, list_results, split_by_folder
from offsite.agent.runs.spec import bucket_of
from offsite.shared import agent_log, files
from offsite.shared.errors import OffsiteError, UnreachableError, as_error
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import UNARCHIVED, Attempt, RunFolder
from offsite.shared.schema import STORE_ACCESS, End, Moved, Unarchived
from offsite.shared.stores import backups
from offsite.shared.stores.backups import RESULTS
from offsite.shared.stores.base import Access, Store, in_threads, open_store
from offsite.shared.stores.marks import HEARD, STOP, Marks
from offsite.shared.tree.disk import Folder
from offsite.shared.tree.entries import FILES, LINK, checked, stays_inside
from offsite.shared.tree.layout import PURGED_AFTER
from offsite.shared.tree.source import Source

LEFT = "left.json"  # in a launch's first attempt: a `Moved`, for a run that has gone on from its bucket
PRESENT = ".present"  # in an attempt: the results that its job began with, and where they were
ARCHIVED = ".archived"  # in an attempt: its last copy has been made
LONGEST_PAUSE = 60.0
KEY_NAME = re.compile("KEY|SECRET|TOKEN|PASS", re.IGNORECASE)
# How long the last copy waits for a store that is away, in multiples of the target's `timeout`.
PATIENCE, SHORT_PATIENCE = 18, 1


class Archiver:
    _of_this_process: ClassVar[Dict[str, "Archiver"]] = {}

    def __init__(self, attempt: Attempt, access: Optional[Access] = None) -> None:
        self._attempt, self._spec, self._access = attempt, attempt.spec, access
        self._timeout = attempt.spec["target"]["timeout"]
        self._uploader: Optional[Uploader] = None
        self._threads: List[threading.Thread] = []
        self._is_over = threading.Event()
        self._is_tidy = False
        self._looked_at = float("-inf")

    @classmethod
    def of(cls, attempt: Attempt) -> "Archiver":
        key = " ".join(attempt.arguments)
        if key not in cls._of_this_process:
            cls._of_this_process[key] = cls(attempt)
        return cls._of_this_process[key]

    def prepare(self) -> None:
        """In the keeper, before the job. A store that is away does not hold the job up."""
        with agent_log.logged("looking at the bucket before the job"):
            self._withhold_keys()
            self._heed_marks()

    def start(self) -> None:
        # Two, because an upload can take an hour.
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._upload, self._listen)]
        for thread in self._threads:
            thread.start()

    def finish(self, end: End) -> End:
        """Makes the last copy, or leaves a record of why it could not. Returns the end to record."""
        attempt = self._attempt
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        self._of_this_process.pop(" ".join(attempt.arguments), None)
        error = self._save_patiently({**end, "at": time.time()})
        moved: Optional[Moved] = files.read_cache(attempt.first.file(LEFT))
        if moved:
            attempt.run.take_slot(attempt.number + 1, "moved.json", moved)
            return {**_left(moved), "exit_code": end["exit_code"], "next": False}
        if error:
            end = self._record_lack(error, end)
        stop = attempt.stop_requested()  # it may have come during the copy
        return {**stop, "exit_code": end["exit_code"], "next": False} if stop and end["next"] else end

    def save(self, end: Optional[End] = None) -> None:
        store, run = self.open(), self._attempt.run
        if not self._uploader:
            self._uploader = Uploader(store, may_write=self._require_run_here, user=self._keys().get("user"))
            self._uploader.watched[run.path] = self._seen_before()
        self._uploader.store, self._looked_at = store, float("-inf")
        was_tidy, self._is_tidy = self._is_tidy, False
        try:
            if end:
                self._uploader.save_with_end(self._attempt, end)
            else:
                self._uploader.save([run])
        except OffsiteError as error:
            if error.code == "incomplete":  # only some files failed
                store.abort_unfinished(self._writer)
            raise
        if end or not was_tidy:
            with agent_log.logged("aborting unfinished uploads"):
                store.abort_unfinished(self._writer)
        self._is_tidy = True
        if end and not end["next"] and not self._spec["rank"] and "running_at" in self._attempt.progress():
            self._require_other_nodes(store)
        if end:
            with contextlib.suppress(OSError):
                files.touch(self._attempt.file(ARCHIVED))

    def open(self) -> Store:
        """Anew each time, because a client may have brought fresh keys."""
        return open_store(self._keys(), self._timeout, self._writer)

    @property
    def _writer(self) -> str:
        return f"{self._spec['id']}.{self._spec['rank']}/"

    def _keys(self) -> Access:
        secrets = files.read_cache(self._attempt.run.secrets_file(self._spec["launch"])) or {}
        self._access = json.loads(secrets[STORE_ACCESS]) if STORE_ACCESS in secrets else self._access
        if not self._access:
            raise OffsiteError("The host no longer has the keys to the bucket.")
        return self._access

    def _seen_before(self) -> Dict[str, str]:
        """Anyone but the keeper may come so late that what is missing was purged, and not deleted by the job."""
        attempt = self._attempt
        seen: Dict[str, str] = (files.read_cache(attempt.file(PRESENT)) if self._threads else None) or {}
        for number in (attempt.number - 1, attempt.number):
            path = Attempt(attempt.run, number).file(UNARCHIVED)
            lack: Optional[Unarchived] = files.read_cache(path)
            if lack and os.path.getmtime(path) > time.time() - PURGED_AFTER:  # or their successors may be gone too
                seen.update(lack["rotated"])
        return seen

    def _require_other_nodes(self, store: Store) -> None:
        """On plain hosts each makes a copy of its own, but only rank 0 has a status that anyone sees."""
        for rank in range(1, len(self._spec["gang"].get("places", []))):
            theirs = backups.stored_manifest(store, {**self._spec, "rank": rank})
            if not theirs or (theirs["attempt"], theirs["ended"]) != (self._attempt.number, True):
                raise UnreachableError(f"Node {rank} has not finished its own.")
            if not theirs["complete"]:
                raise OffsiteError(f"Node {rank} could not copy some of its files.")

    def _marks(self) -> Marks:
        return Marks(self.open(), self._spec["project"], self._spec["id"])

    def _withhold_keys(self) -> None:
        """A job on the user's own machine would inherit them."""
        keys, job = set(self._keys()["keys"].values()), self._spec["job"]
        # By name too, because a key may be a plain word, such as the user's name.
        names = sorted(name for name, value in os.environ.items() if value in keys and KEY_NAME.search(name))
        for name in names:
            del os.environ[name]
        unasked = ", ".join(name for name in names if name not in job["secrets"] and name not in job["env"])
        if unasked:
            self._attempt.note(f"The job does not inherit the archive's keys ({unasked}). --secret NAME passes one on.")

    def _upload(self) -> None:
        # Until the folder is laid out, code cannot be told from results.
        while not (os.path.exists(self._attempt.file(PRESENT)) or "running_at" in self._attempt.progress()):
            if self._is_over.wait(0.2):
                return
        began, pause, is_failing = time.monotonic(), 0.0, False
        while not self._is_over.wait(pause):
            before = time.monotonic()
            try:
                self.save()
                if is_failing:
                    self._attempt.note(f"The copy in {bucket_of(self._spec)} has caught up.")
                is_failing = False
            except Exception as failure:
                error = as_error(failure)
                if not is_failing and error.code != "moved" and not isinstance(failure, FileNotFoundError):
                    self._attempt.note(f"The copy is falling behind, and will be tried again. {self._explain(error)}")
                    is_failing = True
            # Often while the attempt is young, and never for more than half of the time.
            pause = min(max(1.0, (before - began) / 5, time.monotonic() - before), LONGEST_PAUSE)

    def _listen(self) -> None:
        while not self._is_over.wait(self._timeout):
            with contextlib.suppress(OffsiteError, OSError):  # the other thread reports a store that is away
                if not self._attempt.stop_requested():
                    self._heed_marks()

    def _heed_marks(self) -> None:
        marks, launch = self._marks(), self._spec["launch"]
        if marks.has(launch, STOP):
            moved = marks.moved(launch)
            if moved:
                give_way(self._attempt, moved)
            self._attempt.request_stop(make_end("stopped", "Stopped on request, by way of its bucket."))
            marks.add(launch, HEARD)

    def _require_run_here(self) -> None:
        """Once the run has gone on elsewhere, the bucket is its new host's."""
        if time.monotonic() > self._looked_at + 1:
            moved = self._marks().moved(self._spec["launch"])
            has_come_here = moved and self._spec["ran_at"] and moved["place"] == self._spec["place"]
            if moved and not has_come_here:
                give_way(self._attempt, moved)
                raise OffsiteError(str(_left(moved)["message"]), code="moved")
            self._looked_at = time.monotonic()

    def _save_patiently(self, end: End) -> Optional[OffsiteError]:
        """Only the keeper waits. Anyone else has a client that is waiting in turn."""
        began, pause, has_told = 0.0, 0.25, False
        while True:
            try:
                self.save(end)
                return None
            except Exception as failure:
                error = as_error(failure)
            began = began or time.monotonic()  # not before, since the copy itself may have taken long
            is_hurried = end["next"] or end["state"] == "lost" or self._attempt.stop_requested()
            left = began + self._timeout * (SHORT_PATIENCE if is_hurried else PATIENCE) - time.monotonic()
            if not self._threads or not isinstance(error, UnreachableError) or left <= 0:
                return error
            if not has_told and error.code == "bucket_away":
                self._attempt.note(f"The job has ended. Its last copy waits up to {left:.0f} s for the bucket.")
                has_told = True
            time.sleep(pause)
            pause = min(2 * pause, 5.0)

    def _record_lack(self, error: OffsiteError, end: End) -> End:
        run, name = self._attempt.run, self._spec["name"]
        watched = self._uploader.watched.get(run.path, {}) if self._uploader else {}
        message = f"The last copy to {bucket_of(self._spec)} was not made. {self._explain(error)} "
        if has_vanished(self._spec, run.path):
            message += "The bucket keeps the results that it had."
        else:
            message += f"The results are safe in {self._spec['work']}, and `offsite archive {name}` finishes the copy."
        lack = Unarchived(message=message, rotated={p: at for p, at in watched.items() if not os.path.lexists(at)})
        try:
            files.remove(self._attempt.file("reserve"))  # makes room on a full disk
            files.replace_json(self._attempt.file(UNARCHIVED), lack)
        except OSError:
            return {**end, "message": " ".join(filter(None, [end["message"], message]))}
        return end

    def _explain(self, error: OffsiteError) -> str:
        text = agent_log.blanked(" ".join([error.fact, *error.evidence.splitlines()[:3]]))
        has_expired = self._access and (self._access["expires"] or float("inf")) < time.time()
        if (has_expired or error.code == "bucket_keys") and not self._is_over.is_set():
            return f"{text.rstrip('.')}. `offsite archive {self._spec['name']}` brings fresh credentials."
        return text.rstrip(".") + "."


def is_archived(run: RunFolder) -> bool:
    with contextlib.suppress(OffsiteError):
        return os.path.exists(run.latest().file(ARCHIVED))
    return False


def give_way(attempt: Attempt, moved: Moved) -> End:
    """The attempt ends, and its host then refuses further ones, as after any move."""
    files.create_json(attempt.first.file(LEFT), moved)
    attempt.request_stop(_left(moved))
    return _left(moved)


def _left(moved: Moved) -> End:
    return make_end("given_up", f"The run has gone on from its bucket, on {moved['place']['host']}.")


def save_again(run: RunFolder, access: Access) -> None:
    """Gives a live run these keys, and makes the last copy of an ended one."""
    attempt = run.latest()
    if not attempt.end():
        path = run.secrets_file(attempt.spec["launch"])
        files.replace_json(path, {**(files.read_cache(path) or {}), STORE_ACCESS: json.dumps(access)})
        if run.latest().end():
            files.remove(path)
        return
    Archiver(attempt, access).save(attempt.end())
    files.remove(attempt.file(UNARCHIVED))
    files.remove(run.summary)


def after_lay_out(attempt: Attempt, had_vanished: bool) -> None:
    present = {}
    if attempt.number > 1:
        if not attempt.spec["in_place"]:
            _restore(attempt, had_vanished)
        results = list_results(attempt.spec, attempt.run.path, resumable=True)
        present = {RESULTS + path: results.locate(path) for path, each in results.entries.items() if each.kind in FILES}
    files.replace_json(attempt.file(PRESENT), present, sync=False)


def _restore(attempt: Attempt, had_vanished: bool) -> None:
    """Brings back the results that a purge has taken since the last attempt."""
    spec = attempt.spec
    try:
        store = Archiver(attempt).open()
        manifest = backups.stored_manifest(store, spec)
    except OffsiteError as error:
        if not had_vanished:
            return
        fact = "The work folder had gone, and its results could not be fetched from the bucket."
        raise OffsiteError(fact, str(error), "Resume it when the bucket answers.", error.code) from None
    # Of any other copy, the job may have deleted a file since.
    if not manifest or not (had_vanished or (manifest["complete"] and manifest["attempt"] == attempt.number - 1)):
        return
    entries = {
        path[len(RESULTS) :]: entry for path, entry in map(checked, manifest["files"]) if path.startswith(RESULTS)
    }
    missing = [
        (folder, path, entry, backups.object_name(manifest, RESULTS + part.locate(path)))
        for part, folder in zip(split_by_folder(Source(entries, str), spec), map(_made, (spec["work"], spec["output"])))
        for path, entry in part.entries.items()
        if not os.path.lexists(folder.at(path))
    ]
    blobs = store.list(manifest["results"]) if missing else {}

    def fetch(index: int) -> int:
        folder, path, entry, name = missing[index]
        blob = blobs.get(name[len(manifest["results"]) :])
        if entry.kind == LINK and stays_inside(path, entry.content):
            folder.link(entry.content, path)
        if entry.kind not in FILES or not blob:
            return 0
        backups.restore_file(store, name, blob, folder.at(path), entry)
        return 1

    for folder, path, _, _ in missing:
        folder.make(path.rpartition("/")[0])
    count = sum(in_threads(fetch, range(len(missing))))
    if count:
        attempt.note(f"Restored {count} missing result file(s) from {store.url}.")
    if not has_all_work(manifest, attempt.run, attempt.number - 1):
        attempt.note(f"{store.url} may lack the last of the run's work. Its copy is of attempt {manifest['attempt']}.")


def _made(path: str) -> Folder:
    os.makedirs(path, exist_ok=True)
    return Folder(os.path.realpath(path))
