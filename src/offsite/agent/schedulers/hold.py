"""Runs attempts inside a hold: as on a plain host, but on the hold's node and on the hold's GPUs."""

import os
import time
from typing import Callable, Dict, List, Optional, Sequence, Tuple, cast

from offsite.agent.runs.holds import EXPECT, ORDER, QUESTION, Hold
from offsite.agent.runs.shared_disk import HEARTBEAT_SECONDS, NETWORK_DELAY, age_of
from offsite.shared import files, nvidia, paths, processes
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError, UsageError
from offsite.shared.records import run_folder
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.replies import Gpu, Offer, Survey
from offsite.shared.schema import BEING_SUBMITTED, HOLD_COMMAND, End, Gpus, JobKeys, Spec, Submission

from . import scheduler_of, standby
from .base import Allocation, JobObservation, count_of, make_offer
from .direct import Direct
from .gpu_queue import GpuQueue, offer_of


class HoldHandle(Submission):
    hold: Tuple[str, int]  # its folder and its attempt


def queue_of(hold: Hold) -> GpuQueue:
    """With a scope of its own, since the hold itself may have claimed the same cards against the node's other jobs."""
    return GpuQueue(hold.attempt.spec["target"], "h" + hold.attempt.spec["launch"][:6])


class InHold(Direct):
    is_on_cluster = True

    # On the login node.

    def survey(self) -> Survey:
        try:
            hold = self._open_hold()
            return self._ask(hold) or {"gpus": [], "error": f"The hold {hold.name} has not started yet."}
        except OffsiteError as error:
            return {"gpus": [], "error": f"{error.fact} {error.evidence}".strip()}

    def offer(self, job: JobKeys, gpus: Optional[Gpus], compare: bool) -> Offer:
        hold = self._open_hold()
        survey = hold.last_survey()
        if survey is None:
            return _offer_while_queued(hold, gpus)
        if gpus and not gpus["count"]:
            return make_offer(1, 1, gpus=gpus)
        if compare or not _is_sound(survey):
            survey = self._ask(hold) or survey
        if survey["error"] and not survey["gpus"]:
            fact = f"The GPUs of the hold {hold.name} cannot be read."
            raise OffsiteError(fact, survey["error"], "Try again, or pass --gpus 0.", "gpu_driver")
        if not survey["gpus"] and (gpus is None or gpus.get("implied")):
            return make_offer(1, 1)
        os.environ.pop(nvidia.MASK, None)  # the login node's says nothing of these cards
        offer = offer_of(survey["gpus"], job, gpus or {"count": 1, "type": None})
        offer["why"] = f"in the hold {hold.name}, {survey['error'] or offer['why']}"
        return offer if compare else {**offer, "room": offer["capacity"]}

    def expect_launch(self) -> None:
        self._open_hold().post(EXPECT)

    def reserve(self, spec: Spec, may_queue: bool) -> None:
        offer = None if may_queue else self.offer(spec["job"], spec["gpus"], compare=True)
        if offer and not offer["room"]:
            raise BusyError("It cannot start now.", offer["why"], "Leave out --no-queue to wait.", "no_free_gpus")

    def submit(self, attempts: Sequence[Attempt]) -> List[str]:
        hold, spec = self._open_hold(), attempts[0].spec
        for attempt in attempts:
            attempt.record_submission(HoldHandle(hold=(hold.attempt.run.path, hold.attempt.number)), sync=False)
        if not hold.last_survey():
            attempts[0].update_progress(waits=True)
        turns = [(attempt.run.path, attempt.number, spec["launch"]) for attempt in attempts]
        dispatcher = standby.dispatcher_command()
        hold.post(ORDER + spec["launch"], {"at": time.time(), "dispatcher": dispatcher, "turns": turns})
        return _notices(hold, spec["job"])

    def observe(self, attempts: Sequence[Attempt]) -> List[JobObservation]:
        of_holds: Dict[str, JobObservation] = {}
        observations = []
        for attempt in attempts:
            hold = _hold_of(attempt)
            if hold and hold.attempt.path not in of_holds:
                of_holds[hold.attempt.path] = _observe_hold(hold)
            observations.append(self._observe_in(attempt, hold, of_holds[hold.attempt.path] if hold else None))
        return observations

    def join_command(self, attempt: Attempt, rank: int, words: Sequence[str], terminal: bool) -> List[str]:
        hold = _own_hold(attempt)
        return scheduler_of(hold.attempt.spec).join_command(hold.attempt, rank, words, terminal)

    def _open_hold(self) -> Hold:
        named = self.target["hold"]
        assert named
        name = named["name"]
        run = run_folder.run_named(paths.expand(self.target["root"]), named["project"], name)
        again = f"Make another with `offsite hold`, or queue a job of its own with --on {self.target['name']}."
        if not run.identity() or run.latest().spec["command"] != HOLD_COMMAND:
            raise UsageError(f"There is no longer a hold called {name}.", "", again, "no_hold")
        hold = Hold(run.latest())
        end = hold.closing() or (_observe_hold(hold).end if hold.attempt.started() else None)
        if end:
            hint = f"`offsite resume {name} -d` queues it again. --on {self.target['name']} queues a job of its own."
            raise BusyError(f"{end['message']} It takes no more runs.", "", hint, "hold_ended")
        return hold

    def _ask(self, hold: Hold) -> Optional[Survey]:
        """As it is now, or None if the hold has not started."""
        if not hold.last_survey():
            return None
        question, give_up = hold.post(QUESTION + files.unique_word()), time.monotonic() + self.timeout * 0.9
        while files.exists_now(question):
            if time.monotonic() > give_up:
                files.remove(question)
                fact = f"The hold {hold.name} did not answer."
                raise UnreachableError(fact, "", f"See `offsite show {hold.name}`.", "no_answer")
            time.sleep(0.01)
        return hold.last_survey()

    def _observe_in(self, attempt: Attempt, hold: Optional[Hold], of_hold: Optional[JobObservation]) -> JobObservation:
        if of_hold and of_hold.alive is not True:
            return of_hold
        is_launching = _is_launching(attempt)  # first, since a launcher posts its order and then ends
        owner = (attempt.submission() or {}).get("owner")
        if not hold or not of_hold or not (owner or hold.order(ORDER + attempt.spec["launch"])):
            if is_launching or (attempt.submission() or {}).get("owner") != owner:
                return JobObservation(True, BEING_SUBMITTED, reason="submitting")
            message = "The launch was cut off before it reached the hold. The command did not run."
            return JobObservation(False, end=make_end("never_started", message))
        if of_hold.reason:
            return of_hold
        if owner and processes.is_alive(owner) is not None:  # on the node, where the hold's server looks after it
            (observation,) = super().observe([attempt])
            end = observation.end and hold.ending()
            if observation.end and not end and self.may_be_signalling(attempt):
                return JobObservation(True)  # the hold's supervisor is about to say why
            return observation._replace(end=end or observation.end)
        message = attempt.progress().get("message") or "Waiting for its turn."
        return JobObservation(True, message, job_id=of_hold.job_id, reason="waiting_for_gpus")

    # On the hold's node.

    def allocate(self, attempt: Attempt, gives_way: Callable[[], bool] = bool) -> Optional[Allocation]:
        hold, spec = _own_hold(attempt), attempt.spec
        scheduler_of(hold.attempt.spec)  # or each trial would import it after its fork
        survey = hold.last_survey()
        # Its launch could not tell, if the hold was queued.
        if survey and _is_sound(survey) and spec["gpus"] and spec["gpus"]["count"]:
            _require_fit(hold, survey["gpus"], spec["job"], spec["gpus"])
        allocation = queue_of(hold).wait(attempt, gives_way)
        if allocation:
            end, started = hold.closing(), hold.attempt.started()
            if end:
                attempt.request_stop(end)
            allocation.hosts, allocation.job_id = started.get("hosts", []), started.get("job_id")
            allocation.deadline, allocation.shared_end = hold.attempt.progress().get("deadline"), hold.expiry()
            allocation.ask_deadline = lambda: hold.attempt.progress().get("deadline")
        return allocation

    def may_be_signalling(self, attempt: Attempt) -> bool:
        hold = _own_hold(attempt)
        return scheduler_of(hold.attempt.spec).has_begun_to_end(hold.attempt)

    def explain_termination(self, attempt: Attempt) -> End:
        """A scheduler signals every process at once, and it is the hold's supervisor that asks why."""
        hold, give_up = _own_hold(attempt), time.monotonic() + self.timeout
        while not (hold.ending() or attempt.stop_requested()) and time.monotonic() < give_up:
            time.sleep(0.05)
        return attempt.stop_requested() or hold.ending() or super().explain_termination(attempt)


