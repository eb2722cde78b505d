"""Both ends of a move. operations/results/move.py has the order of the steps.

A run's moves are numbered. The destination gathers the history in a draft that no listing shows, and
`arrival.json` in it says that all has arrived. Only then is the source marked, and the draft renamed into place.
"""

import contextlib
import itertools
import os
from typing import Dict, List, Optional, Tuple

from offsite.agent.lifecycle import fixed_output
from offsite.agent.results.listing import output_is_apart, results_or_archive, split_by_folder
from offsite.agent.runs.needs import NEEDED_BY
from offsite.agent.runs.spec import with_paths
from offsite.shared import files, paths
from offsite.shared.compat import TypedDict
from offsite.shared.errors import BusyError, UsageError
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import Location, Moved, PlacedSpec, RunRef, Spec
from offsite.shared.tree import data, layout, snapshots
from offsite.shared.tree.entries import Entry, Row, holds, scan, status_of
from offsite.shared.tree.packets import ListingReply, WantRows
from offsite.shared.tree.receiver import Receiver
from offsite.shared.tree.source import Source, source_of

from .server import Session, request
from .tree import send_listing, send_wants

ARRIVAL = "arrival.json"


class Arrival(TypedDict):
    move: int
    attempt: int


class MoveSource(TypedDict):
    spec: Spec
    attempt: int
    move: int
    has_code: bool
    work_fingerprint: Optional[List[int]]
    arrived: bool  # whether the destination has confirmed this move


class MoveDestination(TypedDict):
    spec: Spec  # with this host's paths
    shared_records: bool  # with the source
    shared_work: bool
    draft: str
    known: List[str]  # snapshots
    data_store: str
    left_at: float  # when the run last ended here


def _last_attempt(run: RunFolder) -> Attempt:
    attempt = run.latest()
    if attempt.end() is None:
        hint = f"Stop it first: offsite stop {run.name}"
        raise BusyError(f"Run {run.name} is live, and cannot move.", "", hint, "live")
    return attempt


def _arrivals(run: RunFolder) -> int:
    arrival: Optional[Arrival] = files.read_cache(os.path.join(run.path, ARRIVAL))
    return arrival.get("move", 0) if arrival else 0


def _fingerprint(folder: str) -> Optional[List[int]]:
    """The same on two hosts only if they share the folder."""
    status = status_of(folder)
    return status and [status.st_ino, status.st_mtime_ns]


# At the source.


@request
def describe(session: Session, *, run: RunRef) -> MoveSource:
    folder = run_folder.locate(session.root, run)
    attempt = _last_attempt(folder)
    spec, snapshot = attempt.spec, attempt.spec["snapshot"] or ""
    has_code = not spec["in_place"] and snapshots.has_snapshot(spec["store"], snapshot)
    if has_code and layout.read_layout(folder.path).snapshot != snapshot:
        # The attempt ended before it began. Results are told from code by the code that the run will get.
        snapshots.lay_out(spec["store"], snapshot, spec["work"], folder.path, attempt.note)
    return {
        "spec": spec,
        "attempt": attempt.number,
        "move": _arrivals(folder) + 1,
        "has_code": has_code,
        "work_fingerprint": _fingerprint(spec["work"]),
        "arrived": os.path.exists(folder.top().file("arrived")),
    }


@request
def read_code(session: Session, *, store: str, snapshot: str) -> None:
    """Streamed to it: paths. Answers with their contents, end to end."""
    wanted = [path for batch, _ in session.items() for path in batch]
    with contextlib.closing(snapshots.SnapshotReader(store, snapshot)) as contents:
        for part in itertools.chain.from_iterable(map(contents.read, wanted)):
            session.send(None, part)


@request
def has_data(session: Session, *, folder: str) -> bool:
    return data.is_ready(folder)


@request
def list_data(session: Session[List[Row]], *, folder: str) -> ListingReply:
    return send_listing(session, data.as_sent(folder))


