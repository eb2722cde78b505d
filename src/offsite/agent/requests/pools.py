"""Requests by which a sweep uses several plain hosts: finding who shares a disk, joining a list, and moving trials.

operations/runs/trial_moves.py has the order of a move's steps.
"""

import contextlib
import os
from typing import Dict, Iterator, List, Tuple

from offsite.agent.lifecycle import ending
from offsite.agent.runs import pool
from offsite.agent.runs.needs import dependants_of
from offsite.agent.runs.turns import take_turn
from offsite.agent.schedulers import standby
from offsite.shared import files, paths, processes
from offsite.shared.errors import OffsiteError
from offsite.shared.records import run_folder
from offsite.shared.records.labels import changes_of
from offsite.shared.records.run_folder import Attempt
from offsite.shared.replies import Launched
from offsite.shared.schema import LaunchFields, Location, PlannedRun, RunRef, Started, TargetKeys

from .launch import check_host, record_and_submit
from .server import Session, request

MARK = ".seen-"


@request
def leave_marks(session: Session, *, project: str, target: TargetKeys, launch: str, number: int) -> None:
    """Only a new file proves that a disk is shared. One that is already there may have been copied."""
    for folder in _marked_folders(session, project, target):
        files.make_private_folder(folder)
        files.touch(os.path.join(folder, f"{MARK}{launch}-{number}"))


@request
def take_marks(
    session: Session, *, project: str, target: TargetKeys, launch: str, number: int
) -> Tuple[List[int], List[int]]:
    """Whose marks are in the root, and in the scratch folder. It takes its own away, so only the first sees all."""
    folders, prefix = _marked_folders(session, project, target), f"{MARK}{launch}-"
    in_root, in_scratch = ([int(n[len(prefix) :]) for n in os.listdir(at) if n.startswith(prefix)] for at in folders)
    for folder in folders:
        files.remove(os.path.join(folder, f"{prefix}{number}"))
    return in_root, in_scratch


@request
def join(session: Session, *, ref: RunRef, place: Location, data: Dict[str, str], fresh: bool) -> None:
    """Starts a dispatcher for the list of trials that this one is in."""
    session.require_installed()
    files.exists_now(run_folder.run_named(session.root, ref["project"], ref["name"]).path)
    attempt = run_folder.locate(session.root, ref).latest()
    submission = attempt.submission()
    if not submission:
        raise OffsiteError("The launch has not been completed on the first host.", "", "See `offsite ps`.", "cut_off")
    folder = pool.folder_of(attempt, submission)
    member = pool.Member(owner=processes.identify(), place=place, root=session.root, data=data, fresh=fresh)
    check_host(pool.spec_on(member, attempt.spec))
    turns, dispatcher = pool.turns_in(folder, attempt), standby.take()
    entry = pool.enter(folder, {**member, "owner": processes.identify(dispatcher.process.pid)})
    dispatcher.hand_over(standby.Dispatch(turns=turns, is_reserved=False, cards=None, member=entry), ())


@request
def set_aside(session: Session, *, groups: List[List[RunRef]], move: str, to: Location) -> List[str]:
    """At the source: keeps waiting trials from starting, each group whole or not at all. Returns their ids."""
    mark: Started = {"withdrawn": True, "moving": {"id": move, "to": to}, "mover": processes.identify()}
    ids: List[str] = []
    for refs in groups:
        attempts = [run_folder.locate(session.root, ref).latest() for ref in refs]
        if not all(map(_may_move, attempts)):
            continue
        taken = [attempt for attempt in attempts if attempt.claim_start(mark)]
        for attempt in taken:
            if len(taken) < len(attempts):
                _put_back(attempt, move)
            else:
                attempt.update_progress(supervisor=pool.ELSEWHERE)
                ids.append(attempt.spec["id"])
    return ids


@request
def arrive(
    session: Session, *, move: str, common: LaunchFields, runs: List[PlannedRun], secrets: Dict[str, str], fresh: bool
) -> Launched:
    """At the destination: `launch.start`, unless the move has been closed."""
    with _deciding(session, common["project"], common["launch"], move) as closed:
        if files.exists_now(closed):
            raise OffsiteError("The move has been called off.", code="move_closed")
        return record_and_submit(session, common, runs, secrets, True, fresh)


@request
def close_move(session: Session, *, launch: str, move: str, refs: List[RunRef]) -> List[str]:
    """At the destination: the ids of the trials that have arrived. The others now never will."""
    with _deciding(session, refs[0]["project"], launch, move) as closed:
        files.create_json(closed, {})
        found = (run_folder.run_named(session.root, ref["project"], ref["name"]).identity() for ref in refs)
        return [identity["id"] for identity, ref in zip(found, refs) if identity and identity["id"] == ref["id"]]


@request
def end_move(session: Session, *, move: str, refs: List[RunRef], arrived: List[str]) -> List[RunRef]:
    """At the source: removes what has arrived, and queues the rest again. Returns those to stop where they are."""
    stopped = []
    for ref in refs:
        with contextlib.suppress(OffsiteError, FileNotFoundError):  # another client has been quicker
            attempt = run_folder.locate(session.root, ref).latest()
            if ref["id"] not in arrived:
                _put_back(attempt, move)
            elif _is_in(attempt, move):
                stopped += [ref] if attempt.stop_requested() else []
                ending.release_launch(attempt, cancel_rest=False)
                run_folder.discard(attempt.run.path)
    return stopped


def _marked_folders(session: Session, project: str, target: TargetKeys) -> List[str]:
    return [paths.project_folder(base, project) for base in (session.root, paths.scratch_folder(target, session.root))]


def _may_move(attempt: Attempt) -> bool:
    """Those who wait for it look for it here, and a tag or a note that was added would not go along."""
    run = attempt.run
    return attempt.number == 1 and not attempt.started() and not dependants_of(run) and not changes_of(run)


def _is_in(attempt: Attempt, move: str) -> bool:
    moving = attempt.started().get("moving")
    return bool(moving and moving["id"] == move)


def _put_back(attempt: Attempt, move: str) -> None:
    """In turns, since a second client might otherwise remove the record of the keeper that has started it since."""
    with take_turn(attempt.file("returning"), float("inf")):
        if _is_in(attempt, move):
            files.remove(attempt.file("status.json"))
            if attempt.end():
                files.replace_json(attempt.file("started.json"), {"withdrawn": True})
            else:
                files.remove(attempt.file("started.json"))


@contextlib.contextmanager
def _deciding(session: Session, project: str, launch: str, move: str) -> Iterator[str]:
    """Yields the path of the file which says that the move is closed."""
    folder = paths.launch_folder(session.root, project, launch)
    files.make_private_folder(folder)
    with take_turn(os.path.join(folder, "move-" + move), float("inf")):
        yield os.path.join(folder, "closed-" + move)
