"""Plain hosts: a first-come queue for this host's GPUs."""

import contextlib
import os
import signal
import time
from typing import TYPE_CHECKING, Dict, List, Optional, Sequence

from offsite.agent.gpus import claims
from offsite.agent.gpus.availability import read_gpus, suitable
from offsite.agent.runs.cloud_machine import cloud_machine
from offsite.shared import host, nvidia, processes
from offsite.shared.errors import BusyError, OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Gpu, Offer, Survey
from offsite.shared.schema import End, Gpus, JobKeys, Spec

from .base import Allocation, JobObservation, Scheduler, count_of, make_offer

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


class Direct(Scheduler):
    queues_attempts = False
    _reserved: Optional[Claimed] = None

    def survey(self) -> Survey:
        try:
            return {"gpus": self._read(), "error": None}
        except OffsiteError as error:
            return {"gpus": [], "error": " ".join([error.fact, *error.evidence.splitlines()[:2]])}

    def offer(self, job: JobKeys, gpus: Optional[Gpus], compare: bool) -> Offer:
        if not self.target["configured"]:
            from .detection import refusal_of

            refusal = refusal_of(self.target)
            if refusal:
                raise refusal
        if gpus is not None and gpus["count"] == 0:
            return make_offer(1, 1, gpus=gpus)
        if gpus is None and self.target["kind"] == "local":
            return make_offer(1, 1)
        cards = self._read()
        # A count that only the command implies is one of CPU processes on a host without GPUs.
        if not cards and (gpus is None or gpus.get("implied")):
            return make_offer(1, 1)
        return _offer(cards, job, gpus or {"count": 1, "type": None})

    def expect_launch(self) -> None:
        from . import standby

        standby.prepare()

    def reserve(self, spec: Spec, may_queue: bool) -> None:
        self._reserved = self._try_to_claim(spec, None)
        if self._reserved is None and spec["gpus"] and not may_queue:
            why = _offer(self._read(), spec["job"], spec["gpus"])["why"]
            raise BusyError("The GPUs are taken.", why, "Leave out --no-queue to wait for them.", "no_free_gpus")

    def take_reserved(self) -> Optional[Claimed]:
        reserved, self._reserved = self._reserved, None
        return reserved

    def submit(self, attempts: Sequence[Attempt]) -> List[str]:
        from . import standby

        reserved = self.take_reserved()
        try:
            for attempt in attempts:
                if attempt.spec["job"]["tmux"]:
                    from offsite.agent.runs import tmux

                    tmux.open_session(attempt)
            dispatcher = standby.take()
            owner = processes.identify(dispatcher.process.pid)
            for attempt in attempts:
                attempt.record_submission({"owner": owner}, sync=False)
            turns = [(attempt.run.path, attempt.number, attempt.spec["launch"]) for attempt in attempts]
            dispatch = standby.Dispatch(
                turns=turns, is_reserved=bool(reserved), cards=reserved.cards if reserved else None
            )
            dispatcher.hand_over(dispatch, reserved.descriptors if reserved else ())
        finally:
            if reserved:
                reserved.release()
        if reserved is None:
            attempts[0].update_progress(waits=True)
        if self.target["kind"] == "local":
            from .detection import login_node

            with contextlib.suppress(OffsiteError):  # the run has been handed over
                cluster = login_node(self.timeout)
                if cluster:
                    return [f"This looks like a login node of {cluster.name}, so keep the job small."]
        return []

    def observe(self, attempts: Sequence[Attempt]) -> List[JobObservation]:
        return [self._observation(attempt) for attempt in attempts]

    def interrupt(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            supervisor = attempt.progress().get("supervisor")
            if supervisor:
                processes.signal_if_alive(supervisor, signal.SIGUSR2)

    def cancel(self, attempts: Sequence[Attempt], running_too: bool) -> None:
        for attempt in attempts if running_too else ():
            for owner in (attempt.progress().get("supervisor"), attempt.started().get("keeper")):
                if owner:
                    processes.signal_if_alive(owner, signal.SIGKILL)

    def allocate(self, attempt: Attempt) -> Optional[Allocation]:
        spec = attempt.spec
        ticket: Optional[claims.Ticket] = None
        seen, asked_at, said = None, 0.0, ""
        try:
            while os.path.isdir(attempt.path) and not attempt.started():
                if attempt.stop_requested():
                    return Allocation()  # for the keeper to record the stop
                names = claims.Claims().names
                if names != seen or time.monotonic() - asked_at > ASK_DRIVER_SECONDS:
                    seen, asked_at = names, time.monotonic()
                    try:
                        claimed = self._try_to_claim(spec, ticket)
                        if claimed or not spec["gpus"]:
                            return claimed
                        cards = self._read()
                        fitting = suitable(cards, spec["gpus"]["type"], spec["job"])
                        ticket = ticket or claims.Ticket(card["uuid"] for card in fitting)
                        why = f"Waiting for GPUs: {_offer(cards, spec['job'], spec['gpus'])['why']}."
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

    def explain_termination(self, attempt: Attempt) -> End:
        machine = cloud_machine(self.target)
        message = "Something on the host ended offsite's supervisor: a shutdown, a logout or a kill."
        cause = machine.explain_termination(attempt) if machine else attempt.stop_requested()
        return cause or make_end("terminated", message)

    def _read(self) -> List[Gpu]:
        # Short of the client's own limit, so that it is the driver that gets the blame.
        return read_gpus(self.timeout * 0.9, self.target["gpu_busy_percent"])

    def _try_to_claim(self, spec: Spec, ticket: Optional[claims.Ticket]) -> Optional[Claimed]:
        request, force = spec["gpus"], spec["job"]["force"]
        if request is None or request["count"] == 0:
            return Claimed(None if request is None else [], [])
        fitting = suitable(self._read(), request["type"], spec["job"])
        wanted = count_of(request, max(1, len(fitting)))
        queue = claims.Claims()

        def is_ours(card: Gpu) -> bool:
            earlier = [name for name in queue.tickets(card["uuid"]) if ticket is None or name < ticket.name]
            return force or (card["free"] and not earlier)

        available = list(filter(is_ours, fitting))
        taken: List[Gpu] = []
        sockets: List[socket.socket] = []
        for card in available if len(available) >= wanted else ():
            held = claims.claim(card["uuid"], spec["name"], force)
            if held is not None:
                taken.append(card)
                sockets.extend(held)
            if len(taken) == wanted:
                return Claimed(taken, sockets)
        claims.release(sockets)
        return None

    def _observation(self, attempt: Attempt) -> JobObservation:
        started, progress = attempt.started(), attempt.progress()
        if started:
            owners = [started.get("keeper"), progress.get("supervisor")]
        elif attempt.number > attempt.first.number:
            owners = [Attempt(attempt.run, attempt.number - 1).started().get("keeper")]
        else:
            owners = [(attempt.submission() or {}).get("owner")]
        known = [owner for owner in owners if owner] or [attempt.spec["launcher"]]
        alive = [processes.is_alive(owner) for owner in known]
        if None in alive:
            return JobObservation(None, f"It was started on another machine, {known[0]['machine'].split()[0]}.")
        if any(alive) and any(owners):
            if started:
                return JobObservation(True)
            return JobObservation(True, progress.get("message") or "Waiting for its turn.", reason="waiting_for_gpus")
        if attempt.started() != started:
            return JobObservation(True)  # it changed hands while we looked
        if known[0]["boot"] != host.boot():
            return JobObservation(False, end=make_end("rebooted", "The host restarted while the run was live."))
        message = "offsite's processes on the host were killed, as a logout does where KillUserProcesses is set."
        return JobObservation(False, end=make_end("supervisor_killed", message))


def _offer(cards: List[Gpu], job: JobKeys, request: Gpus) -> Offer:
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


SCHEDULER = Direct
