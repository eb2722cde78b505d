"""Keeps copies of runs in an object store, from which they can be read when their host is gone.

shared/stores/backups.py describes what is stored.
"""

import contextlib
import os
import posixpath
import re
import shutil
import time
from typing import Callable, Collection, Dict, Iterable, Iterator, List, Optional, Set, Tuple

from offsite.shared import agent_log, files
from offsite.shared.errors import OffsiteError
from offsite.shared.logs import secret_spans
from offsite.shared.records import labels, run_folder
from offsite.shared.records.run_folder import Attempt, RunFolder, read_secrets
from offsite.shared.schema import End, RunIdentity
from offsite.shared.stores import backups
from offsite.shared.stores.backups import CODE, RECORDS, RESULTS, MachineRecord, Manifest, manifest_name, object_name
from offsite.shared.stores.base import ObjectRefused, Store, in_threads
from offsite.shared.tree import layout, snapshots
from offsite.shared.tree.entries import FILES, LINK, Entry, Tree, entry_of, parents, scan
from offsite.shared.tree.newest import series_of
from offsite.shared.tree.receiver import require_all
from offsite.shared.tree.source import LEADS_OUT, Source

from .results.checkpoints import cut_locations, newest_checkpoint
from .results.latest import open_for_writing
from .results.listing import OWNER, has_vanished, list_results

# Secrets never leave the machine, and a copy has neither code among its results nor the same paths.
# The claim to save an attempt's results outlasts its end record by a moment, and may go while it is being copied.
LEFT_OUT = ("secrets-", layout.RECORD, "summary.json", "reserve", "saving-", ".")
QUIET_SECONDS = 1.0  # a younger file of a live run may be half written
LONGEST_WRITE = 600.0  # a folder that has been busy for longer is not one checkpoint
ATTEMPT_LOG = re.compile(RECORDS + r"attempts/(\d+)/log")
# Results that a job may add to at every step, so that they are never quiet.
APPENDED = re.compile(r"\.(log|out|err|jsonl|csv|tsv|wandb)$|/events\.out\.tfevents\.[^/]*$")


def all_runs(root: str) -> List[RunFolder]:
    return [run for run in run_folder.every_folder(root) if run.numbers()]


def pack(run: RunFolder, machine: Optional[MachineRecord], with_results: bool = True) -> Tuple[Manifest, Source]:
    # Read first: if these records show an end, the files below are final.
    attempt = run.latest()
    ended, spec = attempt.end() is not None, attempt.spec
    texts: Dict[str, str] = {}
    locations: Dict[str, str] = {}
    problems: Dict[str, str] = {}
    for path, entry in scan(run.path, problems):
        is_left_out = path.endswith(".tmp") or any(step.startswith(LEFT_OUT) for step in path.split("/"))
        if entry.kind not in FILES or is_left_out:
            continue
        if path.endswith(".json"):
            with open(os.path.join(run.path, path), encoding="utf-8", errors="replace") as record:
                texts[path] = record.read()
        else:
            locations[RECORDS + path] = os.path.join(run.path, path)
    if with_results and spec["snapshot"]:
        for path in snapshots.files_of(spec["store"], spec["snapshot"]):
            locations[CODE + path] = os.path.join(spec["store"], path)
    entries: Tree = {}
    for path, location in locations.items():
        found = entry_of(location, os.stat(location))
        if found:
            entries[path] = found
    if with_results and not spec["gang"].get("shares_work"):
        results = list_results(spec, run.path, resumable=True)
        problems.update(results.problems)
        for path, entry in results.entries.items():
            entries[RESULTS + path], locations[RESULTS + path] = entry, results.locate(path)
    manifest = Manifest(
        format=run_folder.FORMAT,
        id=spec["id"],
        name=spec["name"] if spec["rank"] else run.name,  # it may have been set aside
        project=spec["project"],
        rank=spec["rank"],
        attempt=attempt.number,
        ended=ended,
        complete=False,
        records=texts,
    )
    if machine:
        manifest["machine"] = machine
    return manifest, Source(entries, locations.__getitem__, problems)


