"""Writes a run's code into a folder on this machine, for `pull --code`."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from offsite.channel.reporter import Reporter
from offsite.channel.transfer import transfer
from offsite.operations.inputs.stored_code import StoredCode, with_code
from offsite.operations.results.pull import Pulled, note_paths
from offsite.operations.results.results_folder import local_name
from offsite.operations.runs.find import LocatedRun, make_readable
from offsite.operations.runs.pulled import PulledRun
from offsite.shared.errors import UsageError
from offsite.shared.text import some_of
from offsite.shared.tree.disk import InTheWay
from offsite.shared.tree.entries import FILES, LINK, Entry, Tree, checked, holds, parents, stays_inside
from offsite.shared.tree.packets import Packet, Want
from offsite.shared.tree.receiver import Receiver
from offsite.shared.tree.source import LEADS_OUT, Source


def restore_code(
    runs: Sequence[LocatedRun | PulledRun], to: Path, reporter: Reporter, bwlimit: int | None, dry_run: bool
) -> Pulled:
    """`runs` are one, or trials with the same code. Nothing is written if a file of `to` is in the way."""
    run = runs[0]
    launches = {each.status["_launch"]: each for each in runs}
    if len(launches) > 1 and len({each.spec()["snapshot"] for each in launches.values()}) > 1:
        fact = "These runs were not all launched with the same code."
        raise UsageError(fact, some_of([each.name for each in runs], 8), "Name one of them.", "ambiguous")

    def restore(readable: LocatedRun | PulledRun) -> Pulled:
        return with_code(readable, readable.spec(), partial(_restore, run.name, to, reporter, bwlimit, dry_run))

    if isinstance(run, PulledRun) or dry_run:
        return restore(run)
    try:
        return restore(make_readable(run, reporter).require_readable())
    finally:
        if run.status["ended"]:  # a machine that was started for this stops again
            run.provider.release_machines([run], False, reporter)


def _restore(name: str, to: Path, reporter: Reporter, bwlimit: int | None, dry_run: bool, code: StoredCode) -> Pulled:
    folder = Path(os.path.abspath(to))
    source, receiver = _CodeSource(code), _NewFilesOnly(str(folder))
    if taken := sorted(path for path, entry in source.entries.items() if receiver.is_taken(path, entry)):
        fact = f"{folder} has other files under the names of {name}'s code, so nothing was written."
        raise UsageError(fact, some_of(taken, 8), "Give --to a new folder.", "in_the_way")
    done = transfer(source, receiver, reporter, "code", bwlimit, dry_run)
    note_paths(reporter, "These are missing from the code:", done.problems)
    if source.blanked:
        reporter.note(f"In these files the pulled folder has a secret blanked: {some_of(source.blanked, 8)}.")
    if source.inside:
        reporter.note(
            f"The code includes files from beside the project, so the project is in {folder / source.inside}."
        )
    is_whole = not (done.problems or source.blanked or dry_run)
    return Pulled(folder, done.files, done.bytes, None, is_whole, done.problems, done.paths, {})


class _CodeSource(Source):
    """Its paths count from the top of what was sent, and are as this machine can name them."""

    def __init__(self, code: StoredCode) -> None:
        self._code = code
        self.blanked: list[str] = []
        climbs = max((path.split("/").count("..") for path in code.entries), default=0)
        self.inside = "/".join(code.nest.split("/")[-climbs:]) if climbs else ""
        names = {
            local_name(os.path.normpath(f"./{self.inside}/{path}").replace(os.sep, "/")): path for path in code.entries
        }
        entries: Tree = dict(checked((name, *code.entries[path])) for name, path in names.items())
        links = {name: entry.content for name, entry in entries.items() if entry.kind == LINK}
        outward = {name: LEADS_OUT + target for name, target in links.items() if not stays_inside(name, target)}
        super().__init__(
            {name: entry for name, entry in entries.items() if name not in outward}, names.__getitem__, outward
        )

    def read(self, wants: list[Want]) -> Iterator[Packet]:
        lacking = {self.locate(want.path): want.path for want in wants}
        now = time.time_ns()
        for path, data in self._code.read(list(lacking)):
            name, digest = lacking.pop(path), hashlib.sha256(data).hexdigest()
            self.blanked += [name] * (digest != self.entries[name].content)
            yield {"files": [(name, self.entries[name].kind, len(data), now, digest, len(data))]}, data
        for name in lacking.values():
            yield {"drop": name, "why": "the pulled folder has only its checksum"}, b""


class _NewFilesOnly(Receiver):
    def is_taken(self, path: str, entry: Entry) -> bool:
        above = (self.folder.entry(parent) for parent in parents(path))
        is_other = self.folder.status(path) and not self.is_current(path, entry)
        return bool(is_other) or any(each and each.kind in (*FILES, LINK) for each in above)

    def is_current(self, path: str, entry: Entry) -> bool:
        return bool(self.folder.status(path)) and holds(self.folder.at(path), entry)

    def place(self, path: str, entry: Entry, staged: str) -> str:
        self._require_free(path)
        return super().place(path, entry, staged)

    def place_link_or_folder(self, path: str, entry: Entry) -> None:
        self._require_free(path)
        super().place_link_or_folder(path, entry)

    def _require_free(self, path: str) -> None:
        """Two names may be one on this disk."""
        if self.folder.status(path):
            raise InTheWay(path)
