"""Finds the runs of a comparison, however many words name them."""

import os
from collections.abc import Sequence

from offsite.operations.runs.find import LocatedRun, list_runs
from offsite.operations.runs.pulled import PulledRun, select_any
from offsite.operations.runs.workspace import Workspace

AnyRun = LocatedRun | PulledRun
FEW_WORDS = 3  # each takes a round trip or two. For more, one listing of all runs is quicker.


def select_many(workspace: Workspace, wanted: Sequence[str], on: str | None) -> list[AnyRun]:
    """As `select_any`, with each run once."""
    names = {word for word in wanted if not os.path.isdir(word)}
    listed: dict[str, list[LocatedRun]] = {}
    for run in list_runs(workspace, on, everything=True).runs if len(names) > FEW_WORDS else []:
        for name in names.intersection([run.name, run.group]):
            listed.setdefault(name, []).append(run)
    found: dict[tuple[object, int], AnyRun] = {}
    for word in wanted:
        runs = sorted(listed.get(word, []), key=lambda run: run.name)
        for each in runs if _is_plain(runs) else select_any(workspace, [word], on):
            found.setdefault((each.status["id"] or each.name, each.status["attempt"]), each)
    return list(found.values())


def _is_plain(runs: list[LocatedRun]) -> bool:
    """A prefix, a name that several runs have and a move that was cut short all need a closer look."""
    return bool(runs) and len({run.name for run in runs}) == len(runs) and not any(r.status.get("_moved") for r in runs)
