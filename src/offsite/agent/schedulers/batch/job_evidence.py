"""What a batch job leaves on the shared disk, by which it is judged when the scheduler's word is not enough."""

import contextlib
import os
import time
from typing import Callable, List, NamedTuple, Optional, cast

from offsite.agent.runs.shared_disk import HEARTBEAT_SECONDS, age_of, disk_delay
from offsite.shared import files, paths, shares
from offsite.shared.compat import NotRequired
from offsite.shared.logs.lines import read_end
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, Spec, Submission

from .job_script import NOT_SHARED
from .listing import ListedJob, end_by, launch_tag

# How long a job must be missing from the queue, and silent, before it counts as gone.
SILENCE_SECONDS = 10.0
# And how long where the scheduler has given the job up.
MISSED_BEATS_SECONDS = 2.5 * HEARTBEAT_SECONDS
# And how long before the silence of a job that is listed as running is worth a word.
LONG_SILENCE_SECONDS = 60.0
_SHARE = "Set the target's `root` to a folder that the login node and the compute nodes share."


class BatchHandle(Submission):
    """A launch is a chain of jobs, or of arrays: link k runs its attempt k, if attempt k - 1 warrants it."""

    cluster: Optional[str]
    jobs: List[str]  # the id of each link
    index: Optional[int]  # the run's element in each, if they are arrays
    part: int  # which of the launch's arrays it is in
    name: str  # of the jobs
    at: float
    pack: NotRequired[List[str]]  # the names of all the runs that share its jobs
    gpus: NotRequired[int]  # on each node, where only the login node can work that out


class QueuedJob(NamedTuple):
    attempt: Attempt
    handle: BatchHandle
    link: int

    @property
    def tag(self) -> str:
        return launch_tag(self.attempt.spec["launch"], self.handle["part"], self.link)

    def log(self) -> Optional[str]:
        """The end of what the scheduler and the job's script printed; None if there is no such file."""
        name = self.tag + ".log" + ("" if self.handle["index"] is None else f"-{self.handle['index']}")
        path = os.path.join(launch_folder(self.attempt.spec), name)
        return read_end(path, 8192).decode("utf-8", "replace") if os.access(path, os.R_OK) else None


def job_of(attempt: Attempt) -> Optional[QueuedJob]:
    """None until its submission is recorded."""
    handle = cast(Optional[BatchHandle], attempt.submission())
    return QueuedJob(attempt, handle, attempt.number - attempt.spec["first_attempt"]) if handle else None


def launch_folder(spec: Spec) -> str:
    # Release 0.1 cannot read a cluster's runs with shares, so its `clean` would take their folder for a leftover.
    folder = paths.pack_folder if shares.fraction_of(spec["gpus"]) else paths.launch_folder
    return folder(spec["root"], spec["project"], spec["launch"])


def has_run(attempt: Attempt) -> bool:
    return "keeper" in attempt.started()


def record_cause(attempt: Attempt, cause: str) -> None:
    """A scheduler's SIGKILL can come before the end is written, and a cancel must not pass for a lost node."""
    with contextlib.suppress(OSError):
        files.replace_json(attempt.file("told.json"), {"cause": cause}, sync=False)


def has_settled(attempt: Attempt, job: Optional[ListedJob], history_delay: float = 0.0) -> bool:
    """Whether a job that is over, or not listed at all, can no longer turn out to have an end or to be alive."""
    delay, silence = disk_delay(attempt.path), age_of(attempt.file("pulse"))
    # A node that the scheduler cannot reach may still reach the disk, and run the job.
    is_given_up = job and (job.cause == "node_lost" or not job.explained)
    if is_given_up and silence is not None and silence < delay + MISSED_BEATS_SECONDS:
        return False
    patience = delay + (0 if job else SILENCE_SECONDS + (history_delay if has_run(attempt) else 0))
    if not patience:
        return True
    if job and job.ended:
        return time.time() - job.ended >= patience
    if silence is None:
        silence = age_of(attempt.file("missed"))
    if silence is None:
        files.touch(attempt.file("missed"))
    return (silence or 0) >= patience


def infer_end(queued: QueuedJob, job: Optional[ListedJob], cause_in_log: Callable[[str], Optional[str]]) -> End:
    """The end of an attempt whose job is gone and wrote none."""
    attempt, log = queued.attempt, queued.log()
    said = f"job {job.id}: {job.state}" if job else ""
    told = (files.read_cache(attempt.file("told.json")) or {}).get("cause")
    causes = [cause_in_log(log or ""), job.cause if job else None, told]
    # Every end from outside looks like a cancel, until something says more.
    cause = min(filter(None, causes), key=lambda cause: cause == "cancelled", default=None)
    if cause:
        return end_by(cause, said)
    evidence = "\n".join(([said] if said else []) + (log or "").strip().splitlines()[-8:])
    if has_run(attempt):
        if not job or not job.explained:
            return make_end("node_lost", "The job is gone without a record of its end, as when its node fails.")
        return _explained("vanished", "The job ended without a record of how.", evidence)
    if NOT_SHARED in (log or "") or (job and log is None):
        return _root_not_shared(attempt, evidence)
    if evidence:
        hint = "Check that a login shell starts without errors on the compute nodes, and that they have Python 3."
        return _explained("job_failed", "The job ended before it reached the command.", evidence, hint)
    fact = "The scheduler no longer knows the job, and it never started."
    guess = f"It may have been cancelled, or the compute nodes cannot see {attempt.spec['root']}."
    return _explained("never_started", fact + " " + guess, "", _SHARE)


def end_by_failed_start(queued: QueuedJob, job: ListedJob) -> End:
    evidence = f"job {job.id}, state {job.state}: {job.error}"
    if launch_folder(queued.attempt.spec) in evidence:
        return _root_not_shared(queued.attempt, evidence)
    evidence = "\n".join([evidence, *(queued.log() or "").strip().splitlines()[-8:]])
    hint = "Check your login files, or ask the administrator about the node. `offsite resume` tries again."
    return _explained("job_failed", "The scheduler could not start the job.", evidence, hint)


def is_long_silent(attempt: Attempt) -> bool:
    """A scheduler may list the job of a dead node as running until someone removes it."""
    silence = (age_of(attempt.file("pulse")) or 0) - LONG_SILENCE_SECONDS
    return silence > 0 and silence > disk_delay(attempt.path) and not attempt.outcome()


def _root_not_shared(attempt: Attempt, evidence: str) -> End:
    fact = f"The job could not start: the compute node cannot see or write {attempt.spec['root']}."
    return _explained("root_not_shared", fact, evidence, _SHARE)


def _explained(reason: str, fact: str, evidence: str, hint: str = "") -> End:
    """The parts are kept beside the whole message, so that a line of a log is never taken for the cure."""
    message = "\n".join(filter(None, (fact, evidence, hint)))
    return {**make_end(reason, message), "evidence": evidence, "hint": hint}