@request
def list_results(session: Session[List[Row]], *, run: RunRef, part: int) -> ListingReply:
    """Part 0 belongs in the work folder, and part 1 in the output folder."""
    attempt = _last_attempt(run_folder.locate(session.root, run))
    source = results_or_archive(attempt.spec, attempt.run.path, everything=True)
    return send_listing(session, split_by_folder(source, attempt.spec)[part])


@request
def list_history(session: Session[List[Row]], *, run: RunRef, attempt: int, with_layout: bool) -> ListingReply:
    folder = run_folder.locate(session.root, run)

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        steps = path.split("/")
        if steps[0] == NEEDED_BY:
            return False
        if len(steps) == 1:
            return path not in ("run.json", "attempts", "labels", layout.PREPARED, layout.RECORD if with_layout else "")
        beyond = not steps[1].isdigit() or int(steps[1]) > attempt
        is_passing = path.endswith(".tmp") or steps[-1].startswith("saving-")
        return beyond or is_passing or path == f"attempts/{attempt}/spec.json"

    problems: Dict[str, str] = {}
    entries = dict(scan(folder.path, problems, leave_out=leave_out))
    return send_listing(session, Source(entries, lambda path: os.path.join(folder.path, path), problems))


@request
def depart(session: Session, *, run: RunRef, attempt: int, destination: Location) -> None:
    """The point of no return: from here on only the destination can continue."""
    folder = run_folder.locate(session.root, run)
    record: Moved = {"format": run_folder.FORMAT, "place": destination}
    if not folder.take_slot(attempt + 1, "moved.json", record) and Attempt(folder, attempt + 1).moved() != record:
        fact = f"Run {folder.name} was resumed or moved by someone else meanwhile."
        raise BusyError(fact, "", f"See `offsite show {folder.name}`.", "live")
    files.remove(folder.summary)


@request
def confirm(session: Session, *, run: RunRef, attempt: int) -> None:
    """Keeps a run that is later removed at its destination from being sent there again."""
    slot = Attempt(run_folder.locate(session.root, run), attempt + 1)
    if slot.moved():
        files.create_json(slot.file("arrived"), {})


# At the destination.


def _draft(session: Session, run: RunRef, move: int) -> str:
    return os.path.join(run_folder.runs_folder(session.root, run["project"]), f".arriving-{run['id']}-{move}")


def _own_folder(session: Session, run: RunRef) -> RunFolder:
    folder = run_folder.run_named(session.root, run["project"], run["name"])
    if (folder.identity() or run)["id"] != run["id"]:
        fact = f"Another run named {run['name']} is on {session.host}."
        raise UsageError(fact, folder.path, "Remove that run first, or choose another target.", "name_taken")
    return folder


@request
def prepare(
    session: Session, *, run: RunRef, spec: Spec, move: int, work_fingerprint: Optional[List[int]]
) -> MoveDestination:
    """`spec` is the last attempt's, with this host's location and target."""
    folder = _own_folder(session, run)
    shared = bool(folder.identity()) and not folder.top().moved() and _arrivals(folder) < move
    if spec["in_place"] and not shared:
        hint = "Resume it where it is, or launch it anew on the other target."
        raise UsageError("A run that uses --in-place cannot move.", "its folder is " + spec["work"], hint, "in_place")
    spec = {**spec, **with_paths(spec, session.root, None)}
    if spec["fixed_output"]:
        fixed_output.require_free(spec["output"])
    end = status_of(folder.latest().file("end.json")) if folder.identity() else None
    files.make_private_folder(session.root)
    files.make_private_folder(_draft(session, run, move))
    return {
        "spec": spec,
        "shared_records": shared,
        "shared_work": spec["in_place"] or bool(work_fingerprint and _fingerprint(spec["work"]) == work_fingerprint),
        "draft": _draft(session, run, move),
        "known": snapshots.known_snapshots(spec["store"]),
        "data_store": paths.data_store(spec["scratch"], spec["project"]),
        "left_at": end.st_mtime if end else 0,
    }


