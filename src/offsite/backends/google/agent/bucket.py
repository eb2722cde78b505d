"""A folder in a Cloud Storage bucket. Every transfer is checked against Google's MD5, where it keeps one."""

import base64
import hashlib
import os
import re
import urllib.parse
from typing import Any, Callable, Dict, Iterable, Iterator, NamedTuple, Optional, Tuple, TypeVar

from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.wire import Json

from .rest import RESUME_INCOMPLETE, ApiError, Rest, read_json, with_query

CHUNK = 32 * 2**20  # a multiple of 256 KiB, as resumable uploads require
BLOCK = 2**20
STREAMS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


class Blob(NamedTuple):
    size: int
    md5: str  # empty for a composite object, and in the listing of an encrypted one
    generation: str


class Bucket:
    """`url` is gs://BUCKET[/FOLDER], and names are relative to it. `api` ends in /storage/v1/."""

    def __init__(self, rest: Rest, api: str, url: str) -> None:
        self.url = url.rstrip("/")
        self._rest = rest
        bucket, _, folder = self.url[len("gs://") :].partition("/")
        self._prefix = folder + "/" if folder else ""
        self._objects = f"{api}b/{bucket}/o"
        self._uploads = self._objects.replace("/storage/v1/", "/upload/storage/v1/", 1)

    def settings(self) -> Json:
        """Those of the whole bucket."""
        return self._rest.call("GET", self._objects[: -len("/o")])

    def list(self, folder: str) -> Dict[str, Blob]:
        """All that starts with `folder`, by the rest of its name."""
        prefix = self._prefix + folder
        items = (item for page in self._rest.pages(self._objects, prefix=prefix) for item in page.get("items", []))
        return {item["name"][len(prefix) :]: _blob(item) for item in items}

    def write(self, name: str, data: bytes, **conditions: str) -> Blob:
        url = with_query(self._uploads, uploadType="media", name=self._prefix + name, **conditions)
        stored = self._rest.send("POST", url, data, {"Content-Type": "application/octet-stream"}, read_json)
        return self._checked(name, stored, hashlib.md5(data))

    def write_if(self, name: str, data: bytes, generation: str) -> None:
        """Writes only over that version of the object. Generation "0" stands for no object."""
        try:
            self.write(name, data, ifGenerationMatch=generation)
        except ApiError as error:
            if error.status != 412:
                raise

    def upload(self, name: str, path: str, only_grows: bool = False) -> Optional[Blob]:
        """None if the file changed while it was read; the bucket then keeps what it had."""
        with open(path, "rb") as source:
            before = os.fstat(source.fileno())

            def read(offset: int) -> Optional[bytes]:
                source.seek(offset)
                data, now = source.read(min(CHUNK, before.st_size - offset)), os.fstat(source.fileno())
                same = (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
                return data if same or (only_grows and now.st_size >= before.st_size) else None

            if before.st_size > CHUNK:
                return self._upload_in_chunks(name, before.st_size, read)
            data = read(0)
            return None if data is None else self.write(name, data)

    def read(self, name: str) -> Optional[bytes]:
        try:
            url = with_query(self._object(name), alt="media")
            return bytes(self._rest.send("GET", url, None, {}, lambda response: response.read()))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def download(self, name: str, path: str, blob: Blob) -> None:
        """`path` appears only once its content is known to be right."""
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
            md5 = blob.md5 or (sent and sent.group(1))
            if md5:
                return md5, _text(digest)
            return f"{blob.size} bytes", f"{os.path.getsize(partial)} bytes"

        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            expected, found = self._rest.send("GET", with_query(self._object(name), alt="media"), None, {}, save)
            if found != expected:
                raise self._damaged(name, expected, found)
            os.replace(partial, path)
        finally:
            if os.path.exists(partial):
                os.unlink(partial)

    def delete(self, name: str) -> None:
        try:
            self._rest.call("DELETE", self._object(name))
        except ApiError as error:
            if error.status != 404:
                raise

    def delete_all(self, prefix: str) -> None:
        for name in self.list(prefix):
            self.delete(prefix + name)

    def _upload_in_chunks(self, name: str, size: int, read: Callable[[int], Optional[bytes]]) -> Optional[Blob]:
        url = with_query(self._uploads, uploadType="resumable", name=self._prefix + name)
        headers = {"Content-Type": "application/json", "X-Upload-Content-Length": str(size)}
        session = self._rest.send("POST", url, b"{}", headers, lambda reply: reply.headers["Location"])
        digest, offset = hashlib.md5(), 0
        while True:
            data = read(offset)
            if data is None:
                return None
            span = f"bytes {offset}-{offset + len(data) - 1}/{size}"
            kept, stored = self._rest.send("PUT", session, data, {"Content-Range": span}, _progress)
            if stored:
                digest.update(data)
                return self._checked(name, stored, digest)
            if kept <= offset:
                raise self._damaged(name, f"progress past byte {offset}", "none")
            digest.update(data[: kept - offset])  # Google may keep only part of a chunk
            offset = kept

    def _object(self, name: str) -> str:
        return self._objects + "/" + urllib.parse.quote(self._prefix + name, safe="")

    def _checked(self, name: str, stored: Json, digest: Any) -> Blob:
        if stored.get("md5Hash") != _text(digest):
            raise self._damaged(name, _text(digest), str(stored.get("md5Hash")))
        return _blob(stored)

    def _damaged(self, name: str, expected: str, found: str) -> OffsiteError:
        fact = f"{self.url}/{name} was damaged or changed on the way."
        return OffsiteError(fact, f"expected {expected}, found {found}", "Try again.", "checksum")


def in_streams(transfer: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, a few at a time: each request spends most of its time waiting."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(STREAMS) as pool:
        yield from pool.map(transfer, items)


def _on_disk(action: Any, *args: Any) -> Any:
    """A full disk is an OSError too, and must not be retried as the network's fault."""
    try:
        return action(*args)
    except OSError as error:
        raise as_error(error) from None


def _progress(response: Any) -> Tuple[int, Optional[Json]]:
    if response.getcode() == RESUME_INCOMPLETE:
        return int(response.headers.get("Range", "bytes=0").partition("-")[2] or -1) + 1, None
    return 0, read_json(response)


def _blob(item: Json) -> Blob:
    return Blob(int(item["size"]), item.get("md5Hash", ""), item.get("generation", ""))


def _text(digest: Any) -> str:
    return base64.b64encode(digest.digest()).decode()
