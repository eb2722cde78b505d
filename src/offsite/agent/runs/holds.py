"""A hold's inbox on the shared disk. It is how a login node reaches the hold's node, to which it may have no ssh."""

import os
import time
from typing import List, Optional

from offsite.shared import files
from offsite.shared.compat import TypedDict
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.replies import Survey
from offsite.shared.schema import End

from .pool import Turn

# The beginnings of the inbox's names. The server removes a file once it has dealt with it.
ORDER, QUESTION, EXPECT = "launch-", "question-", "expect"
CLOSED = "closed"  # it stays: the hold has been told to stop, and waits only for its runs to end
# No run starts in a hold's last moments, since it would get its SIGTERM at once.
CLOSING_SECONDS, CLOSING_PART = 60.0, 0.4


class Order(TypedDict):
    """A launch that has live runs in the hold. A later release may write it, and its own dispatcher then serves it."""

    at: float
    dispatcher: List[str]  # its words
    turns: List[Turn]


class Hold:
    """One allocation, which is an attempt of a run whose command is the hold's server."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.name = attempt, attempt.run.name
        self.inbox = attempt.file("inbox")

    def post(self, name: str, order: Optional[Order] = None) -> str:
        path = os.path.join(self.inbox, name)
        files.make_private_folder(self.inbox)
        if order:
            files.replace_json(path, order, sync=False)
        else:
            files.touch(path)
        return path

    def order(self, name: str) -> Optional[Order]:
        return files.read_cache_now(os.path.join(self.inbox, name))

    def live_runs(self) -> List[RunFolder]:
        orders = (self.order(name) for name in files.list_folder(self.inbox) if name.startswith(ORDER))
        return [attempt.run for order in orders if order for attempt in live_in(order)]

    def last_survey(self) -> Optional[Survey]:
        """None until the hold has started."""
        return files.read_cache_now(self.attempt.file("survey.json"))

    def publish(self, survey: Survey) -> None:
        files.replace_json(self.attempt.file("survey.json"), survey, sync=False)

    def ending(self) -> Optional[End]:
        """How its runs end, once the hold has ended or is being ended."""
        attempt = self.attempt
        end = attempt.end() or attempt.progress().get("ending") or attempt.stop_requested()
        return self.passed_on(end) if end else None

    def closing(self) -> Optional[End]:
        """How its waiting runs end, once no more may start."""
        progress = self.attempt.progress()
        deadline, since = progress.get("deadline"), progress.get("running_at", 0.0)
        is_late = deadline and deadline - time.time() < min(CLOSING_SECONDS, (deadline - since) * CLOSING_PART)
        given_back = self.passed_on(make_end("stopped")) if self.is_closed() else None
        return self.ending() or given_back or (self.expiry() if is_late else None)

    def is_closed(self) -> bool:
        return files.exists_now(os.path.join(self.inbox, CLOSED))

    def expiry(self) -> End:
        return make_end("hold_expired", f"The hold {self.name} reached its time limit.")

    def passed_on(self, end: End) -> End:
        """To a run, any end of its hold but the time limit is a preemption. Only a stop rules out another attempt."""
        if end["state"] == "timed_out":
            return self.expiry()
        if end["state"] in ("stopped", "succeeded"):
            return make_end("hold_ended", f"The hold {self.name} was given back.")
        return make_end("preempted", f"The hold {self.name} has ended. {end['message'] or ''}".strip())


def live_in(order: Order) -> List[Attempt]:
    live = []
    for path, _, launch in order["turns"]:
        try:
            attempt = RunFolder(path).latest()
            if attempt.spec["launch"] == launch and not attempt.end():
                live.append(attempt)
        except OffsiteError:  # it has been removed
            continue
    return live
