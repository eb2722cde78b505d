"""Runs whose host is silent, off or gone, copied into a local root so that the ordinary agent answers for them.

projects/PROJECT/runs/NAME/    the records, with their paths pointed at the folders below
files/ID.RANK/                 manifest.json, and the backup's records/ (logs), code/ and results/
"""

import glob
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.shared import files
from offsite.shared.records import run_folder
from offsite.shared.schema import End
from offsite.shared.stores import backups
from offsite.shared.stores.backups import RECORDS, Manifest
from offsite.shared.stores.base import Blob, Store, in_threads
from offsite.shared.tree import layout
from offsite.shared.tree.disk import Folder
from offsite.shared.tree.entries import FILES, FOLDER, LINK, Entry, Tree, checked, refusal, scan, stays_inside
from offsite.shared.tree.receiver import listed

NO_LOGS = shutil.ignore_patterns(".*", "*.[jJ][sS][oO][nN]")  # a record counts only as the manifest has it
ONE_FOLDER = re.compile(r"[^/\\\0.][^/\\\0]*")


class RunMirror:
    def __init__(self, endpoint: Endpoint, project: str, open_store: Callable[[str], Store]) -> None:
        self.endpoint = endpoint
        self._open_store = open_store
        self._project = project
        self._files = Path(endpoint.root, "files")

    def manifest(self, run_id: str) -> Manifest | None:
        return files.read_cache(str(self._files / f"{run_id}.0" / "manifest.json"))

    def manifests(self, pattern: str = "*") -> list[Manifest]:
        paths = self._files.glob(f"{pattern}/manifest.json")
        return [manifest for path in paths if (manifest := files.read_cache(str(path)))]

    def folder(self, manifest: Manifest) -> Path:
        """Also the check on a manifest, which a machine wrote."""
        name = f"{manifest['id']}.{int(manifest['rank'])}"
        if not ONE_FOLDER.fullmatch(name) or not ONE_FOLDER.fullmatch(manifest["name"].replace("/", "+")):
            raise refusal((name, manifest["name"]))
        return self._files / name

    def adopt(self, manifest: Manifest, missing_end: End, keeps_move: bool = True) -> None:
        """Lays out a run's records. An attempt that they leave open gets `missing_end`: no agent may look for it."""
        home, run = self.folder(manifest), self._run(manifest)
        home.mkdir(parents=True, exist_ok=True)
        usual = self._usual_folder(manifest).path
        draft = run_folder.RunFolder(os.path.join(os.path.dirname(usual), ".new-" + files.unique_word()))
        files.make_private_folder(draft.path)
        if (home / RECORDS).is_dir():
            shutil.copytree(home / RECORDS, draft.path, dirs_exist_ok=True, ignore=NO_LOGS)
        for path, text in manifest["records"].items():
            file = Path(draft.path, checked((path, "f", 0, 0, ""))[0])
            file.parent.mkdir(parents=True, exist_ok=True)
            is_spec = file.name.casefold() == "spec.json"
            file.write_text(self._with_local_paths(text, manifest) if is_spec else text, encoding="utf-8")
        attempt = draft.latest()
        if attempt.end() is None:
            files.create_json(attempt.file("end.json"), missing_end)
        layout.record(draft.path, layout.LayoutRecord(attempt.spec["snapshot"], {}))
        if run:
            if keeps_move and run.top().number > draft.top().number and run.top().moved():
                shutil.copytree(run.top().path, run_folder.Attempt(draft, run.top().number).path)  # the mark of a move
            run_folder.discard(run.path)
        self._move_in(draft, run.path if run else usual)
        files.replace_json(str(home / "manifest.json"), manifest)

    def fetch(self, run_id: str, reporter: Reporter) -> None:
        """Downloads a run's results and code."""
        for manifest in self.ranks(run_id):
            self._fetch(manifest, reporter)

    def _fetch(self, manifest: Manifest, reporter: Reporter) -> None:
        self.download(manifest, "", reporter)
        if not manifest["complete"]:
            node = f" on node {manifest['rank']}" if manifest["rank"] else ""
            host = manifest["machine"]["name"] if "machine" in manifest else "its host"
            why = f"the last upload from {host} never finished. These are the files that it had sent."
            if manifest.get("links"):
                why = f"the bucket lacks what these links led to on {host}:\n{listed(manifest['links'])}"
            reporter.note(f"The results of {manifest['name']}{node} are incomplete: {why}")

    def has(self, manifest: Manifest) -> bool:
        return bool(self._run(manifest))

    def is_whole(self, run_id: str) -> bool:
        """Whether the last upload or copy of each rank has finished."""
        return all(manifest["complete"] for manifest in self.ranks(run_id))

    def downloads(self) -> list[Path]:
        """Folders that only repeat what the bucket has."""
        homes = (self.folder(manifest) for manifest in self.manifests() if "generation" in manifest)
        return [home / part for home in homes for part in ("code", "results") if (home / part).is_dir()]

    def ranks(self, run_id: str) -> list[Manifest]:
        return self.manifests(f"{glob.escape(str(run_id))}.*")  # a damaged run may have no id

    def _usual_folder(self, manifest: Manifest) -> run_folder.RunFolder:
        if manifest["rank"]:
            return run_folder.rank_of(self.endpoint.root, self._project, manifest["id"], manifest["rank"])
        return run_folder.run_named(self.endpoint.root, self._project, manifest["name"])

    def _run(self, manifest: Manifest) -> run_folder.RunFolder | None:
        """Under its name, or set aside."""
        usual = self._usual_folder(manifest)
        if _id_of(usual) == manifest["id"]:
            return usual
        aside = (run for run in run_folder.folders_in(os.path.dirname(usual.path)) if "~" in run.name)
        return next((run for run in aside if _id_of(run) == manifest["id"]), None)

    def _move_in(self, draft: run_folder.RunFolder, path: str) -> None:
        """Of two runs with one name, the earlier is set aside."""
        other = run_folder.RunFolder(path)
        ours, theirs = draft.identity(), other.identity()
        if theirs and not ours:
            raise draft.damaged("its backup has no run.json")
        if ours and theirs and theirs["id"] != ours["id"]:
            earlier, identity = (other, theirs) if theirs["created"] < ours["created"] else (draft, ours)
            name, slash, trial = other.name.partition("/")
            name = f"{name}~{identity['id'][:6]}{slash}{trial}"
            aside = run_folder.run_named(self.endpoint.root, self._project, name)
            run_folder.rename_if_free(earlier.path, aside.path, sync=False)
        if os.path.isdir(draft.path):
            run_folder.rename_if_free(draft.path, path, sync=False)
        files.remove_tree(draft.path)

    def drop(self, manifest: Manifest) -> None:
        if run := self._run(manifest):
            run_folder.discard(run.path)
        files.remove_tree(str(self.folder(manifest)))

    def _with_local_paths(self, text: str, manifest: Manifest) -> str:
        """Also the names from which `rm` makes a path, since anyone with the keys can write to a bucket."""
        spec, home = json.loads(text), self.folder(manifest)
        spec.update(id=manifest["id"], project=self._project, rank=int(manifest["rank"]))
        work = str(home / "results")

        def within(path: str, otherwise: str) -> str:
            steps = os.path.relpath(path, spec["work"])
            return os.path.normpath(os.path.join(work, otherwise if steps.startswith("..") else steps))

        spec.update(output=within(spec["output"], "outputs"), cwd=within(spec["cwd"], ""), store=str(home / "code"))
        root = self.endpoint.root
        spec.update(work=work, root=root, scratch=root, archive=None, in_place=False, fixed_output=False)
        if (spec.get("gang") or {}).get("places"):
            spec["gang"]["places"] = [self.endpoint.location() for _ in spec["gang"]["places"]]
        return json.dumps(spec)

    def download(self, manifest: Manifest, prefix: str, reporter: Reporter) -> None:
        """Makes the files under `prefix` what the manifest lists."""
        bucket, home = self._open_store(manifest["bucket"]), Folder(str(self.folder(manifest)))
        os.makedirs(home.location, exist_ok=True)
        entries: Tree = {path: entry for path, entry in map(checked, manifest["files"]) if path.startswith(prefix)}
        present = prune(home.location, entries, prefix)
        wanted = {path: entry for path, entry in entries.items() if not _same(entry, present.get(path))}
        blobs: dict[str, Blob] = {}
        for folder in {backups.object_folder(manifest, path) for path in wanted}:
            blobs |= {folder + name: blob for name, blob in bucket.list(folder).items()}
        for path in wanted:
            home.make(path.rpartition("/")[0])

        def fetch(path: str) -> int:
            entry, name = wanted[path], backups.object_name(manifest, path)
            if entry.kind == LINK and stays_inside(path.partition("/")[2], entry.content):
                home.link(entry.content, path)
            elif entry.kind in FILES and name in blobs:
                backups.restore_file(bucket, name, blobs[name], home.at(path), entry)
            elif entry.kind in FILES and not prefix:
                reporter.note(f"{bucket.url}/{name} has been removed from the bucket.")
            return entry.size

        with reporter.transfer("from the bucket", sum(entry.size for entry in wanted.values())) as advance:
            for size in in_threads(fetch, wanted):
                advance(size)


def prune(home: str, entries: Tree, prefix: str) -> Tree:
    """Removes the files under `prefix` that are no longer listed, and returns the rest."""
    present = {path: entry for path, entry in scan(home, {}) if "/" in path and path.startswith(prefix)}
    for path in present.keys() - entries.keys():
        if present.pop(path).kind != FOLDER:
            files.remove(os.path.join(home, path))
    return present


def _id_of(run: run_folder.RunFolder) -> str | None:
    identity = run.identity()
    return identity["id"] if identity else None


def _same(entry: Entry, present: Entry | None) -> bool:
    return bool(present and (present.content == entry.content if entry.kind == LINK else present == entry))
