"""Both ends of a move. operations/move.py has the order of the steps.

A run's moves are numbered. The destination gathers the history in a draft that no listing shows, and
`arrival.json` in it says that all has arrived. Only then is the source marked, and the draft renamed into place.
"""

import contextlib
import itertools
import os
from typing import Any, List, Optional

from offsite.agent.lifecycle import fixed_output
from offsite.agent.results.listing import output_is_apart, results_or_archive, split_by_home
from offsite.agent.runs.spec import with_paths
from offsite.shared import files, paths
from offsite.shared.errors import BusyError, UsageError
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import Spec
from offsite.shared.tree import layout
from offsite.shared.tree import snapshots as code
from offsite.shared.tree.entries import Entry, holds, scan, status_of
from offsite.shared.tree.receiver import Receiver
from offsite.shared.tree.source import Source, source_of
from offsite.shared.wire import Json

from .server import Session, request
from .tree import await_files, offer

ARRIVAL = "arrival.json"


def _last_attempt(run: RunFolder) -> Attempt:
    attempt = run.latest()
    if attempt.end() is None:
        hint = f"Stop it first: offsite stop {run.name}"
        raise BusyError(f"Run {run.name} is live, and cannot move.", "", hint, "live")
    return attempt


def _arrivals(run: RunFolder) -> int:
    return int((files.read_cache(os.path.join(run.path, ARRIVAL)) or {}).get("move", 0))


def _mark_of(folder: str) -> Optional[List[int]]:
    """The same on two hosts only if they share the folder."""
    status = status_of(folder)
    return status and [status.st_ino, status.st_mtime_ns]


# At the source.


@request
def describe(session: Session[Any], *, run: Json) -> Json:
    folder = run_folder.locate(session.root, run)
    attempt = _last_attempt(folder)
    spec = attempt.spec
    has_code = not spec["in_place"] and code.has_snapshot(spec["store"], spec["snapshot"])
    if has_code and layout.laid_out(folder.path).snapshot != spec["snapshot"]:
        # The attempt ended before it began. Results are told from code by the code that the run will get.
        code.lay_out(spec["store"], spec["snapshot"], spec["work"], folder.path, attempt.note)
    top = folder.top()
    return {
        "spec": spec,
        "attempt": attempt.number,
        "move": _arrivals(folder) + 1,
        "has_code": has_code,
        "work_mark": _mark_of(spec["work"]),
        "arrived": os.path.exists(top.file("arrived")),
    }


@request
def read_code(session: Session[Any], *, store: str, snapshot: str) -> None:
    """Streamed to it: paths. Answers with their contents, end to end."""
    wanted = [path for batch, _ in session.items() for path in batch]
    with contextlib.closing(code.Contents(store, snapshot)) as contents:
        for data in itertools.chain.from_iterable(map(contents.read, wanted)):
            session.send(None, data)


@request
def list_results(session: Session[Any], *, run: Json, part: int) -> Json:
    """Part 0 belongs in the work folder, and part 1 in the output folder."""
    folder = run_folder.locate(session.root, run)
    source = results_or_archive(_last_attempt(folder).spec, folder.path, everything=True)
    return offer(session, split_by_home(source, _last_attempt(folder).spec)[part])


@request
def list_history(session: Session[Any], *, run: Json, attempt: int, with_layout: bool) -> Json:
    folder = run_folder.locate(session.root, run)

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        steps = path.split("/")
        if len(steps) == 1:
            return path not in ("run.json", "attempts", layout.PREPARED, layout.RECORD if with_layout else "")
        beyond = not steps[1].isdigit() or int(steps[1]) > attempt
        return beyond or path.endswith(".tmp") or path == f"attempts/{attempt}/spec.json"

    problems: Json = {}
    entries = dict(scan(folder.path, problems, leave_out=leave_out))
    return offer(session, Source(entries, lambda path: os.path.join(folder.path, path), problems))


@request
def depart(session: Session[Any], *, run: Json, attempt: int, place: Json) -> None:
    """The point of no return: from here on only the destination can continue."""
    folder = run_folder.locate(session.root, run)
    record = {"format": run_folder.FORMAT, "place": place}
    if not folder.take_slot(attempt + 1, "moved.json", record) and Attempt(folder, attempt + 1).moved() != record:
        fact = f"Run {folder.name} was resumed or moved by someone else meanwhile."
        raise BusyError(fact, "", f"See `offsite show {folder.name}`.", "live")
    files.remove(folder.summary)


@request
def confirm(session: Session[Any], *, run: Json, attempt: int) -> None:
    """Keeps a run that is later removed at its destination from being sent there again."""
    slot = Attempt(run_folder.locate(session.root, run), attempt + 1)
    if slot.moved():
        files.create_json(slot.file("arrived"), {})


# At the destination.


def _draft(session: Session[Any], run: Json, move: int) -> str:
    return os.path.join(run_folder.runs_folder(session.root, run["project"]), ".arriving-{}-{}".format(run["id"], move))


def _own_folder(session: Session[Any], run: Json) -> RunFolder:
    folder = run_folder.run_named(session.root, run["project"], run["name"])
    if (folder.identity() or run)["id"] != run["id"]:
        fact = "Another run named {} is on {}.".format(run["name"], session.host)
        raise UsageError(fact, folder.path, "Remove that run first, or choose another target.", "name_taken")
    return folder