class Uploader:
    """A result that the job deletes leaves the manifest once its successor is safe, and then the store."""

    def __init__(
        self,
        store: Store,
        machine: Optional[MachineRecord] = None,
        can_stop: bool = True,
        may_write: Callable[[], None] = lambda: None,
        user: Optional[str] = None,
    ) -> None:
        """`may_write` is called before each change to the store, and raises to prevent it."""
        self.store = store
        self._may_write = may_write
        self._can_stop = can_stop
        self._machine = machine
        self._user = user
        self._finished: List[Tuple[str, int, Optional[RunIdentity], List[str]]] = []
        self.watched: Dict[str, Dict[str, str]] = {}  # by a run's folder: each result seen there, and where it was

    def save(self, runs: List[RunFolder]) -> None:
        """Raises if anything of an ended run is not in the store."""
        problems: Dict[str, str] = {}
        for run in runs:
            version = run.path, run.top().number, run.identity(), labels.changes_of(run)
            if version not in self._finished:
                manifest, source = pack(run, self._machine)
                lacking = self._save(run, manifest, source)
                problems.update(lacking)
                if manifest["ended"] and not lacking:
                    self._finished.append(version)
        require_all(problems, "the results")

    def save_with_end(self, attempt: Attempt, end: End) -> None:
        """Before that end is recorded, so that whoever sees it on the host knows that the store has everything."""
        manifest, source = pack(attempt.run, self._machine)
        manifest["records"][f"attempts/{attempt.number}/end.json"] = files.json_bytes(end).decode()
        manifest["records"].pop(f"attempts/{attempt.number}/{run_folder.UNARCHIVED}", None)
        manifest["ended"] = not end["next"]
        require_all(self._save(attempt.run, manifest, source, end), "the results")

    def _save(self, run: RunFolder, manifest: Manifest, source: Source, end: Optional[End] = None) -> Dict[str, str]:
        is_over = manifest["ended"] or bool(end)
        # First, so that a file is also deleted if its upload was followed by no manifest.
        watched = self.watched.setdefault(run.path, {})
        results = (path for path, entry in source.entries.items() if path.startswith(RESULTS) and entry.kind in FILES)
        watched.update({path: source.locate(path) for path in results})
        self._may_write()
        stored = backups.stored_manifest(self.store, manifest)
        if stored and stored["attempt"] > manifest["attempt"]:
            if not self._machine:
                raise OffsiteError(f"The bucket has attempt {stored['attempt']} of this run, from another host.")
            return {}  # the run has moved on, and its new machine has newer results
        for path, text in stored["records"].items() if stored else ():
            if path.startswith(labels.FOLDER + "/"):  # a laptop may have added it there
                manifest["records"].setdefault(path, text)
        manifest["results"] = stored["results"] if stored else self._results_folder(manifest)
        if self._user:
            manifest["user"] = self._user
        sent = {row[0]: Entry(*row[1:]) for row in stored["files"]} if stored else {}
        if stored and end:
            sent = self._still_stored(manifest, sent)
        held_back = set() if is_over else _half_written(run.latest(), source, sent)

        def send(path: str) -> Tuple[Optional[Entry], str]:
            """The version that the store holds, and why that is not the latest."""
            entry, is_result = source.entries[path], path.startswith(RESULTS)
            if entry.kind not in FILES or sent.get(path) == entry:
                return entry, ""
            if path in held_back:
                return sent.get(path), "it was being written"
            self._may_write()
            try:
                only_grows = not is_result or (not is_over and _has_grown(path, entry, sent))
                with _without_secrets(run, path, source.locate(path)) as location:
                    if not self.store.upload(object_name(manifest, path), location, only_grows):
                        return sent.get(path), "it was being written"
            except OSError as error:
                return sent.get(path), str(error)
            except ObjectRefused as error:  # it must not hold up the other files
                return sent.get(path), error.fact
            return entry, ""

        outcomes = dict(zip(source.entries, in_threads(send, source.entries)))
        problems = {**source.problems, **{path: why for path, (_, why) in outcomes.items() if why}}
        listed = {path: entry for path, (entry, _) in outcomes.items() if entry}
        spec = run.latest().spec
        is_purged = not self._machine and not spec["gang"].get("shares_work") and has_vanished(spec, run.path)
        if is_purged and not (stored and has_all_work(stored, run, manifest["attempt"])):
            problems["the work folder"] = "it is gone or empty: " + spec["work"]
        manifest["complete"] = manifest["ended"] and not problems
        manifest["links"] = {path: why for path, why in problems.items() if why.startswith(LEADS_OUT)}
        cut, end = _cut_off(run.latest(), source), end or run.latest().end()
        earlier = {path: entry for path, entry in sent.items() if path.startswith(RESULTS)}
        if is_purged:
            listed = {**earlier, **listed}
        elif cut or problems or not is_over or (end and end["reason"] in ("preempted", "machine_gone")):
            listed.update(outstanding(earlier, source.entries, {*problems, *cut}))
            listed.update(_former_links(earlier, source.entries, {*problems, *cut}))
        elif not self._machine:  # on a host that stays, what went unseen may have been purged
            unseen = {path: entry for path, entry in earlier.items() if path not in watched and entry.kind in FILES}
            listed.update(outstanding(unseen, source.entries, ()))
        if not self._machine:  # what is too young for a purge was replaced by the job, while no uploader was looking
            young = (path for path, entry in earlier.items() if entry.mtime / 1e9 > time.time() - layout.PURGED_AFTER)
            watched.update({path: "" for path in young if path not in listed and path not in watched})
        manifest["files"] = [(path, *entry) for path, entry in listed.items()]
        if not stored or {**manifest, "saved_at": 0} != {**stored, "saved_at": 0, "files": _rows(stored)}:
            self._may_write()
            self.store.write(manifest_name(manifest), files.json_bytes({**manifest, "saved_at": time.time()}))
        self._delete_rotated(manifest, watched, listed)
        if not self._can_stop:  # no further try would fetch what a link leads to, and the machine bills meanwhile
            problems = {path: why for path, why in problems.items() if path not in manifest["links"]}
        return problems if is_over else {}

    def _still_stored(self, manifest: Manifest, sent: Tree) -> Tree:
        """A person, or a rule of the bucket's, may have deleted objects during a long run."""
        folders = {backups.object_folder(manifest, path) for path in sent}
        names = {folder + name for folder in folders for name in self.store.list(folder)}
        return {
            path: each for path, each in sent.items() if each.kind not in FILES or object_name(manifest, path) in names
        }

    def _delete_rotated(self, manifest: Manifest, watched: Dict[str, str], listed: Tree) -> None:
        """Only files that were seen here and went while the run was live. Any other may be the only copy."""

        def delete(path: str) -> None:
            with agent_log.logged("deleting a replaced result from the store"):
                try:
                    os.lstat(watched[path])
                except FileNotFoundError:
                    self._may_write()
                    self.store.delete(object_name(manifest, path))
                    del watched[path]

        list(in_threads(delete, [path for path in watched if path not in listed]))
        if manifest["ended"] and self._machine:
            watched.clear()

    def _results_folder(self, manifest: Manifest) -> str:
        """RUN/, unless another run of that name has it."""
        name, mark = manifest["name"], files.json_bytes({"id": manifest["id"]})
        self.store.write_if(name + "/" + OWNER, mark, None)
        folder = name + ("/" if self.store.read(name + "/" + OWNER) == mark else f".{manifest['id']}/")
        return folder + (f"nodes/{manifest['rank']}/" if manifest["rank"] else "")


