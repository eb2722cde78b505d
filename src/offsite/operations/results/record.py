"""Writes the record that lets a pulled folder explain itself. operations/runs/pulled.py reads it.

However many runs a host has, their histories take one request, their logs one, and their readings one.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import rate_limited
from offsite.operations.inputs.blanking import Blanker
from offsite.operations.inputs.stored_code import ARCHIVE, Contents, contents_of
from offsite.operations.metrics.ranking import rank_trials
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.pulled import (
    FORMAT,
    RECORD,
    RECORD_FOLDER,
    PulledRecord,
    Reading,
    read_pulled,
    recorded_id,
)
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.history import RunHistory, log_name
from offsite.shared.schema import RunStatus
from offsite.shared.text import some_of
from offsite.shared.tree.disk import Folder, InTheWay, set_time
from offsite.shared.tree.entries import FILE, Entry, checked_entry, hash_text
from offsite.shared.tree.packets import Packet, Want, covered
from offsite.shared.tree.receiver import listed

from .record_code import PATCH, code_files
from .record_text import PACKAGES, README, packages_text, run_readme, sweep_files
from .results_folder import PullReceiver, local_name

# A host's reply may hold anything, and none of it may cost the user the results.
_FAULTS = (OffsiteError, OSError, KeyError, TypeError, ValueError)
_LEDGER = ".ledger"
_NO_CODE = "Its code is no longer on its host."


class Destination(NamedTuple):
    run: LocatedRun
    folder: Path
    sweep: Path | None  # the folder above, if that is its sweep's


class _RecordReceiver(PullReceiver):
    """For a folder below `top`, to which no link leads. Nothing is synced to disk until all records are written.

    Its ledger lies in the folder, so that a record which has been moved or copied is still kept up to date.
    """

    def __init__(self, top: Path, path: str, origin: str, blanker: Blanker | None = None) -> None:
        top.mkdir(parents=True, exist_ok=True)
        Folder(str(top)).make(path)
        if os.path.islink(top / path / _LEDGER):
            raise InTheWay(f"{path}/{_LEDGER}")
        super().__init__(top / path, origin, durable=False, ledger=top / path / _LEDGER)
        self._ledger = {name: line for name, line in self._ledger.items() if not re.search(r"[/\\:]", line.where)}
        self._blanker = blanker

    def is_current(self, path: str, entry: Entry) -> bool:
        if not entry.content:
            return super().is_current(path, entry)
        written = self._is_ours(path)
        return bool(written and written.content == entry.content)

    def place(self, path: str, entry: Entry, staged: str) -> str:
        if self._blanker and self._blanker.log(staged):
            set_time(staged, entry.mtime)
            with open(staged, "rb") as file:
                entry = entry._replace(content=hashlib.file_digest(file, "sha256").hexdigest())
        return super().place(path, entry, staged)

    def write(self, contents: dict[str, bytes], outdated: Sequence[str] = ()) -> dict[str, str]:
        """Also removes those of `outdated` that are still as a pull left them. Returns the problems."""
        now = time.time_ns()
        entries = {
            name: Entry(FILE, len(data), now, hashlib.sha256(data).hexdigest()) for name, data in contents.items()
        }
        names = [want.path for want in self.plan(entries.items())]
        for name in outdated:
            if name not in contents and self._is_ours(name):
                os.unlink(self.folder.at(self.where(name)))
        packets: list[Packet] = [
            ({"files": [(name, *entries[name], entries[name].size)]}, contents[name]) for name in names
        ]
        return self.receive(packets).problems if names else {}


class _Record:
    """One run's, while it is being written."""

    def __init__(self, place: Destination, history: RunHistory) -> None:
        self.place, self.history, self.run = place, history, place.run
        self.id = str(self.run.status["id"])
        self.blanker = Blanker(history["spec"], self.run.workspace.project, *history["earlier"])
        # Two runs may be pulled --to one folder.
        is_taken = recorded_id(place.folder / RECORD_FOLDER) not in (None, self.id)
        own = "/" + local_name(self.run.name.replace("/", "+")) + "." + hash_text(self.id, 6)
        self.path = RECORD_FOLDER + own * is_taken
        self.logs = self.receiver(self.blanker)
        sizes = {each["attempt"]: each["log"] for each in history["attempts"] if each["log"]}
        self.entries = {log_name(number): checked_entry(FILE, *log, "") for number, log in sizes.items()}
        self.numbers = {log_name(number): number for number in sizes}
        self.wants: list[Want] = []

    def receiver(self, blanker: Blanker | None = None) -> _RecordReceiver:
        return _RecordReceiver(self.place.folder, self.path, self.id, blanker)


