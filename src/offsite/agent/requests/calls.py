"""Requests for runs that are calls of a Python function. Their outcomes are only copied here, and never unpickled."""

import os
from typing import List, Optional

from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.lifecycle.summary import status_of
from offsite.agent.results.listing import results_or_archive
from offsite.agent.runs.shared_disk import refresh_results
from offsite.shared.calls import OUTCOME
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import RunUpdate
from offsite.shared.schema import RunRef, RunStatus
from offsite.shared.tree.entries import CHUNK

from .server import Session, request


@request
def changes(session: Session[RunUpdate], *, refs: List[RunRef], started: List[bool]) -> None:
    """Streams the statuses of the runs that have ended, or have started since. It asks no scheduler."""
    session.answer_soon()
    statuses = []
    for ref, had_started in zip(refs, started):
        run = run_folder.locate(session.root, ref)
        attempt = run.top()
        if attempt.end() or (not had_started and attempt.started()):
            statuses.append(status_of(run.latest()))
    session.send({"views": statuses})


@request
def cancel(session: Session, *, refs: List[RunRef]) -> List[RunStatus]:
    """Stops those that have never started, and returns their statuses."""
    runs = [run_folder.locate(session.root, ref) for ref in refs]
    waiting = [run for run in reversed(runs) if run.numbers() == [1] and not run.top().end() and run.top().withdraw()]
    return stop_runs(waiting)


@request
def outcomes(session: Session[int], *, refs: List[RunRef]) -> None:
    """Streams each outcome that there is, in pieces that carry the position of its run."""
    for position, ref in enumerate(refs):
        path = _outcome_of(run_folder.locate(session.root, ref).latest())
        if path:
            with open(path, "rb") as file:
                for piece in iter(lambda: file.read(CHUNK), b""):
                    session.send(position, piece)


def _outcome_of(attempt: Attempt) -> Optional[str]:
    refresh_results(attempt)
    name = OUTCOME.format(attempt.spec["id"])
    path = os.path.join(attempt.spec["output"], name)
    if os.path.isfile(path):
        return path
    source = results_or_archive(attempt.spec, attempt.run.path)
    return next((source.locate(each) for each in source.entries if os.path.basename(each) == name), None)
