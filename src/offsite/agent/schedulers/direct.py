"""Plain hosts, where offsite's own processes start each attempt once it has its GPUs."""

import contextlib
import signal
from typing import Callable, Dict, List, Optional, Sequence

from offsite.agent.runs import pool
from offsite.agent.runs.cloud_machine import cloud_machine
from offsite.shared import processes
from offsite.shared.errors import BusyError, OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Offer, Survey
from offsite.shared.schema import End, Gpus, JobKeys, Spec, Submission, TargetKeys

from .base import Allocation, JobObservation, Scheduler, make_offer
from .gpu_queue import Claimed, GpuQueue, offer_of


class Direct(Scheduler):
    queues_attempts = is_on_cluster = False

    def __init__(self, target: TargetKeys) -> None:
        super().__init__(target)
        self.queue = GpuQueue(target)
        self._reserved: Optional[Claimed] = None

    def survey(self) -> Survey:
        try:
            return {"gpus": self.queue.read(), "error": None}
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
        cards = self.queue.read()
        # A count that only the command implies is one of CPU processes on a host without GPUs.
        if not cards and (gpus is None or gpus.get("implied")):
            return make_offer(1, 1)
        return offer_of(cards, job, gpus or {"count": 1, "type": None})

    def expect_launch(self) -> None:
        from . import standby

        standby.prepare()

    def reserve(self, spec: Spec, may_queue: bool) -> None:
        self._reserved = self.queue.try_to_claim(spec)
        if self._reserved is None and spec["gpus"] and not may_queue:
            why = offer_of(self.queue.read(), spec["job"], spec["gpus"])["why"]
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
            turns = [(attempt.run.path, attempt.number, attempt.spec["launch"]) for attempt in attempts]
            dispatch = standby.Dispatch(
                turns=turns, is_reserved=bool(reserved), cards=reserved.cards if reserved else None
            )
            spec, submission = attempts[0].spec, Submission(owner=owner)
            if len(spec["pool"]) > 1:
                submission = pool.create(attempts)
                member = pool.Member(owner=owner, place=spec["place"], root=spec["root"], data={}, fresh=False)
                dispatch["member"] = pool.enter(pool.folder_of(attempts[0], submission), member)
            for attempt in attempts:
                attempt.record_submission(submission, sync=False)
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
        rolls: Dict[str, pool.Roll] = {}
        return [self._observation(attempt, rolls) for attempt in attempts]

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

    def allocate(self, attempt: Attempt, gives_way: Callable[[], bool] = bool) -> Optional[Allocation]:
        """While `gives_way` holds, every other run may go first."""
        return self.queue.wait(attempt, gives_way)

    def explain_termination(self, attempt: Attempt) -> End:
        machine = cloud_machine(self.target)
        message = "Something on the host ended offsite's supervisor: a shutdown, a logout or a kill."
        cause = machine.explain_termination(attempt) if machine else attempt.stop_requested()
        return cause or make_end("terminated", message)

    def _observation(self, attempt: Attempt, rolls: Dict[str, pool.Roll]) -> JobObservation:
        started, progress = attempt.started(), attempt.progress()
        if "moving" in started:
            return JobObservation(True, f"Moving to {started['moving']['to']['host']}.", reason="moving")
        if started:
            owners = [started.get("keeper"), progress.get("supervisor")]
        elif attempt.number > attempt.first.number:
            owners = [Attempt(attempt.run, attempt.number - 1).started().get("keeper")]
        else:
            submission = attempt.submission() or {}
            if "pool" in submission:
                folder = pool.folder_of(attempt, submission)
                rolls[folder] = rolls.get(folder) or pool.call_roll(folder)
                return _waiting_in_pool(attempt, rolls[folder])
            owners = [submission.get("owner")]
        known = [owner for owner in owners if owner] or [attempt.spec["launcher"]]
        alive = [processes.is_alive(owner) for owner in known]
        if None in alive:
            message = f"It was started on another machine, {known[0]['machine'].split()[0]}."
            if "container" in known[0]:
                message += " If that container is gone, the run is lost within five minutes."
            return JobObservation(None, message)
        if any(alive) and any(owners):
            if started:
                return JobObservation(True)
            return JobObservation(True, progress.get("message") or "Waiting for its turn.", reason="waiting_for_gpus")
        if attempt.started() != started:
            return JobObservation(True)  # it changed hands while we looked
        return JobObservation(False, end=pool.end_of_killed(known[0]))


def _waiting_in_pool(attempt: Attempt, roll: pool.Roll) -> JobObservation:
    if roll.end:
        # A dispatcher leaves as soon as the last trial has started.
        return JobObservation(True) if attempt.started() else JobObservation(False, end=roll.end)
    message = f"Waiting for its turn on {' or '.join(roll.hosts)}."
    for host, cause in sorted(roll.left_out.items()):
        message += f" {host} takes no trials, because its last ones could not run there ({cause})."
    return JobObservation(roll.is_alive_here or None, message, reason="waiting_for_gpus")


SCHEDULER = Direct
