"""The host's end of a transfer. A listing or a plan is kept for the request that follows it."""

import itertools
import os
from typing import Any, Dict, Iterable, List, Optional

from offsite.agent.runs.disk_cache import refresh_results
from offsite.shared import paths
from offsite.shared.records import run_folder
from offsite.shared.tree import entries
from offsite.shared.tree import snapshots as code
from offsite.shared.tree.entries import Packet
from offsite.shared.tree.receiver import Receiver
from offsite.shared.tree.source import Source, Walk, read_wants, source_of, want_packets
from offsite.shared.wire import Json

from .server import Session, request

LIVE_QUIET_SECONDS = 1.0
_pending: Dict[str, Any] = {}


def _send(session: Session[Any], packets: Iterable[Packet]) -> None:
    for item, blob in packets:
        session.send(item, blob)


@request
def add_snapshot(session: Session[Any], *, store: str, snapshot: str, base: Optional[str], gone: List[str]) -> None:
    """Streamed to it: the entries that differ from the base, then the contents that the base lacks."""
    items = session.items()
    changes: entries.Tree = {}
    for rows, first in items:
        if rows is None:
            code.add(
                store, snapshot, base, changes, gone, filter(None, itertools.chain([first], (b for _, b in items)))
            )
            return
        changes.update(entries.read_tree([(rows, first)]))


@request
def snapshot_entries(session: Session[Any], *, store: str, snapshot: str) -> None:
    _send(session, entries.listing_packets(code.load(store, snapshot).entries.items()))


def offer(session: Session[Any], source: Source, **facts: Any) -> Json:
    _pending["source"] = source
    _send(session, entries.listing_packets(source.listing()))
    return dict(facts, problems=dict(itertools.islice(source.problems.items(), 1000)))


def _offer_latest(
    session: Session[Any], source: Source, pattern: str, live: bool, attempt: Optional[run_folder.Attempt], **facts: Any
) -> Json:
    from offsite.agent.results.latest import latest_match

    source, found = latest_match(source, pattern, live, attempt)
    source.quiet = LIVE_QUIET_SECONDS if live else 0
    return offer(session, source, **facts, **found)


@request
def list_results(session: Session[Any], *, run: Json, latest: Optional[str] = None, everything: bool = False) -> Json:
    from offsite.agent.results.listing import results_or_archive

    folder = run_folder.locate(session.root, run)
    attempt = folder.latest()
    ended = attempt.end() is not None
    refresh_results(attempt)
    is_rank_zeros = attempt.spec["gang"].get("shares_work")
    source = (
        Source({}, str) if is_rank_zeros else results_or_archive(attempt.spec, folder.path, everything or bool(latest))
    )
    if latest:
        return _offer_latest(session, source, latest, not ended, attempt, ended=ended)
    source.quiet = 0 if ended else LIVE_QUIET_SECONDS
    return offer(session, source, ended=ended)


@request
def list_path(session: Session[Any], *, path: str, latest: Optional[str] = None) -> Json:
    location = paths.expand(path)
    if os.path.isdir(location) and not latest:
        return offer(session, Walk(location, follow=True), location=location, is_folder=True)
    source = source_of(location, os.path.basename(os.path.normpath(path)), follow=True)
    if latest:
        return _offer_latest(session, source, latest, True, None, location=location, is_folder=os.path.isdir(location))
    return offer(session, source, location=location, is_folder=os.path.isdir(location))


@request
def read(session: Session[Any]) -> None:
    """Streamed to it: what is wanted of the last listing."""
    _send(session, _pending.pop("source").read(list(read_wants(session.items()))))


def await_files(session: Session[Any], receiver: Receiver) -> str:
    """Streamed to it: a listing. Answers with what it wants of that."""
    _pending["receiver"] = receiver
    _send(session, want_packets(receiver.plan(entries.read_listing(session.items()))))
    return receiver.folder.location


@request
def plan_push(session: Session[Any], *, folder: str) -> str:
    return await_files(session, Receiver(paths.expand(folder), durable=False))


@request
def is_folder(session: Session[Any], *, path: str) -> bool:
    return os.path.isdir(paths.expand(path))


@request
def find_data(session: Session[Any], *, store: str, versions: Dict[str, str]) -> Json:
    """For each path, the folder of that version and whether it is ready."""
    from offsite.shared.tree.data import is_ready, version_folder

    folders = {path: version_folder(store, path, version) for path, version in versions.items()}
    return {path: [folder, is_ready(folder)] for path, folder in folders.items()}


@request
def has_data(session: Session[Any], *, folder: str) -> bool:
    from offsite.shared.tree.data import is_ready

    return is_ready(folder)


@request
def list_data(session: Session[Any], *, folder: str) -> Json:
    from offsite.shared.tree.data import as_sent

    return offer(session, as_sent(folder))


@request
def plan_data(session: Session[Any], *, folder: str) -> str:
    from offsite.shared.tree.data import VersionReceiver

    return await_files(session, VersionReceiver(folder))


@request
def receive(session: Session[Any]) -> List[Any]:
    """Streamed to it: the files that the last plan wanted."""
    outcome = _pending.pop("receiver").receive(session.items())
    return [outcome.files, outcome.bytes, dict(itertools.islice(outcome.problems.items(), 1000))]
