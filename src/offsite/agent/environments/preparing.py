"""`prepare` lines run once for a snapshot. Later runs of it are given the files that they made."""

import contextlib
import os
import shutil
from typing import Dict, List

from .. import files
from ..records import Attempt
from ..tree.disk import Folder
from ..tree.entries import FOLDER, LINK, Entry, scan
from ..wire import Json
from .building import run_lines
from .workshop import Workshop

LINKED_FROM_BYTES = 8 * 2**20
KEPT_DAYS = 3  # each edit of the code makes another


def prepare_code(shop: Workshop, attempt: Attempt) -> None:
    spec, work = shop.spec, shop.spec["work"]
    inputs = (shop.keys["prepare"], spec["snapshot"], sorted((spec.get("data") or {}).values()))
    entry = shop.entry("prepared", *inputs, spec["launch"] if spec["in_place"] else None)
    stamp = os.path.join(attempt.run.path, "prepared.json")
    has_it = (files.read_cache(stamp) or {}).get("as") == [entry.name, work]
    made_here: List[str] = []

    def make(folder: str) -> Json:
        before = {} if spec["in_place"] else _listing(work)
        run_lines(shop, "prepare", work)
        after = {} if spec["in_place"] else _listing(work)
        _copy_all(work, folder, {path: made for path, made in after.items() if before.get(path) != made}, False)
        made_here.append(folder)
        return {"days": KEPT_DAYS}

    if attempt.number > 1 and not spec["in_place"] and not shop.cached(entry):
        # What an earlier build left here would be missing from the list of what this one made.
        if not has_it:
            run_lines(shop, "prepare", work)
    else:
        built = shop.obtain(entry, "this code with `prepare`", make)
        kept = _listing(built["folder"])
        if has_it or made_here:  # what the job has changed since then stays
            kept = {path: made for path, made in kept.items() if not os.path.lexists(os.path.join(work, path))}
        _copy_all(built["folder"], work, kept, may_link=True)
    files.replace_json(stamp, {"as": [entry.name, work]}, sync=False)


def _listing(folder: str) -> Dict[str, Entry]:
    return dict(scan(folder, {}))


def _copy_all(source: str, destination: str, entries: Dict[str, Entry], may_link: bool) -> None:
    folder = Folder(destination)
    for path, entry in entries.items():
        _copy(source, folder, path, entry, may_link)
    folder.tidy([])


def _copy(source: str, destination: Folder, path: str, entry: Entry, may_link: bool) -> None:
    """Times are kept, so that make and cargo find nothing to do. Large files are shared, and so made read-only."""
    origin = os.path.join(source, path)
    if entry.kind == FOLDER:
        return destination.make(path)
    if entry.kind == LINK:
        return destination.link(entry.content, path)
    staged = destination.create(0o600)
    staged.discard()
    if may_link and entry.size >= LINKED_FROM_BYTES:
        with contextlib.suppress(OSError):
            os.chmod(origin, os.stat(origin).st_mode & 0o555)
            os.link(origin, staged.location)
    if not os.path.exists(staged.location):
        shutil.copy2(origin, staged.location)
    destination.put(staged.location, path)
    return files.remove(staged.location)  # a rename onto another link to the same file leaves both
