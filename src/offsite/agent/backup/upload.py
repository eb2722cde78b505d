"""Keeps copies of a machine's runs where they can be read when it is off.

In a bucket, under the target's `archive`:
  RUN/...                             results; a further rank's are under nodes/N/
  .offsite/PROJECT/runs/ID.RANK.json  the manifest, written last
  .offsite/PROJECT/files/ID.RANK/     logs and code
"""

import base64
import json
import os
import zlib
from typing import Dict, List, Optional, Tuple
from urllib.parse import quote

from offsite.agent.results.listing import OWNER
from offsite.backends.google.agent import deadline
from offsite.backends.google.agent.bucket import Bucket, in_streams
from offsite.backends.google.agent.rest import ApiError
from offsite.shared import agent_log, files
from offsite.shared.errors import OffsiteError
from offsite.shared.records import run_folder
from offsite.shared.tree.entries import FILES, Entry, Tree
from offsite.shared.tree.receiver import require_all
from offsite.shared.tree.source import LEADS_OUT, Source
from offsite.shared.wire import Json

from .rotation import cut_off, former_links, half_written, outstanding
from .run_backup import RESULTS, RunBackup, pack

NOTICE_BOARD = "offsite/runs"  # a guest attribute
NOTICE_BOARD_BYTES = 2**18
LOG_TAIL = 2**14
LOG_IS_CUT = "[offsite: the VM is stopped, so this is only the end of the log; `offsite pull` fetches the rest]\n"


def manifests_folder(project: str) -> str:
    return f".offsite/{project}/runs/"


def manifest_name(manifest: Json) -> str:
    return manifests_folder(manifest["project"]) + "{id}.{rank}.json".format(**manifest)


def stored_manifest(bucket: Bucket, manifest: Json) -> Json:
    """The bucket's for the same run and rank; empty if it has none."""
    return dict(json.loads((bucket.read(manifest_name(manifest)) or b"{}").decode()))


def files_folder(manifest: Json) -> str:
    return ".offsite/{project}/files/{id}.{rank}/".format(**manifest)


def object_name(manifest: Json, path: str) -> str:
    name = manifest["results"] + path[len(RESULTS) :] if path.startswith(RESULTS) else files_folder(manifest) + path
    # Object names are UTF-8 on one line; file names need not be.
    return "".join(quote(c, errors="surrogateescape") if c in "\r\n" or "\ud800" <= c <= "\udfff" else c for c in name)


