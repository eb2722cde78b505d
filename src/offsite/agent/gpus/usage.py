"""Looks at a running job's GPUs: how busy its own are, and whether it has strayed onto others."""

import contextlib
import os
import time
from typing import List, Optional, Sequence, Set

from offsite.shared import nvidia, processes
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Gpu


def sample_gpus(attempt: Attempt, own_uuids: Optional[Sequence[str]], reported: Set[str]) -> None:
    """`reported` are the other cards that the user has been told of, and is added to."""
    if not own_uuids:
        return
    with contextlib.suppress(OffsiteError, OSError):
        cards = nvidia.read_gpus(10)
        _report_strays(attempt, [card for card in cards if card["uuid"] not in {*own_uuids, *reported}], reported)
        _record_use(attempt, [card for card in cards if card["uuid"] in own_uuids])


def _record_use(attempt: Attempt, cards: List[Gpu]) -> None:
    """One line of time, percent in use and MiB, from which `show` and `top` tell whether the GPUs are idle."""
    if cards and all(card["utilization"] is not None for card in cards):
        use = sum(card["utilization"] or 0 for card in cards) // len(cards)
        with open(attempt.file("gpu-use"), "a", encoding="ascii") as samples:
            samples.write(f"{time.time():.0f} {use} {sum(card['memory_used_mib'] or 0 for card in cards)}\n")


def _report_strays(attempt: Attempt, others: List[Gpu], reported: Set[str]) -> None:
    """The launch cannot see a choice of cards that is made in a Makefile, a config file or an imported module."""
    in_use = [card for card in others if card["processes"]]
    job = set(processes.descendants(processes.table(), os.getpid())) if in_use else set()
    for card in in_use:
        if any(process["pid"] in job for process in card["processes"]):
            reported.add(card["uuid"])
            attempt.note(
                f"warning: The job is using GPU #{card['index']}, which is not the run's and may be someone else's. "
                f"Something in it overrides {nvidia.MASK}. Remove that, and ask for certain cards with --gpu-ids."
            )
