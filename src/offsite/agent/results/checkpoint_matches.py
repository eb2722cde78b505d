"""What a job has saved that matches its `checkpoint` pattern."""

import glob
import os
import re
import string
from typing import Dict, List, Tuple

from offsite.agent.runs.spec import names_for
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.paths import is_inside
from offsite.shared.schema import Spec
from offsite.shared.tree.entries import Tree
from offsite.shared.tree.layout import EARLIER_NODES, SET_ASIDE, read_layout
from offsite.shared.tree.newest import SavedPath, innermost, newest_first, saved_at

# What is set aside, what other nodes have left, and a trial's settings.
_OFFSITES_OWN = r"(?:^|/)(?:{}|{}|offsite-trial\.json)(?:/|$)".format(SET_ASIDE, EARLIER_NODES.format(r"\d+"))


def own_matches(spec: Spec, number: int, state_folder: str) -> Tuple[List[SavedPath], bool]:
    """Newest first, and whether code or data matches too.

    Paths are as the command would name them: relative to its folder, unless the pattern is absolute.
    """
    if not spec["job"]["checkpoint"]:
        return [], False
    pattern = _expand(spec["job"]["checkpoint"], spec, number)
    locations = glob.glob(os.path.join(glob.escape(spec["cwd"]), pattern), recursive=True)
    if not locations:
        return [], False
    sent, own, sent_match = _SentFiles(spec, state_folder), [], False
    for location in innermost({location.rstrip("/") for location in locations}):
        relative = os.path.relpath(location, spec["cwd"])
        saved = saved_at(location if os.path.isabs(pattern) else relative, location)
        if not saved or re.search(_OFFSITES_OWN, relative) or (not saved.parts and number == 1):
            continue
        if sent.include(saved):
            sent_match = True
        else:
            own.append(saved)
    return newest_first(own), sent_match


def _expand(pattern: str, spec: Spec, number: int) -> str:
    names = {name: glob.escape(value) for name, value in names_for(spec, number).items()}
    variables = dict(os.environ, OFFSITE_OUTPUT_DIR=names["output"], OFFSITE_RUN=names["name"])
    variables.update((name, fill_text(value, names)) for name, value in spec["job"]["env"].items())
    return os.path.expanduser(string.Template(fill_text(pattern, names)).safe_substitute(variables))


class _SentFiles:
    """The files that travelled as code or as data, and are still as they came."""

    def __init__(self, spec: Spec, state_folder: str) -> None:
        self._work = os.path.realpath(spec["work"])
        self._layout = None if spec["in_place"] else read_layout(state_folder)
        self._versions: Dict[str, Tree] = {}

    def include(self, saved: SavedPath) -> bool:
        """Also a numbered folder to which the job has only added a little, such as a score."""
        sizes = [part.size for part in saved.parts.values() if self._holds(part.location)]
        if len(sizes) == len(saved.parts):
            return bool(sizes)
        return 2 * sum(sizes) > saved.size and bool(re.search(r"\d", os.path.basename(saved.path)))

    def _holds(self, location: str) -> bool:
        """`location` has no links in it."""
        from offsite.shared.tree.data import as_sent, split_location

        if self._layout and is_inside(location, self._work):
            return self._layout.is_code(os.path.relpath(location, self._work), location)
        version, below = split_location(location) or ("", "")
        if version and version not in self._versions:
            self._versions[version] = as_sent(version).entries
        return below[1:] in self._versions.get(version, ())
