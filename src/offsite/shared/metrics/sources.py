"""The files that a run's metrics are read from."""

import contextlib
import os
import posixpath
import re
import stat
from typing import Iterable, List, NamedTuple, Optional

from offsite.shared.commands.placeholders import fill_text
from offsite.shared.schema import Spec


class Source(NamedTuple):
    """As it was when it was listed. What is written later is left for the next time."""

    path: str
    size: int
    mtime: int
    is_log: bool
    is_finished: bool  # whether a last line without its end can be trusted


def existing(paths: Iterable[str], is_log: bool, is_finished: bool) -> List[Source]:
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                found.append(Source(path, status.st_size, status.st_mtime_ns, is_log, is_finished))
    return found


def metrics_files(spec: Spec, has_succeeded: bool, copy: Optional[str] = None) -> List[Source]:
    """What `metrics_file` matches, oldest first: where the job wrote it, or in a `copy` of the results."""
    values = dict(spec["vars"], name=spec["name"], id=spec["id"], attempt="*", output=spec["output"])
    pattern = fill_text(spec["job"]["metrics_file"] or "", values)
    if not pattern:
        return []
    # As with `results`, a bare name counts at any depth, and a path also from where the command starts.
    starts = (spec["cwd"], spec["work"]) if "/" in pattern else (spec["work"] + "/**", spec["output"] + "/**")
    places = [posixpath.normpath(posixpath.join(start, pattern)) for start in starts]
    if "/" in pattern and _below(spec["output"], spec["work"]) is None and pattern.startswith("outputs/"):
        places.append(spec["output"] + pattern[len("outputs") :])  # which is what a pull calls that folder
    paths = {path for place in set(places) for path in _matches(spec, place, copy)}
    # Copies may have equal times, and then version_2 must come before version_10.
    return sorted(existing(paths, False, has_succeeded), key=lambda file: (file.mtime, len(file.path), file.path))


def _matches(spec: Spec, place: str, copy: Optional[str]) -> List[str]:
    """`place` is a pattern from the root of the run's host."""
    from offsite.shared.tree.by_products import is_by_product
    from offsite.shared.tree.entries import FOLDER, Entry, glob_matcher, scan

    in_copy = {spec["work"]: "", spec["output"]: _below(spec["output"], spec["work"]) or "outputs"}
    top = next((folder for folder in in_copy if _below(place, folder) is not None), "/")
    if copy and top == "/":
        return []
    steps = (_below(place, top) or "").split("/")
    plain = next((at for at, step in enumerate(steps) if re.search(r"[*?\[]", step)), len(steps))
    folder = os.path.join(os.path.join(copy, in_copy[top]) if copy else top, *steps[:plain])
    if plain == len(steps):
        return [os.path.normpath(folder)]
    matches = glob_matcher(["/".join(steps[plain:])], anywhere=False)
    depth = float("inf") if "**" in place else len(steps) - plain

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        is_too_deep = path.count("/") + 1 >= depth
        return entry.kind == FOLDER and (is_too_deep or path.endswith(".offsite") or is_by_product(path, location))

    found = (path for path, _ in scan(folder, {}, leave_out=leave_out) if matches(path))
    return [os.path.normpath(os.path.join(folder, path)) for path in found]


def _below(path: str, folder: str) -> Optional[str]:
    """Of a host's paths, whatever system this is. None if it is not inside."""
    start = folder.rstrip("/") + "/"
    return path[len(start) :] if (path + "/").startswith(start) else None
