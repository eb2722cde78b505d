"""Signed requests to one bucket, and what its refusals mean."""

import base64
import contextlib
import hashlib
import http.client
import re
import ssl
import time
import urllib.error
import urllib.request
from typing import Any, Callable, Dict, Iterator, Mapping, Optional, TypeVar
from urllib.parse import urlsplit
from xml.etree import ElementTree

from offsite.shared import agent_log
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.stores.base import Access

from .signing import encoded, query_text, signed

Answer = TypeVar("Answer")

# S3's own servers. Another name there may be a private endpoint, or a MinIO on one of Amazon's machines.
AMAZON = re.compile(r"s3(-[-\w]+)?(\.dualstack)?(\.[-\w]+)?\.amazonaws\.(com|com\.cn|eu)")
QUICK_TRIES = 3
PASSING = ("InternalError", "SlowDown", "RequestTimeout", "ConditionalRequestConflict")
DAMAGED = ("BadDigest", "XAmzContentSHA256Mismatch", "IncompleteBody")
_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile, and that they belong to this server."
_RENEW = "Renew the credentials, for example with `aws sso login`."
_REGION = "Set AWS_REGION, or `region` in the profile, to the bucket's region."
CURES = {
    "NoSuchBucket": ("no_bucket", "Correct `archive`, or make the bucket: offsite makes none."),
    "InvalidBucketName": ("no_bucket", "Correct `archive`."),
    "InvalidAccessKeyId": ("bucket_keys", _KEYS),
    "SignatureDoesNotMatch": ("bucket_keys", _KEYS),
    "ExpiredToken": ("bucket_keys", _RENEW),
    "InvalidToken": ("bucket_keys", _RENEW),
    "InvalidTokenId": ("bucket_keys", _RENEW),
    "AccessDenied": (
        "bucket_denied",
        "Allow s3:ListBucket, GetObject, PutObject, DeleteObject, ListBucketMultipartUploads and AbortMultipartUpload.",
    ),
    "RequestTimeTooSkewed": ("bucket_denied", "Set the machine's clock right."),
    "AuthorizationHeaderMalformed": ("bucket_denied", _REGION),
    "PermanentRedirect": ("bucket_denied", _REGION),
}


class Refusal(UsageError):
    status = 0
    reason = ""  # the store's own code
    region: Optional[str] = None  # the bucket's, if the store has named it