@request
def lay_out(session: Session, *, run: RunRef, spec: Spec, draft: str, shared_records: bool) -> List[str]:
    """Answers with its notices."""
    if not shared_records and not layout.read_layout(draft).code:
        layout.record(draft, layout.read_layout(_own_folder(session, run).path))
    notices: List[str] = []
    if spec["snapshot"] and snapshots.has_snapshot(spec["store"], spec["snapshot"]):
        snapshots.lay_out(spec["store"], spec["snapshot"], spec["work"], draft, notices.append)
    return notices


class _MoveReceiver(Receiver):
    """In a folder that others use too, what has changed since the run `left_at` is not the run's to replace."""

    def __init__(self, folder: str, draft: str, left_at: Optional[float]) -> None:
        super().__init__(folder)
        self._draft, self._left_at = draft, left_at
        self._shared_folder = layout.WorkFolder(folder, lambda _: None)

    def place(self, path: str, entry: Entry, staged: str) -> str:
        if not os.path.isdir(self._draft):  # the run may be going again, and its files newer than these
            raise BusyError("Someone else has finished this move meanwhile.", "", "See `offsite ps`.", "live")
        if self._left_at is not None:
            fixed_output.require_free(self.folder.location)
            status = self.folder.status(path)
            if status and status.st_ctime > self._left_at and not holds(self.folder.at(path), entry):
                self._shared_folder.clear(path)
        return super().place(path, entry, staged)


@request
def plan_files(session: Session[WantRows], *, folder: str, draft: Optional[str] = None) -> str:
    """With a `draft`, only for as long as that move is unfinished."""
    return send_wants(session, _MoveReceiver(folder, draft, None) if draft else Receiver(folder))


@request
def plan_outputs(session: Session[WantRows], *, spec: Spec, draft: str, left_at: float) -> str:
    is_shared = spec["fixed_output"] or output_is_apart(spec)
    return send_wants(session, _MoveReceiver(os.path.realpath(spec["output"]), draft, left_at if is_shared else None))


@request
def rank_folders(session: Session, *, spec: Spec) -> Tuple[PlacedSpec, List[str]]:
    """`spec` is rank 0's, with this host's location and rank. Answers with its paths, and the snapshots here."""
    own = with_paths(spec, session.root, None)
    files.make_private_folder(os.path.dirname(own["work"]))
    return own, snapshots.known_snapshots(own["store"])


@request
def list_rank_files(session: Session[List[Row]], *, spec: Spec, folder: str, part: int) -> ListingReply:
    """What a move has brought along from a further rank, in the parts of `list_results`."""
    source = source_of(folder) if os.path.isdir(folder) else Source({}, str)
    return send_listing(session, split_by_folder(source, spec)[part])


@request
def drop(session: Session, *, folder: str) -> None:
    """A draft, or the files of a rank. Its parent goes too, if that is left empty."""
    files.remove_tree(folder)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(folder))


@request
def seal(session: Session, *, draft: str, spec: Spec, attempt: int, move: int) -> None:
    """The last attempt gets this host's paths, so that the run can be read and resumed here."""
    files.replace_json(Attempt(RunFolder(draft), attempt).file("spec.json"), spec)
    files.replace_json(os.path.join(draft, ARRIVAL), Arrival(move=move, attempt=attempt))


@request
def arrive(session: Session, *, run: RunRef, attempt: int, move: int) -> bool:
    """False if nothing is ready. Can be repeated, also by two clients at once."""
    folder, draft = _own_folder(session, run), _draft(session, run, move)
    been_here = folder.identity()
    if been_here and _arrivals(folder) >= move:
        return True
    if files.read_cache(os.path.join(draft, ARRIVAL)) != Arrival(move=move, attempt=attempt):
        return _arrivals(folder) >= move
    # The name stays taken afterwards, so a slower client cannot push the new records aside as well.
    left = draft.replace(".arriving-", ".left-")
    with contextlib.suppress(FileNotFoundError):
        if been_here and run_folder.rename_if_free(folder.path, left):
            files.remove_tree(os.path.join(left, "attempts"))
    with contextlib.suppress(FileNotFoundError):
        run_folder.rename_if_free(draft, folder.path)
    return _arrivals(_own_folder(session, run)) >= move
