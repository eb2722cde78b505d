"""Reads what Slurm's commands print."""

import collections
import re
import time
from typing import Dict, List, Optional, Tuple

from offsite.agent.schedulers.batch.listing import ENDED, RUNNING, WAITING, ListedJob, Node, Partition, tag_in
from offsite.shared.commands.scheduler_options import seconds_in

# The tag is in both the comment and the script's path, since a site's plugins may rewrite either.
QUEUE_FORMAT = "%i|%T|%r|%V|%S|%e|%l|%j|%k %o"
ACCOUNTING_FORMAT = "JobID,State,ExitCode,Submit,End,JobName"
NODE_FORMAT = "Partition:99,NodeList:99,StateCompact:32,Time:32,CPUsState:48,Gres:400,GresUsed:400"
LOAD_FORMAT = "%P|%T|%r"

# Slurm keeps adding states, so only these words are ends.
_ENDS = {
    "COMPLETED": None,
    "FAILED": None,
    "CANCELLED": "cancelled",
    "TIMEOUT": "time_limit",
    "DEADLINE": "cancelled",
    "OUT_OF_MEMORY": "out_of_memory",
    "NODE_FAIL": "node_lost",
    "BOOT_FAIL": "node_lost",
    "PREEMPTED": "preempted",
}
_REASONS = [
    (r"None$", "pending", "Waiting for the scheduler to consider the job"),
    (r"Resources$", "resources", "Waiting for resources to become free"),
    (r"Priority$", "priority", "Waiting behind jobs with a higher priority"),
    (r"DependencyNever", "blocked", "It cannot start: a job that it depends on has failed"),
    (r"Dependency", "dependency", "Waiting for an earlier job to end"),
    (r"JobArrayTaskLimit", "parallel", "Waiting for another trial to end, because of --parallel"),
    (r"BeginTime", "begin_time", "Waiting for its start time"),
    (r"JobHeld|.*[ _]held$", "held", "The job is held; `scontrol release` lets it go"),
    (r"ReqNodeNotAvail|Nodes required|NodeDown", "nodes_down", "The nodes that it needs are down, reserved or taken"),
    (r"Reservation", "reservation", "Waiting for its reservation to begin"),
    (r"Partition(Down|Inactive)", "partition_down", "The partition is not starting jobs now"),
    (r"Partition|BadConstraints|.*Per(Job|Node)", "blocked", "It cannot start: it asks for more than is allowed"),
    (r"Invalid|.*NotAllowed", "blocked", "It cannot start with this account or QOS"),
    (r"QOS|Assoc|Max", "quota", "Waiting because your jobs or your group's have reached a usage limit"),
]
_KILLS = {"TIME LIMIT": "time_limit", "PREEMPTION": "preempted", "NODE FAILURE": "node_lost", "": "cancelled"}


def parse_submission(stdout: str) -> Optional[Tuple[str, Optional[str]]]:
    """The job's id and cluster. Only a whole line counts, since sites print notices around it."""
    pattern = r"(?m)^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )([\w.-]+))?[ \t\r]*$"
    matches = re.findall(pattern, stdout)
    return (matches[-1][0], matches[-1][1] or None) if matches else None


def parse_queue(text: str) -> List[ListedJob]:
    jobs = []
    for row in _rows(text, 9):
        job_id, state, reason, submitted, start, end, limit, name, comment = row
        job = _job(job_id, state, name, submitted, end)
        job = job._replace(tag=tag_in(comment) or tag_in(name), start=_moment(start))
        job = job._replace(limit=float("inf") if limit == "UNLIMITED" else seconds_in(limit))
        if job.phase == WAITING:
            code, message = explain_wait(reason) if job.state == "PENDING" else ("pending", "Slurm says " + state + ".")
            job = job._replace(reason=code, message=message)
        jobs.append(job)
    return jobs


def parse_accounting(text: str) -> List[ListedJob]:
    """Running out of memory can show on a step alone."""
    rows = _rows(text, 6)
    killed = {row[0].partition(".")[0] for row in rows if row[1].startswith("OUT_OF_ME")}
    jobs = [_job(row[0], row[1], row[5], row[3], row[4]) for row in rows if "." not in row[0]]
    return [
        job._replace(cause="out_of_memory") if job.id in killed and job.phase == ENDED and not job.cause else job
        for job in jobs
    ]


