"""A run that has succeeded, and is about to run again in the same folder."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from offsite.channel.reporter import Reporter
from offsite.operations.results.pull import RESULTS
from offsite.operations.results.results_folder import holds_results, local_name, spare_name
from offsite.operations.runs.find import LocatedRun
from offsite.shared.text import some_of

SMALLEST_LINKED = 2**20


def warn_of_reuse(name: str, earlier: Sequence[LocatedRun], reporter: Reporter) -> None:
    """`earlier` are the ended runs that the launch carries on."""
    done = _succeeded(earlier)
    if not done:
        return
    first, pulled = done[0], _pulled_copy(name, done)
    there = f"{first.endpoint.host}:" * (not first.in_bucket) + first.status["work_folder"]
    if first.name == name:
        fact = f"{name} has already succeeded. Running it again may overwrite its results in {there}."
    else:
        trials = some_of([run.name for run in done], 5)
        fact = f"Some trials have already succeeded. Running them again may overwrite their results: {trials}."
    copy = f"The pulled copy in {pulled} is kept aside." if pulled else f"There is no copy of them in {RESULTS}."
    reporter.note(f"warning: {fact} {copy} To start anew and keep them, give `offsite run` --fresh or another --name.")


def keep_pulled_copy(name: str, earlier: Sequence[LocatedRun], reporter: Reporter) -> None:
    """The folder itself stays, so the next pull fetches only what has changed, and still knows of local edits."""
    folder = _pulled_copy(name, _succeeded(earlier))
    if not folder:
        return
    aside = spare_name(folder)
    try:
        shutil.copytree(folder, aside, symlinks=True, copy_function=_link_or_copy)
    except OSError:  # a disk that is full, or has no hard links
        shutil.rmtree(aside, ignore_errors=True)
        try:
            folder.rename(aside)
        except OSError as error:  # the run has started, and is still to be followed
            reporter.note(f"{folder} could not be kept aside, and the next pull may replace its files: {error}")
            return
    reporter.note(f"The results that were pulled before are kept in {aside}.")


def _succeeded(earlier: Sequence[LocatedRun]) -> list[LocatedRun]:
    return [run for run in earlier if run.status["state"] == "succeeded"]


def _pulled_copy(name: str, done: Sequence[LocatedRun]) -> Path | None:
    folder = done[0].workspace.project.root / RESULTS / local_name(name) if done else None
    return folder if folder and holds_results(folder) else None


def _link_or_copy(source: str, copy: str) -> None:
    """A pull replaces a file and never writes into it, so a large one can be shared. A small one may yet be edited."""
    if os.path.getsize(source) < SMALLEST_LINKED:
        shutil.copy2(source, copy)
    else:
        os.link(source, copy)
