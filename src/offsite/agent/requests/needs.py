"""Requests for runs that wait for other runs, and take their results."""

from typing import Dict, List

from offsite.agent.lifecycle import needs
from offsite.agent.results import inputs
from offsite.agent.runs.needs import add_dependant, dependants_of, find_needed, sees_results, still_waiting
from offsite.agent.schedulers import scheduler_of
from offsite.shared import paths
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import Dependant, End, InputCopy, InputMatch, NeededRun, RunRef
from offsite.shared.tree.entries import Row
from offsite.shared.tree.packets import Listed

from .server import Session, request
from .tree import send_listing


class InputListing(Listed):
    found: InputMatch


# Where the needed runs are.


@request
def mark(session: Session, *, refs: List[RunRef], dependant: Dependant) -> None:
    for ref in refs:
        add_dependant(run_folder.locate(session.root, ref), dependant)


@request
def dependants(session: Session, *, refs: List[RunRef]) -> Dict[str, List[Dependant]]:
    """By the name of the run that they need."""
    return {ref["name"]: dependants_of(run_folder.run_named(session.root, ref["project"], ref["name"])) for ref in refs}


@request
def list_input(session: Session[List[Row]], *, ref: RunRef, pattern: str) -> InputListing:
    source, found = inputs.find_input(run_folder.locate(session.root, ref), pattern)
    return {"problems": send_listing(session, source)["problems"], "found": found}


# Where the waiting runs are.


@request
def visible(session: Session, *, project: str, target: str, runs: List[NeededRun], sources: List[str]) -> List[str]:
    """The ids of the runs whose records this host sees. Of those among `sources` it must see the results too."""
    found = ((each["id"], find_needed(project, each)) for each in runs)
    present = ((run_id, run.latest()) for run_id, run in found if run and not _has_left(run))
    return [run_id for run_id, attempt in present if run_id not in sources or sees_results(attempt.spec, target)]


@request
def data_store(session: Session, *, ref: RunRef) -> str:
    return paths.data_store(run_folder.locate(session.root, ref).latest().spec["scratch"], ref["project"])


@request
def take_input(session: Session, *, project: str, store: str, run: NeededRun, pattern: str) -> InputCopy:
    return inputs.take_input(store, project, run, pattern)


@request
def describe_copy(session: Session, *, folder: str, found: InputMatch) -> InputCopy:
    """Of an input that a client has sent."""
    return inputs.describe_copy(folder, found)


@request
def admit(session: Session, *, refs: List[RunRef], launch: str, delivered: Dict[str, InputCopy]) -> None:
    waiting = _waiting(session, refs, launch)
    if waiting:
        needs.admit(waiting, delivered)


@request
def give_up(session: Session, *, refs: List[RunRef], launch: str, end: End) -> None:
    needs.give_up(_waiting(session, refs, launch), end)


@request
def hold(session: Session, *, refs: List[RunRef], launch: str) -> None:
    """A run that they need is about to get new jobs, which their dependency does not name."""
    free = [each for each in _waiting(session, refs, launch) if not (each.submission() or {}).get("held")]
    if free:
        scheduler_of(free[0].spec).hold(free)
        needs.start_waiter(free[0])


def _waiting(session: Session, refs: List[RunRef], launch: str) -> List[Attempt]:
    return still_waiting((run_folder.locate(session.root, ref) for ref in refs), launch)


def _has_left(run: RunFolder) -> bool:
    """What stays behind has the run's id, but not its later attempts."""
    end = run.latest().end()
    return bool(run.top().moved() or (end and end["reason"] == "relocated"))
