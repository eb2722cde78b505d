"""Where a job may have written results that no copy of its work folder holds: behind links, and above it."""

import contextlib
import itertools
import os
import stat
from typing import Callable, Dict, List

from offsite.shared.paths import is_inside
from offsite.shared.records.work_folder import copy_top
from offsite.shared.schema import Spec
from offsite.shared.tree.by_products import is_by_product
from offsite.shared.tree.entries import FILES, FOLDER, Entry, scan
from offsite.shared.tree.layout import DATA_FOLDER, LayoutRecord
from offsite.shared.tree.source import LEADS_OUT

MOST_LOOKS = 5000  # a link may lead to a data set of millions of files
MOST_NAMED = 20
NO_RESULTS = frozenset({".cache", DATA_FOLDER, "debug-core.log"})  # W&B links to its own log in every run


def leading_to_results(
    links: Dict[str, str], own_folders: List[str], since: float, is_new: Callable[[str], bool]
) -> Dict[str, str]:
    """Of links by path and location, those that leave `own_folders` for a file that has changed `since`, and why.

    What is too large to look through counts only if the link itself `is_new`.
    """
    own_folders = [os.path.realpath(folder) for folder in own_folders if links]
    found, looks = {}, 0
    for path, location in sorted(links.items()):
        target = os.path.realpath(location)
        if any(is_inside(target, folder) for folder in own_folders) or os.path.basename(path) in NO_RESULTS:
            continue
        pending = [target] if NO_RESULTS.isdisjoint(target.split("/")) else []
        counts = False
        while pending and not counts:
            current, looks = pending.pop(), looks + 1
            with contextlib.suppress(OSError):
                status = os.lstat(current)
                if stat.S_ISREG(status.st_mode):
                    counts = changed_since(status, since)
                elif stat.S_ISDIR(status.st_mode) and looks > MOST_LOOKS:
                    pending.append(current)
                elif stat.S_ISDIR(status.st_mode) and current not in own_folders:
                    pending += [current + "/" + name for name in os.listdir(current) if name not in NO_RESULTS]
            if pending and not counts and looks > MOST_LOOKS:
                counts, pending = is_new(path), []
        if counts:
            found[path] = LEADS_OUT + target
    return found


def written_above(spec: Spec, layout: LayoutRecord) -> Dict[str, str]:
    """Of a copy that begins above the project, as its repository does. Builds write beside a path dependency's code."""
    top, work = copy_top(spec), spec["work"]
    if top == work or not layout.snapshot:
        return {}

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        is_own = location in (work, spec["output"]) or path.endswith("__pycache__")
        return entry.kind == FOLDER and (is_own or is_by_product(path, location))

    with_code = {os.path.dirname(path) for path in layout.code if path.startswith("../")}
    locations = (top + "/" + path for path, entry in scan(top, {}, leave_out=leave_out) if entry.kind in FILES)
    named = ((os.path.relpath(location, work), LEADS_OUT + location) for location in locations)
    return dict(itertools.islice((row for row in named if os.path.dirname(row[0]) not in with_code), MOST_NAMED))


def changed_since(status: os.stat_result, moment: float) -> bool:
    return status.st_ctime >= (moment if status.st_ctime % 1 else int(moment))
