"""AWS's Signature Version 4, as S3 wants it: a path is encoded once, and never tidied."""

import hashlib
import hmac
import time
from typing import Dict, Mapping
from urllib.parse import quote


def encoded(text: str, safe: str = "") -> str:
    return quote(text, safe="~" + safe)  # Python 3.6 would encode the tilde


def query_text(query: Mapping[str, str]) -> str:
    return "&".join(f"{name}={value}" for name, value in sorted((encoded(n), encoded(v)) for n, v in query.items()))


def signed(
    method: str,
    path: str,
    query: Mapping[str, str],
    headers: Mapping[str, str],
    body: bytes,
    keys: Mapping[str, str],
    region: str,
    now: float,
) -> Dict[str, str]:
    """The headers to send. `path` is encoded, and `headers` has the host."""
    stamp, payload = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now)), hashlib.sha256(body).hexdigest()
    own = {name.lower(): " ".join(value.split()) for name, value in headers.items()}
    own.update({"x-amz-date": stamp, "x-amz-content-sha256": payload})
    if keys.get("token"):
        own["x-amz-security-token"] = keys["token"]
    names = sorted(own)
    lines = [method, path, query_text(query), *(f"{name}:{own[name]}" for name in names), "", ";".join(names), payload]
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    statement = "\n".join(["AWS4-HMAC-SHA256", stamp, scope, hashlib.sha256("\n".join(lines).encode()).hexdigest()])
    key = ("AWS4" + keys["secret"]).encode()
    for step in (*scope.split("/"), statement):
        key = hmac.new(key, step.encode(), hashlib.sha256).digest()
    proof = f"Credential={keys['id']}/{scope}, SignedHeaders={';'.join(names)}, Signature={key.hex()}"
    return {**own, "authorization": "AWS4-HMAC-SHA256 " + proof}
