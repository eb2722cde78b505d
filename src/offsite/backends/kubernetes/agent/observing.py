"""Judges an attempt that has no end by what Kubernetes lists, and by its lease."""

import time
from typing import List, Optional

from offsite.agent.runs.shared_disk import HEARTBEAT_SECONDS, age_of, disk_delay
from offsite.agent.schedulers.base import JobObservation
from offsite.agent.schedulers.batch.job_evidence import has_run
from offsite.agent.schedulers.batch.listing import end_by
from offsite.shared import processes
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import BEING_SUBMITTED, End

from .launches import GONE, Handle, indices_of, lease_file, lease_seconds, may_be_running
from .questions import AGAIN, ListedJob, ListedPod, Wait

SILENT_SECONDS = 15 * HEARTBEAT_SECONDS
DELETED = make_end("cancelled", "Its Job was deleted in Kubernetes.")
BETWEEN_PODS = Wait(reason="pending", message="Waiting for Kubernetes to make its next pod.")
NOT_YET = Wait(reason="pending", message="Waiting for its turn among the trials.")
STARTING = Wait(reason="pending", message="Its pod is starting.")


def unconfirmed(attempt: Attempt) -> JobObservation:
    """For an attempt with no submission."""
    spec = attempt.spec
    may_be_launching = processes.is_alive(spec["launcher"]) is not False
    if attempt.submission() or (may_be_launching and time.time() < spec["created"] + lease_seconds(spec)):
        return JobObservation(True, BEING_SUBMITTED, reason="pending")
    message = "The launch was cut off before Kubernetes confirmed it. The command did not run."
    return JobObservation(False, end=make_end("never_started", message))


def judge(attempt: Attempt, handle: Handle, job: Optional[ListedJob]) -> JobObservation:
    pods = [pod for pod in (job["pods"] if job else []) if pod["index"] in indices_of(attempt, handle)]
    seen = _begun(attempt, job, pods) if has_run(attempt) else _waiting(attempt, handle, job, pods)
    return seen._replace(job_id=handle["jobs"][0])


def _begun(attempt: Attempt, job: Optional[ListedJob], pods: List[ListedPod]) -> JobObservation:
    pod = next((pod for pod in pods if pod["name"] == attempt.started()["hosts"][0]), None)
    if pod and pod["exit_code"] is not None:
        is_alive = (age_of(lease_file(attempt)) or float("inf")) < disk_delay(attempt.path)  # its end may yet show
    else:
        is_alive = bool(pod and pod["is_running"]) or may_be_running(attempt)
    silence = age_of(lease_file(attempt)) or 0
    if is_alive and silence > SILENT_SECONDS:
        message = f"Its pod has given no sign of life for {silence:.0f} s. Its node may have failed."
        return JobObservation(True, message, reason="node_silent")
    if is_alive:
        return JobObservation(True)
    told = attempt.progress().get("ending")
    if pod and pod["cause"] and (pod["cause"] == "out_of_memory" or not told):
        return JobObservation(False, end=end_by(pod["cause"], pod["said"]))
    if told or not job:
        return JobObservation(
            False, end=told or make_end("node_lost", "Its pod and its Job are gone, and left no end.")
        )
    if pod and pod["exit_code"] is not None:
        # As the next pod would judge it, so that a further attempt does not depend on who looks first.
        return JobObservation(False, end=_with_evidence("node_lost", GONE, pod))
    return JobObservation(False, end=end_by("node_lost", pod["said"] if pod else "its pod is gone"))


def _waiting(attempt: Attempt, handle: Handle, job: Optional[ListedJob], pods: List[ListedPod]) -> JobObservation:
    if not job:
        return JobObservation(False, end=DELETED)
    earlier = (Attempt(attempt.run, number) for number in range(attempt.spec["first_attempt"], attempt.number))
    used = {name for each in earlier for name in each.started().get("hosts", [])}
    # A pack's pod may have failed while it ran another trial.
    failed = [pod for pod in pods if pod["name"] not in used and _has_failed(pod) and "pack" not in handle]
    if failed:
        hint = "Check the image, --memory and the target's `pod` file. `offsite resume` then tries again."
        end = _with_evidence("job_failed", "The pod ended before it reached the command.", failed[-1], hint)
        return JobObservation(False, end=end)
    if job["finished"] or set(job["spent"]).intersection(indices_of(attempt, handle)):
        fact = f"Its Job makes no further pod, and the command did not run. {job['finished'] or ''}"
        return JobObservation(False, end=make_end("never_started", fact.strip()))
    present = [pod for pod in pods if not pod["is_leaving"]]
    waits = [pod["wait"] for pod in present]
    if len(present) < attempt.spec["job"]["nodes"]:
        waits.append(job["wait"] or (BETWEEN_PODS if pods or used else NOT_YET if handle["index"] else STARTING))
    wait = min(filter(None, waits), key=lambda wait: wait["reason"] == "pending", default=STARTING)
    return JobObservation(True, wait["message"], reason=wait["reason"])


def _has_failed(pod: ListedPod) -> bool:
    return pod["exit_code"] not in (None, 0, AGAIN) and pod["cause"] in (None, "out_of_memory")


def _with_evidence(reason: str, fact: str, pod: ListedPod, hint: str = "") -> End:
    message = "\n".join(filter(None, (fact, pod["said"], hint)))
    return {**make_end(reason, message), "evidence": pod["said"], "hint": hint}
