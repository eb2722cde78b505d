"""A folder in a Cloud Storage bucket. Every transfer is checked against Google's MD5, where it keeps one."""

import base64
import hashlib
import os
import re
import urllib.parse
from typing import Any, Callable, Dict, List, Optional, Tuple

from offsite.shared import files
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.schema import Table
from offsite.shared.stores.base import Blob, ObjectRefused, Store

from .rest import RESUME_INCOMPLETE, ApiError, Rest, ignoring, read_json, with_query

CHUNK = 32 * 2**20  # a multiple of 256 KiB, as resumable uploads require
BLOCK = 2**20


class Bucket(Store):
    """`url` is gs://BUCKET[/FOLDER]. `api` ends in /storage/v1/."""

    def __init__(self, rest: Rest, api: str, url: str) -> None:
        self.url = url.rstrip("/")
        self._rest = rest
        bucket, _, folder = self.url[len("gs://") :].partition("/")
        self._prefix = folder + "/" if folder else ""
        self._objects = f"{api}b/{bucket}/o"
        self._uploads = self._objects.replace("/storage/v1/", "/upload/storage/v1/", 1)

    def list(self, prefix: str) -> Dict[str, Blob]:
        prefix = self._prefix + prefix
        items = (item for page in self._rest.pages(self._objects, prefix=prefix) for item in page.get("items", []))
        # There is no MD5 for a composite object, nor in the listing of an encrypted one.
        return {
            item["name"][len(prefix) :]: Blob(int(item["size"]), item.get("md5Hash", ""), item.get("generation", ""))
            for item in items
        }

    def write(self, name: str, data: bytes, **conditions: str) -> None:
        url = with_query(self._uploads, uploadType="media", name=self._prefix + name, **conditions)
        stored = self._rest.send("POST", url, data, {"Content-Type": "application/octet-stream"}, read_json)
        self._check(name, _text(hashlib.md5(data)), stored.get("md5Hash"))

    def write_if(self, name: str, data: bytes, version: Optional[str]) -> None:
        with ignoring(412):
            self.write(name, data, ifGenerationMatch="0" if version is None else version)

    def upload(self, name: str, path: str, only_grows: bool = False) -> bool:
        with open(path, "rb") as source:
            before = os.fstat(source.fileno())

            def read(offset: int) -> Optional[bytes]:
                source.seek(offset)
                data, now = source.read(min(CHUNK, before.st_size - offset)), os.fstat(source.fileno())
                same = (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
                return data if same or (only_grows and now.st_size >= before.st_size) else None

            try:
                if before.st_size > CHUNK:
                    return self._upload_in_chunks(name, before.st_size, read)
                data = read(0)
                if data is not None:
                    self.write(name, data)
                return data is not None
            except ApiError as error:
                if error.status == 400:
                    raise ObjectRefused(error.message) from None
                raise

    def read(self, name: str) -> Optional[bytes]:
        url = self._object(name) + "?alt=media"
        with ignoring(404):
            return self._rest.send("GET", url, None, {}, lambda response: bytes(response.read()))
        return None

    def download(self, name: str, path: str, blob: Blob) -> None:
        partial = f"{path}.{os.getpid()}.part"

        def save(response: Any) -> Tuple[str, str]:
            """What was expected, and what came."""
            digest = hashlib.md5()
            with _on_disk(open, partial, "wb") as sink:
                for block in iter(lambda: response.read(BLOCK), b""):
                    digest.update(block)
                    _on_disk(sink.write, block)
            if response.length:
                raise ConnectionError("the download broke off")
            sent = re.search(r"md5=([^,\s]+)", ",".join(response.headers.get_all("X-Goog-Hash", [])))
            md5 = blob.checksum or (sent and sent.group(1))
            if md5:
                return md5, _text(digest)
            return f"{blob.size} bytes", f"{os.path.getsize(partial)} bytes"

        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            self._check(name, *self._rest.send("GET", self._object(name) + "?alt=media", None, {}, save))
            os.replace(partial, path)
        finally:
            files.remove(partial)

    def delete(self, name: str) -> None:
        with ignoring(404):
            self._rest.call("DELETE", self._object(name))

    def retention_warnings(self) -> List[OffsiteError]:
        """What the whole bucket keeps, and bills, of the files that a run has replaced."""
        try:
            settings = self._rest.call("GET", self._objects[: -len("/o")])
        except ApiError:
            return []  # the role for objects does not include reading these
        root, kept = "/".join(self.url.split("/")[:3]), {}
        seconds = int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0))
        if seconds:
            kept["--clear-soft-delete"] = f"for {seconds / (24 * 3600):g} days"
        if settings.get("versioning", {}).get("enabled"):
            kept["--no-versioning"] = "as an old version"
        fact = "{} keeps every checkpoint that a run replaces {}, and bills for it."
        hint = "Give offsite a bucket of its own, and run `gcloud storage buckets update gs://BUCKET {}` on it."
        return [OffsiteError(fact.format(root, how), hint=hint.format(flag)) for flag, how in kept.items()]

    def _upload_in_chunks(self, name: str, size: int, read: Callable[[int], Optional[bytes]]) -> bool:
        url = with_query(self._uploads, uploadType="resumable", name=self._prefix + name)
        headers = {"Content-Type": "application/json", "X-Upload-Content-Length": str(size)}
        session = self._rest.send("POST", url, b"{}", headers, lambda reply: reply.headers["Location"])
        digest, offset = hashlib.md5(), 0
        while True:
            data = read(offset)
            if data is None:
                return False
            span = f"bytes {offset}-{offset + len(data) - 1}/{size}"
            kept, stored = self._rest.send("PUT", session, data, {"Content-Range": span}, _progress)
            if stored:
                digest.update(data)
                self._check(name, _text(digest), stored.get("md5Hash"))
                return True
            if kept <= offset:
                self._check(name, f"progress past byte {offset}", "none")
            digest.update(data[: kept - offset])  # Google may keep only part of a chunk
            offset = kept

    def _object(self, name: str) -> str:
        return self._objects + "/" + urllib.parse.quote(self._prefix + name, safe="")

    def _check(self, name: str, expected: str, found: Optional[str]) -> None:
        if found != expected:
            fact = f"{self.url}/{name} was damaged or changed on the way."
            raise OffsiteError(fact, f"expected {expected}, found {found}", "Try again.", "checksum")


def _on_disk(action: Any, *args: Any) -> Any:
    """A full disk is an OSError too, and must not be retried as the network's fault."""
    try:
        return action(*args)
    except OSError as error:
        raise as_error(error) from None


def _progress(response: Any) -> Tuple[int, Optional[Table]]:
    if response.getcode() == RESUME_INCOMPLETE:
        return int(response.headers.get("Range", "bytes=0").partition("-")[2] or -1) + 1, None
    return 0, read_json(response)


def _text(digest: Any) -> str:
    return base64.b64encode(digest.digest()).decode()
