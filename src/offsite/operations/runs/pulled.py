"""The record that a pull leaves beside a run's results, by which the folder explains itself without the host."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict, cast

from offsite.channel.reporter import Reporter
from offsite.shared import files
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.history import AttemptHistory, Packages
from offsite.shared.records.defaults import load_spec
from offsite.shared.schema import EnvironmentFacts, RunStatus, Spec

from .find import STORED_NAME, LocatedRun, follow_move, list_runs, select
from .workspace import Workspace

FORMAT = 1
RESULTS = "offsite-results"
RECORD_FOLDER, RECORD, TRIALS = ".offsite", "run.json", "trials.csv"


class Reading(TypedDict):
    """A trial's, for its sweep's table."""

    value: float | None
    not_finite: str | None
    seconds: float | None


class PulledRecord(TypedDict):
    """A `RunHistory` without anything secret, and what the pull adds."""

    format: int
    status: RunStatus  # at the pull
    spec: Spec
    attempts: list[AttemptHistory]
    environment: EnvironmentFacts | None
    packages: Packages | None
    logs: list[str]  # the files' names
    code: str | None  # the folder that has the code, counted from this one
    reading: NotRequired[Reading]


class PulledRun(NamedTuple):
    """A folder of results, with the record of its run."""

    folder: Path
    status: RunStatus
    record: PulledRecord

    @property
    def name(self) -> str:
        return self.status["name"]

    def spec(self) -> Spec:
        return load_spec(self.record["spec"])

    def logs(self) -> list[Path]:
        """Of each attempt that wrote one, in order."""
        paths = (self.folder / RECORD_FOLDER / os.path.basename(name) for name in self.record["logs"])
        return [path for path in paths if path.is_file()]


def recorded_status(record_folder: Path) -> RunStatus | None:
    """None if there is no record, or it is damaged."""
    status = (files.read_cache(str(record_folder / RECORD)) or {}).get("status")
    return cast(RunStatus, status) if isinstance(status, dict) else None


def recorded_id(record_folder: Path) -> str | None:
    status = recorded_status(record_folder)
    return status.get("id") if status else None


def read_pulled(folder: Path) -> list[PulledRun]:
    """The run that was pulled into a folder, or the trials in its subfolders."""
    if (folder / RECORD_FOLDER / RECORD).is_file():
        return [_read(folder)]
    inside = [_read(each) for each in sorted(folder.iterdir()) if os.path.isfile(each / RECORD_FOLDER / RECORD)]
    # Not 03.1, which is where an earlier trial of that name has been set aside.
    return [run for run in inside if "/" not in run.name or run.name.partition("/")[2] == run.folder.name]


def select_any(
    workspace: Workspace, wanted: Sequence[str], on: str | None = None, reporter: Reporter | None = None
) -> list[LocatedRun | PulledRun]:
    """Each word names a run, a sweep or a pulled folder. A run that its host cannot show is read from its folder."""
    return [run for runs in select_each(workspace, wanted, on, reporter or Reporter()) for run in runs]


def select_each(
    workspace: Workspace, wanted: Sequence[str], on: str | None, reporter: Reporter
) -> list[Sequence[LocatedRun | PulledRun]]:
    """As `select_any`, word by word. Several names cost one listing."""
    folders = {word: read_pulled(Path(word)) for word in wanted if os.path.isdir(word)}
    names = [word for word in wanted if not folders.get(word)]
    listed: dict[str, list[LocatedRun]] = {}
    for run in list_runs(workspace, on, everything=True).runs if len(names) > 1 else ():
        for key in {run.name, run.group}:
            listed.setdefault(key, []).append(run)
    found: list[Sequence[LocatedRun | PulledRun]] = []
    for word in wanted:
        if folders.get(word):
            found.append(folders[word])
            continue
        runs = sorted(listed.get(word, []), key=lambda run: run.name)
        is_plain = len({run.name for run in runs}) == len(runs)  # or else `select` must choose among namesakes
        known = list(map(follow_move, runs)) if runs and is_plain else None
        found.append(_by_name(workspace, word, on, known, not runs and len(names) > 1, reporter))
    return found


def pulled_copy(run: LocatedRun) -> PulledRun | None:
    """In the usual folder."""
    folder = run.workspace.project.root / RESULTS / run.name
    return _read(folder) if recorded_id(folder / RECORD_FOLDER) == str(run.status["id"]) else None


def _by_name(
    workspace: Workspace, word: str, on: str | None, runs: list[LocatedRun] | None, is_gone: bool, reporter: Reporter
) -> Sequence[LocatedRun | PulledRun]:
    """`runs` and `is_gone` are what a listing has already shown."""
    folder = workspace.project.root / RESULTS / word

    @functools.cache
    def pulled() -> list[PulledRun]:
        there = read_pulled(folder) if STORED_NAME.fullmatch(word) and folder.is_dir() else []
        return [run for run in there if word in (run.name, run.name.partition("/")[0])]

    try:
        runs = runs or ([] if is_gone and pulled() else select(workspace, word, on, exact=bool(pulled())))
    except OffsiteError as error:
        if error.code != "no_run":
            raise
        if not pulled():
            raise _no_record(word) if os.path.isdir(word) else error from None
        runs = []
    # A folder of that very name goes before a run whose name only begins so.
    if not any(word in (run.name, run.group) for run in runs) and (kept := pulled()):
        reporter.note(f"No host that answered has {word}, so it is read from {folder}.")
        return kept
    silent = {run.status["id"]: run.endpoint.host for run in runs if run.status.get("_cached")}
    stand_ins = {run.status["id"]: run for run in (pulled() if silent else ()) if run.status["id"] in silent}
    if stand_ins:
        reporter.note(f"{silent[next(iter(stand_ins))]} does not answer, so {word} is read from {folder}.")
    return [stand_ins.get(run.status["id"], run) for run in runs]


def _no_record(word: str) -> UsageError:
    hint = "Give a folder that `offsite pull` has filled. If an older offsite pulled this one, pull the run again."
    return UsageError(f"{word} is no run, and that folder has no {RECORD_FOLDER}/{RECORD}.", "", hint, "no_run")


def _read(folder: Path) -> PulledRun:
    path = folder / RECORD_FOLDER / RECORD
    record: PulledRecord | None = files.read_cache(str(path))
    if record and isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise OffsiteError(f"{folder} was pulled by a newer offsite.", str(path), "Upgrade offsite.", "newer_format")
    if not record or not record.keys() >= PulledRecord.__required_keys__:
        hint = "Delete that file, and pull the run again."
        raise UsageError(f"The record in {folder} is damaged.", str(path), hint, "damaged_record")
    return PulledRun(folder, record["status"], record)
