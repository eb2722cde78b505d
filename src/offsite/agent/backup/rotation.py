"""Keeps a whole checkpoint in a run's manifest while the trainer is replacing it.

A file or folder succeeds another whose path differs from its own only in numbers, as step-200 succeeds step-100.
"""

import os
import posixpath
import re
import time
from typing import Collection, Dict, Iterable, List, Set, Tuple

from offsite.agent.results.checkpoints import cut_locations, newest_checkpoint
from offsite.agent.results.latest import open_for_writing
from offsite.shared.records.run_folder import Attempt
from offsite.shared.stores.backups import RESULTS
from offsite.shared.tree.entries import FILES, LINK, Entry, Tree, parents
from offsite.shared.tree.source import Source

QUIET_SECONDS = 1.0  # a younger file of a live run may be half written
LONGEST_WRITE = 600.0  # a folder that has been busy for longer is not one checkpoint


def half_written(attempt: Attempt, source: Source, sent: Tree) -> Set[str]:
    """The results of a live run that must not stand for whole ones. A log is open too, but only grows."""
    results = {
        path: entry for path, entry in source.entries.items() if path.startswith(RESULTS) and entry.kind in FILES
    }
    ages = {path: time.time() - entry.mtime / 1e9 for path, entry in results.items()}
    writing = open_for_writing()

    def is_open(path: str) -> bool:
        return os.path.realpath(source.locate(path)) in writing

    partial = {path for path, age in ages.items() if 0 <= age < QUIET_SECONDS}
    partial.update(path for path, entry in results.items() if entry.size < sent.get(path, entry).size and is_open(path))
    newest = newest_checkpoint(attempt.spec, attempt.number)
    if newest:
        top = os.path.join(attempt.spec["cwd"], newest)
        spellings = (os.path.normpath(top) + "/", os.path.realpath(top) + "/")
        parts = [path for path in results if (source.locate(path) + "/").startswith(spellings)]
        if any(path in partial or is_open(path) for path in parts) and all(
            ages[path] < LONGEST_WRITE for path in parts
        ):
            partial.update(parts)
    return partial


def cut_off(attempt: Attempt, source: Source) -> Set[str]:
    """The results of a checkpoint that was not written to its end, and so replaces none."""
    cut = cut_locations(attempt)
    results = (path for path in source.entries if path.startswith(RESULTS)) if cut else ()
    return {path for path in results if os.path.realpath(source.locate(path)) in cut}


def outstanding(earlier: Tree, now: Tree, unfinished: Collection[str]) -> Tree:
    """What the job has deleted of `earlier`, and is not yet replaced. `unfinished` is the part of `now` in flux."""
    present = _with_parents(now)
    gone: Dict[str, Tree] = {}
    for path, entry in earlier.items():
        steps = (*parents(path), path)
        if path not in present and not any(step in now for step in steps):
            gone.setdefault(next(step for step in steps if step not in present), {})[path] = entry
    if not gone:
        return {}
    in_flux = _with_parents(unfinished)
    whole: Dict[str, List[Entry]] = {top: list(tree.values()) for top, tree in gone.items()}
    for path, entry in now.items():
        for step in (*parents(path), path):
            if step not in in_flux:
                whole.setdefault(step, []).append(entry)
    ages = {top: (max(entry.mtime for entry in entries), top) for top, entries in whole.items()}
    newest: Dict[str, Dict[int, Tuple[int, str]]] = {}  # in each series, by the number of files
    for top, entries in whole.items():
        series = newest.setdefault(_series(top), {})
        series[len(entries)] = max(ages[top], series.get(len(entries), ages[top]))

    def is_replaced(top: str) -> bool:
        """A folder with fewer files may only have been begun."""
        return any(count >= len(gone[top]) and age > ages[top] for count, age in newest[_series(top)].items())

    return {path: entry for top, tree in gone.items() if not is_replaced(top) for path, entry in tree.items()}


def former_links(earlier: Tree, now: Tree, unfinished: Collection[str]) -> Tree:
    """A link such as last.ckpt moves on only once the store has what it leads to."""
    in_flux = _with_parents(unfinished)
    return {
        path: earlier[path]
        for path, entry in now.items()
        if entry.kind == LINK
        and path in earlier
        and posixpath.normpath(posixpath.join(posixpath.dirname(path), entry.content)) in in_flux
    }


def _with_parents(paths: Iterable[str]) -> Set[str]:
    return {step for path in paths for step in (*parents(path), path)}


def _series(path: str) -> str:
    return re.sub(r"\d+", "0", path)