@request
def prepare(session: Session[Any], *, run: Json, spec: Spec, move: int, work_mark: Optional[List[int]]) -> Json:
    """`spec` is the last attempt's, with this place and target. Answers with it as it would be here."""
    folder = _own_folder(session, run)
    shared = bool(folder.identity()) and not folder.top().moved() and _arrivals(folder) < move
    if spec["in_place"] and not shared:
        hint = "Resume it where it is, or launch it anew on the other target."
        raise UsageError("A run that uses --in-place cannot move.", "its folder is " + spec["work"], hint, "in_place")
    spec = with_paths(spec, session.root, None)
    if spec["fixed_output"]:
        fixed_output.require_free(spec["output"])
    end = status_of(folder.latest().file("end.json")) if folder.identity() else None
    files.make_private_folder(session.root)
    files.make_private_folder(_draft(session, run, move))
    return {
        "spec": spec,
        "shared_records": shared,
        "shared_work": spec["in_place"] or bool(work_mark and _mark_of(spec["work"]) == work_mark),
        "draft": _draft(session, run, move),
        "known": code.known_snapshots(spec["store"]),
        "data_store": paths.data_store(spec["scratch"], spec["project"]),
        "left_at": end.st_mtime if end else 0,
    }


@request
def lay_out(session: Session[Any], *, run: Json, spec: Spec, draft: str, shared_records: bool) -> List[str]:
    """Answers with its notices."""
    if not shared_records and not layout.laid_out(draft).code:
        layout.record(draft, layout.laid_out(_own_folder(session, run).path))
    notices: List[str] = []
    if code.has_snapshot(spec["store"], spec["snapshot"]):
        code.lay_out(spec["store"], spec["snapshot"], spec["work"], draft, notices.append)
    return notices


class _Arriving(Receiver):
    """In a folder that others use too, what has changed since the run `left_at` is not the run's to replace."""

    def __init__(self, folder: str, draft: str, left_at: Optional[float]) -> None:
        super().__init__(folder)
        self._draft, self._left_at = draft, left_at
        self._strangers = layout.Work(folder, lambda _: None)

    def place(self, path: str, entry: Entry, staged: str) -> str:
        if not os.path.isdir(self._draft):  # the run may be going again, and its files newer than these
            raise BusyError("Someone else has finished this move meanwhile.", "", "See `offsite ps`.", "live")
        if self._left_at is not None:
            fixed_output.require_free(self.folder.location)
            status = self.folder.status(path)
            if status and status.st_ctime > self._left_at and not holds(self.folder.at(path), entry):
                self._strangers.clear(path)
        return super().place(path, entry, staged)


@request
def plan_files(session: Session[Any], *, folder: str, draft: str) -> str:
    return await_files(session, _Arriving(folder, draft, None))


@request
def plan_outputs(session: Session[Any], *, spec: Spec, draft: str, left_at: float) -> str:
    is_shared = spec["fixed_output"] or output_is_apart(spec)
    return await_files(session, _Arriving(os.path.realpath(spec["output"]), draft, left_at if is_shared else None))


@request
def rank_folders(session: Session[Any], *, spec: Spec) -> Json:
    """`spec` is rank 0's, with this host's place and rank."""
    spec = with_paths(spec, session.root, None)
    files.make_private_folder(os.path.dirname(spec["work"]))
    return dict(spec, known=code.known_snapshots(spec["store"]))


def _left_by(spec: Spec, attempt: int, rank: int) -> str:
    return os.path.join(spec["work"], layout.EARLIER_NODES.format(attempt), str(rank))


@request
def list_left_by(session: Session[Any], *, spec: Spec, attempt: int, rank: int, part: int) -> Json:
    """What a move has brought along from a further rank, in the parts of `list_results`."""
    folder = _left_by(spec, attempt, rank)
    return offer(session, split_by_home(source_of(folder) if os.path.isdir(folder) else Source({}, str), spec)[part])


@request
def drop_left_by(session: Session[Any], *, spec: Spec, attempt: int, rank: int) -> None:
    files.remove_tree(_left_by(spec, attempt, rank))
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(_left_by(spec, attempt, rank)))


@request
def plan_rank_files(session: Session[Any], *, folder: str) -> str:
    return await_files(session, Receiver(folder))


@request
def seal(session: Session[Any], *, draft: str, spec: Spec, attempt: int, move: int) -> None:
    """The last attempt gets this host's paths, so that the run can be read and resumed here."""
    files.replace_json(Attempt(RunFolder(draft), attempt).file("spec.json"), spec)
    files.replace_json(os.path.join(draft, ARRIVAL), {"move": move, "attempt": attempt})


@request
def abandon(session: Session[Any], *, draft: str) -> None:
    files.remove_tree(draft)


@request
def arrive(session: Session[Any], *, run: Json, attempt: int, move: int) -> bool:
    """False if nothing is ready. Can be repeated, also by two clients at once."""
    folder, draft = _own_folder(session, run), _draft(session, run, move)
    been_here = folder.identity()
    if been_here and _arrivals(folder) >= move:
        return True
    if files.read_cache(os.path.join(draft, ARRIVAL)) != {"move": move, "attempt": attempt}:
        return _arrivals(folder) >= move
    # The name stays taken afterwards, so a slower client cannot push the new records aside as well.
    left = draft.replace(".arriving-", ".left-")
    with contextlib.suppress(FileNotFoundError):
        if been_here and run_folder.rename_if_free(folder.path, left):
            files.remove_tree(os.path.join(left, "attempts"))
    with contextlib.suppress(FileNotFoundError):
        run_folder.rename_if_free(draft, folder.path)
    return _arrivals(_own_folder(session, run)) >= move
