"""The one process that knows that this is a cloud machine. It saves the runs, and ends the machine after the last.

Its orders: `machine` (id, name, target, spot, deadline, ...), `worker` of `workers`, `keep`, `ending` (delete or
stop), `requests` (see `Fleet.own_requests`), and `archive` with the `storage` address.
"""

import os
import threading
import time
from typing import List, Optional

from offsite.agent.backup.run_backup import all_runs
from offsite.agent.backup.upload import Uploader, post_notices
from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.runs.spec import grace_of
from offsite.shared import agent_log, files
from offsite.shared.errors import OffsiteError, as_error, encode_error
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import JobKeys
from offsite.shared.wire import Json

from . import deadline
from .bucket import Bucket
from .monitor_files import MonitorFiles
from .pod import BEAT_SECONDS, Pod
from .rate_limit import RateLimit
from .rest import Rest
from .shutdown import Shutdown

LOOK_SECONDS = 0.3
HOLD_SECONDS = 60.0  # a closed laptop's connection can stay open for hours, so a hold must be renewed
LINGER_SECONDS = 30.0  # for a connected client to see the last end, and to take a hold
PARTING_SECONDS = 1.0
LONGEST_SAVE_PAUSE = 60.0
LONGEST_MARGIN = 300.0
RESCUE_SECONDS = 90.0  # for Google to stop the machine before its deadline
RETRY_SECONDS = 10.0
NOTICE_PATIENCE = 70.0  # a rate limit refills each minute


def bucket_of(orders: Json, rest: Rest) -> Optional[Bucket]:
    return Bucket(rest, orders["storage"], orders["archive"]) if orders["archive"] else None


def upload_margin(machine: Json) -> float:
    """The time before its deadline that a machine keeps for the last upload."""
    return float(min(LONGEST_MARGIN, machine["lifetime"] / 5))


def stop_time(machine: Json, job: JobKeys) -> float:
    """When a job must be told to stop, for its grace to be over before the last upload."""
    grace = grace_of(job, machine["lifetime"] if job["grace"] is None else None)
    return float(machine["deadline"] - upload_margin(machine) - min(grace, job["time"] or grace))


def main(arguments: List[str]) -> int:
    _MachineMonitor(arguments[0]).run()
    return 0


