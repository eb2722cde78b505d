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
from .rest import NETWORK_ERRORS, Rest
from .saving import Uploader, post_notices

LOOK_SECONDS = 0.3
HOLD_SECONDS = 60.0  # a closed laptop's connection can stay open for hours, so a hold must be renewed
LONGEST_SAVE_PAUSE = 60.0
LONGEST_MARGIN = 300.0
PEER_PATIENCE = 1800.0
RETRY_SECONDS = 10.0


class Desk:
    """The files through which clients and the caretaker talk. A restart begins with a clean one."""

    def __init__(self, root: str) -> None:
        self.folder = os.path.join(root, "cloud", host.boot())
        self.holds = os.path.join(self.folder, "holds")
        self.orders, self.caretaker, self.closing, self.asked, self.saved = (
            os.path.join(self.folder, name) for name in ("orders", "caretaker", "closing", "asked", "saved")
        )

    def is_held(self) -> bool:
        holds = (files.read_cache(os.path.join(self.holds, name)) for name in files.list_folder(self.holds))
        return any(hold and time.time() - hold["at"] < HOLD_SECONDS and processes.is_alive(hold) for hold in holds)

    def is_tended(self) -> bool:
        identity = files.read_cache(self.caretaker)
        return bool(identity and processes.is_alive(identity))


def bucket_of(orders: Json, rest: Rest) -> Optional[Bucket]:
    return Bucket(rest, orders["storage"], orders["archive"]) if orders["archive"] else None


def main(arguments: List[str]) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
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
        self.last_call = self.machine["deadline"] - min(LONGEST_MARGIN, self.machine["lifetime"] / 5)
        self.preempted = False

    def run(self) -> None:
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
                if not live and self._may_close():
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
            with contextlib.suppress(*NETWORK_ERRORS):
                self.preempted = self.machine["spot"] and deadline.metadata("instance/preempted") == "TRUE"
            with contextlib.suppress(Exception):
                if self.preempted:
                    end = make_end("preempted", "preempted", "Google took back {}.".format(self.machine["name"]))
                    stop_runs(all_runs(self.root), end)
                elif time.time() > self.last_call:
                    end = make_end("timed_out", "lifetime", "{} reached its lifetime.".format(self.machine["name"]))
                    stop_runs(all_runs(self.root), end)

    def _may_close(self) -> bool:
        if time.time() < self.last_call and (self.orders["keep"] or self.desk.is_held()):
            return False
        with contextlib.suppress(OSError):
            open(self.desk.closing, "ab").close()
        # A client writes its hold and then looks for this file, so one of the two sees the other.
        found = views.observe(all_runs(self.root))
        if (time.time() < self.last_call and self.desk.is_held()) or any(view.get("ended") is False for view in found):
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
        if self.orders["workers"] > 1 and not self._is_last_worker():
            return
        if error and can_stop:
            with contextlib.suppress(Exception):
                post_notices(all_runs(self.root), self.machine)
        ending = "stop" if error and can_stop else self.orders["ending"]
        if not self.orders["keep"] and not all_runs(self.root):
            ending = "delete"  # its client went before anything was launched
        method, url = self.orders["requests"][ending]
        while True:
            with contextlib.suppress(OffsiteError, *NETWORK_ERRORS):
                self.rest.call(method, url)
            time.sleep(RETRY_SECONDS)

    def _is_last_worker(self) -> bool:
        """A pod goes as a whole, so worker 0 waits until the others have saved."""
        folder = ".offsite/machines/{}/".format(self.machine["id"])
        if self.orders["worker"]:
            if self.bucket:
                self.bucket.write(folder + str(self.orders["worker"]), b"")
            return False
        give_up = min(time.time() + PEER_PATIENCE, self.machine["deadline"])
        while self.bucket and all_runs(self.root) and time.time() < give_up:
            with contextlib.suppress(OffsiteError):
                if len(self.bucket.list(folder)) == self.orders["workers"] - 1:
                    break
            time.sleep(1.0)
        return True
