"""Reads what Grid Engine's commands print. Only the list of jobs is read as XML: that of `qstat -j` can be invalid."""

import re
import time
from collections import Counter
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple
from xml.etree import ElementTree

from offsite.agent.schedulers.batch.listing import ENDED, RUNNING, WAITING, ListedJob, Node, Partition, tag_in
from offsite.shared.commands.grid_options import grid_seconds
from offsite.shared.errors import UnreachableError

from .site import Resource

Element = ElementTree.Element
# The codes of `failed` for a job that its node knew nothing of after a restart, or that was removed from a silent one.
_NODE_FAILURES = ("19", "21", "22")


class Limits(NamedTuple):
    hard: Optional[float]
    soft: Optional[float]


def parse_submission(stdout: str) -> Optional[str]:
    """An array is printed as 7.1-3:1."""
    matches: List[str] = re.findall(r"(?m)^(\d+)(?:\.\d+-\d+:\d+)?[ \t\r]*$", stdout)
    return matches[-1] if matches else None


def parse_jobs(xml: str) -> List[ListedJob]:
    return [_job(row, index) for row in _tree(xml).iter("job_list") for index in _indices(row)]


def with_details(jobs: Sequence[ListedJob], text: str) -> List[ListedJob]:
    """Adds what `qstat -j` says of the jobs that wait, or that could not be started."""
    records = {values.get("job_number"): values for values in _records(text, r"(\S[^:\n]*):")}
    return [_explained(job, records.get(job.id.partition(".")[0], {})) for job in jobs]


def parse_accounting(text: str) -> List[ListedJob]:
    jobs = []
    for values in (values for values in _records(text, r"(\w+)") if "jobnumber" in values):
        index = int(values["taskid"]) if values.get("taskid", "").isdigit() else None
        job_id, name = element_id(values["jobnumber"], index), values.get("jobname", "")
        failed, status = (" ".join(values.get(key, "0").split()) for key in ("failed", "exit_status"))
        state = f"exit status {status}" + ("" if failed == "0" else f", failed {failed}")
        job = ListedJob(job_id, ENDED, state, name, tag_in(name), index, _cause(failed, status, values))
        # A job that `qdel -f` has taken from a dead node is written down as a success.
        jobs.append(job._replace(explained=(failed, status) != ("0", "0")))
    return jobs


def element_id(number: str, index: Optional[int]) -> str:
    return number if index is None else f"{number}.{index}"


def parse_limits(xml: str, number: str) -> Limits:
    """The least of a running job's own limits and those of the queues that it is in."""
    found: List[Element] = []
    for queue in _tree(xml).iter("Queue-List"):
        for row in (row for row in queue.iter("job_list") if row.findtext("JB_job_number") == number):
            found += [*queue.findall("resource"), *row.findall("hard_request")]
    if not found:
        raise UnreachableError(f"qstat does not list job {number} in a queue.", code="no_answer")

    def least(name: str) -> Optional[float]:
        return min(
            filter(None, (grid_seconds(each.text or "") for each in found if each.get("name") == name)), default=None
        )

    return Limits(least("h_rt"), least("s_rt"))


def parse_partitions(xml: str, gpu: Optional[Resource]) -> List[Partition]:
    """qstat tells only what is left of a node's GPUs, so those of its jobs are added to that."""
    tree = _tree(xml)
    named = [(queue.findtext("name", "").partition("@"), queue) for queue in tree.iter("Queue-List")]
    instances = [(name, host, queue) for (name, _, host), queue in named]
    taken: Dict[str, float] = {}
    for _, host, queue in instances:
        for row in queue.iter("job_list") if gpu else ():
            times = int(row.findtext("slots", "1")) if gpu and gpu.counted == "YES" else 1
            taken[host] = taken.get(host, 0) + times * _amount(row, "hard_request", gpu)
    waiting: "Counter[str]" = Counter()
    for row in tree.findall("job_info/job_list"):
        for name in {(each.text or "").partition("@")[0] for each in row.findall("hard_req_queue")} or {""}:
            waiting[name] += len(_indices(row))
    partitions = []
    for name in dict.fromkeys(name for name, _, _ in instances):
        own = [(host, queue) for each, host, queue in instances if each == name]
        nodes = [_node(host, queue, gpu, taken.get(host, 0)) for host, queue in own]
        limits = [grid_seconds(queue.findtext("resource[@name='h_rt']", "")) or 0 for _, queue in own]
        rows = [row for _, queue in own for row in queue.iter("job_list")]
        running = len({(row.findtext("JB_job_number"), row.findtext("tasks")) for row in rows})
        limit = max(limits) if all(limits) else None
        partitions.append(Partition(name, False, limit, nodes, running, waiting[name] + waiting[""]))
    return partitions


def _tree(xml: str) -> Element:
    """Anything but a whole list is no answer, and must not pass for an empty queue."""
    whole = re.search(r"(?s)<job_info\b.*</job_info>", xml)
    try:
        return ElementTree.fromstring(re.sub(r"[\0-\x08\x0b-\x1f\ud800-\udfff]", "", whole.group() if whole else ""))
    except ElementTree.ParseError:
        raise UnreachableError("qstat gave no list of jobs.", xml[-300:], "Try again later.", "no_answer") from None