class Recorder:
    """What cannot be written is a notice, since the results matter more."""

    def __init__(self, reporter: Reporter, bwlimit: int | None) -> None:
        self._reporter, self._bwlimit = reporter, bwlimit
        self._failed: dict[str, list[str]] = {}  # the names of runs, by why their records are not whole
        self._beside: dict[str, str] = {}
        self._codes: dict[Path, Contents | None] = {}
        self._written: list[str] = []

    def write(self, places: Sequence[Destination]) -> bool:
        """For runs on one host. False if another try might bring more."""
        is_whole = False
        with self._noting([place.run.name for place in places]):
            try:
                self._write(places)
            finally:
                Folder(str(places[0].folder)).flush([os.path.relpath(path, places[0].folder) for path in self._written])
            is_whole = not self._failed.keys() - {_NO_CODE}
        for why, names in self._failed.items():
            self._reporter.note(f"The record of {some_of(list(dict.fromkeys(names)), 3)} is not complete. {why}")
        if self._beside:
            moved = listed(self._beside).replace("\n", "\n  ")
            self._reporter.note(f"Local files were kept, and the record's new versions put beside them:\n  {moved}")
        return is_whole

    @contextlib.contextmanager
    def _noting(self, names: list[str], ends_all: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except ends_all:
            raise
        except _FAULTS as error:
            if isinstance(error, OffsiteError):
                why = (
                    _NO_CODE
                    if error.code == "snapshot_missing"
                    else " ".join([error.fact, *error.evidence.splitlines()[-1:]])
                )
            elif isinstance(error, OSError):
                why = f"It cannot be written: {error.strerror if isinstance(error, InTheWay) else error}."
            else:
                why = f"Its host's reply makes no sense: {error!r}."
            self._failed.setdefault(why, []).extend(names)

    def _for(self, run: LocatedRun) -> contextlib.AbstractContextManager[None]:
        return self._noting([run.name], (UnreachableError,))

    def _write(self, places: Sequence[Destination]) -> None:
        stream = places[0].run.channel.stream(requests.history.read(refs=[place.run.ref for place in places]))
        histories = {history["spec"]["id"]: history for history, _ in stream}
        records = []
        for place in places:
            with self._for(place.run):
                if place.run.status["id"] not in histories:
                    raise OffsiteError(str(stream.reply[place.run.status["id"]]))
                records.append(record := _Record(place, histories[place.run.status["id"]]))
                record.wants = record.logs.plan(record.entries.items())
        self._fetch_logs([record for record in records if record.wants])
        readings = self._readings([record.run for record in records if "/" in record.run.name])
        for record in records:
            with self._for(record.run):
                self._describe(record, readings.get(record.run.name))
        for sweep, run in {record.place.sweep: record.run for record in records if record.place.sweep}.items():
            with self._noting([run.group]):
                pulled = [each for each in read_pulled(sweep) if each.name.partition("/")[0] == run.group]
                if pulled:
                    self._put(_RecordReceiver(sweep, RECORD_FOLDER, run.group), run.group, sweep_files(pulled))

    def _readings(self, trials: list[LocatedRun]) -> dict[str, Reading]:
        if not trials:
            return {}
        ranking = rank_trials(trials, None)
        for error in ranking.errors:
            self._failed.setdefault(f"Its trials are not ranked. {error.fact}", []).append(trials[0].group)
        return {
            each.status["name"]: Reading(value=each.value, not_finite=each.not_finite, seconds=each.seconds)
            for each in ranking.trials
        }

    def _fetch_logs(self, records: list[_Record]) -> None:
        wanted = [(each, want, each.entries[want.path]) for each in records for want in each.wants]
        if not wanted:
            return
        items = (([each.run.ref, each.numbers[want.path], entry[1:3], want], b"") for each, want, entry in wanted)
        packets = iter(records[0].run.channel.stream(requests.history.read_logs(), items))
        packets = rate_limited(packets, self._bwlimit) if self._bwlimit else packets

        def next_files(count: int) -> Iterator[Packet]:
            for item, blob in packets:
                count -= "close" in item or "drop" in item
                advance(covered(item))
                yield item, blob
                if not count:
                    return

        with self._reporter.transfer("logs", sum(entry.size for _, _, entry in wanted)) as advance:
            for record in records:
                own = next_files(len(record.wants))
                with self._for(record.run):
                    self._account(record.logs, record.run.name, record.logs.receive(own).problems)
                _drain(own)
            _drain(packets)

    def _describe(self, record: _Record, reading: Reading | None) -> None:
        history, status, blank = record.history, record.run.status, record.blanker.value
        code: tuple[str, Contents] | None = None
        with self._for(record.run):
            code = self._write_code(record)
        kept: RunStatus = {**blank(status), "id": status["id"], "name": status["name"], "state": status["state"]}
        written: PulledRecord = {
            "format": FORMAT,
            "status": kept,
            "spec": {**blank(history["spec"]), "excerpts": {}},
            "attempts": blank(history["attempts"]),
            "environment": blank(history["environment"]),
            "packages": history["packages"],
            "logs": [record.logs.where(name) for name in record.entries],
            "code": code[0] if code else None,
        }
        if reading:
            written["reading"] = reading
        texts = {README: run_readme(written, code[1] if code else None), RECORD: json.dumps(written) + "\n"}
        if history["packages"]:
            texts[PACKAGES] = packages_text(history["packages"])
        outdated = [PACKAGES, *(() if code and code[0] == "." else (ARCHIVE, PATCH))]
        self._put(record.receiver(), record.run.name, texts, outdated)
        if record.path != RECORD_FOLDER:
            folder = record.place.folder
            self._reporter.note(f"{folder} has another run's record, so that of {status['name']} is in {record.path}.")

    def _write_code(self, record: _Record) -> tuple[str, Contents] | None:
        """Trials share their sweep's copy. Returns its folder, counted from the record's."""
        spec, place = record.history["spec"], record.place
        if not spec["snapshot"]:
            return None
        shared = f"{RECORD_FOLDER}/code-{hash_text(spec['snapshot'], 8)}"
        top, path, origin = (
            (place.sweep, shared, record.run.group) if place.sweep else (place.folder, record.path, record.id)
        )
        folder = top / path
        if folder not in self._codes:
            self._codes[folder] = None  # a failure is not repeated for each trial
            receiver = _RecordReceiver(top, path, origin)
            contents = contents_of(folder / ARCHIVE, spec["snapshot"])
            if not contents or (contents["has_patch"] and not (folder / PATCH).exists()):
                made, contents = code_files(record.run, spec, record.blanker)
                self._account(receiver, record.run.name, receiver.write(made, [PATCH]))
            self._codes[folder] = contents
        contents = self._codes[folder]
        return (Path(os.path.relpath(folder, place.folder / record.path)).as_posix(), contents) if contents else None

    def _put(self, receiver: _RecordReceiver, name: str, texts: dict[str, str], outdated: Sequence[str] = ()) -> None:
        contents = {file: text.encode("utf-8", "replace") for file, text in texts.items()}
        self._account(receiver, name, receiver.write(contents, outdated))

    def _account(self, receiver: _RecordReceiver, name: str, problems: dict[str, str]) -> None:
        self._written += map(receiver.folder.at, receiver.placed)
        self._beside |= {receiver.folder.at(path): where for path, where in receiver.beside.items()}
        if problems:
            self._failed.setdefault(listed(problems).replace("\n", "; ") + ".", []).append(name)


def _drain(packets: Iterable[Packet]) -> None:
    for _ in packets:
        pass
