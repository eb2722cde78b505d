"""Keeps a store's copies of a machine's runs up to date."""

import os
from typing import Dict, List, Optional, Tuple

from offsite.agent.results.listing import OWNER
from offsite.shared import agent_log, files
from offsite.shared.records.run_folder import RunFolder
from offsite.shared.schema import RunIdentity
from offsite.shared.stores.backups import RESULTS, MachineRecord, Manifest, manifest_name, object_name, stored_manifest
from offsite.shared.stores.base import ObjectRefused, Store, in_threads
from offsite.shared.tree.entries import FILES, Entry, Tree
from offsite.shared.tree.receiver import require_all
from offsite.shared.tree.source import LEADS_OUT, Source

from .rotation import cut_off, former_links, half_written, outstanding
from .run_backup import pack


class Uploader:
    """A result that the job deletes leaves the manifest once its successor is safe, and then the store."""

    def __init__(self, store: Store, machine: MachineRecord, can_stop: bool) -> None:
        self._store = store
        self._can_stop = can_stop
        self._machine = machine
        self._finished: List[Tuple[str, int, Optional[RunIdentity]]] = []
        self._watched: Dict[str, Dict[str, str]] = {}  # by manifest: each result of a live run, and where it was

    def save(self, runs: List[RunFolder]) -> None:
        """Raises if anything of an ended run is not in the store."""
        problems: Dict[str, str] = {}
        for run in runs:
            top = run.top().number
            if (run.path, top, run.identity()) not in self._finished:
                manifest, source = pack(run, self._machine)
                lacking = self._save(run, manifest, source)
                problems.update(lacking)
                if manifest["ended"] and not lacking:
                    self._finished.append((run.path, top, run.identity()))
        require_all(problems, "the results")

    def _save(self, run: RunFolder, manifest: Manifest, source: Source) -> Dict[str, str]:
        stored = stored_manifest(self._store, manifest)
        if stored and stored["attempt"] > manifest["attempt"]:
            return {}  # the run has moved on, and its new machine has newer results
        manifest["results"] = stored["results"] if stored else self._results_folder(manifest)
        sent = {row[0]: Entry(*row[1:]) for row in stored["files"]} if stored else {}
        held_back = set() if manifest["ended"] else half_written(run.latest(), source, sent)

        def send(path: str) -> Tuple[Optional[Entry], str]:
            """The version that the store holds, and why that is not the latest."""
            entry, is_result = source.entries[path], path.startswith(RESULTS)
            if entry.kind not in FILES or sent.get(path) == entry:
                return entry, ""
            if path in held_back:
                return sent.get(path), "it was being written"
            try:
                if not self._store.upload(object_name(manifest, path), source.locate(path), not is_result):
                    return sent.get(path), "it was being written"
            except OSError as error:
                return sent.get(path), str(error)
            except ObjectRefused as error:  # it must not hold up the other files
                return sent.get(path), error.fact
            return entry, ""

        outcomes = dict(zip(source.entries, in_threads(send, source.entries)))
        problems = {**source.problems, **{path: why for path, (_, why) in outcomes.items() if why}}
        listed = {path: entry for path, (entry, _) in outcomes.items() if entry}
        manifest["complete"] = manifest["ended"] and not problems
        manifest["links"] = {path: why for path, why in problems.items() if why.startswith(LEADS_OUT)}
        cut, end = cut_off(run.latest(), source), run.latest().end()
        if cut or not manifest["complete"] or (end and end["reason"] in ("preempted", "machine_gone")):
            earlier = {path: entry for path, entry in sent.items() if path.startswith(RESULTS)}
            listed.update(outstanding(earlier, source.entries, {*problems, *cut}))
            listed.update(former_links(earlier, source.entries, {*problems, *cut}))
        manifest["files"] = [(path, *entry) for path, entry in listed.items()]
        if not stored or manifest != {**stored, "files": list(map(tuple, stored["files"]))}:
            self._store.write(manifest_name(manifest), files.json_bytes(manifest))
        self._delete_rotated(manifest, source, listed)
        if not self._can_stop:  # no further try would fetch what a link leads to, and the machine bills meanwhile
            problems = {path: why for path, why in problems.items() if path not in manifest["links"]}
        return problems if manifest["ended"] else {}

    def _delete_rotated(self, manifest: Manifest, source: Source, listed: Tree) -> None:
        """Only files that were seen here and went while the run was live. Any other may be the only copy."""
        watched = self._watched.setdefault(manifest_name(manifest), {})
        results = (path for path, entry in listed.items() if path.startswith(RESULTS) and entry.kind in FILES)
        watched.update({path: source.locate(path) for path in results if path in source.entries})

        def delete(path: str) -> None:
            with agent_log.logged("deleting a replaced result from the store"):
                try:
                    os.lstat(watched.pop(path))
                except FileNotFoundError:
                    self._store.delete(object_name(manifest, path))

        list(in_threads(delete, [path for path in watched if path not in listed]))
        if manifest["ended"]:
            watched.clear()

    def _results_folder(self, manifest: Manifest) -> str:
        """RUN/, unless another run of that name has it."""
        name, mark = manifest["name"], files.json_bytes({"id": manifest["id"]})
        self._store.write_if(name + "/" + OWNER, mark, None)
        folder = name + ("/" if self._store.read(name + "/" + OWNER) == mark else f".{manifest['id']}/")
        return folder + (f"nodes/{manifest['rank']}/" if manifest["rank"] else "")
