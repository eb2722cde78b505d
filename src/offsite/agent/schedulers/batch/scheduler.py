"""What Slurm and PBS have in common. A subclass knows one scheduler's commands and nothing of runs."""

import abc
import contextlib
import os
import time
from typing import Dict, List, Optional, Sequence, Tuple

from offsite.agent.runs.disk_cache import NETWORK_DELAY
from offsite.agent.runs.heartbeat import age_of, start_heartbeat
from offsite.agent.schedulers.base import Allocation, JobObservation, Offer, Scheduler
from offsite.shared import files, processes
from offsite.shared.commands.placeholders import fill_shell
from offsite.shared.commands.scheduler_options import Option, Request, clock
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError
from offsite.shared.records import run_folder
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Gpus, JobKeys, Spec, TargetKeys
from offsite.shared.tools import Reply
from offsite.shared.wire import Json

from . import job_evidence
from .allocation import BatchAllocation
from .commands import STEERING, Commands
from .job_script import START_VARIABLE
from .listing import ENDED, WAITING, Listed, Partition, describe_gpus, describe_partition, end_by, room_in
from .submission import Launch, Slot

ANY_NUMBER = 1_000_000
CLOCK_SLACK = 600.0


class BatchScheduler(Scheduler):
    """An instance talks to one cluster. A submission's handle has that `site()`, and:

    jobs    the id of each link of the chain: link k runs the launch's attempt k, if attempt k - 1 warrants it
    index   the run's element in each of those arrays, or None if they are plain jobs
    part, name, at    which of the launch's arrays it is, the jobs' name, and when they were queued
    """

    marker = ""
    submit_words: Sequence[str] = ()

    def __init__(self, target: TargetKeys, cluster: Optional[str] = None) -> None:
        super().__init__(target)
        self.cluster: Optional[str] = cluster or target.get("defaults", {}).get("cluster")
        self._commands: Optional[Commands] = None
        self._steering: Optional[str] = None  # what SLURM_CLUSTERS was at the submission; empty if it was not set

    # What a subclass answers.

    @abc.abstractmethod
    def open_commands(self) -> Commands: ...

    @abc.abstractmethod
    def request(self, spec: Spec) -> Request: ...

    @abc.abstractmethod
    def job_options(self, asked: List[Option], slot: Slot) -> List[Option]:
        """Its log must be TAG.log in the folder of submission, or TAG.log-INDEX for an array."""

    @abc.abstractmethod
    def accepted(self, stdout: str) -> Optional[str]:
        """The new job's id."""

    @abc.abstractmethod
    def look_up(self, slot: Slot) -> Optional[str]:
        """The id of the live job with this tag."""

    @abc.abstractmethod
    def element(self, job_id: str, index: Optional[int]) -> str: ...

    @abc.abstractmethod
    def list_jobs(self, ids: Sequence[str], history: bool) -> List[Listed]:
        """At least those of `ids` that the scheduler knows. Raises UnreachableError unless that is certain."""

    @abc.abstractmethod
    def remove(self, ids: Sequence[str]) -> None: ...

    @abc.abstractmethod
    def partitions(self) -> List[Partition]: ...

    @abc.abstractmethod
    def allocation(self, attempt: Attempt, handle: Json) -> BatchAllocation: ...

    @abc.abstractmethod
    def cause_in_log(self, text: str) -> Optional[str]: ...

    @abc.abstractmethod
    def cause_of_warning(self, job: Listed, spec: Spec) -> Optional[str]:
        """Why a job that is still listed as running has been sent SIGTERM, unless it was cancelled."""

    @abc.abstractmethod
    def join(self, spec: Spec, job_id: str, host: str, words: Sequence[str], terminal: bool) -> List[str]: ...

    @property
    def has_arrays(self) -> bool:
        return True

    def site(self) -> Json:
        steering = self.commands.env.get(STEERING, "")
        return {"cluster": self.cluster, "steering": steering}

    def at_site(self, handle: Json) -> "BatchScheduler":
        other = type(self)(self.target)
        other.cluster, other._steering = handle["cluster"], handle.get("steering")
        return other

    # Launching.

    @property
    def commands(self) -> Commands:
        if not self._commands:
            self._commands = self.open_commands()
            if self._steering is not None:
                self._commands.steer(self._steering)
        return self._commands

    def selection(self, default: str = "") -> str:
        """The shell text that chooses the cluster, or that only makes the commands available."""
        template = self.target["cluster_command"] or default
        if "{{" in template and not self.cluster:
            return ""
        return fill_shell(template, {"cluster": self.cluster or ""}, {})

    def answer(self, *words: str) -> str:
        reply = self.commands.ask(*words)
        if reply.status:
            raise no_answer(words[0], reply)
        return reply.stdout

    def survey(self) -> Json:
        try:
            partitions = self.partitions()
        except OffsiteError as error:
            return {"gpus": [], "error": summary_of(error), "partitions": []}
        return {
            "gpus": describe_gpus(partitions),
            "error": None,
            "partitions": list(map(describe_partition, partitions)),
        }

    def inventory(self) -> str:
        lines = [
            "  {name}: {nodes} nodes, {gpus_total} GPUs".format(**each)
            + (" ({})".format(each["gpu_type"]) if each["gpu_type"] else "")
            + (", up to " + clock(each["time_limit"]) if each["time_limit"] else "")
            for each in self.survey()["partitions"][:20]
        ]
        return "\n".join(["The cluster has:", *lines]) if lines else ""

    def offer(self, job: JobKeys, gpus: Optional[Gpus], compare: bool) -> Offer:
        self._choose(job)
        if not compare and not (gpus and (gpus["type"] or gpus["count"] == "all")):
            return Offer(ANY_NUMBER, ANY_NUMBER, gpus=gpus)
        everywhere = self.partitions()
        named = job["partition"] or self.commands.env.get("SBATCH_PARTITION") or ""
        chosen = [each for each in everywhere if each.name in named.split(",") or (each.default and not named)]
        chosen = chosen or everywhere
        gpus = gpus and _as_the_site_says(gpus, chosen)
        room = max([room_in(each, job, gpus) for each in chosen], default=0)
        why = "; ".join(
            "{name} has {gpus_free} of {gpus_total} GPUs free and {pending} jobs waiting".format(
                **describe_partition(each)
            )
            for each in chosen
        )
        return Offer(ANY_NUMBER, room, why, gpus, waiting=sum(each.pending for each in chosen))

    def reserve(self, spec: Spec, may_queue: bool) -> None:
        offer = None if may_queue else self.offer(spec["job"], spec["gpus"], compare=True)
        if offer and not offer.room:
            hint = "Leave out --no-queue to wait for a place."
            raise BusyError("The cluster has no room for the job now.", offer.why, hint, "no_room")

    def render(self, specs: Sequence[Spec]) -> str:
        self._choose(specs[0]["job"])
        folders = [run_folder.run_named(spec["root"], spec["project"], spec["name"]).path for spec in specs]
        return Launch(self, specs, folders).render()

    def submit(self, attempts: Sequence[Attempt]) -> List[str]:
        self._choose(attempts[0].spec["job"])
        launch = Launch(self, [attempt.spec for attempt in attempts], [attempt.run.path for attempt in attempts])
        try:
            for attempt, handle in zip(attempts, launch.queue()):
                attempt.record_submission(handle, sync=False)
        except BaseException:
            with contextlib.suppress(OffsiteError):
                if launch.queued():
                    self.remove(launch.queued())
            raise
        return launch.notices

    def _choose(self, job: JobKeys) -> None:
        if job["cluster"] and job["cluster"] != self.cluster:
            self.cluster, self._commands = job["cluster"], None

    # Watching and stopping.

    def observe(self, attempts: Sequence[Attempt]) -> List[JobObservation]:
        seen: Dict[str, JobObservation] = {}
        for scheduler, group in self._by_site(attempts):
            ids = [scheduler._id_of(attempt, handle) for attempt, handle in group]
            try:
                listing = _Listing(scheduler.list_jobs(ids, history=True))
            except OffsiteError as error:
                seen.update(
                    (a.path, JobObservation(None, summary_of(error), job_id=n)) for (a, _), n in zip(group, ids)
                )
                continue
            for (attempt, handle), job_id in zip(group, ids):
                seen[attempt.path] = scheduler._sighting(attempt, handle, job_id, listing.find(attempt, handle, job_id))
        return [seen.get(attempt.path) or self._unconfirmed(attempt) for attempt in attempts]

    def interrupt(self, attempts: Sequence[Attempt]) -> None:
        """The keeper looks for a stop request by itself, which spares the scheduler a call."""

    def cancel(self, attempts: Sequence[Attempt], running_too: bool) -> None:
        spent = (
            []
            if running_too
            else [a for a in attempts if a.number == a.spec["last_attempt"] and job_evidence.has_run(a)]
        )
        for scheduler, group in self._by_site([attempt for attempt in attempts if attempt not in spent]):
            links = [
                (attempt, handle, link, scheduler.element(job_id, handle["index"]))
                for attempt, handle in group
                for link, job_id in list(enumerate(handle["jobs"]))[job_evidence.link_of(attempt) :][::-1]
            ]
            # By what is listed, because an id that is no longer ours may be someone else's.
            listing = _Listing(scheduler.list_jobs([link[3] for link in links], history=False))
            jobs = [listing.find(attempt, handle, job_id, link) for attempt, handle, link, job_id in links]
            doomed = [job.id for job in jobs if job and (job.phase == WAITING or (running_too and job.phase != ENDED))]
            if doomed:
                scheduler.remove(doomed)

    def join_command(self, attempt: Attempt, rank: int, words: Sequence[str], terminal: bool) -> List[str]:
        handle, hosts = attempt.submission(), attempt.started().get("hosts", [])
        if not handle or rank >= len(hosts):
            fact = f"Run {attempt.run.name} has no node {rank} now."
            raise UsageError(fact, ", ".join(hosts), "Wait until it is running; nodes count from 0.", "no_node")
        scheduler = self.at_site(handle)
        return scheduler.join(attempt.spec, scheduler._id_of(attempt, handle), hosts[rank], words, terminal)

    def _by_site(self, attempts: Sequence[Attempt]) -> List[Tuple["BatchScheduler", List[Tuple[Attempt, Json]]]]:
        groups: Dict[Tuple[object, ...], List[Tuple[Attempt, Json]]] = {}
        for attempt in attempts:
            handle = attempt.submission()
            if handle:
                site = (handle["cluster"], handle.get("steering"), bool(handle.get("login")))
                groups.setdefault(site, []).append((attempt, handle))
        return [(self.at_site(group[0][1]), group) for group in groups.values()]

    def _id_of(self, attempt: Attempt, handle: Json) -> str:
        return self.element(handle["jobs"][job_evidence.link_of(attempt)], handle["index"])

    def _sighting(self, attempt: Attempt, handle: Json, job_id: str, job: Optional[Listed]) -> JobObservation:
        if job and job.phase != ENDED:
            if job.phase != WAITING:
                status = attempt.progress()  # of a job that has to wait for cards on its node
                reason = "waiting_for_gpus" if status.get("waits") else None
                return JobObservation(True, status.get("message"), job_id=job.id, reason=reason)
            files.remove(attempt.file("missed"))
            return JobObservation(True, job.message, None, job.id, job.start, job.reason)
        if not job_evidence.has_settled(attempt, job):
            return JobObservation(
                True, "The job has left the queue; looking for its record.", None, job_id, None, "settling"
            )
        log = job_evidence.job_log(attempt, handle)
        return JobObservation(
            False, None, job_evidence.post_mortem(attempt, job, log, self.cause_in_log(log or "")), job_id
        )

    def _unconfirmed(self, attempt: Attempt) -> JobObservation:
        if self._is_launching(attempt) or attempt.submission():
            return JobObservation(True, "Being submitted.", reason="pending")
        message = "The launch was cut off before the scheduler confirmed it. The command did not run."
        return JobObservation(False, end=make_end("never_started", message))

    def _is_launching(self, attempt: Attempt) -> bool:
        alive = processes.is_alive(attempt.spec["launcher"])
        if alive is not None:
            return alive
        silence = age_of(os.path.join(job_evidence.launch_folder(attempt.spec), "submitting"))
        since = time.time() - attempt.spec["created"] if silence is None else silence
        return bool(since < 2 * self.timeout + NETWORK_DELAY)

    # On a compute node.

    def allocate(self, attempt: Attempt) -> Optional[Allocation]:
        handle = self._await_release(_leader_of(attempt))
        if not handle:
            return None
        scheduler = self.at_site(handle)
        allocation = scheduler.allocation(attempt, handle)
        allocation.claim_unnamed_gpus(attempt, _leader_of(attempt))
        if attempt.spec["rank"] == 0:
            start_heartbeat(attempt.file("pulse"), allocation.released)
            allocation.deadline = allocation.deadline or scheduler._deadline(attempt, handle)
            allocation.ask_deadline = lambda: scheduler._listed_deadline(attempt, handle)
        else:
            allocation.deadline = None  # rank 0 watches it for all
        return allocation

    def explain_termination(self, attempt: Attempt) -> Json:
        attempt = _leader_of(attempt)
        handle = attempt.submission() or {}
        scheduler = self.at_site(handle)
        cause = self.cause_in_log(job_evidence.job_log(attempt, handle) or "")
        job_evidence.record_cause(attempt, cause or "cancelled")
        # Newer Slurm logs a preemption in the words of a cancel.
        job = None if cause not in (None, "cancelled") else scheduler._own_job(attempt, handle)
        if job and job.start and job.limit and time.time() >= job.start + job.limit:
            cause = "time_limit"
        elif job:
            cause = job.cause or scheduler.cause_of_warning(job, attempt.spec)
        job_evidence.record_cause(attempt, cause or "cancelled")
        return end_by(cause or "cancelled")

    def explain_disappearance(self, attempt: Attempt) -> Optional[Json]:
        """Waits while the job lives, as it may if someone has lifted the dependency."""
        while not attempt.end():
            observation = self.observe([attempt])[0]
            if observation.alive is None and job_evidence.has_settled(attempt, None):
                # This node cannot ask, but the scheduler would not have started us beside that job.
                log = job_evidence.job_log(attempt, attempt.submission() or {})
                return job_evidence.post_mortem(attempt, None, log, self.cause_in_log(log or ""))
            if observation.alive is False:
                return observation.end
            time.sleep(5 if observation.reason == "settling" else 30)
        return attempt.end()

    def _await_release(self, attempt: Attempt) -> Optional[Json]:
        """A job may start before its launch is complete. It runs nothing until then, so a launch can be undone."""
        pause = 0.01
        while True:
            launching = self._is_launching(attempt)
            files.list_folder(attempt.first.path)  # makes NFS forget that the file was missing
            handle = attempt.submission()
            if handle or not launching or attempt.end() or not os.path.isdir(attempt.path):
                return handle
            time.sleep(pause)
            pause = min(1.0, pause * 1.5)

    def _deadline(self, attempt: Attempt, handle: Json) -> Optional[float]:
        job = attempt.spec["job"]
        if job["time"] and not job["scheduler_args"] and not attempt.spec["script"]:
            return _job_start() + self.granted(job["time"])
        deadline = self._listed_deadline(attempt, handle)
        return None if deadline == float("inf") else deadline

    def _listed_deadline(self, attempt: Attempt, handle: Json) -> Optional[float]:
        start, listed = _job_start(), self._own_job(attempt, handle)
        return min(listed.start or start, start) + listed.limit if listed and listed.limit else None

    def granted(self, seconds: float) -> float:
        """Slurm counts whole minutes."""
        return -(-seconds // 60) * 60

    def _own_job(self, attempt: Attempt, handle: Json) -> Optional[Listed]:
        job_id = self._id_of(attempt, handle)
        try:
            return _Listing(self.list_jobs([job_id], history=False)).find(attempt, handle, job_id)
        except OffsiteError:
            return None


class _Listing:
    def __init__(self, jobs: Sequence[Listed]) -> None:
        self.by_tag = {(job.tag, job.element): job for job in sorted(jobs, key=lambda job: job.phase != ENDED)}
        self.by_id = {job.id: job for job in jobs}

    def find(self, attempt: Attempt, handle: Json, job_id: str, link: Optional[int] = None) -> Optional[Listed]:
        """Ids are used again after a reset. Where a tag was not kept, the name and the time must agree."""
        tagged = self.by_tag.get((job_evidence.tag_of(attempt, handle, link), handle["index"]))
        job = self.by_id.get(job_id)
        if tagged or not job or job.tag or job.name != handle["name"]:
            return tagged
        return job if (job.submitted or handle["at"]) > handle["at"] - CLOCK_SLACK else None


def no_answer(tool: str, reply: Reply) -> UnreachableError:
    return UnreachableError(f"{tool} failed.", reply.words, "Try again later.", "no_answer")


def summary_of(error: OffsiteError) -> str:
    return " ".join((error.fact, *error.evidence.splitlines()[-3:]))


def _job_start() -> float:
    return float(os.environ.get(START_VARIABLE) or time.time())


def _leader_of(attempt: Attempt) -> Attempt:
    folder = attempt.spec.get("leader_folder")
    return Attempt(run_folder.RunFolder(folder), attempt.number) if folder else attempt


def _as_the_site_says(gpus: Gpus, partitions: Sequence[Partition]) -> Json:
    """Gives a type its spelling here, and a number to `all`."""
    cards = {card for partition in partitions for node in partition.nodes for card in node.gpus.items()}
    kind, count = gpus["type"], gpus["count"]
    if kind:
        kinds = sorted({name for name, _ in cards})
        matches = [name for name in kinds if name.lower() == kind.lower()] or [n for n in kinds if kind in n.lower()]
        if len(matches) > 1:
            fact = f"The cluster has several types of GPU called {kind}."
            raise UsageError(fact, ", ".join(matches), "Name one of them in full.", "ambiguous_gpu")
        kind = matches[0] if matches else kind
    if count == "all":
        count = max([number for name, number in cards if not name or kind in (None, name)], default=0)
        if not count and not gpus.get("implied"):
            raise UsageError(
                "The partition has no such GPUs.", "", "See `offsite gpus`, and give --partition.", "no_gpus"
            )
    return dict(gpus, count=count, type=kind)