def _records(text: str, key: str) -> Iterator[Dict[str, str]]:
    """Records are parted by a line of equals signs, and a value goes on in indented lines."""
    for record in re.split(r"(?m)^={10,}$", text):
        pairs = re.findall(rf"(?m)^{key}[ \t]*(.*(?:\n[ \t]+.*)*)", record)
        yield {" ".join(name.split()): value.strip() for name, value in pairs}


def _indices(row: Element) -> List[Optional[int]]:
    """The waiting elements of an array share a row, as in 2,5-9:1."""
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", row.findtext("tasks", ""))
    indices: List[Optional[int]] = [n for a, b, step in spans for n in range(int(a), int(b or a) + 1, int(step or 1))]
    return indices or [None]


def _job(row: Element, index: Optional[int]) -> ListedJob:
    state, name = row.findtext("state", "?"), row.findtext("JB_name", "")
    is_running = bool(re.search("[rt]", state)) and not re.search("[EsST]", state)
    reason, message = (None, None) if is_running else _explain_wait(state, row.find("predecessor_jobs") is not None)
    return ListedJob(
        element_id(row.findtext("JB_job_number", ""), index),
        RUNNING if is_running else WAITING,
        state,
        name,
        tag_in(name),
        index,
        reason=reason,
        message=message,
        submitted=_moment(row.findtext("JB_submission_time", "")),
    )


def _explain_wait(state: str, has_predecessors: bool) -> Tuple[str, str]:
    if "E" in state:
        return "blocked", f"Grid Engine could not start the job (state {state}); `qstat -j` says why."
    if re.search("[sST]", state):
        return "suspended", "Grid Engine has suspended the job. Its time limit still counts."
    if "h" in state and has_predecessors:
        return "dependency", "Waiting for an earlier job to end."
    if "h" in state:
        return "held", "The job is held; `qrls` lets it go."
    return "pending", "Waiting in the queue." if state == "qw" else f"Grid Engine lists the job in state {state}."


def _explained(job: ListedJob, values: Dict[str, str]) -> ListedJob:
    if job.reason == "blocked":
        errors = [value for name, value in values.items() if name.startswith("error reason")]
        error = values.get(f"error reason {job.element or 1}") or "".join(errors[:1])
        return job._replace(error=re.sub(r"^[\d/]+ [\d:.]+ \[[\d:]+\]: (error: )?", "", error) or None)
    lines = [line.strip() for line in values.get("scheduling info", "").splitlines()]
    if job.reason != "pending" or not lines or "is turned off" in lines[0]:
        return job
    # A large cluster has a line for each node.
    said = "; ".join(lines if len(lines) < 4 else [lines[0], "...", lines[-1]])
    if re.search(r"exceeds limit|max_aj_instances|job limit|task concurrency", " ".join(lines)):
        return job._replace(reason="quota", message=f"Waiting because of a limit on running jobs ({said}).")
    if re.search(r"offers|is full|overload", " ".join(lines)):
        return job._replace(reason="resources", message=f"Waiting for resources to become free ({said}).")
    return job._replace(message=f"Waiting in the queue ({said}).")


def _cause(failed: str, status: str, values: Dict[str, str]) -> Optional[str]:
    if "enforced" in failed:
        if ("h_rt" in failed) != ("h_vmem" in failed):
            return "time_limit" if "h_rt" in failed else "out_of_memory"
        # One code stands for both limits, so the request has to tell them apart.
        asked = dict(re.findall(r"(h_rt|h_vmem)=([^\s,]+)", values.get("category", "")))
        used = float(re.sub(r"[^\d.]", "", values.get("ru_wallclock", "")) or 0)
        is_over = used + 1 >= (grid_seconds(asked.get("h_rt", "")) or float("inf"))
        return "out_of_memory" if "h_vmem" in asked and not is_over else "time_limit"
    if failed.partition(" ")[0] in _NODE_FAILURES:
        return "node_lost"
    return "cancelled" if failed.startswith("100") and status.startswith("137") else None


def _node(host: str, queue: Element, gpu: Optional[Resource], taken: float) -> Node:
    left = _amount(queue, "resource", gpu)
    total = round(left + taken)
    slots = int(queue.findtext("slots_total", "0")) - int(queue.findtext("slots_used", "0"))
    is_up = not queue.findtext("state")
    return Node(host, is_up, {"": total} if total else {}, {"": int(left)} if total else {}, max(0, slots))


def _amount(parent: Element, tag: str, resource: Optional[Resource]) -> float:
    number = re.match(r"\d*\.?\d+", parent.findtext(f"{tag}[@name='{resource.name}']", "")) if resource else None
    return float(number.group()) if number else 0.0


def _moment(text: str) -> Optional[float]:
    try:
        return time.mktime(time.strptime(text[:19], "%Y-%m-%dT%H:%M:%S"))
    except ValueError:
        return None
