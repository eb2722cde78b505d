"""What a batch job has been given, read from its variables on a compute node."""

import os
import threading
import zlib
from typing import Dict, List, Optional

from offsite.agent.gpus.availability import room_on, suitable
from offsite.agent.runs.spec import starts_own_tasks
from offsite.agent.schedulers.base import Allocation, count_of
from offsite.agent.schedulers.direct import Direct
from offsite.agent.schedulers.gpu_queue import Claimed
from offsite.shared import host, nvidia, shares
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Gpus, JobKeys

from .job_script import START_VARIABLE


class BatchAllocation(Allocation):
    empty_mask = ""  # what the scheduler writes in the mask of a job that has no GPUs

    def __init__(self, attempt: Attempt, job_id: str, hosts: List[str], cards: str = "") -> None:
        """`cards` are the GPUs as the host numbers them, if the scheduler tells that apart from the job's own mask."""
        super().__init__()
        self.spec = attempt.spec
        self.job_id, self.hosts, self.starts_ranks = job_id, hosts, True
        self.is_packed = False  # whether other trials are in the same job
        self.released = threading.Event()
        self.claimed = Claimed(None, [])
        mask, gpus = os.environ.get(nvidia.MASK), self.spec["gpus"]
        wants_none = gpus and not gpus["count"]
        self.mask = "" if wants_none else (cards or None) if mask is None else mask.replace(self.empty_mask, "")
        entries = [entry for entry in ((self.mask and (cards or self.mask)) or "").split(",") if entry]
        self.gpu_count = len(entries) if self.mask is not None else count_of(gpus)
        self.gpu_ids = [int(entry) for entry in entries] if entries and all(map(str.isdigit, entries)) else None
        if self.gpu_ids:
            self.gpu_uuids = nvidia.uuids_of(self.gpu_ids, self.spec["target"]["timeout"])
        elif entries or not self.gpu_count:
            self.gpu_uuids = entries

    def gpus_asked_for(self) -> int:
        """On each node."""
        return count_of(self.spec["gpus"])

    def claim_unnamed_gpus(self, attempt: Attempt, leader: Attempt) -> None:
        """Where a scheduler only counts GPUs and names none, a job claims its cards on each node as on a plain host."""
        if self.mask is None and self.gpus_asked_for():
            pack = self.job_id if self.is_packed else None
            self.claimed = _claim_cards(attempt, leader, self.gpus_asked_for(), pack) or self.claimed
        if self.claimed.cards is not None:
            self.gpu_count, self.descriptors = self.claimed.gpu_count, self.claimed.descriptors
            self.gpu_ids, self.gpu_uuids = self.claimed.gpu_ids, self.claimed.gpu_uuids

    def adjust(self, env: Dict[str, str]) -> None:
        self.claimed.adjust(env)
        env.pop(START_VARIABLE, None)
        if self.mask is not None:
            env[nvidia.MASK] = self.mask

    def release(self) -> None:
        self.released.set()
        self.claimed.release()


def _claim_cards(attempt: Attempt, leader: Attempt, wanted: int, pack: Optional[str]) -> Optional[Claimed]:
    """Waits until they are free. None if there is nothing to choose from, or the run was stopped meanwhile.

    `pack` is the job's id, if its trials share a card. They share it with no other job, as the scheduler counts it.
    """
    spec, node = attempt.spec, "Node " + host.hostname()
    direct = Direct(spec["target"])
    if pack:
        direct.queue.sharer += f"_{zlib.crc32(pack.encode()):x}"
    fraction = shares.fraction_of(spec["gpus"]) if pack else None
    survey = direct.survey()
    job: JobKeys = {**spec["job"], "gpu_ids": [], "gpu_memory": None, "force": False}
    cards = suitable(survey["gpus"], None, job)
    if not cards:
        why = survey["error"] or f"{nvidia.TOOL} lists none that can be claimed."
        leader.note(f"{node}: the scheduler named no GPUs, so the job sees what the node shows. {why}")
        return None
    if len(cards) < wanted:
        leader.note(f"{node} shows only {len(cards)} usable GPUs, and {wanted} were asked for.")
    if starts_own_tasks(spec) and job["nodes"] > 1 and len(cards) > wanted:
        leader.note("The scheduler named no GPUs. offsite has claimed them on the first node, but not on the others.")
    # A job that has the whole node, or that a cgroup confines, sees only its own cards and has no others to wait for.
    job["force"] = len(cards) <= wanted and not any(card["fault"] for card in survey["gpus"])
    for card in (card for card in cards if job["force"] and not room_on(card, fraction)):
        leader.note(f"{node}: GPU {card['index']} is the job's own, but it is not free: {card['why']}.")
    kind = spec["gpus"]["type"] if spec["gpus"] else None
    kind = kind if len(suitable(cards, kind, job)) >= wanted else None  # a site has its own names for types
    request: Gpus = {"count": min(wanted, len(cards)), "type": kind, "fraction": fraction}
    own = Attempt(attempt.run, attempt.number, {**spec, "job": job, "gpus": request})
    try:
        direct.reserve(own.spec, may_queue=False)
        return direct.take_reserved()
    except OffsiteError as error:
        leader.note(f"{node}: waiting for GPUs, which the scheduler counts as free. {error.evidence}")
    claimed = direct.allocate(own)
    return claimed if isinstance(claimed, Claimed) else None
