"""Runs attempts as the jobs of a batch scheduler, through what interface.py asks of its back end."""

import contextlib
import os
import time
from typing import Dict, List, Optional, Sequence, Tuple

from offsite.agent.runs.needs import find_needed
from offsite.agent.runs.shared_disk import NETWORK_DELAY, age_of, start_heartbeat
from offsite.agent.schedulers.base import ANY_NUMBER, Allocation, JobObservation, make_offer
from offsite.shared import files, processes
from offsite.shared.errors import BusyError, OffsiteError, UsageError
from offsite.shared.records import run_folder
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Offer, Survey
from offsite.shared.schema import BEING_SUBMITTED, End, Gpus, JobKeys, Spec

from . import job_evidence, packing
from .interface import BatchInterface
from .job_evidence import QueuedJob, has_run, job_of
from .job_script import job_start
from .listing import ENDED, WAITING, ListedJob, describe_gpus, describe_partition, end_by, resolve_gpus, room_in
from .submission import BatchSubmission

CLOCK_SLACK = 600.0
# A handle's other keys say how to reach its cluster.
_OF_ONE_LAUNCH = ("jobs", "index", "part", "name", "at", "held", "pack", "gpus")


class BatchScheduler(BatchInterface):
    # Launching.

    def survey(self) -> Survey:
        try:
            partitions = self.partitions()
        except OffsiteError as error:
            return Survey(gpus=[], error=_summary_of(error), partitions=[])
        return Survey(gpus=describe_gpus(partitions), error=None, partitions=list(map(describe_partition, partitions)))

    def offer(self, job: JobKeys, gpus: Optional[Gpus], compare: bool) -> Offer:
        self._choose(job)
        if not compare and not (gpus and (gpus["type"] or gpus["count"] == "all")):
            return make_offer(ANY_NUMBER, ANY_NUMBER, gpus=gpus)
        everywhere = self.partitions()
        named = job["partition"] or self.default_partition()
        chosen = [each for each in everywhere if each.name in named.split(",") or (each.default and not named)]
        chosen = chosen or everywhere
        gpus = gpus and resolve_gpus(gpus, chosen)
        room = max([room_in(each, job, gpus) for each in chosen], default=0)
        load = "{name} has {gpus_free} of {gpus_total} GPUs free and {pending} jobs waiting"
        why = "; ".join(load.format_map(describe_partition(each)) for each in chosen)
        return make_offer(ANY_NUMBER, room, why, gpus, waiting=sum(each.pending for each in chosen))

    def reserve(self, spec: Spec, may_queue: bool) -> None:
        offer = None if may_queue else self.offer(spec["job"], spec["gpus"], compare=True)
        if offer and not offer["room"]:
            hint = "Leave out --no-queue to wait for a place."
            raise BusyError("The cluster has no room for the job now.", offer["why"], hint, "no_room")

    def render(self, specs: Sequence[Spec]) -> str:
        self._choose(specs[0]["job"])
        folders = [run_folder.run_named(spec["root"], spec["project"], spec["name"]).path for spec in specs]
        return BatchSubmission(self, specs, folders, self._needed_jobs(specs[0])).render()

    def submit(self, attempts: Sequence[Attempt]) -> List[str]:
        self._choose(attempts[0].spec["job"])
        needed = self._needed_jobs(attempts[0].spec)
        try:
            return self._submit(attempts, needed)
        except OffsiteError as error:
            # PBS refuses a dependency on a job that has just ended.
            if error.code != "refused" or not needed or self._needed_jobs(attempts[0].spec) == needed:
                raise
            return self.submit(attempts)

    def hold(self, attempts: Sequence[Attempt]) -> None:
        if self.hold_option:
            self._change_hold(attempts, True)

    def release(self, attempts: Sequence[Attempt]) -> None:
        self._change_hold(attempts, False)

    def _change_hold(self, attempts: Sequence[Attempt], held: bool) -> None:
        changing = [attempt for attempt in attempts if (attempt.submission() or {}).get("held", False) != held]
        for scheduler, jobs in self._by_cluster(changing):
            listed = zip(jobs, scheduler._find(jobs, history=False))
            ids = {job.handle["jobs"][0] for job, row in listed if row and row.phase == WAITING}
            # A job that is held must be on record as held, whatever step is the last to be done.
            if ids and not held:
                scheduler.set_held(sorted(ids), False)
            for job in jobs:
                job.handle["held"] = held
                job.attempt.record_submission(job.handle)
            if ids and held:
                scheduler.set_held(sorted(ids), True)

    def _needed_jobs(self, spec: Spec) -> Optional[List[str]]:
        """Every job that the needed runs still have. None if a dependency cannot say what is waited for."""
        chains = []
        for need in spec["needs"]:
            for run in (find_needed(spec["project"], each) if need["is_here"] else None for each in need["runs"]):
                attempt = run and run.latest()
                job = job_of(attempt) if attempt and attempt.spec["scheduler"] == spec["scheduler"] else None
                if not job or ("/" in need["name"] and (job.handle["index"] is not None or "pack" in job.handle)):
                    return None  # one trial of an array or of a pack
                if not job.attempt.end():
                    chains += _rest_of_chain(job)
        # The jobs of attempts that are not used get removed.
        if len(chains) > len({job.attempt.path for job in chains}) and self.deletes_dependants():
            return None
        listed = zip(chains, self._find(chains, history=False) if chains else [])
        live = [job for job, row in listed if row and row.phase != ENDED]
        if {job.attempt.path for job in live} != {job.attempt.path for job in chains}:  # as on another cluster
            return None
        return list(dict.fromkeys(job.handle["jobs"][job.link] for job in live))

    def _submit(self, attempts: Sequence[Attempt], needed: Optional[List[str]]) -> List[str]:
        specs, folders = [each.spec for each in attempts], [each.run.path for each in attempts]
        submission = BatchSubmission(self, specs, folders, needed)
        try:
            for attempt, handle in zip(attempts, submission.queue()):
                attempt.record_submission(handle, sync=False)
        except BaseException:
            with contextlib.suppress(OffsiteError):
                if submission.queued():
                    self.remove(submission.queued())
            raise
        return submission.notices

    def _choose(self, job: JobKeys) -> None:
        if job["cluster"] and job["cluster"] != self.cluster:
            self.cluster, self._commands = job["cluster"], None

    # Watching and stopping.

    def observe(self, attempts: Sequence[Attempt]) -> List[JobObservation]:
        seen: Dict[str, JobObservation] = {}
        for scheduler, jobs in self._by_cluster(attempts):
            try:
                listed = scheduler._find(jobs, history=True)
            except OffsiteError as error:
                for job in jobs:
                    seen[job.attempt.path] = JobObservation(None, _summary_of(error), job_id=scheduler._id_of(job))
            else:
                seen.update((job.attempt.path, scheduler._observation(job, row)) for job, row in zip(jobs, listed))
                stuck = [job.attempt for job, row in zip(jobs, listed) if row and row.error]
                with contextlib.suppress(OffsiteError):  # if one is started after all, it finds its end and exits
                    self.cancel(stuck, running_too=True)
        return [seen.get(attempt.path) or self._unconfirmed(attempt) for attempt in attempts]

    def cancel(self, attempts: Sequence[Attempt], running_too: bool) -> None:
        unspent = [a for a in attempts if running_too or a.number != a.spec["last_attempt"] or not has_run(a)]
        leaving = {attempt.spec["name"] for attempt in attempts}
        for scheduler, jobs in self._by_cluster(unspent):
            spare = [job for job in jobs if not packing.is_needed_by_others(job, leaving)]
            chains = [link for job in spare for link in _rest_of_chain(job)[::-1]]
            # By what is listed, because an id that is no longer ours may be someone else's.
            listed = filter(None, scheduler._find(chains, history=False) if chains else [])
            ids = [job.id for job in listed if job.phase == WAITING or (running_too and job.phase != ENDED)]
            if ids:
                scheduler.remove(list(dict.fromkeys(ids)))

    def join_command(self, attempt: Attempt, rank: int, words: Sequence[str], terminal: bool) -> List[str]:
        job, hosts = job_of(attempt), attempt.started().get("hosts", [])
        if not job or rank >= len(hosts):
            fact = f"Run {attempt.run.name} has no node {rank} now."
            raise UsageError(fact, ", ".join(hosts), "Wait until it is running; nodes count from 0.", "no_node")
        return self._holding(job).join(attempt.spec, self._id_of(job), hosts[rank], words, terminal)

    def _holding(self, job: QueuedJob) -> "BatchScheduler":
        return type(self)(self.target, job.handle)

    def _by_cluster(self, attempts: Sequence[Attempt]) -> List[Tuple["BatchScheduler", List[QueuedJob]]]:
        groups: Dict[str, List[QueuedJob]] = {}
        for job in filter(None, map(job_of, attempts)):
            way_there = [item for item in job.handle.items() if item[0] not in _OF_ONE_LAUNCH]
            groups.setdefault(repr(sorted(way_there)), []).append(job)
        return [(self._holding(jobs[0]), jobs) for jobs in groups.values()]

    def _id_of(self, job: QueuedJob) -> str:
        job_id, index = job.handle["jobs"][job.link], job.handle["index"]
        return job_id if index is None else self.element(job_id, index)

    def _find(self, jobs: Sequence[QueuedJob], history: bool) -> List[Optional[ListedJob]]:
        """Ids are used again after a reset. Where a tag was not kept, the name and the time must agree."""
        rows = self.list_jobs([self._id_of(job) for job in jobs], history)
        by_tag = {(row.tag, row.element): row for row in sorted(rows, key=lambda row: row.phase != ENDED)}
        by_id = {row.id: row for row in rows}

        def untagged(job: QueuedJob) -> Optional[ListedJob]:
            row, name, queued_at = by_id.get(self._id_of(job)), job.handle["name"], job.handle["at"]
            if not row or row.tag or row.name != name:
                return None
            return row if (row.submitted or queued_at) > queued_at - CLOCK_SLACK else None

        return [by_tag.get((job.tag, job.handle["index"])) or untagged(job) for job in jobs]

    def _observation(self, job: QueuedJob, listed: Optional[ListedJob]) -> JobObservation:
        if listed and listed.error:
            return JobObservation(False, end=job_evidence.end_by_failed_start(job, listed), job_id=listed.id)
        if listed and listed.phase == WAITING:
            files.remove(job.attempt.file("missed"))
            return JobObservation(True, listed.message, None, listed.id, listed.start, listed.reason)
        if listed and listed.phase != ENDED and job_evidence.is_long_silent(job.attempt):
            message = "The scheduler lists the job as running, but its node has gone silent. Tell the administrator."
            return JobObservation(True, message, job_id=listed.id, reason="node_silent")
        if listed and listed.phase != ENDED:
            progress = job.attempt.progress()  # of a job that has to wait for cards on its node
            reason = "waiting_for_gpus" if progress.get("waits") else None
            return JobObservation(True, progress.get("message"), job_id=listed.id, reason=reason)
        if not job_evidence.has_settled(job.attempt, listed, self.history_delay):
            message = "The job has left the queue; looking for its record."
            return JobObservation(True, message, job_id=self._id_of(job), reason="settling")
        is_withdrawn = self.lists_failed_starts and not listed and not has_run(job.attempt) and job.log() is None
        end = end_by("cancelled") if is_withdrawn else job_evidence.infer_end(job, listed, self.cause_in_log)
        return JobObservation(False, end=end, job_id=self._id_of(job))

    def _unconfirmed(self, attempt: Attempt) -> JobObservation:
        if self._is_launching(attempt) or attempt.submission():
            return JobObservation(True, BEING_SUBMITTED, reason="pending")
        message = "The launch was cut off before the scheduler confirmed it. The command did not run."
        return JobObservation(False, end=make_end("never_started", message))

    def _is_launching(self, attempt: Attempt) -> bool:
        alive = processes.is_alive(attempt.spec["launcher"])
        if alive is not None:
            return alive
        silence = age_of(os.path.join(job_evidence.launch_folder(attempt.spec), "submitting"))
        since = time.time() - attempt.spec["created"] if silence is None else silence
        return since < 2 * self.timeout + NETWORK_DELAY

    # On a compute node.

    def allocate(self, attempt: Attempt) -> Optional[Allocation]:
        job = self._await_submission(_leader_of(attempt))
        if not job:
            return None
        scheduler = self._holding(job)
        allocation = scheduler.allocation(attempt)
        allocation.is_packed = "pack" in job.handle
        allocation.claim_unnamed_gpus(attempt, job.attempt)
        if attempt.spec["rank"] == 0:
            start_heartbeat(attempt.file("pulse"), allocation.released)
            allocation.deadline = allocation.deadline or scheduler._deadline(job)
            allocation.ask_deadline = lambda: scheduler._listed_deadline(job)
        else:
            allocation.deadline = None  # rank 0 watches it for all
        return allocation

    def has_begun_to_end(self, attempt: Attempt) -> bool:
        job = job_of(attempt)
        return bool(job and self.cause_in_log(job.log() or ""))

    def explain_termination(self, attempt: Attempt) -> End:
        job = job_of(_leader_of(attempt))
        assert job, "no job gets past `allocate` without its handle"
        scheduler = self._holding(job)
        cause = self.cause_in_log(job.log() or "")
        job_evidence.record_cause(job.attempt, cause or "cancelled")
        # A scheduler may log a preemption in the words of a cancel.
        listed = None if cause not in (None, "cancelled") else scheduler._listed(job)
        if listed and listed.start and listed.limit and time.time() >= listed.start + listed.limit:
            cause = "time_limit"
        elif listed:
            cause = listed.cause or scheduler.cause_of_warning(listed, job.attempt.spec)
        job_evidence.record_cause(job.attempt, cause or "cancelled")
        return end_by(cause or "cancelled")

    def explain_disappearance(self, attempt: Attempt) -> Optional[End]:
        """Waits while the job lives, as it may if someone has lifted the dependency."""
        while not attempt.end():
            observation, job = self.observe([attempt])[0], job_of(attempt)
            if job and observation.alive is None and job_evidence.has_settled(attempt, None):
                # This node cannot ask, but the scheduler would not have started us beside that job.
                return job_evidence.infer_end(job, None, self.cause_in_log)
            if observation.alive is False:
                return observation.end
            time.sleep(5 if observation.reason == "settling" else 30)
        return attempt.end()

    def _await_submission(self, attempt: Attempt) -> Optional[QueuedJob]:
        """A job may start before its launch is complete. It runs nothing until then, so a launch can be undone."""
        pause = 0.01
        while True:
            launching = self._is_launching(attempt)
            files.list_folder(attempt.first.path)  # makes NFS forget that the file was missing
            job = job_of(attempt)
            if job or not launching or attempt.end() or not os.path.isdir(attempt.path):
                return job
            time.sleep(pause)
            pause = min(1.0, pause * 1.5)

    def _deadline(self, job: QueuedJob) -> Optional[float]:
        spec = job.attempt.spec
        if spec["job"]["time"] and not spec["job"]["scheduler_args"] and not spec["script"]:
            return job_start() + self.granted(spec["job"]["time"])
        deadline = self._listed_deadline(job)
        return None if deadline == float("inf") else deadline

    def _listed_deadline(self, job: QueuedJob) -> Optional[float]:
        start, listed = job_start(), self._listed(job)
        return min(listed.start or start, start) + listed.limit if listed and listed.limit else None

    def _listed(self, job: QueuedJob) -> Optional[ListedJob]:
        try:
            return self._find([job], history=False)[0]
        except OffsiteError:
            return None


def _rest_of_chain(job: QueuedJob) -> List[QueuedJob]:
    return [job._replace(link=link) for link in range(job.link, len(job.handle["jobs"]))]


def _summary_of(error: OffsiteError) -> str:
    return " ".join((error.fact, *error.evidence.splitlines()[-3:]))


def _leader_of(attempt: Attempt) -> Attempt:
    folder = attempt.spec["leader_folder"]
    return Attempt(run_folder.RunFolder(folder), attempt.number) if folder else attempt