class _MachineMonitor:
    def __init__(self, root: str) -> None:
        self.root, self.desk = root, MonitorFiles(root)
        self.orders = files.read_json(self.desk.orders) or {}
        self.machine: Json = self.orders["machine"]
        self.rest = Rest(deadline.token)
        self.bucket = bucket_of(self.orders, self.rest)
        self.uploader = self.bucket and Uploader(self.bucket, self.machine, self.orders["can_stop"])
        worker, workers = self.orders["worker"], self.orders["workers"]
        self.pod = Pod(self.bucket, self.machine["id"], worker, workers) if self.bucket and workers > 1 else None
        self.last_call: float = self.machine["deadline"] - upload_margin(self.machine)
        self.shutdown = Shutdown(self.machine)
        self.last_end: Optional[Json] = None  # of every live run, once the machine is going
        self.notices = RateLimit()
        self.listened_at = 0.0
        self.needed_at = time.time()

    def run(self) -> None:
        self.shutdown.listen()
        # In threads of their own, because an upload can take minutes.
        for duty in (self._enforce_limits, self._heed_shutdown, self._keep_disk_from_deadline, self._show_life):
            threading.Thread(target=duty, daemon=True).start()
        seen, answered, changed_at, saved_at = None, None, 0.0, 0.0
        while True:
            try:
                now = time.monotonic()
                found = run_status.observe(all_runs(self.root))
                asked = files.read_cache(self.desk.asked)
                news = [
                    asked,
                    [(view["id"], view.get("attempt"), view.get("state"), view.get("_moved")) for view in found],
                ]
                live = any(view.get("ended") is False for view in found)
                if live:
                    self.needed_at = time.time()
                    if self.pod:
                        self.pod.retract()
                elif self.shutdown.is_signalled:
                    self._save()
                    self._post_contents()
                    return
                elif self._is_in_charge() and self._may_close():
                    self._close()
                    return
                # Often while a run is young or the machine is about to go, and then once a minute.
                pause = 1.0 if self.shutdown.is_preempted else min(max(1.0, (now - changed_at) / 5), LONGEST_SAVE_PAUSE)
                is_due = news != seen or (live and self.bucket and now - saved_at > pause)
                if is_due and (self.bucket or asked != answered or self.notices.is_due()):
                    error = self._save()
                    files.replace_json(self.desk.saved, {"asked": asked, "error": error and encode_error(error)}, False)
                    seen, changed_at, saved_at = news, changed_at if news == seen else now, time.monotonic()
                    if error and self.bucket and (asked != answered or self.notices.is_due()):
                        self._post_contents()
                    answered = asked
            except Exception as failure:  # without its caretaker the machine would bill until its deadline
                agent_log.record(failure, "looking after the runs")
                time.sleep(RETRY_SECONDS)
            time.sleep(LOOK_SECONDS)

    def _enforce_limits(self) -> None:
        while True:
            time.sleep(1.0)
            with agent_log.logged("stopping the runs ahead of the machine's end"):
                if self.last_end:
                    stop_runs(all_runs(self.root), self.last_end)
                elif self._has_overdue_run():
                    message = "{} reached its lifetime, less the time for the job's grace and the last upload."
                    end = make_end("lifetime", message.format(self.machine["name"]))
                    stop_runs(all_runs(self.root), end)

    def _heed_shutdown(self) -> None:
        """Never waits for a run to end, as `_enforce_limits` does."""
        while True:
            with agent_log.logged("preparing for a shutdown"):
                self.last_end = self.shutdown.look()
                if self.last_end:
                    if self.shutdown.has_begun:
                        files.touch(self.desk.closing)
                    live = self._live_attempts()
                    for attempt in live:
                        attempt.request_stop(self.last_end)
                    if self.bucket:  # without one the disk stays, and the job may use every second
                        self.shutdown.end_grace(live)
            time.sleep(LOOK_SECONDS if self.shutdown.is_signalled else 1.0)

    def _has_overdue_run(self) -> bool:
        return any(time.time() > stop_time(self.machine, attempt.spec["job"]) for attempt in self._live_attempts())

    def _live_attempts(self) -> List[Attempt]:
        live = []
        for run in all_runs(self.root):
            with agent_log.logged("reading a run"):  # one damaged record must not spare the other runs
                attempt = run.latest()
                if attempt.spec and not attempt.end():
                    live.append(attempt)
        return live

    def _keep_disk_from_deadline(self) -> None:
        """The deadline deletes a machine even in the middle of its last upload. A stopped one has no deadline."""
        if self.orders["ending"] != "delete" or not self.orders["can_stop"]:
            return
        while time.time() < self.machine["deadline"] - min(RESCUE_SECONDS, upload_margin(self.machine) / 2):
            time.sleep(LOOK_SECONDS)
        if all_runs(self.root) and not os.path.exists(self.desk.closed):
            self._post_contents()
            self._end("stop")

    def _show_life(self) -> None:
        while self.pod and not self.orders["keep"]:
            time.sleep(BEAT_SECONDS)
            with agent_log.logged("telling the pod that this worker is alive"):
                self.pod.beat()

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
        files.touch(self.desk.closing)
        if self._is_needed() or any(view.get("ended") is False for view in run_status.observe(all_runs(self.root))):
            files.remove(self.desk.closing)
            return False
        return True

    def _save(self) -> Optional[OffsiteError]:
        try:
            if self.uploader:
                self.uploader.save(all_runs(self.root))
            else:
                self._post()
        except Exception as error:
            agent_log.record(error, "saving the runs")
            return as_error(error)
        return None

    def _post(self) -> None:
        self.notices.count()
        post_notices(all_runs(self.root), self.machine)

    def _post_contents(self) -> None:
        """So that clients know what the disk holds, and whether it can go, should the machine stop."""
        if self.orders["can_stop"]:
            with agent_log.logged("posting the runs' records"):
                self._post()

    def _close(self) -> None:
        """Results that are not in the bucket keep their disk: the machine stops, or if it cannot, keeps trying."""
        can_stop = self.orders["can_stop"]
        error = self._save()
        if self.bucket:
            retry_until = 0 if can_stop else self.machine["deadline"]
        else:
            retry_until = min(time.time() + NOTICE_PATIENCE, self.machine["deadline"])
        while error and time.time() < retry_until:
            time.sleep(RETRY_SECONDS)
            error = self._save()
        self._await_other_workers()
        if error:
            self._post_contents()
        ending = "stop" if error and can_stop else self.orders["ending"]
        if not self.orders["keep"] and not all_runs(self.root):
            ending = "delete"  # its client went before anything was launched
        self._end(ending, PARTING_SECONDS)  # for a reader that has just been let in

    def _end(self, ending: str, pause: float = 0.0) -> None:
        method, url = self.orders["requests"][ending]
        files.touch(self.desk.closed)
        time.sleep(pause)
        while not self.shutdown.is_signalled:
            with agent_log.logged(f"asking Google to {ending} the machine"):
                self.rest.call(method, url)
            time.sleep(RETRY_SECONDS)

    def _is_in_charge(self) -> bool:
        """Worker 0 ends a pod. The others report that they have saved, and step in if it falls silent."""
        if not self.orders["worker"]:
            return True
        if not self.pod or self._is_needed():
            return False
        if not self.pod.has_reported:
            error = self._save()
            if error:
                raise error
            self.pod.report()
        if time.time() < self.listened_at + RETRY_SECONDS:
            return False
        self.listened_at = time.time()
        return self.pod.others_are_done()

    def _await_other_workers(self) -> None:
        while self.pod and all_runs(self.root) and time.time() < self.machine["deadline"]:
            with agent_log.logged("waiting for the other workers"):
                if self.orders["worker"] or self.pod.others_are_done():
                    break
            time.sleep(LOOK_SECONDS if time.time() < self.needed_at + LINGER_SECONDS else RETRY_SECONDS)
        if self.pod:
            with agent_log.logged("removing the pod's reports"):
                self.pod.clear()
