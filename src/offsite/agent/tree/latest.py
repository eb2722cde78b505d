"""The newest finished file that matches a pattern."""

import contextlib
import os
from typing import Set

from ..files import list_folder
from .entries import FILES, LINK, entry_of, glob_matcher
from .source import CHANGED, Source


def only_latest(source: Source, pattern: str, live: bool) -> Source:
    """A link, such as last.ckpt, stands for the file that it leads to."""
    steps = pattern if pattern.startswith(("/", "./")) else "**/" + pattern
    matches = glob_matcher([steps])
    being_written = open_for_writing() if live else set()
    candidates = []
    for path, listed in source.entries.items():
        match = matches(path) if listed.kind in (*FILES, LINK) else None
        if match and match.group() == path:
            location = os.path.realpath(source.locate(path))
            with contextlib.suppress(OSError):
                entry = entry_of(location, os.stat(location))
                if entry and entry.kind in FILES:
                    candidates.append((location not in being_written, entry.mtime, path, entry))
    finished, _, path, entry = max(candidates) if candidates else (True, 0, "", None)
    if entry and not finished:
        return Source({}, source.locate, {path: CHANGED})
    return Source({path: entry} if entry else {}, source.locate, source.problems)


def open_for_writing() -> Set[str]:
    """As far as this host can see: a job on a compute node is out of its sight."""
    found = set()
    for process in filter(str.isdigit, list_folder("/proc")):
        with contextlib.suppress(OSError):
            for item in os.scandir("/proc/{}/fd".format(process)):
                with contextlib.suppress(OSError):
                    if item.stat(follow_symlinks=False).st_mode & 0o200:
                        found.add(os.readlink(item.path))
    return found
