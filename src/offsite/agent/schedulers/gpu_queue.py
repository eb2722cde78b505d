"""A first-come queue for the GPUs of the machine on which this process runs."""

import contextlib
import os
import time
from typing import TYPE_CHECKING, Callable, Dict, List, Optional

from offsite.agent.gpus import claims
from offsite.agent.gpus.availability import read_gpus, room_on, suitable
from offsite.shared import nvidia, shares
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Gpu, Offer
from offsite.shared.schema import Gpus, JobKeys, Spec, TargetKeys

from .base import Allocation, count_of, make_offer

if TYPE_CHECKING:
    import socket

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

    def relabel(self, run_name: str) -> None:
        claims.relabel(self.sockets, run_name)
        self.descriptors = [held.fileno() for held in self.sockets]

    def release(self) -> None:
        claims.release(self.sockets)


class GpuQueue:
    def __init__(self, target: TargetKeys, scope: str = claims.HOST) -> None:
        self.target, self.scope = target, scope
        self.sharer = str(os.getuid())

    def wait(self, attempt: Attempt, gives_way: Callable[[], bool]) -> Optional[Allocation]:
        """None if the attempt was started elsewhere or withdrawn meanwhile."""
        from offsite.agent.gpus.watch import Watch

        spec = attempt.spec
        ticket: Optional[claims.Ticket] = None
        seen, asked_at, said, watch = None, 0.0, "", Watch(self.scope)
        try:
            while os.path.isdir(attempt.path) and not attempt.started():
                if attempt.stop_requested():
                    return Allocation()  # for the keeper to record the stop
                names = claims.Claims(self.scope).names
                if names != seen or time.monotonic() - asked_at > ASK_DRIVER_SECONDS:
                    seen, asked_at = names, time.monotonic()
                    try:
                        cards = self.read() if count_of(spec["gpus"], 1) else []
                        claimed = self._claim_among(cards, spec, ticket)
                        if claimed or not spec["gpus"]:
                            return claimed
                        fitting = _fitting(cards, spec["job"], spec["gpus"])
                        if not ticket and not gives_way():
                            ticket = claims.Ticket([card["uuid"] for card in fitting], self.scope)
                            seen = names | ticket.names  # which is no reason to ask the driver again
                        why = f"Waiting for GPUs: {offer_of(cards, spec['job'], spec['gpus'])['why']}."
                    except OffsiteError as error:
                        why = f"Waiting for the driver: {error.fact} {error.evidence}"
                    if why != said:
                        with contextlib.suppress(OSError):  # a full disk must not end the wait
                            attempt.update_progress(waits=True, message=why)
                        said = why
                watch.pause(names)
            return None
        finally:
            watch.close()
            if ticket:
                claims.release(ticket.sockets)

    def read(self) -> List[Gpu]:
        # Short of the client's own limit, so that it is the driver that gets the blame.
        return read_gpus(self.target["timeout"] * 0.9, self.target["gpu_busy_percent"], self.scope, self.sharer)

    def try_to_claim(self, spec: Spec) -> Optional[Claimed]:
        return self._claim_among(self.read() if count_of(spec["gpus"], 1) else [], spec, None)

    def _claim_among(self, cards: List[Gpu], spec: Spec, ticket: Optional[claims.Ticket]) -> Optional[Claimed]:
        request, force = spec["gpus"], spec["job"]["force"]
        if request is None or request["count"] == 0:
            return Claimed(None if request is None else [], [])
        fitting, fraction = _fitting(cards, spec["job"], request), request.get("fraction")
        share = claims.Share(self.sharer, shares.parts_of(fraction)) if fraction else None
        wanted = count_of(request, max(1, len(fitting)))
        queue = claims.Claims(self.scope)

        def is_ours(card: Gpu) -> bool:
            earlier = [name for name in queue.tickets(card["uuid"]) if ticket is None or name < ticket.name]
            return force or (room_on(card, fraction) > 0 and not earlier)

        available = list(filter(is_ours, fitting))
        taken: List[Gpu] = []
        sockets: List[socket.socket] = []
        for card in available if len(available) >= wanted else ():
            held = claims.claim(card["uuid"], spec["name"], force, self.scope, share)
            if held is not None:
                taken.append(card)
                sockets.extend(held)
            if len(taken) == wanted:
                return Claimed(taken, sockets)
        claims.release(sockets)
        return None


def offer_of(cards: List[Gpu], job: JobKeys, request: Gpus) -> Offer:
    fitting, fraction = _fitting(cards, job, request), request.get("fraction")
    wanted = count_of(request, max(1, len(fitting)))
    indices = [card["index"] for card in fitting]
    if len(fitting) < wanted or (job["force"] and not set(job["gpu_ids"]).issubset(indices)):
        return make_offer(0, 0, "it has " + _inventory(cards), request)
    on_each = shares.how_many(fraction)
    rooms = [on_each if job["force"] else 0 if card["waiting"] else room_on(card, fraction) for card in fitting]
    free = [index for index, room in zip(indices, rooms) if room]
    busy = [f"GPU {card['index']} {_why_not(card, fraction)}" for card in fitting if card["index"] not in free]
    why = f"{fraction or wanted} needed, {len(free)} {'with room' if fraction else 'free'} ({'; '.join(busy)})"
    waiting = max(card["waiting"] for card in fitting)
    offer = make_offer(len(fitting) * on_each // wanted, sum(rooms) // wanted, why, request, waiting)
    return {**offer, "preferred": set(job["gpu_ids"]).issubset(free)}


def _fitting(cards: List[Gpu], job: JobKeys, request: Gpus) -> List[Gpu]:
    return suitable(cards, request["type"], job, request.get("fraction"))


def _why_not(card: Gpu, fraction: Optional[float]) -> Optional[str]:
    return "promised to a waiting run" if room_on(card, fraction) else card["why"]


def _inventory(cards: List[Gpu]) -> str:
    sizes = [card["fault"] or f"{(card['memory_total_mib'] or 0) / 1024:.0f} GiB" for card in cards]
    kinds = [f"{card['name']} ({size})" for card, size in zip(cards, sizes)]
    text = ", ".join(f"{kinds.count(kind)} x {kind}" for kind in sorted(set(kinds))) or "no GPUs"
    mask = os.environ.get(nvidia.MASK)
    return text if mask is None or not cards else f"{text}, narrowed by {nvidia.MASK}={mask}"