class Uploader:
    """A result that the job deletes leaves the manifest once its successor is safe, and then the bucket."""

    def __init__(self, bucket: Bucket, machine: Json, can_stop: bool) -> None:
        self._bucket = bucket
        self._can_stop = can_stop
        self._machine = machine
        self._finished: List[Tuple[str, int, Optional[Json]]] = []
        self._watched: Dict[str, Dict[str, str]] = {}  # by manifest: each result of a live run, and where it was

    def save(self, runs: List[run_folder.RunFolder]) -> None:
        """Raises if anything of an ended run is not in the bucket."""
        problems: Dict[str, str] = {}
        for run in runs:
            top = run.top().number
            if (run.path, top, run.identity()) not in self._finished:
                parcel = pack(run, self._machine)
                lacking = self._save(run, parcel)
                problems.update(lacking)
                if parcel.manifest["ended"] and not lacking:
                    self._finished.append((run.path, top, run.identity()))
        require_all(problems, "the results")

    def _save(self, run: run_folder.RunFolder, parcel: RunBackup) -> Dict[str, str]:
        manifest, source = dict(parcel.manifest), parcel.source
        stored = stored_manifest(self._bucket, manifest)
        if stored.get("attempt", 0) > manifest["attempt"]:
            return {}  # the run has moved on, and its new machine has newer results
        manifest["results"] = stored.get("results") or self._results_folder(manifest)
        sent = {row[0]: Entry(*row[1:]) for row in stored.get("files", [])}
        held_back = set() if manifest["ended"] else half_written(run.latest(), source, sent)

        def send(path: str) -> Tuple[Optional[Entry], str]:
            """The version that the bucket holds, and why that is not the latest."""
            entry, is_result = source.entries[path], path.startswith(RESULTS)
            if entry.kind not in FILES or sent.get(path) == entry:
                return entry, ""
            if path in held_back:
                return sent.get(path), "it was being written"
            try:
                if not self._bucket.upload(object_name(manifest, path), source.locate(path), not is_result):
                    return sent.get(path), "it was being written"
            except OSError as error:
                return sent.get(path), str(error)
            except ApiError as error:
                if error.status != 400:  # such as a name that is too long, which must not hold up the other files
                    raise
                return sent.get(path), error.message
            return entry, ""

        outcomes = dict(zip(source.entries, in_streams(send, source.entries)))
        problems = dict(source.problems, **{path: why for path, (_, why) in outcomes.items() if why})
        listed = {path: entry for path, (entry, _) in outcomes.items() if entry}
        manifest["complete"] = manifest["ended"] and not problems
        manifest["links"] = {path: why for path, why in problems.items() if why.startswith(LEADS_OUT)}
        cut = cut_off(run.latest(), source)
        if cut or not manifest["complete"] or (run.latest().end() or {}).get("reason") in ("preempted", "machine_gone"):
            earlier = {path: entry for path, entry in sent.items() if path.startswith(RESULTS)}
            listed.update(outstanding(earlier, source.entries, {*problems, *cut}))
            listed.update(former_links(earlier, source.entries, {*problems, *cut}))
        manifest["files"] = [[path, *entry] for path, entry in listed.items()]
        if manifest != stored:
            self._bucket.write(manifest_name(manifest), files.json_bytes(manifest))
        self._delete_rotated(manifest, source, listed)
        if not self._can_stop:  # no further try would fetch what a link leads to, and the machine bills meanwhile
            problems = {path: why for path, why in problems.items() if path not in manifest["links"]}
        return problems if manifest["ended"] else {}

    def _delete_rotated(self, manifest: Json, source: Source, listed: Tree) -> None:
        """Only files that were seen here and went while the run was live. Any other may be the only copy."""
        watched = self._watched.setdefault(manifest_name(manifest), {})
        results = (path for path, entry in listed.items() if path.startswith(RESULTS) and entry.kind in FILES)
        watched.update({path: source.locate(path) for path in results if path in source.entries})

        def delete(path: str) -> None:
            with agent_log.logged("deleting a replaced result from the bucket"):
                try:
                    os.lstat(watched.pop(path))
                except FileNotFoundError:
                    self._bucket.delete(object_name(manifest, path))

        list(in_streams(delete, [path for path in watched if path not in listed]))
        if manifest["ended"]:
            watched.clear()

    def _results_folder(self, manifest: Json) -> str:
        """RUN/, unless another run of that name has it."""
        name, mark = str(manifest["name"]), files.json_bytes({"id": manifest["id"]})
        self._bucket.write_if(name + "/" + OWNER, mark, "0")
        folder = name + ("/" if self._bucket.read(name + "/" + OWNER) == mark else ".{}/".format(manifest["id"]))
        return folder + ("nodes/{}/".format(manifest["rank"]) if manifest["rank"] else "")


def post_notices(runs: List[run_folder.RunFolder], machine: Json) -> None:
    """Where no bucket has them, the records and the ends of the logs stay readable as a guest attribute of the VM."""
    parcels = [pack(run, machine, with_results=False) for run in runs]
    for tail in (LOG_TAIL, 0):
        text = base64.b64encode(zlib.compress(json.dumps([_with_logs(parcel, tail) for parcel in parcels]).encode()))
        if len(text) <= NOTICE_BOARD_BYTES:
            deadline.metadata("instance/guest-attributes/" + NOTICE_BOARD, text)
            return
    raise OffsiteError("The records are too large for a guest attribute.")


def read_notices(text: str) -> List[Json]:
    return list(json.loads(zlib.decompressobj().decompress(base64.b64decode(text), 2**26).decode()))


def _with_logs(parcel: RunBackup, tail: int) -> Json:
    texts = dict(parcel.manifest["records"])
    for path, entry in parcel.source.entries.items():
        with open(parcel.source.locate(path), "rb") as log:
            log.seek(max(0, entry.size - tail))
            texts[path.partition("/")[2]] = LOG_IS_CUT * (entry.size > tail) + log.read(tail).decode(errors="replace")
    return dict(parcel.manifest, records=texts, files=[], complete=False)