def _hold_of(attempt: Attempt) -> Optional[Hold]:
    handle = cast(Optional[HoldHandle], attempt.submission())
    return Hold(Attempt(RunFolder(handle["hold"][0]), handle["hold"][1])) if handle else None


def _own_hold(attempt: Attempt) -> Hold:
    hold = _hold_of(attempt)
    assert hold, "no attempt reaches a hold without its handle"
    return hold


def _observe_hold(hold: Hold) -> JobObservation:
    """As it applies to the hold's runs. While the hold's heart beats, the scheduler is spared the question."""
    attempt = hold.attempt
    job_id = attempt.started().get("job_id")
    if attempt.end() or not os.path.isdir(attempt.path):
        return JobObservation(False, end=hold.ending() or hold.passed_on(make_end("stopped")), job_id=job_id)
    silence = age_of(attempt.file("pulse"))
    if silence is not None and silence < 2 * HEARTBEAT_SECONDS:
        return JobObservation(True, job_id=job_id)
    (seen,) = scheduler_of(attempt.spec).observe([attempt])
    if seen.alive is False:
        return seen._replace(end=hold.ending() or hold.passed_on(seen.end or make_end("node_lost")))
    if seen.alive and not attempt.started():
        message = f"Waiting for the hold {hold.name} to start. {seen.message or ''}".strip()
        return seen._replace(message=message, reason="waiting_for_hold")
    return seen._replace(reason=None)


