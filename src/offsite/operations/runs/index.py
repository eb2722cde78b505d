"""Where this client has launched a project's runs, and how it last saw them. Only a cache: hosts hold the truth."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Sequence
from typing import TypedDict, cast

from offsite.channel.endpoint import Endpoint, StoredEndpoint
from offsite.config.folders import user_folder
from offsite.shared import files
from offsite.shared.schema import RunStatus, Table

FORMAT = 1
ENDED_RUNS_KEPT = 200
LAUNCH_SECONDS = 24 * 3600


class _IndexFile(TypedDict, total=False):
    format: int
    place: StoredEndpoint
    target: Table
    bucket: tuple[str, str | None]
    runs: list[RunStatus]
    ids: list[str]


class Index:
    def __init__(self, project: str, lock: threading.Semaphore | None = None) -> None:
        """Threads that change it must share the `lock`."""
        self._changing = lock or threading.Semaphore()
        self._folder = os.path.join(user_folder("state"), "index", project)

    def endpoints(self) -> list[Endpoint]:
        endpoints = []
        for record in self._records(".place.json"):
            with contextlib.suppress(KeyError, TypeError, ImportError):
                endpoints.append(Endpoint.from_json(record["place"]))
        return endpoints

    def machine_targets(self) -> list[Table]:
        """The keys of targets whose machines come and go, as of their last launch."""
        return [record["target"] for record in self._records(".target.json") if "target" in record]

    def buckets(self) -> list[tuple[str, str | None]]:
        """The `archive` and `s3_endpoint` of earlier launches, since those keys can change."""
        return [(each["bucket"][0], each["bucket"][1]) for each in self._records(".bucket.json") if "bucket" in each]

    def remember_bucket(self, bucket: tuple[str, str | None]) -> None:
        self._write(self._path(bucket[0], ".bucket.json"), {"bucket": bucket})

    def forget_bucket(self, bucket: tuple[str, str | None]) -> None:
        files.remove(self._path(bucket[0], ".bucket.json"))

    def remember_endpoint(self, endpoint: Endpoint) -> None:
        """Before a launch, so that its run is found even if this client is killed."""
        self._write(self._path(endpoint.key, ".place.json"), {"place": endpoint.to_json()})

    def replace_endpoint(self, old: Endpoint, new: Endpoint) -> None:
        """The same folder is now behind another login."""
        self.remember_endpoint(new)
        for suffix in (".place.json", ".runs.json"):
            files.remove(self._path(old.key, suffix))

    def remember_target(self, identity: tuple[str, object], target: Table) -> None:
        self._write(self._path(identity, ".target.json"), {"target": target})

    def statuses(self, endpoint: Endpoint) -> list[RunStatus]:
        return self._read(self._path(endpoint.key, ".runs.json")).get("runs", [])

    def all_statuses(self) -> list[RunStatus]:
        return [status for record in self._records(".runs.json") for status in record.get("runs", [])]

    def note(
        self, endpoint: Endpoint, statuses: Sequence[RunStatus], gone: Sequence[str] = (), whole: bool = False
    ) -> None:
        """`whole` means that every live run of the endpoint is among `statuses`."""
        with self._changing:
            before = self.statuses(endpoint)
            known = {each["id"]: each for each in before if each["id"] not in gone and (each["ended"] or not whole)}
            known.update((status["id"], status) for status in statuses)
            if whole and not statuses:
                known = {}
                self._expire(endpoint)
            newest = sorted(known.values(), key=lambda status: status["created_at"] or 0, reverse=True)
            kept = [status for rank, status in enumerate(newest) if rank < ENDED_RUNS_KEPT or not status["ended"]]
            if kept != before:
                self._write(self._path(endpoint.key, ".runs.json"), {"runs": kept})
            if removed := {each["id"]: each for each in before if each["id"] in gone}:
                self._drop_copies(removed)

    def _drop_copies(self, removed: dict[str, RunStatus]) -> None:
        """Every host that shares their disk has reported these runs, and would be quoted when it is silent."""

        def is_copy(status: RunStatus) -> bool:
            own = removed.get(status["id"])
            return bool(own and (own.get("_place") == status.get("_place") or len(status.get("_pool") or []) > 1))

        for name in files.list_folder(self._folder):
            path = os.path.join(self._folder, name)
            before = self._read(path).get("runs", []) if name.endswith(".runs.json") else []
            if any(map(is_copy, before)):
                self._write(path, {"runs": [status for status in before if not is_copy(status)]})

    def forget(self, endpoint: Endpoint, ids: Sequence[str]) -> None:
        """Also the endpoint, if these were its last runs."""
        self.note(endpoint, [], gone=ids)
        self._write(os.path.join(self._folder, "forgotten.json"), {"ids": [*self.forgotten(), *ids]})
        if not self.statuses(endpoint):
            files.remove(self._path(endpoint.key, ".place.json"))

    def forgotten(self) -> list[str]:
        """The ids of the runs that were given up while their hosts did not answer."""
        return self._read(os.path.join(self._folder, "forgotten.json")).get("ids", [])

    def _expire(self, endpoint: Endpoint) -> None:
        """An endpoint with no runs is not asked again, unless a launch may be under way there."""
        path = self._path(endpoint.key, ".place.json")
        with contextlib.suppress(OSError):
            if time.time() - os.stat(path).st_mtime > LAUNCH_SECONDS:
                os.unlink(path)

    def _path(self, key: object, suffix: str) -> str:
        return os.path.join(self._folder, hashlib.sha256(repr(key).encode()).hexdigest()[:16] + suffix)

    def _records(self, suffix: str) -> list[_IndexFile]:
        names = sorted(name for name in files.list_folder(self._folder) if name.endswith(suffix))
        return [self._read(os.path.join(self._folder, name)) for name in names]

    def _read(self, path: str) -> _IndexFile:
        record = cast(_IndexFile, files.read_cache(path) or {})
        return record if record.get("format") == FORMAT else {}

    def _write(self, path: str, record: _IndexFile) -> None:
        with contextlib.suppress(OSError):
            if (files.read_cache(path) or {}).get("format", FORMAT) == FORMAT:
                files.make_private_folder(self._folder)
                files.replace_json(path, {"format": FORMAT, **record}, sync=False)
