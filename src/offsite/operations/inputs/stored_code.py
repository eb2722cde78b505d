"""The code that a run had, read back from its host or from the archive in a pulled folder."""

import abc
import contextlib
import hashlib
import itertools
import json
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypedDict, TypeVar

from offsite.channel import requests
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.pulled import RECORD_FOLDER, PulledRun, pulled_copy
from offsite.shared.errors import OffsiteError
from offsite.shared.file_names import system_name
from offsite.shared.schema import Spec
from offsite.shared.tree.entries import FILES, Entry, Row, Tree, checked, in_batches, read_tree, refusal
from offsite.shared.tree.snapshots import NEST, code_of, plain_name, stored_name

from .snapshot import entries_sent

ARCHIVE, CONTENTS = "code.zip", ".offsite-contents.json"

Value = TypeVar("Value")


class Contents(TypedDict):
    """In an archive. It lists every file, also those that the archive lacks."""

    snapshot: str
    entries: list[Row]
    has_patch: bool
    patch_lacks: list[str]  # this and the next are sentences
    archive_lacks: list[str]


class StoredCode(abc.ABC):
    """Paths count from the project's top, and may begin with `../`."""

    def __init__(self, stored: Tree) -> None:
        self.stored = stored
        self.entries = code_of(stored)
        self.nest = stored.get(NEST, Entry("")).content

    @abc.abstractmethod
    def read(self, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Those of the files that can be had, in any order."""


class CodeOnHost(StoredCode):
    """What the working tree still has, byte for byte, does not travel."""

    def __init__(self, run: LocatedRun, spec: Spec) -> None:
        self._run, self._store, self._snapshot = run, spec["store"], str(spec["snapshot"])
        listing = requests.tree.snapshot_entries(store=self._store, snapshot=self._snapshot)
        super().__init__(entries_sent(self._snapshot) or read_tree(run.channel.stream(listing)))

    def read(self, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        remote = []
        for path in paths:
            data = self._in_working_tree(path)
            if data is None:
                remote.append(path)
            else:
                yield path, data
        request = requests.move.read_code(store=self._store, snapshot=self._snapshot)
        stream = self._run.channel.stream(request, ((batch, b"") for batch in in_batches(remote))) if remote else ()
        parts = (data for _, data in stream)
        for path in remote:
            entry, whole = self.stored[stored_name(path)], bytearray()
            while len(whole) < entry.size and (part := next(parts, b"")):
                whole += part
            if hashlib.sha256(whole).hexdigest() != entry.content:
                list(itertools.islice(parts, 1))  # the host may have a better error
                raise refusal(path)
            yield path, bytes(whole)
        list(parts)

    def _in_working_tree(self, path: str) -> bytes | None:
        entry, file = self.stored[stored_name(path)], self._run.workspace.project.root / system_name(path)
        with contextlib.suppress(OSError, ValueError):
            data = file.read_bytes() if entry.size and file.stat().st_size == entry.size else b""
            if hashlib.sha256(data).hexdigest() == entry.content:
                return data
        return None


class ArchivedCode(StoredCode):
    """A file from which a secret was blanked no longer has its entry's checksum."""

    def __init__(self, run: PulledRun, spec: Spec) -> None:
        self._file = run.folder / RECORD_FOLDER / (run.record["code"] or "") / ARCHIVE
        contents = contents_of(self._file, str(spec["snapshot"]))
        if not contents:
            hint = "Pull the run again. A trial's code is in its sweep's folder."
            raise OffsiteError(f"{run.folder} does not hold the code of {run.name}.", "", hint, "snapshot_missing")
        super().__init__(dict(map(checked, contents["entries"])))

    def read(self, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        with zipfile.ZipFile(self._file) as archive:
            for path in paths:
                with contextlib.suppress(KeyError, zipfile.BadZipFile):
                    yield path, archive.read(member_name(path))


def code_of_run(run: LocatedRun | PulledRun, spec: Spec) -> StoredCode:
    if not spec["snapshot"]:
        fact = f"{run.name} ran in place, so offsite has no copy of its code."
        raise OffsiteError(fact, "", f"Its folder was {spec['work']} on {spec['place']['host']}.", "in_place")
    return ArchivedCode(run, spec) if isinstance(run, PulledRun) else CodeOnHost(run, spec)


def with_code(run: LocatedRun | PulledRun, spec: Spec, use: Callable[[StoredCode], Value]) -> Value:
    """Tries the pulled folder if the host lacks the code, as when a cloud machine has gone."""
    try:
        return use(code_of_run(run, spec))
    except OffsiteError as error:
        copy = isinstance(run, LocatedRun) and error.code == "snapshot_missing" and pulled_copy(run)
        if not copy:
            raise
        return use(code_of_run(copy, spec))


def member_name(path: str) -> str:
    """A zip file's names are UTF-8."""
    return stored_name(path).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def contents_of(file: Path, snapshot: str) -> Contents | None:
    """None unless the file is an archive of that snapshot."""
    with contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        contents: Contents = json.loads(archive.read(CONTENTS))
        if contents["snapshot"] == snapshot:
            return contents
    return None


def git_files(code: StoredCode, prefix: str) -> list[str]:
    """Those of the copy's PREFIX.git."""
    paths = (plain_name(name) for name, entry in code.stored.items() if entry.kind in FILES)
    return [path for path in paths if path.startswith(prefix + ".git/")]
