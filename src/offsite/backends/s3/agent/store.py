"""A folder in an S3 bucket.

The store checks each request's MD5 and SHA-256. An ETag is no checksum where there are parts or encryption, so each
object also carries its own SHA-256, by which a download is checked.
"""

import contextlib
import hashlib
import os
import threading
from typing import IO, Any, Callable, Dict, Iterator, Optional, Set
from urllib.parse import unquote_plus
from xml.sax.saxutils import escape

from offsite.shared import files
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.stores.base import THREADS, Access, Blob, ObjectRefused, Store, in_threads
from offsite.shared.tree.entries import hash_chunks

from .rest import Refusal, Rest, ignoring

PART = 8 * 2**20
MOST_PARTS = 10000
BLOCK = 2**20
PART_PATIENCE = 6  # times `timeout`, so that a short outage does not cost the parts that have arrived
CHECKSUM = "x-amz-meta-sha256"
# Each holds the key of an upload in parts, for as long as it is unfinished. MinIO lists those only by their whole key.
UNFINISHED = ".offsite/unfinished/"
GONE = ("NoSuchKey", "404")


class _Changed(Exception):
    pass


class S3Store(Store):
    def __init__(self, access: Access, timeout: float, writer: str = "") -> None:
        self.url = access["url"]
        bucket, _, folder = self.url.partition("://")[2].partition("/")
        self._prefix = folder + "/" if folder else ""
        self._rest, self._writer, self._patience = Rest(access, bucket, timeout), writer, PART_PATIENCE * timeout
        self._buffers = threading.Semaphore(THREADS)

    def list(self, prefix: str) -> Dict[str, Blob]:
        prefix, found = self._prefix + prefix, {}
        query = {"list-type": "2", "prefix": prefix, "encoding-type": "url"}
        while True:
            page = self._rest.xml("GET", "", query, "ListBucketResult")
            for item in page.findall("Contents"):
                key = item.findtext("Key", "")
                key = unquote_plus(key) if page.findtext("EncodingType") == "url" else key
                found[key[len(prefix) :]] = Blob(int(item.findtext("Size", "0")), "", item.findtext("ETag", ""))
            if page.findtext("IsTruncated") != "true":
                return found
            query["continuation-token"] = page.findtext("NextContinuationToken", "")
            if not query["continuation-token"]:  # it would give the first page for ever
                raise OffsiteError(f"{self.url} cannot be listed to its end.", "The store lacks ListObjectsV2.")

    def read(self, name: str) -> Optional[bytes]:
        def take(response: Any) -> bytes:
            data: bytes = response.read()
            self._verify(name, response, hashlib.sha256(data))
            return data

        with ignoring(*GONE):
            return self._rest.send("GET", self._prefix + name, {}, take)
        return None

    def write(self, name: str, data: bytes, condition: Optional[Dict[str, str]] = None) -> None:
        headers = {CHECKSUM: hashlib.sha256(data).hexdigest(), **(condition or {})}
        self._rest.send("PUT", self._prefix + name, {}, _etag, data, headers)

    def write_if(self, name: str, data: bytes, version: Optional[str]) -> None:
        blob = self.list(name).get("")  # since some stores ignore a condition, and others refuse it
        if (blob.version if blob else None) != version:
            return
        try:
            with ignoring("PreconditionFailed", *GONE):
                self.write(name, data, {"if-match": version} if version else {"if-none-match": "*"})
        except Refusal as error:
            if error.status != 501:
                raise
            self.write(name, data)

    def upload(self, name: str, path: str, only_grows: bool = False) -> bool:
        with open(path, "rb") as source:
            before = os.fstat(source.fileno())

            def read(offset: int, length: int) -> bytes:
                data, now = (
                    os.pread(source.fileno(), min(length, before.st_size - offset), offset),
                    os.fstat(source.fileno()),
                )
                is_same = (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
                if not is_same and not (only_grows and now.st_size >= before.st_size):
                    raise _Changed
                return data

            try:
                if before.st_size > PART:
                    self._upload_in_parts(name, before.st_size, read, only_grows)
                else:
                    with self._buffers:
                        self.write(name, read(0, PART))
            except _Changed:
                return False
            except Refusal as error:
                if error.status in (400, 414) and error.code != "bucket_keys":
                    raise ObjectRefused(error.evidence) from None
                raise
        return True

    def download(self, name: str, path: str, blob: Blob) -> None:
        partial = os.path.join(os.path.dirname(path), f".{files.unique_word()}.part")

        def save(response: Any) -> None:
            digest = hashlib.sha256()
            with _on_disk():
                sink: IO[bytes] = open(partial, "wb", buffering=0)  # noqa: SIM115
            with sink:
                for block in iter(lambda: response.read(BLOCK), b""):
                    digest.update(block)
                    with _on_disk():
                        files.write_all(sink.fileno(), block)
            if response.length:
                raise ConnectionError("the download broke off")
            self._verify(name, response, digest)

        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            self._rest.send("GET", self._prefix + name, {}, save)
            os.replace(partial, path)
        finally:
            files.remove(partial)

    def delete(self, name: str) -> None:
        with ignoring(*GONE):
            self._rest.send("DELETE", self._prefix + name, {}, lambda _: None)

    def abort_unfinished(self, writer: str) -> None:
        for note in (UNFINISHED + writer + name for name in self.list(UNFINISHED + writer)):
            key = self._prefix + (self.read(note) or b"").decode()
            for upload in self._uploads_of(key):
                self._abort(key, upload)
            self.delete(note)

    def check(self) -> None:
        super().check()
        self._uploads_of(
            self._prefix + UNFINISHED + "any"
        )  # a right of its own, which only a mishap would show lacking

    def _uploads_of(self, key: str) -> Set[str]:
        query = {"uploads": "", "prefix": key, "encoding-type": "url"}
        return {
            upload.findtext("UploadId", "")
            for upload in self._rest.xml("GET", "", query, "ListMultipartUploadsResult").findall("Upload")
            if key in (upload.findtext("Key"), unquote_plus(upload.findtext("Key", "")))
        }

    def _upload_in_parts(self, name: str, size: int, read: Callable[[int, int], bytes], may_grow: bool) -> None:
        def checksum() -> str:
            return hash_chunks(read(offset, BLOCK) for offset in range(0, size, BLOCK)).hexdigest()

        key, headers = self._prefix + name, {CHECKSUM: checksum()}  # which has to be sent first
        note = UNFINISHED + self._writer + hashlib.sha256(name.encode()).hexdigest()[:32]
        if self.read(note) is not None:
            self.abort_unfinished(note[len(UNFINISHED) :])
        self.write(note, name.encode())
        begun = self._rest.xml("POST", key, {"uploads": ""}, "InitiateMultipartUploadResult", headers=headers)
        upload, length = {"uploadId": begun.findtext("UploadId", "")}, max(PART, -(-size // MOST_PARTS))
        has_failed = threading.Event()

        def send(number: int) -> str:
            with self._buffers:
                if has_failed.is_set():
                    return ""
                try:
                    query, data = {**upload, "partNumber": str(number)}, read((number - 1) * length, length)
                    etag = self._rest.send("PUT", key, query, _etag, data, patience=self._patience)
                except Exception:
                    has_failed.set()
                    raise
            return f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"

        try:
            parts = "".join(in_threads(send, range(1, -(-size // length) + 1)))
            if may_grow and checksum() != headers[CHECKSUM]:  # it was written anew, and its time does not tell
                raise _Changed
            body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
            self._rest.xml("POST", key, upload, "CompleteMultipartUploadResult", body=body, patience=self._patience)
        except Exception as error:
            with contextlib.suppress(OffsiteError):  # the note then stays, for a later try
                self._abort(key, upload["uploadId"])
                self.delete(note)
            if isinstance(error, Refusal) and error.reason == "NoSuchUpload":  # as after a completion's lost reply
                raise self._rest.away(error.evidence) from None
            raise
        self.delete(note)

    def _abort(self, key: str, upload: str) -> None:
        with ignoring("NoSuchUpload", *GONE):
            self._rest.send("DELETE", key, {"uploadId": upload}, lambda _: None)

    def _verify(self, name: str, response: Any, digest: Any) -> None:
        """An object that someone else has put there has no such checksum."""
        expected = response.headers.get(CHECKSUM)
        if expected and expected != digest.hexdigest():
            fact = f"{self.url}/{name} is damaged, or was damaged on the way."
            raise OffsiteError(fact, f"expected {expected}, found {digest.hexdigest()}", "Try again.", "checksum")


def _etag(response: Any) -> str:
    """A server that answers 200 to anything, such as a proxy's login page, has stored nothing."""
    etag: Optional[str] = response.headers.get("ETag")
    if not etag or b"<Error" in response.read(2**16):
        raise ConnectionError("the store did not confirm the upload")
    return etag


@contextlib.contextmanager
def _on_disk() -> Iterator[None]:
    """A full disk is an OSError too, and must not be taken for the network's fault."""
    try:
        yield
    except OSError as error:
        raise as_error(error) from None


STORE = S3Store
