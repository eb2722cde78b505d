"""The one process that knows that this is a cloud machine. It saves the runs, and ends the machine after the last."""

import os
import signal
import threading
import time
from typing import List, Optional

from offsite.agent.backup import Uploader, all_runs, pack
from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.archiving import is_archived
from offsite.agent.lifecycle.ending import clear_node
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.runs.spec import grace_of
from offsite.shared import agent_log, files
from offsite.shared.errors import OffsiteError, as_error, encode_error
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, JobKeys, RunStatus
from offsite.shared.stores.backups import MachineRecord

from . import deadline
from .bucket import Bucket
from .monitor_files import HOLD_SECONDS, EndAction, MonitorFiles, SaveAnswer, upload_margin
from .notices import RateLimit, post_notices
from .pod import Pod
from .rest import Rest, Token

POLL_SECONDS = 0.3
LINGER_SECONDS = 30.0  # for a connected client to see the last end, and to take a hold
CLOSING_SECONDS = 1.0
LONGEST_SAVE_PAUSE = 60.0
RESCUE_SECONDS = 90.0  # for Google to stop the machine before its deadline
RETRY_SECONDS = 10.0
NOTICE_PATIENCE = 70.0  # a rate limit refills each minute
HEARTBEAT_SECONDS = 60.0
# In a shutdown, about half of the time that is left goes to the job, and the rest to the last upload.
GRACE_AFTER_NOTICE = 60.0
GRACE_AFTER_SIGNAL = 15.0


def any_live(statuses: List[RunStatus]) -> bool:
    return any(status.get("ended") is False for status in statuses)


def stop_time(machine: MachineRecord, job: JobKeys) -> float:
    """When a job must be told to stop, for its grace to be over before the last upload."""
    grace = grace_of(job, machine["lifetime"] if job["grace"] is None else None)
    return machine["deadline"] - upload_margin(machine) - min(grace, job["time"] or grace)


def main(arguments: List[str]) -> int:
    _MachineMonitor(arguments[0]).run()
    return 0


