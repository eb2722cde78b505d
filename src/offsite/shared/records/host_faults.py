"""Tells from how a host's trials have ended that it cannot run a sweep's command.

Such a host is always free, so it would otherwise fail one trial after another while the other hosts work.
"""

from typing import NamedTuple, Optional, Sequence

from .endings import ENDINGS, WENT_WELL

OF_THE_HOST = ("disk_full", "driver_mismatch", "gpu_unsupported", "no_gpu", "illegal_instruction")


class TrialEnd(NamedTuple):
    outcome: str  # as `outcome_of` has it
    reason: str
    cause: str  # as `show` names it


def host_fault(ends: Sequence[TrialEnd], in_a_row: int) -> Optional[str]:
    """The last cause, if the host is to blame for that many of the last ends."""
    has_worked = any(end.outcome in WENT_WELL for end in ends)

    def blames_host(end: TrialEnd) -> bool:
        if end.cause.startswith("missing_"):  # where the command has worked, one trial's settings are the cause
            return not has_worked
        return end.reason not in ENDINGS or end.cause in OF_THE_HOST  # any other reason kept the command from starting

    return ends[-1].cause if len(ends) >= in_a_row and all(map(blames_host, ends[-in_a_row:])) else None
