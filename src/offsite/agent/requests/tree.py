"""The host's end of a transfer. A listing or a plan is kept for the session's request that follows it."""

import contextlib
import itertools
import os
from typing import TYPE_CHECKING, Dict, Iterable, Iterator, List, Optional, Tuple

from offsite.agent.runs.shared_disk import refresh_results
from offsite.shared import paths
from offsite.shared.records import run_folder
from offsite.shared.schema import RunRef
from offsite.shared.tree import snapshots
from offsite.shared.tree.entries import Row, Tree, Value, listing_packets, read_listing, read_tree
from offsite.shared.tree.packets import ListingReply, PacketHeader, WantRows, read_wants, want_packets
from offsite.shared.tree.receiver import Receiver
from offsite.shared.tree.source import Source, Walk, source_of

from .server import Session, request

if TYPE_CHECKING:
    from .lanes import Hub

LIVE_QUIET_SECONDS = 1.0
MOST_PROBLEMS = 1000
_source_of_session: Dict[object, Source] = {}
_receiver_of_session: Dict[object, Receiver] = {}


def _send(session: Session[Value], packets: Iterable[Tuple[Value, bytes]]) -> None:
    for item, blob in packets:
        session.send(item, blob)


@request
def add_snapshot(session: Session, *, store: str, snapshot: str, base: Optional[str], gone: List[str]) -> None:
    """Streamed to it: the entries that differ from the base, then the contents that the base lacks."""
    items = session.items()
    changes: Tree = {}
    for rows, first in items:
        if rows is None:
            data = itertools.chain([first], (blob for _, blob in items))
            snapshots.add(store, snapshot, base, changes, gone, filter(None, data))
            return
        changes.update(read_tree([(rows, first)]))


@request
def snapshot_entries(session: Session[List[Row]], *, store: str, snapshot: str) -> None:
    _send(session, listing_packets(snapshots.load(store, snapshot)[0].items()))


def send_listing(session: Session[List[Row]], source: Source) -> ListingReply:
    _source_of_session[session] = source
    _send(session, listing_packets(source.listing()))
    return {"problems": dict(itertools.islice(source.problems.items(), MOST_PROBLEMS))}


def _send_latest(
    session: Session[List[Row]], source: Source, pattern: str, live: bool, attempt: Optional[run_folder.Attempt]
) -> ListingReply:
    from offsite.agent.results.latest import latest_match

    source, latest, passed = latest_match(source, pattern, live, attempt)
    source.quiet = LIVE_QUIET_SECONDS if live else 0
    return {**send_listing(session, source), "latest": latest, "passed": passed}


@request
def list_results(
    session: Session[List[Row]], *, run: RunRef, latest: Optional[str] = None, everything: bool = False
) -> ListingReply:
    from offsite.agent.results.listing import results_or_archive

    attempt = run_folder.locate(session.root, run).latest()
    ended = attempt.end() is not None
    refresh_results(attempt)
    if attempt.spec["gang"].get("shares_work"):  # so they are rank 0's
        source = Source({}, str)
    else:
        source = results_or_archive(attempt.spec, attempt.run.path, everything or bool(latest))
    source.quiet = 0 if ended else LIVE_QUIET_SECONDS
    listing = _send_latest(session, source, latest, not ended, attempt) if latest else send_listing(session, source)
    return {**listing, "ended": ended}


@request
def list_path(session: Session[List[Row]], *, path: str, latest: Optional[str] = None) -> ListingReply:
    location = paths.expand(path)
    is_folder, name = os.path.isdir(location), os.path.basename(os.path.normpath(path))
    source = Walk(location, follow=True) if is_folder and not latest else source_of(location, name, follow=True)
    listing = _send_latest(session, source, latest, True, None) if latest else send_listing(session, source)
    return {**listing, "location": location, "is_folder": is_folder}


@request
def read(session: Session[PacketHeader], *, hub: Optional[str]) -> None:
    """Streamed to it: what is wanted of the last listing. `hub` is where lanes may join."""
    with _hub(hub) as lanes:
        packets = _source_of_session.pop(session).read(list(read_wants(session.items())))
        _send(session, lanes.spread(packets) if lanes else packets)


@contextlib.contextmanager
def _hub(name: Optional[str]) -> "Iterator[Optional[Hub]]":
    if not name:
        yield None
        return
    from .lanes import Hub

    with contextlib.closing(Hub(name)) as hub:
        yield hub


def send_wants(session: Session[WantRows], receiver: Receiver) -> str:
    """Reads a listing, and streams what the receiver wants of that. Returns its folder."""
    _receiver_of_session[session] = receiver
    _send(session, want_packets(receiver.plan(read_listing(session.items()))))
    return receiver.folder.location


@request
def plan_push(session: Session[WantRows], *, folder: str) -> str:
    from offsite.agent.runs.volumes import require_lasting

    require_lasting("That folder", paths.expand(folder))
    return send_wants(session, Receiver(paths.expand(folder), durable=False, whole_folders=True))


@request
def is_folder(session: Session, *, path: str) -> bool:
    return os.path.isdir(paths.expand(path))


@request
def find_data(session: Session, *, store: str, versions: Dict[str, str]) -> Dict[str, Tuple[str, bool]]:
    """For each path, the folder of that version and whether it is ready."""
    from offsite.shared.tree.data import is_ready, version_folder

    folders = {path: version_folder(store, version) for path, version in versions.items()}
    return {path: (folder, is_ready(folder)) for path, folder in folders.items()}


@request
def plan_data(session: Session[WantRows], *, folder: str) -> str:
    from offsite.shared.tree.data import VersionReceiver

    return send_wants(session, VersionReceiver(folder))


@request
def receive(session: Session, *, hub: Optional[str]) -> Tuple[int, int, Dict[str, str]]:
    """Streamed to it: the files that the last plan wanted. Answers with an `Outcome`."""
    with _hub(hub) as lanes:
        packets = lanes.gather(session.items()) if lanes else session.items()
        files, size, problems = _receiver_of_session.pop(session).receive(packets)
    return files, size, dict(itertools.islice(problems.items(), MOST_PROBLEMS))