def has_all_work(stored: Manifest, run: RunFolder, latest: int) -> bool:
    """Whether that copy lacks nothing of what the attempts up to `latest` have made."""
    later = (Attempt(run, number) for number in range(stored["attempt"] + 1, latest + 1))
    return stored["complete"] and not any("running_at" in attempt.progress() for attempt in later)


@contextlib.contextmanager
def _without_secrets(run: RunFolder, path: str, location: str) -> Iterator[str]:
    """The file to upload. Others may read a bucket, and a pull from there could not tell what to blank in a log."""
    match = ATTEMPT_LOG.fullmatch(path)
    attempt = Attempt(run, int(match.group(1))) if match else None
    secrets = read_secrets(attempt).values() if attempt else ()
    kept = secret_spans.spans_in_log(attempt) if attempt and not secrets else ()
    if not attempt or not (secrets or kept):
        yield location
        return
    copy = attempt.file(f".log-{files.unique_word()}.tmp")
    try:
        shutil.copyfile(location, copy)  # first, since the job may print more
        with open(copy, "r+b") as file:
            for start, end in secret_spans.find_spans(copy, secrets) if secrets else kept:
                file.seek(start)
                file.write(b"*" * (end - start))
        yield copy
    finally:
        files.remove(copy)


def _has_grown(path: str, entry: Entry, sent: Tree) -> bool:
    """Whether it is a log, of which any beginning is worth having."""
    return bool(APPENDED.search(path)) and entry.size > sent.get(path, Entry(entry.kind)).size


