"""Folders of the working tree from which no file is sent. A job may count on them, as on `logs/`."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from offsite.shared.tree.by_products import is_by_product
from offsite.shared.tree.entries import FOLDER, scan

MOST_BELOW = 20
MOST_LOOKS = 1000
# An empty stand-in for inputs would make a job skip its download, or train on nothing. So a folder that holds files
# is made only if its name, or a log in it, says that jobs write there.
_FOR_OUTPUT = re.compile(
    r"(?i)(?<![a-z])(out(put)?|log(ging)?|err(or)?|std(out|err)|slurm|pbs|job|result|run|exp(eriment)?|sweep|trial|work"
    r"|checkpoint|ckpt|chkpt|snapshot|saved?|trained|artifact|export|dump|fig(ure)?|plot|viz|vis|report|metric|stat"
    r"|eval(uation)?|pred(iction)?|generated|te?mp|scratch|tb|tensorboard|wandb|mlrun|profile)s?(dir)?(?![a-z])"
)
_FOR_INPUT = re.compile(r"(?i)(?<![a-z])(data(sets?)?|sets?|inputs?)(?![a-z])")
_LOG = re.compile(r"\.(log|out|err)$|tfevents")


def empty_folders(root: Path, sent_folders: Collection[str], is_left_out: Callable[[str], object]) -> list[str]:
    """Below each folder that is not sent, a few more are taken along. Numbered ones are earlier runs' results."""
    found = []
    for above in ["", *(folder + "/" for folder in sent_folders)]:
        for name in _subfolders(root / above):
            top = above + name
            if top not in sent_folders and (shape := _shape(root, top, is_left_out)):
                found += shape if len(shape) <= MOST_BELOW else [top]
    return sorted(found)


def _subfolders(folder: Path) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as items:
        return [item.name for item in items if item.is_dir(follow_symlinks=False)]
    return []


def _shape(root: Path, top: str, is_left_out: Callable[[str], object]) -> list[str]:
    found: list[str] = []
    pending = [(top, False)]
    while pending and len(found) <= MOST_BELOW:
        path, is_output = pending.pop()
        name = path.rpartition("/")[2]
        if name.startswith((".", "__py")) or is_left_out(path) or is_by_product(path, str(root / path)):
            continue
        try:
            with os.scandir(root / path) as listing:
                items = list(itertools.islice(listing, MOST_LOOKS))
        except OSError:
            continue
        names = [item.name for item in items]
        # An empty package can be imported, and hides that its code was not sent.
        if any(each in (".git", "__pycache__") or each.endswith(".py") for each in names):
            continue
        is_output = is_output or bool(_FOR_OUTPUT.search(name)) or any(map(_LOG.search, names))
        is_output = is_output and not _FOR_INPUT.search(name)
        if not is_output and any(entry.kind != FOLDER for _, entry in scan(str(root / path), {})):
            continue
        found.append(path)
        below = (item.name for item in items if item.is_dir(follow_symlinks=False))
        pending += [(f"{path}/{each}", is_output) for each in below if not re.search(r"\d", each)]
    return found
