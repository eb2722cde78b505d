"""Reads what the commands of PBS Pro, Torque and their imitations print. Only text: the JSON is often invalid."""

import re
import time
from typing import Dict, List, Optional, Set, Tuple

from offsite.agent.schedulers.batch.listing import ENDED, RUNNING, WAITING, ListedJob, Node, Partition, tag_in
from offsite.shared.commands.scheduler_options import seconds_in

from .request import OVER_SLURM, PRO, TORQUE

Attributes = Dict[str, str]

# The same number means different things in the two. 256 + N is signal N: TERM and KILL are what qdel sends.
_EXITS: Dict[str, Dict[str, Tuple[int, ...]]] = {
    PRO: {"time_limit": (-29,), "out_of_memory": (-26, -27), "node_lost": (-4, -11, -14, -20)},
    TORQUE: {"time_limit": (-11,), "out_of_memory": (-10,), "node_lost": (-4,)},
}
_CANCELS = (271, 265)
_BEING_REQUEUED = "60"  # a substate of PBS Pro


def form_in(version: str) -> str:
    """From what `qstat --version` printed. Slurm's imitation does not know the option."""
    if re.search(r"(?i)jobcli|slurm", version):
        return OVER_SLURM
    return PRO if "pbs_version" in version else TORQUE if re.search(r"(?mi)^version: ", version) else OVER_SLURM


def parse_submission(stdout: str) -> Optional[str]:
    matches: List[str] = re.findall(r"(?m)^(\d+(?:\[\])?(?:\.[\w.-]+)?)[ \t\r]*$", stdout)
    return matches[-1] if matches else None


def number_of(job_id: str) -> str:
    """Without the server, which is spelled in several ways."""
    return job_id.partition(".")[0]


def parse_records(text: str, heading: str) -> Dict[str, Attributes]:
    """Long values are wrapped with a newline and a tab, which Slurm's imitation uses to indent instead."""
    records = {}
    for record in re.split(rf"(?m)^{heading}[ \t]*", text)[1:]:
        name, _, body = record.partition("\n")
        body = body if body.startswith("\t") else body.replace("\n\t", "")
        records[name.strip()] = dict(re.findall(r"(?m)^[ \t]+([\w.]+) = (.*)$", body))
    return records


def parse_jobs(text: str, form: str) -> List[ListedJob]:
    records = parse_records(text, "Job Id:")
    return [_job(job_id, values, form) for job_id, values in records.items() if not _is_forgotten(values)]


def forgotten_ids(text: str) -> Set[str]:
    """The numbers of the elements that are listed, but of which as little is known as of an unknown job."""
    return {number_of(job_id) for job_id, values in parse_records(text, "Job Id:").items() if _is_forgotten(values)}


def ids_called(stderr: str, words: str) -> Set[str]:
    """The numbers of the jobs that qstat's complaints with these words are about."""
    lines = (line for line in stderr.splitlines() if words in line)
    return {number for line in lines for number in re.findall(r"(?<!\S)(\d+(?:\[\d*\])?)(?=\.|\s|$)", line)}


def cause_in_log(text: str) -> Optional[str]:
    match = re.search(r"=>> PBS: job killed: (walltime|[pv]*mem|node)", text)
    return {"walltime": "time_limit", "node": "node_lost"}.get(match.group(1), "out_of_memory") if match else None


def parse_partitions(nodes: str, queues: str) -> List[Partition]:
    """A node serves every queue unless it is tied to some."""
    records = parse_records(nodes, r"(?=\S)")
    known = [(_node(name, values), _queues_of(values)) for name, values in records.items() if "state" in values]
    partitions = []
    for name, values in parse_records(queues, "Queue:").items():
        counts = {state: int(n) for state, n in re.findall(r"(\w+):(\d+)", values.get("state_count", ""))}
        members = [node for node, tied in known if not tied or name in tied]
        limit = seconds_in(values.get("resources_max.walltime", ""))
        partitions.append(Partition(name, False, limit, members, counts.get("Running", 0), counts.get("Queued", 0)))
    return partitions


def _is_forgotten(values: Attributes) -> bool:
    """While an array lives, PBS Pro shows its attributes for an element that is over, whether or not that ran."""
    return values.get("job_state") == "X" and "exec_host" not in values


