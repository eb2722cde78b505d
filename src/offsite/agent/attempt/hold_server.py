"""The command of a hold. It starts a dispatcher for each launch in its inbox, and ends the hold once that is idle."""

import os
import signal
import time
from typing import Dict, List, Optional

from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.runs.holds import EXPECT, ORDER, QUESTION, Hold, Order, live_in
from offsite.agent.runs.spec import marker_of
from offsite.agent.schedulers import standby
from offsite.agent.schedulers.hold import queue_of
from offsite.shared import agent_log, files, nvidia, processes
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder

from .batch_variables import OF_WHOLE_ALLOCATION
from .command import variables_for

# Each look is a request to the disk's server, so they are frequent only while a launch is expected.
LOOK_SECONDS, ALERT_LOOK_SECONDS, ALERT_SECONDS = 0.1, 0.01, 5.0
CHECK_SECONDS = 1.0
CHECK_PART = 0.02  # of the server's time, however many runs wait


def main(arguments: List[str]) -> int:
    path, number, _ = arguments
    HoldServer(Hold(Attempt(RunFolder(path), int(number)))).serve()
    return 0


class HoldServer:
    def __init__(self, hold: Hold) -> None:
        self.hold = hold
        self.orders: Dict[str, Order] = {}  # those that have a dispatcher
        self.used_at = self.check_at = time.monotonic()
        self.newest: Optional[Attempt] = None  # the first run of the last launch, until it has its place in the queue
        self.alert_until = self.pass_newest_at = 0.0
        self.is_signalled = False
        signal.signal(signal.SIGTERM, self._on_sigterm)
        # After a suspension the recorded deadline may have passed, until the supervisor has moved it.
        signal.signal(signal.SIGCONT, lambda *_: time.sleep(2 * CHECK_SECONDS))
        _set_variables(hold.attempt)

    def serve(self) -> None:
        hold, idle = self.hold, self.hold.attempt.spec["job"]["idle"]
        # The supervisor records the deadline, which the runs need, just after it has started this process.
        while "running_at" not in hold.attempt.progress() and not hold.ending():
            time.sleep(ALERT_LOOK_SECONDS)
        files.make_private_folder(hold.inbox)  # or a network disk would remember that it was missing
        self._survey()
        print(f"{hold.name} is ready. Run in it with: offsite run --on {hold.name} COMMAND", flush=True)
        while self.orders or not (self.is_signalled and hold.ending()):
            with agent_log.logged("serving a hold"):  # its runs must outlive a disk that is full or away
                self._read_inbox()
                if time.monotonic() >= self.check_at or self.is_signalled:
                    self._check_runs()
                    if not self.orders and hold.is_closed():
                        hold.attempt.request_stop()
                        return
                if not self.orders and time.monotonic() - self.used_at > idle:
                    hold.attempt.request_stop(make_end("idle", "No run was live in it for its --idle time."))
                    return
            time.sleep(ALERT_LOOK_SECONDS if time.monotonic() < self.alert_until else LOOK_SECONDS)

    def _on_sigterm(self, *_: object) -> None:
        self.is_signalled = True

    def _read_inbox(self) -> None:
        hold = self.hold
        names = [name for name in files.list_folder(hold.inbox) if name not in self.orders]
        orders = {name: order for name in names if name.startswith(ORDER) for order in [hold.order(name)] if order}
        for name in sorted(orders, key=lambda name: orders[name]["at"]):
            if self._is_newest_on_its_way():
                self.alert_until = time.monotonic() + ALERT_SECONDS
                standby.prepare()
                break
            self._dispatch(orders[name])
            self.orders[name] = orders[name]
        questions = [name for name in names if name.startswith(QUESTION)]
        if questions:
            self._survey()
        if EXPECT in names:
            self.used_at = time.monotonic()
            self.alert_until = self.used_at + ALERT_SECONDS
            standby.prepare()
        for name in {*questions, EXPECT}.intersection(names):
            files.remove(os.path.join(hold.inbox, name))

    def _is_newest_on_its_way(self) -> bool:
        """Dispatchers that started together would join the queue for GPUs in any order."""
        attempt, self.newest = self.newest, None
        if attempt and time.monotonic() < self.pass_newest_at and not attempt.awaits_others():
            self.newest = None if attempt.started() or attempt.progress().get("message") else attempt
        return self.newest is not None

    def _dispatch(self, order: Order) -> None:
        for path, _, _ in order["turns"]:  # this node may remember an earlier run of the same name
            files.look_up_again(path)
        attempts = live_in(order)
        if not attempts:
            return
        dispatcher = standby.take(order["dispatcher"])
        owner = processes.identify(dispatcher.process.pid)
        for attempt in attempts:
            attempt.record_submission({**(attempt.submission() or {}), "owner": owner}, sync=False)
        dispatcher.hand_over(standby.Dispatch(turns=order["turns"], is_reserved=False, cards=None), ())
        self.newest, self.pass_newest_at = attempts[0], time.monotonic() + attempts[0].spec["target"]["timeout"]
        name = attempts[0].run.name
        print(f"{name if len(attempts) == 1 else name.partition('/')[0]} was launched.", flush=True)

    def _check_runs(self) -> None:
        """Only this node can tell that a run's processes have been killed."""
        began, live = time.monotonic(), []
        processes.reap()
        for name, order in list(self.orders.items()):
            own = live_in(order)
            live += own
            self.used_at = time.monotonic()
            if not own:
                del self.orders[name]
                files.remove(os.path.join(self.hold.inbox, name))
        end = self.hold.closing()
        # A running attempt times itself by the hold's deadline.
        ending = [each for each in live if end and not (end["state"] == "timed_out" and each.started())]
        if ending:
            stop_runs([attempt.run for attempt in ending], end)
        elif not self.is_signalled:  # by which a scheduler also kills the dispatchers
            run_status.observe([attempt.run for attempt in live])
        spent = 0 if ending else time.monotonic() - began
        self.check_at = time.monotonic() + max(CHECK_SECONDS, spent / CHECK_PART)

    def _survey(self) -> None:
        try:
            self.hold.publish({"gpus": list(filter(nvidia.is_visible, queue_of(self.hold).read())), "error": None})
        except OffsiteError as error:
            known = self.hold.last_survey()
            self.hold.publish({"gpus": known["gpus"] if known else [], "error": f"{error.fact} {error.evidence}"})


def _set_variables(attempt: Attempt) -> None:
    """Its runs inherit the job's variables, less those that describe the hold. The marker ties them to the hold."""
    given, uuids = attempt.given(), attempt.started().get("gpu_uuids")
    own = variables_for(attempt, given["values"], given["meeting"]) if given else {}
    for name in [name for name in os.environ if name in own or OF_WHOLE_ALLOCATION.match(name)]:
        del os.environ[name]
    os.environ.update(marker_of(attempt.spec, attempt.number))
    if uuids is not None:  # the job may number its cards otherwise than nvidia-smi does
        os.environ[nvidia.MASK] = ",".join(uuids)
