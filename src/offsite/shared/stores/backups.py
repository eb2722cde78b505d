"""What of a run outlives its machine: a manifest that holds the small records, and the files that it lists.

A file's path says what it is: `records/` (logs), `code/` (the snapshot) or `results/`. In a store:
  RUN/...                             results; a further rank's are under nodes/N/
  .offsite/PROJECT/runs/ID.RANK.json  the manifest, written last
  .offsite/PROJECT/files/ID.RANK/     logs and code
  .offsite/machines/ID/               N says that a pod's worker N has saved; N.alive is rewritten while it has not
  .offsite/PROJECT/marks/             what clients and keepers tell each other about launches: see marks.py
"""

import json
import os
from typing import Dict, List, Optional, Tuple, Union
from urllib.parse import quote

from offsite.shared.compat import NotRequired, TypedDict
from offsite.shared.schema import Spec
from offsite.shared.tree.entries import PROGRAM, Entry

from .base import Blob, Store

RECORDS, CODE, RESULTS = "records/", "code/", "results/"


class MachineRecord(TypedDict):
    """What a backup remembers of the machine that it came from."""

    id: str
    name: str
    target: str
    project: str  # the cloud's
    zone: str
    shape: str
    spot: bool
    lifetime: float
    started: float
    deadline: float
    hourly: Optional[float]
    disk_monthly: float
    keep: bool
    archive: Optional[str]


class Manifest(TypedDict):
    format: int
    id: str
    name: str
    project: str
    rank: int
    machine: NotRequired[MachineRecord]  # only in a cloud's own bucket
    user: NotRequired[str]  # who launched it, by the name on their own machine
    attempt: int
    ended: bool
    complete: bool  # it has ended, and no file is lacking
    records: Dict[str, str]  # each one's text, by its path in the run's folder
    # Once it is in a store.
    results: NotRequired[str]  # their folder
    saved_at: NotRequired[float]
    files: NotRequired[List[Tuple[str, str, int, int, str]]]  # a path, and its tree's Entry
    links: NotRequired[Dict[str, str]]  # those that lead out of the results, and to what
    # Once a client has read it from there: the store's URL, and the object's version.
    bucket: NotRequired[str]
    generation: NotRequired[str]
    marks: NotRequired[List[str]]


def reports_folder(machine_id: str) -> str:
    return f".offsite/machines/{machine_id}/"


def manifests_folder(project: str) -> str:
    return f".offsite/{project}/runs/"


def manifest_name(manifest: Union[Manifest, Spec]) -> str:
    return manifests_folder(manifest["project"]) + f"{manifest['id']}.{manifest['rank']}.json"


def restore_file(store: Store, name: str, blob: Blob, location: str, entry: Entry) -> None:
    """The object may be newer than the manifest's `entry`, so the checksum is the store's own."""
    store.download(name, location, blob)
    os.chmod(location, 0o755 if entry.kind == PROGRAM else 0o644)
    os.utime(location, ns=(entry.mtime, entry.mtime))


def stored_manifest(store: Store, manifest: Union[Manifest, Spec]) -> Optional[Manifest]:
    """The store's for the same run and rank."""
    stored: Optional[Manifest] = json.loads(store.read(manifest_name(manifest)) or "null")
    return stored


def object_folder(manifest: Manifest, path: str) -> str:
    if path.startswith(RESULTS):
        return manifest["results"]
    return f".offsite/{manifest['project']}/files/{manifest['id']}.{manifest['rank']}/"


def object_name(manifest: Manifest, path: str) -> str:
    name = object_folder(manifest, path) + (path[len(RESULTS) :] if path.startswith(RESULTS) else path)
    # Object names are UTF-8 on one line; file names need not be.
    return "".join(quote(c, errors="surrogateescape") if c in "\r\n" or "\ud800" <= c <= "\udfff" else c for c in name)


def delete_backup(store: Store, project: str, run_id: str) -> None:
    """Of every rank. The results stay, as in any archive."""
    for part in ("runs", "files"):
        store.delete_all(f".offsite/{project}/{part}/{run_id}.")
