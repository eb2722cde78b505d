"""What a dispatcher does differently when other hosts take trials from the same list.

Every dispatcher tries only for the first trial that waits, and `started.json` says who got it. So all that can be
running lies before that trial, and counting those is enough to keep `parallel` without a lock.
"""

import contextlib
import os
import time
from typing import Iterable, List, Optional

from offsite.agent.lifecycle import ending, run_status
from offsite.agent.runs import pool
from offsite.shared import files, processes
from offsite.shared.compat import Unpack
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.records.endings import end_by_error, outcome_of
from offsite.shared.records.host_faults import TrialEnd, host_fault
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, Progress
from offsite.shared.tree.entries import OUTPUT_LOCK

from .keeper import belongs_to

OBSERVE_SECONDS = 3.0
FAULTS_IN_A_ROW = 2


class SharedList:
    def __init__(self, member_file: str) -> None:
        self.member_file = member_file
        member: Optional[pool.Member] = files.read_json(member_file)
        assert member
        self.member = member
        self.running: List[Attempt] = []
        self.observe_at = 0.0
        self.running_here: List[Attempt] = []
        self.ends_here: List[TrialEnd] = []
        self.fault: Optional[str] = None

    def note_start(self, attempt: Attempt) -> None:
        if attempt.spec["job"]["parallel"] and _is_live(attempt):
            self.running.append(attempt)
        keeper = attempt.started().get("keeper")
        if keeper and processes.is_alive(keeper) is not None:
            self.running_here.append(attempt)

    def is_left_out(self) -> bool:
        """Whether this host's last trials could not run here, while another host may do better."""
        for attempt in list(self.running_here):
            end = attempt.outcome() or attempt.end()  # the outcome is there before the trial's GPUs come free
            if end:
                self.running_here.remove(attempt)
                self._note_end(attempt, end)
        roll = pool.call_roll(os.path.dirname(self.member_file)) if self.fault else None
        return bool(roll and self.member["place"]["host"] in roll.left_out)

    def _note_end(self, attempt: Attempt, end: End) -> None:
        outcome = outcome_of(end)
        with contextlib.suppress(OffsiteError, OSError):  # it has been removed, or the disk is full
            cause = ending.cause_of(self.as_own(attempt), end) if outcome == "failed" else ""
            self.ends_here.append(TrialEnd(outcome, end["reason"], cause))
            fault = host_fault(self.ends_here, FAULTS_IN_A_ROW)
            if fault != self.fault:
                pool.record_fault(self.member_file, fault)
                self.fault = fault

    def has_room(self, first: Attempt) -> bool:
        self.running = list(filter(_is_live, self.running))
        if len(self.running) < (first.spec["job"]["parallel"] or 1):
            return True
        if time.monotonic() > self.observe_at:  # a trial that was killed has no end until somebody asks
            self.observe_at = time.monotonic() + OBSERVE_SECONDS
            run_status.observe([attempt.run for attempt in self.running])
        return False

    def stand_in(self, from_the_end: Iterable[Attempt], first: Attempt) -> Attempt:
        """What waits for GPUs is the last trial, so that the place in the queue is kept while others take the first."""
        launch = first.spec["launch"]
        last = next((each for each in from_the_end if not each.started() and belongs_to(each, launch)), first)
        return _StandIn(last.run, last.number, first.spec)

    def as_own(self, attempt: Attempt) -> Attempt:
        return Attempt(attempt.run, attempt.number, pool.spec_on(self.member, attempt.spec))

    def adopt(self, attempt: Attempt) -> None:
        """In the keeper. If it has got a trial that another host recorded, the records say so from now on."""
        spec = attempt.spec
        if spec["launcher"] != self.member["owner"] or attempt.started().get("keeper") != processes.identify():
            return
        files.replace_json(attempt.file("spec.json"), spec)
        if spec["fixed_output"]:
            from offsite.agent.lifecycle import fixed_output

            holder = files.read_cache(os.path.join(spec["output"], OUTPUT_LOCK)) or {}
            if holder.get("launch") != spec["launch"]:  # the folder is on a disk of this host's own
                fixed_output.lock(attempt, self.member["fresh"])

    def leave_after(self, error: Exception) -> None:
        pool.leave(self.member_file, end_by_error(as_error(error)))


class _StandIn(Attempt):
    """It leaves the trial's records alone, since another host may be running it at any moment."""

    def update_progress(self, **fields: Unpack[Progress]) -> None:
        pass

    def stop_requested(self) -> Optional[End]:
        return None


def _is_live(attempt: Attempt) -> bool:
    try:
        latest = attempt.run.latest()
        return latest.spec["launch"] == attempt.spec["launch"] and not latest.end()
    except OffsiteError:  # it has been removed
        return False
