"""Requests that change a run's tags and note."""

from typing import Dict, List

from offsite.agent.lifecycle import run_status
from offsite.shared import files
from offsite.shared.compat import TypedDict
from offsite.shared.errors import BusyError
from offsite.shared.records import labels, run_folder
from offsite.shared.records.run_folder import RunFolder
from offsite.shared.schema import RunRef, RunStatus

from .server import Session, request


class Labelled(TypedDict):
    status: RunStatus
    records: Dict[str, str]  # the text of each file that was written, by its path in the run's folder


@request
def change(session: Session, *, refs: List[RunRef], change: labels.Change) -> List[Labelled]:
    """If it would give one of them too many tags, none is changed."""
    runs = [run_folder.locate(session.root, ref) for ref in refs]
    for run in runs:
        _require_here(run)
        files.exists_now(f"{run.path}/{labels.FOLDER}")  # another host may just have made it
        if change.get("add"):
            labels.check_labels(labels.changed(labels.labels_of(run.latest()), change)["tags"], None)
    written = [labels.record_change(run.latest(), change) for run in runs]
    for run in runs:
        _require_here(run)
    return [{"status": status, "records": records} for status, records in zip(run_status.observe(runs), written)]


def _require_here(run: RunFolder) -> None:
    moved = run.top().moved()
    if moved:
        fact = f"{run.name} has moved to {moved['place']['host']}, and its tags and note with it."
        raise BusyError(fact, "", "Try again when that host answers.", "moved")
