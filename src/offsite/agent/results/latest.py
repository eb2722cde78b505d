"""The newest finished file or folder that matches a pattern."""

import contextlib
import os
from typing import Dict, List, Optional, Set, Tuple

from offsite.shared.files import list_folder
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tree.entries import FILE, FOLDER, LINK, Entry, glob_matcher
from offsite.shared.tree.newest import SavedPath, first_whole, innermost, newest_first, saved_at
from offsite.shared.tree.source import CHANGED, Source

from .checkpoints import cut_locations, has_succeeded


def latest_match(
    source: Source, pattern: str, live: bool, attempt: Optional[Attempt]
) -> Tuple[Source, str, Dict[str, str]]:
    """Its files, its path, and why any newer one was passed over. So is what `attempt` would not resume from."""
    cut = cut_locations(attempt) if attempt and not live else {}
    interrupted = not attempt or not has_succeeded(attempt)
    ordered = newest_first(_matches(source, pattern))
    being_written = open_for_writing() if live else set()
    unfinished = [each.path for each in ordered if any(p.location in being_written for p in each.parts.values())]
    closed = [each for each in ordered if each.path not in unfinished]
    known = {
        each.path: cut[part.location]
        for each in closed
        if all(part.location in cut for part in each.parts.values())
        for part in each.parts.values()
    }
    # A file that is smaller than the last need not be a checkpoint at all.
    doubt = interrupted and bool(closed) and closed[0] is ordered[0] and "" not in closed[0].parts
    chosen, passed = first_whole(closed, known, doubt)
    if not chosen and live and ordered:
        return Source({}, source.locate, {ordered[0].path: CHANGED}), "", {}
    chosen = chosen or next((each for each in closed if each.parts), None)
    if not chosen:
        return Source({}, source.locate, source.problems), "", {}
    newer = [each.path for each in ordered[: ordered.index(chosen)]]
    passed.update((path, CHANGED) for path in unfinished if path in newer)
    parts = {(chosen.path + "/" + name).rstrip("/"): part for name, part in chosen.parts.items()}
    entries = {path: Entry(FILE, part.size, part.mtime) for path, part in parts.items()}
    return Source(entries, lambda path: parts[path].location), chosen.path, passed


def _matches(source: Source, pattern: str) -> List[SavedPath]:
    """A link, such as last.ckpt, stands for what it leads to. A folder's files may be in the archive."""
    matches = glob_matcher([pattern if pattern.startswith(("/", "./")) else "**/" + pattern])
    below: Dict[str, List[str]] = {}
    for path in source.entries:
        match = matches(path)
        if match:
            below.setdefault(match.group().rstrip("/"), []).append(path)
    found = []
    for top in innermost(below):
        if below[top] == [top]:
            found.append(saved_at(top, source.locate(top)))
            continue
        parts = {}
        for path in below[top]:
            kind = source.entries[path].kind
            inner = saved_at(path, source.locate(path)) if kind != FOLDER else None
            if inner and (kind != LINK or "" in inner.parts):
                parts.update({path[len(top) + 1 :]: part for part in inner.parts.values()})
        found.append(SavedPath(top, parts))
    return [each for each in found if each]


def open_for_writing() -> Set[str]:
    """As far as this host can see: a job on a compute node is out of its sight."""
    found = set()
    for process in filter(str.isdigit, list_folder("/proc")):
        with contextlib.suppress(OSError):
            for item in os.scandir(f"/proc/{process}/fd"):
                with contextlib.suppress(OSError):
                    if item.stat(follow_symlinks=False).st_mode & 0o200:
                        found.add(os.readlink(item.path))
    return found
