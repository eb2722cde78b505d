"""A first-come queue for the GPUs of the machine on which this process runs."""

import contextlib
import os
import time
from typing import TYPE_CHECKING, Dict, List, Optional

from offsite.agent.gpus import claims
from offsite.agent.gpus.availability import read_gpus, suitable
from offsite.shared import nvidia
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Gpu, Offer
from offsite.shared.schema import Gpus, JobKeys, Spec, TargetKeys

from .base import Allocation, count_of, make_offer

if TYPE_CHECKING:
    import socket

LOOK_SECONDS = 0.25
ASK_DRIVER_SECONDS = 3.0


class Claimed(Allocation):
    def __init__(self, cards: Optional[List[Gpu]], sockets: List["socket.socket"]) -> None:
        """`cards` is None if no GPUs were asked for, and the job then sees what the host shows it."""
        super().__init__()
        self.cards = cards
        self.sockets = sockets
        # The job holds its claims too, in case it outlives offsite's own processes.
        self.descriptors = [held.fileno() for held in sockets]
        if cards is not None:
            self.gpu_count = len(cards)
            self.gpu_ids = [card["index"] for card in cards]
            self.gpu_uuids = [card["uuid"] for card in cards]

    def adjust(self, env: Dict[str, str]) -> None:
        if self.gpu_ids is not None:
            env.update(nvidia.mask_for(self.gpu_ids))

    def release(self) -> None:
        claims.release(self.sockets)


class GpuQueue:
    def __init__(self, target: TargetKeys, scope: str = claims.HOST) -> None:
        self.target, self.scope = target, scope

    def wait(self, attempt: Attempt) -> Optional[Allocation]:
        """None if the attempt was started elsewhere or withdrawn meanwhile."""
        spec = attempt.spec
        ticket: Optional[claims.Ticket] = None
        seen, asked_at, said = None, 0.0, ""
        try:
            while os.path.isdir(attempt.path) and not attempt.started():
                if attempt.stop_requested():
                    return Allocation()  # for the keeper to record the stop
                names = claims.Claims(self.scope).names
                if names != seen or time.monotonic() - asked_at > ASK_DRIVER_SECONDS:
                    seen, asked_at = names, time.monotonic()
                    try:
                        claimed = self.try_to_claim(spec, ticket)
                        if claimed or not spec["gpus"]:
                            return claimed
                        cards = self.read()
                        fitting = suitable(cards, spec["gpus"]["type"], spec["job"])
                        if not ticket and not attempt.gives_way():
                            ticket = claims.Ticket([card["uuid"] for card in fitting], self.scope)
                        why = f"Waiting for GPUs: {offer_of(cards, spec['job'], spec['gpus'])['why']}."
                    except OffsiteError as error:
                        why = f"Waiting for the driver: {error.fact} {error.evidence}"
                    if why != said:
                        with contextlib.suppress(OSError):  # a full disk must not end the wait
                            attempt.update_progress(waits=True, message=why)
                        said = why
                time.sleep(LOOK_SECONDS)
            return None
        finally:
            if ticket:
                claims.release(ticket.sockets)

    def read(self) -> List[Gpu]:
        # Short of the client's own limit, so that it is the driver that gets the blame.
        return read_gpus(self.target["timeout"] * 0.9, self.target["gpu_busy_percent"], self.scope)

    def try_to_claim(self, spec: Spec, ticket: Optional[claims.Ticket]) -> Optional[Claimed]:
        request, force = spec["gpus"], spec["job"]["force"]
        if request is None or request["count"] == 0:
            return Claimed(None if request is None else [], [])
        fitting = suitable(self.read(), request["type"], spec["job"])
        wanted = count_of(request, max(1, len(fitting)))
        queue = claims.Claims(self.scope)

        def is_ours(card: Gpu) -> bool:
            earlier = [name for name in queue.tickets(card["uuid"]) if ticket is None or name < ticket.name]
            return force or (card["free"] and not earlier)

        available = list(filter(is_ours, fitting))
        taken: List[Gpu] = []
        sockets: List[socket.socket] = []
        for card in available if len(available) >= wanted else ():
            held = claims.claim(card["uuid"], spec["name"], force, self.scope)
            if held is not None:
                taken.append(card)
                sockets.extend(held)
            if len(taken) == wanted:
                return Claimed(taken, sockets)
        claims.release(sockets)
        return None


def offer_of(cards: List[Gpu], job: JobKeys, request: Gpus) -> Offer:
    fitting = suitable(cards, request["type"], job)
    wanted = count_of(request, max(1, len(fitting)))
    indices = [card["index"] for card in fitting]
    if len(fitting) < wanted or (job["force"] and not set(job["gpu_ids"]).issubset(indices)):
        return make_offer(0, 0, "it has " + _inventory(cards), request)
    free = [card["index"] for card in fitting if job["force"] or (card["free"] and not card["waiting"])]
    busy = [f"GPU {c['index']} {c['why'] or 'promised to a waiting run'}" for c in fitting if c["index"] not in free]
    why = f"{wanted} needed, {len(free)} free ({'; '.join(busy)})"
    waiting = max(card["waiting"] for card in fitting)
    offer = make_offer(len(fitting) // wanted, len(free) // wanted, why, request, waiting)
    return {**offer, "preferred": set(job["gpu_ids"]).issubset(free)}


def _inventory(cards: List[Gpu]) -> str:
    sizes = [card["fault"] or f"{(card['memory_total_mib'] or 0) / 1024:.0f} GiB" for card in cards]
    kinds = [f"{card['name']} ({size})" for card, size in zip(cards, sizes)]
    text = ", ".join(f"{kinds.count(kind)} x {kind}" for kind in sorted(set(kinds))) or "no GPUs"
    mask = os.environ.get(nvidia.MASK)
    return text if mask is None or not cards else f"{text}, narrowed by {nvidia.MASK}={mask}"
