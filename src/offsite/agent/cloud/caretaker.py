"""The one process that knows that this is a cloud machine. It saves the runs, and ends the machine after the last.

Its orders: `machine` (id, name, target, spot, deadline, ...), `worker` of `workers`, `keep`, `ending` (delete or
stop), `requests` (see `Fleet.own_requests`), and `archive` with the `storage` address.
"""

import contextlib
import os
import signal
import threading
import time
from typing import List, Optional

from .. import files, host, processes, views
from ..errors import OffsiteError, as_error, encode_error
from ..records import make_end
from ..stopping import stop_runs
from ..wire import Json
from . import deadline
from .bucket import Bucket
from .parcel import all_runs
from .rest import Rest
from .saving import Uploader, post_notices

LOOK_SECONDS = 0.3
HOLD_SECONDS = 60.0  # a closed laptop's connection can stay open for hours, so a hold must be renewed
LINGER_SECONDS = 30.0  # for a connected client to see the last end, and to take a hold
PARTING_SECONDS = 1.0
LONGEST_SAVE_PAUSE = 60.0
LONGEST_MARGIN = 300.0
RETRY_SECONDS = 10.0


class Desk:
    """The files through which clients and the caretaker talk. A restart begins with a clean one."""

    def __init__(self, root: str) -> None:
        self.folder = os.path.join(root, "cloud", host.boot())
        self.orders, self.caretaker, self.checked = self._at("orders"), self._at("caretaker"), self._at("checked")
        self.holds, self.visits = self._at("holds"), self._at("visits")  # folders, with a file for each session
        self.closing, self.closed = self._at("closing"), self._at("closed")  # before and after the last save
        self.asked, self.saved = self._at("asked"), self._at("saved")

    def _at(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def sign(self, book: str) -> None:
        files.make_private_folder(book)
        files.replace_json(os.path.join(book, str(os.getpid())), dict(processes.identify(), at=time.time()), False)

    def is_signed(self, book: str, within: float) -> bool:
        """By a session that is still there."""
        found = (files.read_cache(os.path.join(book, name)) for name in files.list_folder(book))
        return any(line and time.time() - line["at"] < within and processes.is_alive(line) for line in found)

    def is_tended(self) -> bool:
        identity = files.read_cache(self.caretaker)
        return bool(identity and processes.is_alive(identity))


def bucket_of(orders: Json, rest: Rest) -> Optional[Bucket]:
    return Bucket(rest, orders["storage"], orders["archive"]) if orders["archive"] else None


def reports_folder(machine_id: str) -> str:
    """Where a pod's workers say that they have saved."""
    return ".offsite/machines/{}/".format(machine_id)


def main(arguments: List[str]) -> int:
    _Caretaker(arguments[0]).run()
    return 0


class _Caretaker:
    def __init__(self, root: str) -> None:
        self.root, self.desk = root, Desk(root)
        self.orders = files.read_json(self.desk.orders) or {}
        self.machine: Json = self.orders["machine"]
        self.rest = Rest(deadline.token)
        self.bucket = bucket_of(self.orders, self.rest)
        self.uploader = self.bucket and Uploader(self.bucket, self.machine)
        # Ahead of the deadline, there must be time to stop the runs and to upload.
        self.last_call: float = self.machine["deadline"] - min(LONGEST_MARGIN, self.machine["lifetime"] / 5)
        self.preempted = self.shutting_down = self.reported = False
        self.reports = reports_folder(self.machine["id"])
        self.needed_at = time.time()

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "shutting_down", True))
        threading.Thread(target=self._enforce_limits, daemon=True).start()
        seen, changed_at, saved_at = None, 0.0, 0.0
        while True:
            try:
                now = time.monotonic()
                found = views.observe(all_runs(self.root))
                asked = files.read_cache(self.desk.asked)
                news = [
                    asked,
                    [(view["id"], view.get("attempt"), view.get("state"), view.get("_moved")) for view in found],
                ]
                live = any(view.get("ended") is False for view in found)
                if live:
                    self.needed_at = time.time()
                elif self.shutting_down:
                    self._save()
                    return
                elif self.orders["worker"]:
                    self._report_saved()
                elif self._may_close():
                    self._close()
                    return
                # Often while a run is young or the machine is about to go, and then once a minute.
                pause = 1.0 if self.preempted else min(max(1.0, (now - changed_at) / 5), LONGEST_SAVE_PAUSE)
                if news != seen or (live and self.bucket and now - saved_at > pause):
                    error = self._save()
                    files.replace_json(self.desk.saved, {"asked": asked, "error": error and encode_error(error)}, False)
                    seen, changed_at, saved_at = news, changed_at if news == seen else now, time.monotonic()
            except Exception:  # a full disk, say; without its caretaker the machine would bill until its deadline
                time.sleep(RETRY_SECONDS)
            time.sleep(LOOK_SECONDS)

    def _enforce_limits(self) -> None:
        """In a thread of its own, because an upload can take minutes."""
        while True:
            time.sleep(1.0)
            with contextlib.suppress(Exception):
                self.preempted = self.machine["spot"] and deadline.metadata("instance/preempted") == "TRUE"
            with contextlib.suppress(Exception):
                if self.preempted:
                    end = make_end("preempted", "preempted", "Google took back {}.".format(self.machine["name"]))
                    stop_runs(all_runs(self.root), end)
                elif time.time() > self.last_call:
                    end = make_end("timed_out", "lifetime", "{} reached its lifetime.".format(self.machine["name"]))
                    stop_runs(all_runs(self.root), end)

    def _is_needed(self) -> bool:
        if self.orders["keep"] or self.desk.is_signed(self.desk.holds, HOLD_SECONDS):
            self.needed_at = time.time()
        elif time.time() > self.needed_at + LINGER_SECONDS:
            return False
        elif all_runs(self.root) and not self.desk.is_signed(self.desk.visits, float("inf")):
            return False  # with no run yet, its client may only have lost the connection
        return time.time() < self.last_call

    def _may_close(self) -> bool:
        if self._is_needed():
            return False
        # A client signs and then looks for this file, so one of the two sees the other.
        _touch(self.desk.closing)
        if self._is_needed() or any(view.get("ended") is False for view in views.observe(all_runs(self.root))):
            files.remove(self.desk.closing)
            return False
        return True

    def _save(self) -> Optional[OffsiteError]:
        try:
            if self.uploader:
                self.uploader.save(all_runs(self.root))
            else:
                post_notices(all_runs(self.root), self.machine)
        except Exception as error:
            return as_error(error)
        return None

    def _close(self) -> None:
        """Results that are not in the bucket keep their disk: the machine stops, or if it cannot, keeps trying."""
        can_stop = self.orders["can_stop"]
        error = self._save()
        while error and self.bucket and not can_stop and time.time() < self.machine["deadline"]:
            time.sleep(RETRY_SECONDS)
            error = self._save()
        self._await_other_workers()
        if error and can_stop:
            with contextlib.suppress(Exception):
                post_notices(all_runs(self.root), self.machine)
        ending = "stop" if error and can_stop else self.orders["ending"]
        if not self.orders["keep"] and not all_runs(self.root):
            ending = "delete"  # its client went before anything was launched
        method, url = self.orders["requests"][ending]
        _touch(self.desk.closed)
        time.sleep(PARTING_SECONDS)  # for a reader that has just been let in
        while not self.shutting_down:
            with contextlib.suppress(Exception):
                self.rest.call(method, url)
            time.sleep(RETRY_SECONDS)

    def _report_saved(self) -> None:
        """A pod goes as a whole, and worker 0 ends it."""
        if self.bucket and not self.reported and not self._is_needed():
            error = self._save()
            if error:
                raise error
            self.bucket.write(self.reports + str(self.orders["worker"]), b"")
            self.reported = True

    def _await_other_workers(self) -> None:
        bucket, others = self.bucket, self.orders["workers"] - 1
        while bucket and others and all_runs(self.root) and time.time() < self.machine["deadline"]:
            with contextlib.suppress(OffsiteError):
                if len(bucket.list(self.reports)) == others:
                    others = 0
                    bucket.delete_all(self.reports)
            time.sleep(LOOK_SECONDS if time.time() < self.needed_at + LINGER_SECONDS else RETRY_SECONDS)


def _touch(path: str) -> None:
    with contextlib.suppress(OSError):
        open(path, "ab").close()
