"""The mirror of a Google target. Its runs come from a bucket, from a stopped machine's notices, or from a machine."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from offsite.backends.mirror import RunMirror, prune
from offsite.backends.provider import NewRecords
from offsite.channel.connection import Channel
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import RemoteSource, transfer
from offsite.shared import files
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.schema import End, RunRef
from offsite.shared.stores import backups
from offsite.shared.stores.backups import RECORDS, MachineRecord, Manifest, stored_manifest
from offsite.shared.stores.base import Store, in_threads
from offsite.shared.tree.receiver import Receiver, require_all

from .requests import cloud

MOST_TRIES = 30


class MachineMirror(RunMirror):
    """A manifest with a `generation` is the bucket's. Any other came straight from the machine."""

    @property
    def _archives(self) -> Path:
        return Path(self.endpoint.root, "archives.json")

    def archives(self) -> list[str]:
        """Each bucket that a launch from here has used, since `archive` can change."""
        return list((files.read_cache(str(self._archives)) or {}).get("urls", []))

    def remember(self, archive: str | None) -> None:
        files.make_private_folder(self.endpoint.root)
        if archive and archive not in self.archives():
            files.replace_json(str(self._archives), {"urls": [*self.archives(), archive]})

    def is_newer(self, manifest: Manifest) -> bool:
        known = files.read_cache(str(self.folder(manifest) / "manifest.json"))
        if not known or _progress(manifest) != _progress(known):
            return not known or _progress(manifest) > _progress(known)
        return ("generation" in manifest) == ("generation" in known) and manifest != known

    def refresh(
        self, archive: str, running: set[str], preempted: set[str], is_off: Callable[[MachineRecord], bool]
    ) -> None:
        """Takes in the records and logs of a bucket's runs, but for those whose machine answers for itself.

        A run with no recorded end is taken in only once `is_off` has shown that of its machine.
        """
        bucket, folder = self._open_store(archive), backups.manifests_folder(self._project)
        known = {self.folder(m).name + ".json": m for m in self.manifests() if m.get("bucket") == archive}
        blobs = bucket.list(folder)
        files.make_private_folder(self.endpoint.root)

        def take(name: str) -> Manifest | None:
            generation = blobs[name].version
            text = None if name in known and known[name].get("generation") == generation else bucket.read(folder + name)
            try:
                manifest: Manifest = json.loads(text or b"")
                manifest = {**manifest, "generation": generation, "bucket": archive}
                machine = manifest["machine"]
                if machine["id"] in running or machine["target"] != self.endpoint.target or not self.is_newer(manifest):
                    return None
                if not manifest["ended"]:
                    if not is_off(machine):
                        return None
                    if last := stored_manifest(bucket, manifest):  # it may have saved its end on the way down
                        manifest |= last
                    if manifest["machine"]["id"] != machine["id"]:
                        return None
            except (ValueError, TypeError, KeyError):
                return None  # unchanged, removed meanwhile, or not offsite's
            self.download(manifest, RECORDS, Reporter())
            return manifest

        for manifest in filter(None, in_threads(take, blobs)):
            self.take_in(manifest, manifest["machine"]["id"] in preempted)
        for name in known.keys() - blobs.keys():
            self.drop(known[name])  # removed from another laptop

    def copy(self, channel: Channel, ref: RunRef, machine: MachineRecord, reporter: Reporter) -> None:
        """All of an ended run, checksummed, straight from its machine."""
        source = RemoteSource(channel, cloud.list_backup(run=ref, machine=machine))
        manifest: Manifest = source.facts["manifest"]
        manifest |= {"machine": machine, "complete": True}
        home = str(self.folder(manifest))
        files.make_private_folder(self.endpoint.root)
        prune(home, source.entries, "")
        require_all(transfer(source, Receiver(home), reporter, ref["name"]).problems, "the results")
        self.take_in(manifest)

    def take_in(self, manifest: Manifest, preempted: bool = False) -> None:
        """An attempt that its records leave open went with its machine."""
        self.adopt(manifest, _missing_end(manifest["machine"], preempted))

    def _fetch(self, manifest: Manifest, reporter: Reporter) -> None:
        if "generation" not in manifest:
            if manifest["complete"]:
                return
            machine, archive = manifest["machine"], manifest["machine"]["archive"]
            if not archive or not (stored := stored_manifest(self._open_store(archive), manifest)):
                why = "before its first upload" if archive else "which had no bucket"
                fact = f"The files of {manifest['name']} went with {machine['name']}, {why}."
                raise OffsiteError(fact, "", "Launch it anew with --fresh.", "machine_gone")
            manifest = {**stored, "bucket": archive}
        super()._fetch(manifest, reporter)

    def publish_move(self, run_id: str) -> None:
        """Tells the bucket, and so other laptops, that a run has moved on from here."""
        for manifest in self.ranks(run_id):
            run = self._run(manifest)
            if "generation" in manifest and run and run.top().moved():
                for file in Path(run.top().path).iterdir():
                    manifest["records"][file.relative_to(run.path).as_posix()] = file.read_text(encoding="utf-8")
                name = backups.manifests_folder(self._project) + self.folder(manifest).name + ".json"
                # If the run's new machine has already written here, its word stands.
                self._open_store(manifest["bucket"]).write_if(name, files.json_bytes(manifest), manifest["generation"])

    def publish_records(self, added: NewRecords) -> bool:
        """Puts files that were added here into their runs' manifests. False if one of the runs is in no bucket."""
        manifests = [manifest for manifest in map(self.manifest, added) if manifest]

        def publish(manifest: Manifest) -> None:
            records = added[manifest["id"]]
            if "generation" not in manifest:
                manifest["records"].update(records)
                files.replace_json(str(self.folder(manifest) / "manifest.json"), manifest)
                return
            try:
                _add_to_stored(self._open_store(manifest["bucket"]), backups.manifest_name(manifest), records)
            except OffsiteError:
                self.take_in(manifest)  # or this laptop alone would show them
                raise

        list(in_threads(publish, manifests))
        return all("generation" in manifest for manifest in manifests)

    def remove(self, run_id: str, archive: str | None) -> None:
        for url in filter(None, {archive, *(manifest.get("bucket") for manifest in self.ranks(run_id))}):
            backups.delete_backup(self._open_store(url), self._project, run_id)
        for manifest in self.ranks(run_id):
            self.drop(manifest)


def _add_to_stored(bucket: Store, name: str, records: dict[str, str]) -> None:
    """Other laptops may be doing the same, so it writes only over the version that it has read."""
    for _ in range(MOST_TRIES):
        blob, text = bucket.list(name).get(""), bucket.read(name)
        if not blob or not text:
            break
        stored: Manifest = json.loads(text)
        if records.items() <= stored["records"].items():
            return
        stored["records"].update(records)
        bucket.write_if(name, files.json_bytes(stored), blob.version)
    fact = "The change could not be saved, because the run's record has gone or keeps changing."
    raise OffsiteError(fact, f"{bucket.url}/{name}", "Try again.", "not_saved")


def _progress(manifest: Manifest) -> tuple[int, bool, bool]:
    return manifest["attempt"], manifest["ended"], manifest["complete"]


def _missing_end(machine: MachineRecord, preempted: bool) -> End:
    if preempted or machine["spot"]:
        end = make_end("preempted", f"Google took back {machine['name']}.")
    else:
        end = make_end("machine_gone", f"{machine['name']} was stopped or deleted while the run was live.")
    return {**end, "next": False, "at": min(time.time(), machine["deadline"])}