def _job(job_id: str, values: Attributes, form: str) -> ListedJob:
    state, name = values.get("job_state", "?"), values.get("Job_Name", "")
    index = re.search(r"\[(\d+)\]", job_id)
    # Torque adds the index to an element's name.
    name = re.sub(r"-\d+$", "", name) if index and form == TORQUE else name
    phase = ENDED if state in ("C", "F", "X") else RUNNING if state in ("R", "E", "B") else WAITING
    status = values.get("Exit_status") or values.get("exit_status")
    if index and form == PRO and "exec_host" not in values:
        status = None  # it is the array's
    limit = seconds_in(values.get("Resource_List.walltime", ""))
    reason, message = _explain_wait(state, values) if phase == WAITING else (None, values.get("comment"))
    cause = _cause(values, status, limit, form) if phase == ENDED else None
    return ListedJob(
        job_id,
        phase,
        "state {}{}".format(state, ", exit status " + status if status else ""),
        name,
        tag_in(name),
        int(index.group(1)) if index else None,
        "preempted" if _is_preempted(values, form) else cause,
        reason,
        message,
        submitted=_moment(values.get("qtime")),
        start=_moment(values.get("stime") or values.get("start_time") or values.get("estimated.start_time")),
        ended=_moment(values.get("obittime") or values.get("comp_time")),
        limit=limit,
        explained=status is not None or "exec_host" not in values,
    )


def _is_preempted(values: Attributes, form: str) -> bool:
    """PBS Pro does not use the word. It requeues the job, or its scheduler deletes it."""
    is_requeued = form == PRO and values.get("substate") == _BEING_REQUEUED
    return is_requeued or bool(re.search(r"(?i)preempt|terminated by Scheduler@", values.get("comment", "")))


def _cause(values: Attributes, status: Optional[str], limit: Optional[float], form: str) -> Optional[str]:
    if status is None or not status.lstrip("-").isdigit():
        return "cancelled" if "exec_host" not in values and form != OVER_SLURM else None
    if status == "0" and values.get("run_count", "1") != "1":
        return "node_lost"  # the status is that of a rerun, which found its attempt started
    used = seconds_in(values.get("resources_used.walltime", ""))
    if int(status) in _CANCELS:
        return "time_limit" if limit and used and used >= limit else "cancelled"
    return next((cause for cause, codes in _EXITS.get(form, {}).items() if int(status) in codes), None)


def _explain_wait(state: str, values: Attributes) -> Tuple[str, str]:
    # A waiting element is shown with its array's attributes, but always in state Q.
    comment = re.sub(r"^(Job Array Began|Subjob ).*", "", values.get("comment", ""))
    state = "H" if state == "Q" and values.get("Hold_Types", "n") != "n" else state
    if comment.startswith("Can Never Run"):
        code, words = "blocked", "It cannot start: it asks for more than the cluster has"
    elif state == "H" and "depend" in values and "u" not in values.get("Hold_Types", ""):
        code, words = "dependency", "Waiting for an earlier job to end"
    elif state == "H":
        code, words = "held", "The job is held; `qrls` lets it go"
    elif state == "W":
        code, words = "begin_time", "Waiting for its start time"
    elif re.search(r"Insufficient|[Nn]ot enough", comment):
        code, words = "resources", "Waiting for resources to become free"
    elif "limit" in comment:
        code, words = "quota", "Waiting because your jobs or your group's have reached a usage limit"
    else:
        code, words = "pending", "Waiting in the queue" if state == "Q" else "PBS lists the job in state " + state
    return code, words + (f" ({comment})." if comment else ".")


def _node(name: str, values: Attributes) -> Node:
    def number(*keys: str) -> int:
        return next((int(values[key]) for key in keys if values.get(key, "").isdigit()), 0)

    gpus = number("resources_available.ngpus", "gpus")
    statuses = re.findall(r"gpu_state=(\w+)", values.get("gpu_status", ""))
    used_gpus = number("resources_assigned.ngpus") or sum(status != "Unallocated" for status in statuses)
    spans = re.findall(r"(?:^|,)\s*(\d+)(?:-(\d+))?(?=[/,])", values.get("jobs", ""))  # Torque: 0-3,6/12.server
    used_cpus = number("resources_assigned.ncpus") or sum(int(high or low) - int(low) + 1 for low, high in spans)
    kind = values.get("resources_available.gpu_model") or values.get("resources_available.gpu_type", "")
    up = re.search(r"down|offline|unknown|[Ss]tale|unresolvable", values["state"]) is None
    free_cpus = max(0, number("resources_available.ncpus", "np") - used_cpus) if values["state"] == "free" else 0
    return Node(name, up, {kind: gpus} if gpus else {}, {kind: max(0, gpus - used_gpus)} if gpus else {}, free_cpus)


def _queues_of(node: Attributes) -> List[str]:
    return [name for name in (node.get("queue") or node.get("resources_available.Qlist", "")).split(",") if name]


def _moment(text: Optional[str]) -> Optional[float]:
    try:
        return time.mktime(time.strptime(text or "", "%a %b %d %H:%M:%S %Y"))
    except ValueError:
        return None