@contextlib.contextmanager
def ignoring(*reasons: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        if error.reason not in reasons:
            raise


def parse(body: bytes) -> ElementTree.Element:
    """Without the namespace, on which stores differ."""
    root = ElementTree.fromstring(body.strip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


class Rest:
    def __init__(self, access: Access, bucket: str, timeout: float) -> None:
        self._access, self._timeout = access, timeout
        self._server = access["settings"]["endpoint"]
        self._scheme, self._host, base = urlsplit(self._server)[:3]
        if AMAZON.fullmatch(self._host) and re.fullmatch(r"[a-z0-9-]{3,63}", bucket):  # one label of a host's name
            self._host, self._base = f"{bucket}.{self._host}", ""
        else:
            self._base = f"{base.rstrip('/')}/{bucket}"
        # It has no handler for redirects, which would take the session's token to another server.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler())
        if self._scheme == "https":
            context = ssl.create_default_context(cadata=access["settings"].get("certificates"))
            self._opener.add_handler(urllib.request.HTTPSHandler(context=context))
        self._opener.add_handler(urllib.request.HTTPHandler())

    def xml(self, method: str, key: str, query: Dict[str, str], expected: str, **options: Any) -> ElementTree.Element:
        """Completing an upload can fail after the status 200 has been sent, so the body decides."""

        def read(response: Any) -> ElementTree.Element:
            body = response.read()
            with contextlib.suppress(ElementTree.ParseError):
                root = parse(body)
                if root.tag == expected:
                    return root
            raise self._error(response, body)

        return self.send(method, key, query, read, **options)

    def send(
        self,
        method: str,
        key: str,
        query: Mapping[str, str],
        read: Callable[[Any], Answer],
        body: bytes = b"",
        headers: Optional[Mapping[str, str]] = None,
        patience: float = 0.0,
    ) -> Answer:
        """Raises a Refusal, or an UnreachableError for what may pass. That is tried again for `patience` seconds."""
        began, tries = time.monotonic(), 0
        while True:
            try:
                return self._once(method, key, query, read, body, headers or {}, max(self._timeout, patience))
            except UnreachableError:
                tries, spent = tries + 1, time.monotonic() - began
                if spent >= patience and (tries >= QUICK_TRIES or spent >= self._timeout):
                    raise
            time.sleep(min(0.1 * 2**tries, 5.0))

    def _once(
        self,
        method: str,
        key: str,
        query: Mapping[str, str],
        read: Callable[[Any], Answer],
        body: bytes,
        headers: Mapping[str, str],
        timeout: float,
    ) -> Answer:
        path = f"{self._base}/{encoded(key, '/')}" if key else self._base or "/"
        headers, has_body = {**headers, "host": self._host}, method in ("PUT", "POST")
        if has_body:
            headers["content-md5"] = base64.b64encode(_md5(body)).decode()
            headers["content-type"] = "application/octet-stream" if method == "PUT" else "application/xml"
        region = self._access["settings"]["region"]
        headers = signed(method, path, query, headers, body, self._access["keys"], region, time.time())
        url = f"{self._scheme}://{self._host}{path}?{query_text(query)}".rstrip("?")
        # In blocks, because the time limit is for each write, and a slow line must not count as a silent one.
        blocks = (memoryview(body)[at : at + 2**16] for at in range(0, len(body), 2**16))
        headers.update({"content-length": str(len(body))} if has_body else {})
        request = urllib.request.Request(url, blocks if has_body else None, headers, method=method)  # type: ignore[arg-type]
        try:
            with self._opener.open(request, timeout=timeout) as response:
                if response.status >= 300:
                    raise self._error(response, response.read(2**16))
                return read(response)
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if "CERTIFICATE_VERIFY_FAILED" in str(cause):
                hint = "Name the file of its authority's certificate in AWS_CA_BUNDLE."
                raise UsageError(f"{self._server} is not trusted.", str(cause), hint, "bucket_denied") from None
            raise self.away(str(cause) or repr(cause)) from None

    def _error(self, response: Any, body: bytes) -> OffsiteError:
        try:
            root = parse(body)
        except ElementTree.ParseError:
            root = ElementTree.Element("")
        reason, status = root.findtext("Code") or "", response.status
        said = f"{reason}: {root.findtext('Message') or ''}" if reason else f"HTTP {status}, and no answer of S3's"
        said = agent_log.blanked(said)[:300]
        if (status >= 500 and status != 501) or status in (408, 429) or reason in (*PASSING, *DAMAGED):
            return self.away(said)
        code, hint = CURES.get(reason, ("bucket_denied", "Check `archive`, and that `s3_endpoint` is the S3 port."))
        error = Refusal(f"{self._server} refuses the use of {self._access['url']}.", said, hint, code)
        error.status, error.reason = status, reason or str(status)
        error.region = response.headers.get("x-amz-bucket-region") or root.findtext("Region")
        return error

    def away(self, evidence: str) -> UnreachableError:
        hint = "Check `s3_endpoint` and the network. A launch with `-o archive=` does without the store."
        return UnreachableError(
            f"{self._server} does not answer for {self._access['url']}.", evidence, hint, "bucket_away"
        )


def _md5(data: bytes) -> bytes:
    try:
        return hashlib.md5(data, usedforsecurity=False).digest()  # or a host in FIPS mode would refuse
    except TypeError:
        return hashlib.md5(data).digest()
