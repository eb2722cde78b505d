"""Where a scheduler only counts GPUs and names none, a job claims its cards on each node as on a plain host."""

import re
from typing import Optional

from offsite.agent.gpus import nvidia
from offsite.agent.runs.spec import starts_own_tasks
from offsite.agent.schedulers.direct import Claimed, Direct
from offsite.shared import host
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import JobKeys, Spec


def claim_cards(attempt: Attempt, leader: Attempt) -> Optional[Claimed]:
    """Waits until they are free. None if there is nothing to choose from, or the run was stopped meanwhile."""
    spec, wanted = attempt.spec, _count(attempt.spec)
    if not wanted:
        return None
    direct = Direct(spec["target"])
    survey = direct.survey()
    job: JobKeys = dict(spec["job"], gpu_ids=[], gpu_memory=None, force=False)
    cards = nvidia.suitable(survey["gpus"], None, job)
    if not cards:
        why = survey["error"] or "nvidia-smi lists none that can be claimed."
        leader.note(f"{_node()}: the scheduler named no GPUs, so the job sees what the node shows. {why}")
        return None
    if len(cards) < wanted:
        leader.note(f"{_node()} shows only {len(cards)} usable GPUs, and {wanted} were asked for.")
    if starts_own_tasks(spec) and job["nodes"] > 1 and len(cards) > wanted:
        leader.note("The scheduler named no GPUs. offsite has claimed them on the first node, but not on the others.")
    # A job that has the whole node, or that a cgroup confines, sees only its own cards and has no others to wait for.
    job["force"] = len(cards) <= wanted and not any(card["fault"] for card in survey["gpus"])
    for card in (card for card in cards if job["force"] and not card["free"]):
        leader.note("{}: GPU {index} is the job's own, but it is not free: {why}.".format(_node(), **card))
    kind = (spec["gpus"] or {}).get("type")
    kind = kind if len(nvidia.suitable(cards, kind, job)) >= wanted else None  # a site has its own names for types
    request = {"count": min(wanted, len(cards)), "type": kind}
    own = Attempt(attempt.run, attempt.number, dict(spec, job=job, gpus=request))
    try:
        direct.reserve(own.spec, may_queue=False)
        return direct.take_reserved()
    except OffsiteError as error:
        leader.note(f"{_node()}: waiting for GPUs, which the scheduler counts as free. {error.evidence}")
    claimed = direct.allocate(own)
    return claimed if isinstance(claimed, Claimed) else None


def _count(spec: Spec) -> int:
    """For each node. `scheduler_args` wins, as it does in the request."""
    raw = re.findall(r"(?:[:=]n?gpus=|\bngpus=|\bgpu:(?:[\w.-]+:)?)(\d+)\b", " ".join(spec["job"]["scheduler_args"]))
    return int(raw[-1] if raw else (spec["gpus"] or {}).get("count") or 0)


def _node() -> str:
    return "Node " + host.hostname()
