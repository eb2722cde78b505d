"""The record that a pull leaves beside a run's results, by which the folder explains itself without the host."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from offsite.shared import files
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.records.defaults import load_spec
from offsite.shared.schema import RunStatus, Spec

from .find import LocatedRun, select
from .workspace import Workspace

FORMAT = 1
RECORD_FOLDER, RECORD = ".offsite", "run.json"


class PulledRecord(TypedDict):
    format: int
    status: RunStatus  # at the pull
    spec: Spec  # of the latest attempt, without anything secret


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
        paths = (log_file(self.folder, number) for number in range(1, self.status["attempt"] + 1))
        return [path for path in paths if path.is_file()]


def log_file(folder: Path, attempt: int) -> Path:
    return folder / RECORD_FOLDER / f"attempt-{attempt}.log"


def read_pulled(folder: Path) -> list[PulledRun]:
    """The run that was pulled into a folder, or the trials in its subfolders."""
    folders = [folder] if (folder / RECORD_FOLDER / RECORD).is_file() else sorted(folder.iterdir())
    return [_read(each) for each in folders if (each / RECORD_FOLDER / RECORD).is_file()]


def select_any(workspace: Workspace, wanted: Sequence[str], on: str | None = None) -> list[LocatedRun | PulledRun]:
    """Each word names a run, a sweep or a pulled folder."""
    found: list[LocatedRun | PulledRun] = []
    for word in wanted:
        pulled = read_pulled(Path(word)) if os.path.isdir(word) else []
        found += pulled or select(workspace, word, on)
    return found


def _read(folder: Path) -> PulledRun:
    path = folder / RECORD_FOLDER / RECORD
    record: PulledRecord | None = files.read_cache(str(path))
    if not record:
        raise UsageError(f"The record in {folder} is damaged.", str(path), "Pull the run again.", "damaged_record")
    if record["format"] > FORMAT:
        raise OffsiteError(f"{folder} was pulled by a newer offsite.", str(path), "Upgrade offsite.", "newer_format")
    return PulledRun(folder, record["status"], record)
