"""Each way that an attempt can end: its state, its cure, and who starts another attempt after it."""

from typing import Dict, NamedTuple, Optional, Tuple, Union

from offsite.shared.compat import Literal
from offsite.shared.errors import OffsiteError
from offsite.shared.schema import End, RunStatus, State

# Who may start a further attempt, if the launch allows one more:
#   host       offsite on the target, whatever its kind
#   scheduler  the next job of a chain, which waits in a batch scheduler
#   client     a client that is following the run
#   provider   the same, if the provider can make another machine within the launch's limits
Retrier = Literal["host", "scheduler", "client", "provider"]


class Ending(NamedTuple):
    state: State
    cure: str = ""  # {name} is the run
    retried_by: Tuple[Retrier, ...] = ()


MORE_MEMORY = "Ask for more with --memory, use fewer data loader workers, or load less of the data at once."
CARRY_ON = "`offsite resume {name}` carries on"
_BY_ITSELF = "With --attempts and --checkpoint, that happens by itself."
_ELSEWHERE = CARRY_ON + ". " + _BY_ITSELF
_IN_ANOTHER_HOLD = CARRY_ON + " as a job of its own, or --on another hold or target."
_LOGOUT = "`offsite doctor` tells whether logging out kills jobs there. " + CARRY_ON + "."
_STALLED = (
    "`offsite logs {name}` shows what each process was doing. If the job was only quiet, "
    + CARRY_ON
    + "; add a longer --stall."
)

ENDINGS: Dict[str, Ending] = {
    "exited": Ending("failed"),  # or "succeeded", with status 0. The cure is read from the log.
    "cut_checkpoint": Ending("failed", retried_by=("host",)),  # if there is an earlier checkpoint
    "out_of_memory": Ending("failed", MORE_MEMORY),
    "stalled": Ending("failed", _STALLED, ("host",)),
    "preparation_killed": Ending("failed", MORE_MEMORY),
    "node_unreachable": Ending("failed"),
    "root_not_shared": Ending("failed"),
    "job_failed": Ending(
        "failed", "Check your login files and modules on that cluster. Then `offsite resume {name}` tries again."
    ),
    "time_limit": Ending("timed_out", CARRY_ON + "; add a longer --time. " + _BY_ITSELF, ("host",)),
    "no_checkpoint": Ending(
        "timed_out", "Save a checkpoint sooner, correct the --checkpoint pattern, or allow more --time."
    ),
    "lifetime": Ending("timed_out", CARRY_ON + " on a new machine. Raise the target's `lifetime` for longer runs."),
    "hold_expired": Ending("timed_out", _IN_ANOTHER_HOLD, ("client",)),
    "hold_ended": Ending("preempted", _IN_ANOTHER_HOLD),
    "idle": Ending("succeeded"),
    "preempted": Ending("preempted", _ELSEWHERE, ("scheduler", "client")),
    "node_lost": Ending("lost", _ELSEWHERE, ("scheduler", "client")),
    "rebooted": Ending("lost", CARRY_ON + ".", ("client",)),
    "terminated": Ending("lost", _LOGOUT, ("client",)),
    "machine_gone": Ending("lost", retried_by=("provider",)),
    "supervisor_killed": Ending("lost", _LOGOUT),
    "vanished": Ending("lost", _ELSEWHERE),
    "never_started": Ending("lost"),
    "given_up": Ending("lost"),
    "written_off": Ending("lost"),
    "damaged_record": Ending("lost"),
    "lost": Ending("lost"),
    "stopped": Ending("stopped"),
    "pruned": Ending("stopped", CARRY_ON + "."),
    "needs_failed": Ending("stopped"),
    "cancelled": Ending("stopped"),
    "tmux_closed": Ending("stopped"),
    "released": Ending("stopped"),
    "relocated": Ending("stopped"),
}


WENT_WELL = ("succeeded", "pruned")  # the outcomes of trials that do not fail their sweep, and need not run again


def ending_of(reason: Optional[str]) -> Ending:
    """Any other reason is the code of an error, which brings its own hint."""
    return ENDINGS.get(reason or "", Ending("failed"))


def who_retries(reason: Optional[str], attempt: int, last_attempt: int) -> Tuple[Retrier, ...]:
    """Who may start another attempt after one that has ended for this reason. The host and the client both ask here."""
    return ending_of(reason).retried_by if attempt < last_attempt else ()


def make_end(reason: str, message: str = "", exit_code: Optional[int] = None) -> End:
    state = "succeeded" if reason == "exited" and exit_code == 0 else ENDINGS[reason].state
    return {"state": state, "reason": reason, "message": message or None, "exit_code": exit_code}


def outcome_of(status: Union[RunStatus, End]) -> str:
    """Its state as people are told it, which sets a pruned trial apart from one that somebody stopped."""
    return "pruned" if status["reason"] == "pruned" else status["state"] or "unknown"


def end_by_error(error: OffsiteError) -> End:
    end: End = {"state": "failed", "reason": error.code, "message": str(error), "exit_code": None}
    return {**end, "evidence": error.evidence, "hint": error.hint}