class _MachineMonitor:
    def __init__(self, root: str) -> None:
        self.root, self.paths = root, MonitorFiles(root)
        self.settings = self.paths.read_settings()
        self.machine, archive = self.settings["machine"], self.settings["archive"]
        self.rest = Rest(Token(deadline.token))
        self.bucket = Bucket(self.rest, self.settings["storage"], archive) if archive else None
        self.uploader = self.bucket and Uploader(self.bucket, self.machine, self.settings["can_stop"])
        worker, workers = self.settings["worker"], self.settings["workers"]
        self.pod = Pod(self.bucket, self.machine["id"], worker, workers) if self.bucket and workers > 1 else None
        self.last_upload_at = self.machine["deadline"] - upload_margin(self.machine)
        self.shutdown = _Shutdown(self.machine)
        self.last_end: Optional[End] = None  # of every live run, once the machine is going
        self.notices = RateLimit()
        self.pod_checked_at = 0.0
        self.needed_at = time.time()

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self.shutdown.on_signal)
        # In threads of their own, because an upload can take minutes.
        for task in (self._enforce_limits, self._watch_shutdown, self._keep_disk_from_deadline, self._send_heartbeats):
            threading.Thread(target=task, daemon=True).start()
        seen, answered, changed_at, saved_at = None, None, 0.0, 0.0
        while True:
            try:
                now = time.monotonic()
                statuses = run_status.observe(all_runs(self.root))
                asked = files.read_cache(self.paths.asked)
                state = asked, [[each.get(key) for key in ("id", "attempt", "state", "_moved")] for each in statuses]
                live = any_live(statuses)
                if live:
                    self.needed_at = time.time()
                    if self.pod:
                        self.pod.retract()
                elif self.shutdown.is_signalled:
                    self._save()
                    self._post_contents()
                    return
                elif self._is_leader() and self._may_close():
                    self._close()
                    return
                # Often while a run is young or the machine is about to go, and then once a minute.
                pause = 1.0 if self.shutdown.is_preempted else min(max(1.0, (now - changed_at) / 5), LONGEST_SAVE_PAUSE)
                is_due = state != seen or (live and self.bucket and now - saved_at > pause)
                if is_due and (self.bucket or asked != answered or self.notices.is_due()):
                    error = self._save()
                    answer: SaveAnswer = {"asked": asked, "error": encode_error(error) if error else None}
                    files.replace_json(self.paths.saved, answer, sync=False)
                    seen, changed_at, saved_at = state, changed_at if state == seen else now, time.monotonic()
                    if error and self.bucket and (asked != answered or self.notices.is_due()):
                        self._post_contents()
                    answered = asked
            except Exception as failure:  # without its monitor the machine would bill until its deadline
                agent_log.record(failure, "looking after the runs")
                time.sleep(RETRY_SECONDS)
            time.sleep(POLL_SECONDS)

    def _enforce_limits(self) -> None:
        while True:
            time.sleep(1.0)
            with agent_log.logged("stopping the runs ahead of the machine's end"):
                if self.last_end:
                    stop_runs(all_runs(self.root), self.last_end)
                elif any(time.time() > stop_time(self.machine, each.spec["job"]) for each in self._live_attempts()):
                    message = "{} reached its lifetime, less the time for the job's grace and the last upload."
                    stop_runs(all_runs(self.root), make_end("lifetime", message.format(self.machine["name"])))

    def _watch_shutdown(self) -> None:
        """Never waits for a run to end, as `_enforce_limits` does."""
        while True:
            with agent_log.logged("preparing for a shutdown"):
                self.last_end = self.shutdown.poll()
                if self.last_end:
                    if self.shutdown.has_begun:
                        files.touch(self.paths.closing)
                    live = self._live_attempts()
                    for attempt in live:
                        attempt.request_stop(self.last_end)
                    if self.bucket:  # without one the disk stays, and the job may use every second
                        self.shutdown.end_grace(live)
            time.sleep(POLL_SECONDS if self.shutdown.is_signalled else 1.0)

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
        if self.settings["ending"] != "delete" or not self.settings["can_stop"]:
            return
        while time.time() < self.machine["deadline"] - min(RESCUE_SECONDS, upload_margin(self.machine) / 2):
            time.sleep(POLL_SECONDS)
        if all_runs(self.root) and not os.path.exists(self.paths.closed):
            self._post_contents()
            self._end("stop")

    def _send_heartbeats(self) -> None:
        while self.pod and not self.settings["keep"]:
            time.sleep(HEARTBEAT_SECONDS)
            with agent_log.logged("telling the pod that this worker is alive"):
                self.pod.heartbeat()

    def _is_needed(self) -> bool:
        if self.settings["keep"] or self.paths.has_session(self.paths.holds, HOLD_SECONDS):
            self.needed_at = time.time()
        elif time.time() > self.needed_at + LINGER_SECONDS:
            return False
        elif all_runs(self.root) and not self.paths.has_session(self.paths.visits, float("inf")):
            return False  # with no run yet, its client may only have lost the connection
        return time.time() < self.last_upload_at

    def _may_close(self) -> bool:
        if self._is_needed():
            return False
        # A client records its hold and then looks for this file, so one of the two sees the other.
        files.touch(self.paths.closing)
        if self._is_needed() or any_live(run_status.observe(all_runs(self.root))):
            files.remove(self.paths.closing)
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
        post_notices([pack(run, self.machine, with_results=False) for run in all_runs(self.root)])

    def _post_contents(self) -> None:
        """So that clients know what the disk holds, and whether it can go, should the machine stop."""
        if self.settings["can_stop"]:
            with agent_log.logged("posting the runs' records"):
                self._post()

    def _close(self) -> None:
        """Results that are not in the bucket keep their disk: the machine stops, or if it cannot, keeps trying."""
        can_stop = self.settings["can_stop"]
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
        ending: EndAction = "stop" if error and can_stop else self.settings["ending"]
        # Each keeper has archived its own run, or else the client went before anything was launched.
        if not self.settings["keep"] and all(map(is_archived, all_runs(self.root))):
            ending = "delete"
        self._end(ending, CLOSING_SECONDS)  # for a reader that has just been let in

    def _end(self, ending: EndAction, pause: float = 0.0) -> None:
        method, url = self.settings["requests"][ending]
        files.touch(self.paths.closed)
        time.sleep(pause)
        while not self.shutdown.is_signalled:
            with agent_log.logged(f"asking Google to {ending} the machine"):
                self.rest.call(method, url)
            time.sleep(RETRY_SECONDS)

    def _is_leader(self) -> bool:
        """Worker 0 ends a pod. The others report that they have saved, and step in if it falls silent."""
        if not self.settings["worker"]:
            return True
        if not self.pod or self._is_needed():
            return False
        if not self.pod.has_reported:
            error = self._save()
            if error:
                raise error
            self.pod.report()
        if time.time() < self.pod_checked_at + RETRY_SECONDS:
            return False
        self.pod_checked_at = time.time()
        return self.pod.others_are_done()

    def _await_other_workers(self) -> None:
        while self.pod and all_runs(self.root) and time.time() < self.machine["deadline"]:
            with agent_log.logged("waiting for the other workers"):
                if self.settings["worker"] or self.pod.others_are_done():
                    break
            time.sleep(POLL_SECONDS if time.time() < self.needed_at + LINGER_SECONDS else RETRY_SECONDS)
        if self.pod:
            with agent_log.logged("removing the pod's reports"):
                self.pod.clear()


class _Shutdown:
    """A machine that Google is taking down under its runs.

    A spot machine is given notice, which is polled for. With or without one, the shutdown itself sends SIGTERM
    and at once SIGHUP to every process that a login has started, and the power goes 30 seconds later at the earliest.
    """

    def __init__(self, machine: MachineRecord) -> None:
        self._machine = machine
        self.is_signalled = self.is_preempted = self.has_begun = False
        self._kill_at = float("inf")

    def poll(self) -> Optional[End]:
        """The end to record for live runs, if the machine is going."""
        has_begun = self.has_begun  # first, so that the notice is always read after the signal
        if self._machine["spot"] and not self.is_preempted:
            with agent_log.logged("asking whether the machine is preempted"):
                self.is_preempted = deadline.metadata("instance/preempted") == "TRUE"
        if self.is_preempted:
            self._kill_at = min(self._kill_at, time.monotonic() + GRACE_AFTER_NOTICE)
            return make_end("preempted", f"Google took back {self._machine['name']}.")
        if has_begun:
            return make_end("machine_gone", f"{self._machine['name']} was shut down while the run was live.")
        return None

    def end_grace(self, attempts: List[Attempt]) -> None:
        """Kills the jobs that would leave no time for the last upload. Their supervisors then record their ends."""
        for attempt in attempts if time.monotonic() > self._kill_at else ():
            clear_node(attempt, own_descendants=False)

    def on_signal(self, number: int, _: object) -> None:
        self.is_signalled = True
        if number == signal.SIGHUP:  # SIGTERM alone may be anyone's `kill`
            self.has_begun = True
            self._kill_at = min(self._kill_at, time.monotonic() + GRACE_AFTER_SIGNAL)
