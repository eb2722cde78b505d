"""Keeps results in the order in which they were written, for offsite and for trainers that go by times themselves."""

import contextlib
import os
import tempfile
from typing import List, Tuple

from offsite.shared.records.run_folder import Attempt
from offsite.shared.tree.entries import parents

from .listing import list_results

SECOND = 10**9


def undo_clock_difference(attempt: Attempt) -> None:
    """Results from a host whose clock is ahead would pass for newer than all that the job writes next.

    They are dated back to just before now, in the same order.
    """
    spec = attempt.spec
    try:
        with tempfile.TemporaryFile(dir=spec["work"]) as probe:  # a file server has its own clock
            now = os.fstat(probe.fileno()).st_mtime_ns
    except OSError:
        return
    source = list_results(spec, attempt.run.path, everything=True)
    ahead = max((entry.mtime for entry in source.entries.values()), default=0) - now
    if ahead <= 0:
        return
    locations = {source.locate(path) for path in source.entries}
    tops = (spec["work"] + "/", spec["output"] + "/")
    locations.update([folder for location in locations for folder in parents(location) if folder.startswith(tops)])
    dated: List[Tuple[int, str]] = []
    for location in locations:
        with contextlib.suppress(OSError):
            dated.append((os.lstat(location).st_mtime_ns, location))
    later, limit = now + ahead + SECOND, now
    for mtime, location in sorted(dated, reverse=True):
        limit -= max(0, min(later - mtime, SECOND))
        if mtime <= limit:
            break
        with contextlib.suppress(OSError):
            os.utime(location, ns=(limit, limit), follow_symlinks=False)
        later = mtime
    if ahead > SECOND:
        fact = f"Some results were dated up to {ahead // SECOND:,} s ahead of this host's clock."
        attempt.note(fact + " They are dated back, in the same order.")
