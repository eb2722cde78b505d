"""Requests about a run's bucket."""

from offsite.agent.lifecycle import archiving, run_status
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.results.listing import has_vanished, list_results
from offsite.shared import files
from offsite.shared.records import run_folder
from offsite.shared.schema import Moved, RunRef, RunStatus
from offsite.shared.stores.base import Access, open_store

from .server import Session, request


@request
def check(session: Session, *, access: Access) -> None:
    open_store(access, session.timeout).check()


@request
def is_purged(session: Session, *, ref: RunRef) -> bool:
    """Whether the bucket is now the better source of its results."""
    run = run_folder.locate(session.root, ref)
    spec = run.latest().spec
    return has_vanished(spec, run.path) and (archiving.is_archived(run) or not list_results(spec, run.path).entries)


@request
def save(session: Session, *, ref: RunRef, access: Access) -> RunStatus:
    run = run_folder.locate(session.root, ref)
    run_status.observe([run])
    archiving.save_again(run, access)
    return run_status.observe([run])[0]


@request
def give_way(session: Session, *, ref: RunRef, moved: Moved) -> RunStatus:
    """For a run that has gone on from its bucket while this host was silent."""
    run = run_folder.locate(session.root, ref)
    if not run.latest().end():
        stop_runs([run], archiving.give_way(run.latest(), moved))
    if not run.top().moved():
        run.take_slot(run.latest().number + 1, "moved.json", moved)
    files.remove(run.summary)
    return run_status.observe([run])[0]
