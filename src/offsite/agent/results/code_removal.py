"""Takes unchanged code out of a work folder when an attempt ends. The store has it, and the next attempt gets it back.

Nothing here may run beside that attempt's layout: the caller either has yet to record the end, or holds the saving
lock, which a launch waits for. While someone looks at the folder, the code stays.
"""

import contextlib
import os
import stat
from typing import Dict, Iterable, List

from offsite.agent.runs.turns import is_held
from offsite.shared.files import list_folder, read_cache, remove_tree
from offsite.shared.paths import copy_top, is_inside
from offsite.shared.processes import has_restarted
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec
from offsite.shared.tree.by_products import OWN_PACKAGES, is_by_product
from offsite.shared.tree.disk import Folder, try_unlink
from offsite.shared.tree.entries import FILES, FOLDER, LINK, PROGRAM, Entry, folders_above, holds, parents, scan
from offsite.shared.tree.layout import LayoutRecord, is_data_link, read_layout, record
from offsite.shared.tree.repository import remove_repository
from offsite.shared.tree.snapshots import has_snapshot

from .listing import has_vanished, output_is_apart


def remove_code(attempt: Attempt, dry_run: bool = False) -> int:
    """Returns the number of files."""
    spec, state = attempt.spec, attempt.run.path
    if spec["in_place"] or spec["leader_folder"] or spec["gang"].get("shares_work") or _is_visited(attempt):
        return 0
    layout = read_layout(state)
    if not layout.snapshot or not has_snapshot(spec["store"], layout.snapshot) or has_vanished(spec, state):
        return 0
    work = Folder(spec["work"])
    times = _unchanged(layout, work, may_have_lost_power(attempt))
    others = _other_files(spec, layout, times)
    links = [location for location, entry in others.items() if entry.kind == LINK]
    if output_is_apart(spec):
        links += [os.path.join(spec["output"], path) for path, entry in scan(spec["output"], {}) if entry.kind == LINK]
    times = _not_linked_to(times, work, links)
    if dry_run:
        return len(times)
    if times or not layout.removed:
        code = {path: [entry._replace(mtime=times.get(path, entry.mtime))] for path, (entry,) in layout.code.items()}
        record(state, layout._replace(code=code, removed=True, left_files=bool(others)))
    for prefix in layout.repositories:
        if work.status(prefix + ".git"):
            remove_repository(work.at(prefix + ".git"))
    remove_tree(work.at(OWN_PACKAGES))
    for path in times:
        try_unlink(work.at(path))  # the job may have left its folder read-only
    _remove_folders(spec, work, [*layout.code, *(folder + "/" for folder in layout.folders)])
    top = copy_top(spec) + "/"
    if all(entry.kind == FOLDER or is_data_link(top + path) for path, entry in scan(top, {})):
        record(state, LayoutRecord(layout.snapshot, {}, removed=True))  # or release 0.1.0 would take this for a purge
    return len(times)


def may_have_lost_power(attempt: Attempt) -> bool:
    """Its node may then have lost the files that were not yet on its disk."""
    keeper = attempt.started().get("keeper")
    is_cut_while_ending = keeper and not attempt.end() and has_restarted(keeper)
    return keeper is not None and (attempt.outcome() is None or bool(is_cut_while_ending))


def visit_prefix(attempt: Attempt) -> str:
    """Each visitor of an ended attempt keeps a file whose path begins so. It names the process, and has a heartbeat."""
    return os.path.join(attempt.run.path, f".visit-{attempt.number}-")


def _is_visited(attempt: Attempt) -> bool:
    for path in (os.path.join(attempt.run.path, name) for name in list_folder(attempt.run.path)):
        visitor = read_cache(path) if path.startswith(visit_prefix(attempt)) else None
        if visitor and is_held(path, visitor):
            return True
    return False


def _unchanged(layout: LayoutRecord, work: Folder, or_empty: bool) -> Dict[str, int]:
    """Files, with their times. Links stay, since results may lie behind them."""
    times = {}
    for path, (entry,) in layout.code.items():
        status = work.status(path) if entry.kind in FILES else None
        if not status or not stat.S_ISREG(status.st_mode) or bool(status.st_mode & 0o100) != (entry.kind == PROGRAM):
            continue
        if holds(work.at(path), entry) or (or_empty and not status.st_size):
            times[path] = status.st_mtime_ns
    return times


def _other_files(spec: Spec, layout: LayoutRecord, unchanged: Dict[str, int]) -> Dict[str, Entry]:
    """The links that the job has made, by location, and one file if it has made or changed any."""

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        if entry.kind == FOLDER:
            is_cache = os.path.basename(path) in ("__pycache__", ".git")
            return is_cache or (not is_inside(location, spec["output"]) and is_by_product(path, location))
        return path in unchanged or (entry.kind == LINK and (is_data_link(location) or layout.is_code(path, location)))

    found: Dict[str, Entry] = {}
    for path, entry in scan(spec["work"], {}, leave_out=leave_out):
        if entry.kind == LINK or (entry.kind in FILES and not found):
            found[os.path.join(spec["work"], path)] = entry
    return found


def _not_linked_to(times: Dict[str, int], work: Folder, links: List[str]) -> Dict[str, int]:
    targets = {os.path.realpath(link) for link in links}
    top = os.path.realpath(work.location)

    def is_reached(path: str) -> bool:
        location = os.path.normpath(os.path.join(top, path))
        return location in targets or not targets.isdisjoint(parents(location))

    return {path: mtime for path, mtime in times.items() if not (targets and is_reached(path))}


def _remove_folders(spec: Spec, work: Folder, paths: Iterable[str]) -> None:
    """Those above the paths that are empty now, but for bytecode. Patterns such as `../*.pt` count from `cwd`."""
    kept = (spec["work"], spec["output"], spec["cwd"])
    folders = {"", *folders_above(paths)}
    for folder in sorted(folders, key=len, reverse=True):
        cache = os.path.join(folder, "__pycache__")
        with contextlib.suppress(OSError):
            if work.status(os.path.join(cache, ".")):  # so not through a link
                for name in os.listdir(work.at(cache)):
                    if name.endswith(".pyc"):
                        os.unlink(work.at(cache + "/" + name))
                os.rmdir(work.at(cache))
        with contextlib.suppress(OSError):
            location = os.path.normpath(work.at(folder))
            if work.status(folder) and not any(is_inside(each, location) for each in kept):
                os.rmdir(location)
