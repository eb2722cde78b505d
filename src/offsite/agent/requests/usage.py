"""The request behind budgets and `offsite usage`."""

import time
from typing import Dict, List

from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.usage import removed_since, use_of
from offsite.agent.schedulers import scheduler_of
from offsite.shared.errors import OffsiteError
from offsite.shared.records import run_folder
from offsite.shared.schema import Spec
from offsite.shared.usage import RunUse, UsageReply

from .server import Session, request
from .status import ended_at

BATCH = 2000


@request
def runs(session: Session[List[RunUse]], *, project: str, since: float) -> UsageReply:
    """Streams the use of every run that is live, or has ended or been removed since that moment."""
    if since:  # the first time, every record is read
        session.answer_soon()
    reply: UsageReply = {"at": time.time(), "unreadable": []}
    folders = run_folder.folders_in(run_folder.runs_folder(session.root, project))
    folders = [run for run in folders if (ended_at(run) or since) >= since]
    cards: Dict[str, int] = {}

    def count_all(spec: Spec) -> int:
        if spec["scheduler"] not in cards:
            cards[spec["scheduler"]] = len(scheduler_of(spec).survey()["gpus"])
        return cards[spec["scheduler"]]

    uses = []
    for run, status in zip(folders, run_status.observe(folders)):
        try:
            if status["reason"] != "relocated":  # it has never run here, and its new host answers for it
                uses.append(use_of(run, count_all))
        except (OffsiteError, KeyError, TypeError):
            reply["unreadable"] += [run.name] if run.numbers() else []  # or else it has just been removed
    uses += removed_since(session.root, project, since)
    for start in range(0, len(uses), BATCH):
        session.send(uses[start : start + BATCH])
    return reply