def _is_launching(attempt: Attempt) -> bool:
    alive = processes.is_alive(attempt.spec["launcher"])
    return time.time() - attempt.spec["created"] < 2 * NETWORK_DELAY if alive is None else alive


def _offer_while_queued(hold: Hold, gpus: Optional[Gpus]) -> Offer:
    """Only the number of its cards is known."""
    count = count_of(hold.attempt.spec["gpus"])
    if not count and (gpus is None or gpus.get("implied")):
        gpus = None
    elif gpus is None:
        gpus = {"count": 1, "type": None}
    wanted = count_of(gpus, max(1, count))
    if wanted > count and not hold.attempt.spec["job"]["scheduler_args"]:
        return make_offer(0, 0, f"the hold {hold.name} has asked for {count} GPUs", gpus)
    return make_offer(max(1, count // max(1, wanted)), 0, f"the hold {hold.name} has not started yet", gpus)


def _is_sound(survey: Survey) -> bool:
    """A fault may have passed since."""
    return not survey["error"] and not any(card["fault"] for card in survey["gpus"])


def _require_fit(hold: Hold, cards: List[Gpu], job: JobKeys, gpus: Gpus) -> None:
    offer = offer_of(cards, job, gpus)
    if not offer["capacity"]:
        fact = f"The request for GPUs does not fit the hold {hold.name}."
        raise UsageError(fact, offer["why"], "Ask for less, or resume it --on another target.", "never_fits")


def _notices(hold: Hold, job: JobKeys) -> List[str]:
    deadline, notices = hold.attempt.progress().get("deadline"), []
    if deadline and job["time"] and job["time"] > deadline - time.time():
        minutes = (deadline - time.time()) // 60
        notices.append(f"The run ends with the hold {hold.name} in {minutes:.0f} min, which is sooner than --time.")
    if job["attempts"] > 1:
        notices.append(f"Once {hold.name} has ended, further attempts need a following client, or `offsite resume`.")
    return notices


SCHEDULER = InHold
