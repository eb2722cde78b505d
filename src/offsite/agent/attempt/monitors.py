"""What judges a running command from outside, and may end its attempt."""

from typing import List

from offsite.agent.schedulers.base import Allocation
from offsite.shared.records.run_folder import Attempt

from .monitor import Monitor
from .rank_group import RankGroup


def monitors_for(attempt: Attempt, log: int, allocation: Allocation, ranks: RankGroup) -> List[Monitor]:
    """`log` is a descriptor that appends to the attempt's log."""
    monitors: List[Monitor] = []
    if attempt.spec["job"]["stall"]:
        from .stall import StallMonitor

        monitors.append(StallMonitor(attempt, log, allocation, ranks))
    if attempt.spec["job"]["early_stop"] and attempt.spec["rank"] == 0:
        from .pruning import PruningMonitor, is_judged

        monitors += [PruningMonitor(attempt)] if is_judged(attempt) else []
    return monitors
