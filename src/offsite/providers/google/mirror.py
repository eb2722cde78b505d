"""Runs whose machine is off or gone, copied into a local root so that the ordinary agent answers for them.

projects/PROJECT/runs/NAME/    the records, with their paths pointed at the folders below
files/ID.RANK/                 manifest.json, and the parcel's records/ (logs), code/ and results/
"""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from offsite.agent import files, records
from offsite.agent.cloud.bucket import Blob, Bucket
from offsite.agent.cloud.parcel import RECORDS
from offsite.agent.cloud.saving import STREAMS, files_folder, manifests_folder, object_name
from offsite.agent.tree import layout
from offsite.agent.tree.disk import Folder
from offsite.agent.tree.entries import FILES, LINK, PROGRAM, Entry, Tree, checked, refusal, scan, stays_inside
from offsite.agent.wire import Json
from offsite.channel.place import Place
from offsite.runs.report import Reporter

ONE_FOLDER = re.compile(r"[^/\\\0.][^/\\\0]*")


class Mirror:
    def __init__(self, place: Place, project: str, bucket: Bucket | None) -> None:
        self.place = place
        self._project = project
        self._bucket = bucket
        self._files = Path(place.root, "files")

    def manifests(self) -> list[Json]:
        found = (files.read_cache(str(path)) for path in self._files.glob("*/manifest.json"))
        return [manifest for manifest in found if manifest]

    def folder(self, manifest: Json) -> Path:
        """Also the check on a manifest, which a machine wrote."""
        name = f"{manifest['id']}.{int(manifest['rank'])}"
        if not ONE_FOLDER.fullmatch(name) or not ONE_FOLDER.fullmatch(manifest["name"].replace("/", "+")):
            raise refusal((name, manifest["name"]))
        return self._files / name

    def refresh(self, running: set[str], preempted: set[str]) -> None:
        """Takes in the records and logs of the bucket's runs, but for those whose machine answers for itself."""
        if not self._bucket:
            return
        bucket, folder = self._bucket, manifests_folder(self._project)
        known = {self.folder(manifest).name + ".json": manifest for manifest in self.manifests()}
        listed = bucket.list(folder)

        def take(name: str) -> Json | None:
            if known.get(name, {}).get("generation") == listed[name].generation:
                return None
            try:
                manifest: Json = {
                    **json.loads(bucket.read(folder + name) or b""),
                    "generation": listed[name].generation,
                }
            except (ValueError, TypeError):
                return None  # removed meanwhile, or not offsite's
            if manifest["machine"]["id"] in running or manifest["machine"]["target"] != self.place.target:
                return None
            self._download(manifest, RECORDS, Reporter())
            return manifest

        with ThreadPoolExecutor(STREAMS) as pool:
            taken = list(filter(None, pool.map(take, listed)))
        for manifest in taken:
            self.adopt(manifest, manifest["machine"]["id"] in preempted)
        for name, manifest in known.items():
            if "generation" in manifest and name not in listed:
                self._drop(manifest)  # removed from another laptop

    def adopt(self, manifest: Json, preempted: bool = False) -> None:
        """Lays out a run's records. An attempt that they leave open went with its machine."""
        home, run = self.folder(manifest), self._run(manifest)
        home.mkdir(parents=True, exist_ok=True)
        draft = records.RunFolder(
            os.path.join(os.path.dirname(self._usual_folder(manifest).path), ".new-" + files.unique_word())
        )
        files.make_private_folder(draft.path)
        if (home / RECORDS).is_dir():
            shutil.copytree(home / RECORDS, draft.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        for path, text in manifest["records"].items():
            file = Path(draft.path, checked((path, "f", 0, 0, ""))[0])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self._repointed(text, home) if file.name == "spec.json" else text, encoding="utf-8")
        attempt = draft.latest()
        if attempt.end() is None:
            files.create_json(attempt.file("end.json"), _missing_end(manifest["machine"], preempted))
        layout.record(draft.path, layout.Laid(attempt.spec["snapshot"], {}))
        if run and run.top().number > draft.top().number and not run.top().moved():
            files.remove_tree(draft.path)  # an older machine's word on a run that has moved on
            return
        if run:
            if run.top().number > draft.top().number:
                shutil.copytree(run.top().path, records.Attempt(draft, run.top().number).path)  # the mark of a move
            records.discard(run.path)
        self._file(draft, run.path if run else self._usual_folder(manifest).path)
        files.replace_json(str(home / "manifest.json"), manifest)

    def fetch(self, run_id: str, reporter: Reporter) -> None:
        """Downloads a run's results and code."""
        for manifest in self._of(run_id):
            if "generation" in manifest:
                self._download(manifest, "", reporter)

    def publish_move(self, run_id: str) -> None:
        """Tells the bucket, and so other laptops, that a run has moved on from here."""
        for manifest in self._of(run_id):
            run = self._run(manifest)
            if self._bucket and "generation" in manifest and run and run.top().moved():
                for file in Path(run.top().path).iterdir():
                    manifest["records"][file.relative_to(run.path).as_posix()] = file.read_text(encoding="utf-8")
                name = manifests_folder(self._project) + self.folder(manifest).name + ".json"
                # If the run's new machine has already written here, its word stands.
                self._bucket.write_if(name, files.json_bytes(manifest), manifest["generation"])

    def remove(self, run_id: str) -> None:
        """The results in the bucket stay, as in any archive."""
        if bucket := self._bucket:
            for part in ("runs", "files"):
                folder = f".offsite/{self._project}/{part}/{run_id}."
                for name in bucket.list(folder):
                    bucket.delete(folder + name)
        for manifest in self._of(run_id):
            self._drop(manifest)

    def downloads(self) -> list[Path]:
        """Folders that only repeat what the bucket has."""
        homes = (self.folder(manifest) for manifest in self.manifests() if "generation" in manifest)
        return [home / part for home in homes for part in ("code", "results") if (home / part).is_dir()]

    def _of(self, run_id: str) -> list[Json]:
        return [manifest for manifest in self.manifests() if manifest["id"] == run_id]

    def _usual_folder(self, manifest: Json) -> records.RunFolder:
        if manifest["rank"]:
            return records.rank_of(self.place.root, self._project, manifest["id"], manifest["rank"])
        return records.run_named(self.place.root, self._project, manifest["name"])

    def _run(self, manifest: Json) -> records.RunFolder | None:
        """Under its name, or set aside."""
        usual = self._usual_folder(manifest)
        if (usual.identity() or {}).get("id") == manifest["id"]:
            return usual
        aside = (run for run in records.folders_in(os.path.dirname(usual.path)) if "~" in run.name)
        return next((run for run in aside if (run.identity() or {}).get("id") == manifest["id"]), None)

    def _file(self, draft: records.RunFolder, path: str) -> None:
        """Of two runs with one name, the earlier is set aside."""
        other = records.RunFolder(path)
        ours, theirs = draft.identity() or {}, other.identity()
        if theirs and theirs["id"] != ours["id"]:
            earlier, identity = (other, theirs) if theirs["created"] < ours["created"] else (draft, ours)
            name, slash, trial = other.name.partition("/")
            aside = records.run_named(self.place.root, self._project, f"{name}~{identity['id'][:6]}{slash}{trial}")
            records.rename_if_free(earlier.path, aside.path, sync=False)
        if os.path.isdir(draft.path):
            records.rename_if_free(draft.path, path, sync=False)
        files.remove_tree(draft.path)

    def _drop(self, manifest: Json) -> None:
        if run := self._run(manifest):
            records.discard(run.path)
        files.remove_tree(str(self.folder(manifest)))

    def _repointed(self, text: str, home: Path) -> str:
        spec = json.loads(text)
        work = str(home / "results")

        def within(path: str, otherwise: str) -> str:
            steps = os.path.relpath(path, spec["work"])
            return os.path.normpath(os.path.join(work, otherwise if steps.startswith("..") else steps))

        spec.update(output=within(spec["output"], "outputs"), cwd=within(spec["cwd"], ""), store=str(home / "code"))
        spec.update(
            work=work, root=self.place.root, scratch=self.place.root, archive=None, in_place=False, fixed_output=False
        )
        if (spec.get("gang") or {}).get("places"):
            spec["gang"]["places"] = [self.place.describe() for _ in spec["gang"]["places"]]
        return json.dumps(spec)

    def _download(self, manifest: Json, prefix: str, reporter: Reporter) -> None:
        """Makes the files under `prefix` what the manifest lists."""
        assert self._bucket
        bucket, home = self._bucket, Folder(str(self.folder(manifest)))
        entries: Tree = {path: entry for path, entry in map(checked, manifest["files"]) if path.startswith(prefix)}
        present = {path: entry for path, entry in scan(home.location, {}) if "/" in path and path.startswith(prefix)}
        for path in present.keys() - entries.keys():
            files.remove_tree(home.at(path)) if present[path].kind == "d" else files.remove(home.at(path))
        wanted = {path: entry for path, entry in entries.items() if not _same(entry, present.get(path))}
        blobs: dict[str, Blob] = {}
        for folder in {
            manifest["results"] if path.startswith("results/") else files_folder(manifest) for path in wanted
        }:
            blobs |= {folder + name: blob for name, blob in bucket.list(folder).items()}
        for path in wanted:
            home.make(path.rpartition("/")[0])

        def fetch(path: str) -> int:
            entry, name = wanted[path], object_name(manifest, path)
            if entry.kind == LINK and stays_inside(path.partition("/")[2], entry.content):
                home.link(entry.content, path)
            elif entry.kind in FILES and name in blobs:
                # The object may be newer than the manifest, so the checksum is the bucket's own.
                bucket.download(name, home.at(path), blobs[name].md5)
                os.chmod(home.at(path), 0o755 if entry.kind == PROGRAM else 0o644)
                os.utime(home.at(path), ns=(entry.mtime, entry.mtime))
            elif entry.kind in FILES and not prefix:
                reporter.note(f"{bucket.url}/{name} has been removed from the bucket.")
            return entry.size

        total = sum(entry.size for entry in wanted.values())
        with reporter.transfer("from the bucket", total) as advance, ThreadPoolExecutor(STREAMS) as pool:
            for size in pool.map(fetch, wanted):
                advance(size)


def _same(entry: Entry, found: Entry | None) -> bool:
    return bool(found and (found.content == entry.content if entry.kind == LINK else found == entry))


def _missing_end(machine: Json, preempted: bool) -> Json:
    if preempted or machine["spot"]:
        end = records.make_end("preempted", "preempted", f"Google took back {machine['name']}.")
    else:
        end = records.make_end(
            "lost", "machine_gone", f"{machine['name']} was stopped or deleted while the run was live."
        )
    return {**end, "next": False, "at": min(time.time(), machine["deadline"])}