def explain_wait(reason: str) -> Tuple[str, str]:
    code, words = next((row[1:] for row in _REASONS if re.match(row[0], reason)), ("pending", "Waiting in the queue"))
    return code, words + ("." if reason == "None" else f" ({reason}).")


def cause_in_log(text: str) -> Optional[str]:
    """Slurm writes why it ends a job to the job's standard error, just before the signal."""
    matches = re.findall(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ ?(.*?) ?\*\*\*", text)
    if not matches:
        return None
    # A requeue is how many sites preempt.
    why = matches[-1].upper().replace("JOB REQUEUE", "PREEMPTION")
    return next(cause for words, cause in _KILLS.items() if words in why)


def parse_partitions(nodes: str, load: str) -> List[Partition]:
    members: Dict[str, List[Node]] = {}
    limits = {}
    for row in (line.split() for line in nodes.splitlines()):
        if len(row) == 7 and row[4].count("/") == 3:
            partition, name, state, limit, cpus, configured, in_use = row
            gpus, used = parse_gres(configured), parse_gres(in_use)
            taken = {kind: used.get(kind, 0) if len(gpus) > 1 else sum(used.values()) for kind in gpus}
            free = {kind: max(0, count - taken[kind]) for kind, count in gpus.items()}
            up = re.fullmatch(r"(idle|mix|alloc|comp|plnd)[~#+-]?", state) is not None
            members.setdefault(partition, []).append(Node(name, up, gpus, free, int(cpus.split("/")[1])))
            limits[partition] = seconds_in(limit)
    jobs = collections.Counter(
        (partition, state)
        for partitions, state, reason in (line.split("|", 2) for line in load.splitlines() if line.count("|") >= 2)
        for partition in partitions.split(",")
        if not re.match(r"Dependency|JobHeld|BeginTime|JobArrayTaskLimit", reason)
    )
    # sinfo's own order changes from call to call.
    names = {shown: shown.rstrip("*") for shown in sorted(members, key=lambda name: (not name.endswith("*"), name))}
    return [
        Partition(name, name != shown, limits[shown], members[shown], jobs[name, "RUNNING"], jobs[name, "PENDING"])
        for shown, name in names.items()
    ]


def parse_gres(text: str) -> Dict[str, int]:
    """GPUs by type, from words such as gpu:4, gpu:a100:2(IDX:0,3) and gpu:(null):0(IDX:N/A)."""
    counts: Dict[str, int] = {}
    for item in re.sub(r"\([^)]*\)", "", text).split(","):
        match = re.fullmatch(r"gpu:(?:([^:]*):)?(?:no_consume:)?(\d+)", item)
        if match:
            kind = match.group(1) or ""
            counts[kind] = counts.get(kind, 0) + int(match.group(2))
    return counts


def expand_hosts(text: str) -> List[str]:
    """The names in a list such as gpu[01-03,07],rack[1-2]n4."""
    names: List[str] = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        match = re.search(r"\[([^\]]*)\]", item)
        if not match:
            names.append(item)
            continue
        for low, _, high in (span.partition("-") for span in match.group(1).split(",")):
            for number in range(int(low), int(high or low) + 1):
                names += expand_hosts(item[: match.start()] + str(number).zfill(len(low)) + item[match.end() :])
    return names


def _rows(text: str, width: int) -> List[List[str]]:
    rows = (line.strip().split("|", width - 1) for line in text.splitlines())
    return [row for row in rows if len(row) == width and row[0][:1].isdigit()]


def _job(job_id: str, state: str, name: str, submitted: str, end: str) -> ListedJob:
    word = re.split(r"[ +]", state)[0]
    phase = ENDED if word in _ENDS else RUNNING if word in ("RUNNING", "COMPLETING") else WAITING
    index = job_id.partition("_")[2]
    return ListedJob(
        job_id,
        phase,
        state,
        name,
        element=int(index) if index.isdigit() else None,
        cause=_ENDS.get(word),
        submitted=_moment(submitted),
        ended=_moment(end) if phase == ENDED else None,
    )


def _moment(text: str) -> Optional[float]:
    try:
        return float(text) if text.isdigit() else time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S"))
    except ValueError:
        return None