def _rows(manifest: Manifest) -> List[Tuple[object, ...]]:
    return list(map(tuple, manifest["files"]))


# A manifest keeps a whole checkpoint while the trainer is replacing it. A file or folder succeeds another whose path
# differs from its own only in numbers, as step-200 succeeds step-100.


def _half_written(attempt: Attempt, source: Source, sent: Tree) -> Set[str]:
    """The results of a live run that must not stand for whole ones. A log is open too, but only grows."""
    results = {
        path: entry for path, entry in source.entries.items() if path.startswith(RESULTS) and entry.kind in FILES
    }
    ages = {path: time.time() - entry.mtime / 1e9 for path, entry in results.items()}
    writing = open_for_writing()

    def is_open(path: str) -> bool:
        return os.path.realpath(source.locate(path)) in writing

    partial = {
        path for path, age in ages.items() if 0 <= age < QUIET_SECONDS and not _has_grown(path, results[path], sent)
    }
    partial.update(path for path, entry in results.items() if entry.size < sent.get(path, entry).size and is_open(path))
    newest = newest_checkpoint(attempt.spec, attempt.number)
    if newest:
        top = os.path.join(attempt.spec["cwd"], newest)
        spellings = (os.path.normpath(top) + "/", os.path.realpath(top) + "/")
        parts = [path for path in results if (source.locate(path) + "/").startswith(spellings)]
        if any(path in partial or is_open(path) for path in parts) and all(
            ages[path] < LONGEST_WRITE for path in parts
        ):
            partial.update(parts)
    return partial


def _cut_off(attempt: Attempt, source: Source) -> Set[str]:
    """The results of a checkpoint that was not written to its end, and so replaces none."""
    cut = cut_locations(attempt)
    results = (path for path in source.entries if path.startswith(RESULTS)) if cut else ()
    return {path for path in results if os.path.realpath(source.locate(path)) in cut}


def outstanding(earlier: Tree, now: Tree, unfinished: Collection[str]) -> Tree:
    """What the job has deleted of `earlier`, and is not yet replaced. `unfinished` is the part of `now` in flux."""
    present = _with_parents(now)
    gone: Dict[str, Tree] = {}
    for path, entry in earlier.items():
        steps = (*parents(path), path)
        if path not in present and not any(step in now for step in steps):
            gone.setdefault(next(step for step in steps if step not in present), {})[path] = entry
    if not gone:
        return {}
    in_flux = _with_parents(unfinished)
    whole: Dict[str, List[Entry]] = {top: list(tree.values()) for top, tree in gone.items()}
    for path, entry in now.items():
        for step in (*parents(path), path):
            if step not in in_flux:
                whole.setdefault(step, []).append(entry)
    ages = {top: (max(entry.mtime for entry in entries), top) for top, entries in whole.items()}
    newest: Dict[str, Dict[int, Tuple[int, str]]] = {}  # in each series, by the number of files
    for top, entries in whole.items():
        series = newest.setdefault(series_of(top), {})
        series[len(entries)] = max(ages[top], series.get(len(entries), ages[top]))

    def is_replaced(top: str) -> bool:
        """A folder with fewer files may only have been begun."""
        return any(count >= len(gone[top]) and age > ages[top] for count, age in newest[series_of(top)].items())

    return {path: entry for top, tree in gone.items() if not is_replaced(top) for path, entry in tree.items()}


def _former_links(earlier: Tree, now: Tree, unfinished: Collection[str]) -> Tree:
    """A link such as last.ckpt moves on only once the store has what it leads to."""
    in_flux = _with_parents(unfinished)
    return {
        path: earlier[path]
        for path, entry in now.items()
        if entry.kind == LINK
        and path in earlier
        and posixpath.normpath(posixpath.join(posixpath.dirname(path), entry.content)) in in_flux
    }


def _with_parents(paths: Iterable[str]) -> Set[str]:
    return {step for path in paths for step in (*parents(path), path)}
