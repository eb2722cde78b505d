"""What the trials of a sweep tell each other about early stopping. docs/records.md describes the files.

An entry is an empty file whose name says it all, and only its own trial writes it. So it needs no lock and is never
half written, and one listing of a folder gives the entries of a thousand trials.
"""

import contextlib
import os
from typing import Collection, List, NamedTuple, Optional, Sequence

from offsite.shared import files
from offsite.shared.compat import TypedDict
from offsite.shared.records.run_folder import Attempt, RunFolder

MEMBERS, DECISIONS = "members", "decisions"


class Entry(NamedTuple):
    trial: str  # "07"
    group: str
    value: str


class Decision(TypedDict):
    """For a whole group, and for good."""

    cut: Optional[str]  # the message of its trials' ends, or None if they all run to the end


class Standings:
    """Of the sweep that has this trial."""

    def __init__(self, trial: RunFolder) -> None:
        self._runs, self.sweep = os.path.dirname(trial.path), trial.name.partition("/")[0]
        self.path = os.path.join(os.path.dirname(self._runs), "sweeps", self.sweep)

    def trials(self) -> List[str]:
        start = self.sweep + "+"
        return sorted(name[len(start) :] for name in files.list_folder(self._runs) if name.startswith(start))

    def run_of(self, trial: str) -> RunFolder:
        return RunFolder(os.path.join(self._runs, f"{self.sweep}+{trial}"))

    def make_folder(self, folder: str) -> bool:
        """True for the one who made it."""
        path = os.path.join(self.path, folder)
        if os.path.isdir(path):
            return False
        files.make_private_folder(os.path.dirname(path))
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            return False
        return True

    def entries(self, folder: str) -> List[Entry]:
        parts = (name.split("=") for name in self._names_in(folder))
        return [Entry(*each) for each in parts if len(each) == len(Entry._fields)]

    def add(self, folder: str, entry: Entry) -> None:
        self.make_folder(folder)
        with contextlib.suppress(FileExistsError):
            files.write_new(self._file(folder, entry), b"", sync=False)

    def remove(self, folder: str, entry: Entry) -> None:
        files.remove(self._file(folder, entry))

    def decision(self, group: str) -> Optional[Decision]:
        path = os.path.join(self.path, DECISIONS, group)
        return files.read_cache_now(path) if _is_folder(os.path.dirname(path)) else None

    def decide(self, group: str, decision: Decision) -> Decision:
        """Returns what its first writer has decided."""
        self.make_folder(DECISIONS)
        files.create_json(os.path.join(self.path, DECISIONS, group), decision)
        return self.decision(group) or Decision(cut=None)

    def folders_with_entries(self) -> List[str]:
        tops = [name for name in self._names_in("") if name not in (MEMBERS, DECISIONS)]
        return [MEMBERS, *(f"{top}/{name}" for top in tops for name in self._names_in(top))]

    def forget(self, starting_anew: Collection[str] = ()) -> None:
        """Those trials, the ones whose runs are gone, and the decisions of groups that this leaves empty."""
        if not _is_folder(self.path):
            return
        # In this order, so that a trial which another host starts meanwhile is not taken for gone.
        decided = self._names_in(DECISIONS)
        entries = [(folder, entry) for folder in self.folders_with_entries() for entry in self.entries(folder)]
        kept = set(self.trials())
        if not kept:
            files.remove_tree(self.path)
            return
        kept.difference_update(starting_anew)
        for folder, entry in entries:
            if entry.trial not in kept:
                self.remove(folder, entry)
        groups = {entry.group for folder, entry in entries if folder == MEMBERS and entry.trial in kept}
        for group in decided:
            if group not in groups and not group.endswith(".tmp"):
                files.remove(os.path.join(self.path, DECISIONS, group))

    def _names_in(self, folder: str) -> List[str]:
        path = os.path.normpath(os.path.join(self.path, folder))
        return files.list_folder(path) if _is_folder(path) else []

    def _file(self, folder: str, entry: Entry) -> str:
        return os.path.join(self.path, folder, "=".join(entry))


def forget_restarted(launched: Sequence[Attempt]) -> None:
    """Trials that `run` launches again may have other code, so nobody is judged by what they reported before."""
    Standings(launched[0].run).forget(
        [each.run.name.partition("/")[2] for each in launched if not each.spec["resumed"]]
    )


def forget_removed(runs: Collection[RunFolder]) -> None:
    for trial in {run.name.partition("/")[0]: run for run in runs if "/" in run.name}.values():
        Standings(trial).forget()


def follow_rename(trial: RunFolder, renamed: RunFolder) -> None:
    """The first trial that is set aside takes them along."""
    if "/" in trial.name and _is_folder(Standings(trial).path):
        with contextlib.suppress(FileNotFoundError):  # another host that shares the disk was first
            os.rename(Standings(trial).path, Standings(renamed).path)


def _is_folder(path: str) -> bool:
    """Also if another host has just made it, or one above it."""
    return os.path.isdir(path) or (_is_folder(os.path.dirname(path)) and files.exists_now(path))
