"""A machine that Google is taking down under its runs.

A spot machine is given notice, which the monitor polls for. With or without one, the shutdown itself sends SIGTERM
and at once SIGHUP to every process that a login has started, and the power goes 30 seconds later at the earliest.
"""

import signal
import time
from typing import List, Optional

from offsite.agent.lifecycle import ending
from offsite.shared import agent_log
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End
from offsite.shared.stores.backups import MachineRecord

from . import deadline

# About half of the time that is left goes to the job, and the rest to the last upload.
GRACE_AFTER_NOTICE = 60.0
GRACE_AFTER_SIGNAL = 15.0


class Shutdown:
    def __init__(self, machine: MachineRecord) -> None:
        self._machine = machine
        self.is_signalled = self.is_preempted = self.has_begun = False
        self._kill_at = float("inf")

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def poll(self) -> Optional[End]:
        """The end to record for live runs, if the machine is going."""
        has_begun = self.has_begun  # first, so that the notice is always read after the signal
        if self._machine["spot"] and not self.is_preempted:
            with agent_log.logged("asking whether the machine is preempted"):
                self.is_preempted = deadline.metadata("instance/preempted") == "TRUE"
        if self.is_preempted:
            self._kill_at = min(self._kill_at, time.monotonic() + GRACE_AFTER_NOTICE)
            return make_end("preempted", f"Google took back {self._machine['name']}.")
        if has_begun:
            return make_end("machine_gone", f"{self._machine['name']} was shut down while the run was live.")
        return None

    def end_grace(self, attempts: List[Attempt]) -> None:
        """Kills the jobs that would leave no time for the last upload. Their supervisors then record their ends."""
        for attempt in attempts if time.monotonic() > self._kill_at else ():
            ending.clear_node(attempt, own_descendants=False)

    def _on_signal(self, number: int, _: object) -> None:
        self.is_signalled = True
        if number == signal.SIGHUP:  # SIGTERM alone may be anyone's `kill`
            self.has_begun = True
            self._kill_at = min(self._kill_at, time.monotonic() + GRACE_AFTER_SIGNAL)
