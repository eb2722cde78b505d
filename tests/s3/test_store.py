"""The agent's S3 client: its signatures against botocore's, and its transfers against a real MinIO on Python 3.6."""

import calendar
import textwrap
import time

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.session import Session
from botocore.utils import percent_encode
from lab import python36

from offsite.backends.s3.agent.rest import Rest
from offsite.backends.s3.agent.signing import encoded, signed
from offsite.channel.bundle import Bundle

ODD_NAMES = ["plain", "two  words+plus", "a=b&c?d#e%2F", "~t!*'()[]$,;:@", "é/日本語", "tab\there", '<&>"', "x/..y/.z"]
# It stands between the store's client and MinIO, and does to the next request what `faults` says.
MEDDLER = """
import http.client, http.server, socketserver, threading
faults = []

class Meddler(http.server.BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = faults.pop(0)[1] if faults and faults[0][0] in self.requestline else None
        status, headers, answer = 200, [], b" \\n<Error><Code>InternalError</Code><Message>late</Message></Error>"
        if fault == "refuse":
            status = 503
        elif fault != "error in a 200":
            real = http.client.HTTPConnection(server)
            real.request(self.command, self.path, b"!" + body[1:] if fault == "damage" and body else body, self.headers)
            response = real.getresponse()
            status, headers, answer = response.status, response.getheaders(), response.read()
            answer = b"!" + answer[1:] if fault == "damage" and not body else answer
        self.send_response(status)
        for name, value in [("Content-Length", len(answer)), *(h for h in headers if h[0].lower()[0] in "ex")]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_DELETE = handle_any
    log_message = lambda *_: None

server = access["settings"]["endpoint"].partition("://")[2]
meddler = type("Server", (socketserver.ThreadingMixIn, http.server.HTTPServer), {})(("127.0.0.1", 0), Meddler)
threading.Thread(target=meddler.serve_forever, daemon=True).start()
access["settings"]["endpoint"] = "http://127.0.0.1:%d" % meddler.server_port
store = open_store(access, 0.2, "run.0/")

def fails(action, *arguments):
    try:
        action(*arguments)
    except OffsiteError as error:
        del faults[:]
        return str(error)
    raise AssertionError("it did not fail")
"""


@pytest.mark.parametrize("token", [None, "a/token+=="])
@pytest.mark.parametrize("name", [*ODD_NAMES, "a//b/../c/."])
def test_a_signature_is_botocores(name, token):
    query, body = {"prefix": name, "uploads": "", "list-type": "2", "list": "a"}, name.encode()
    headers = {"Host": "store.example:9000", "x-amz-meta-sha256": " a  b ", "Content-MD5": "x"}
    path = "/bucket/" + percent_encode(name, safe="/~")
    request = AWSRequest("PUT", "http://store.example:9000" + path, headers, body, query)
    S3SigV4Auth(Credentials("id", "se/cret", token), "s3", "eu-west-1").add_auth(request)

    now = calendar.timegm(time.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%SZ"))
    keys = {"id": "id", "secret": "se/cret", "token": token}
    ours = signed("PUT", "/bucket/" + encoded(name, "/"), query, headers, body, keys, "eu-west-1", now)
    assert ours["authorization"] == request.headers["Authorization"]


@pytest.mark.parametrize(
    ("bucket", "region", "server"),
    [
        *(("plain", region, None) for region in ("us-east-1", "eu-west-1", "cn-north-1", "us-gov-west-1")),
        *((bucket, "us-east-1", None) for bucket in ("with.dots", "Old_Style")),
        ("plain", "us-east-1", "https://ec2-203-0-113-5.compute-1.amazonaws.com"),
    ],
)
def test_an_address_is_botocores(bucket, region, server):
    keys, config = {"aws_access_key_id": "id", "aws_secret_access_key": "secret"}, Config(defaults_mode="legacy")
    s3 = Session().create_client("s3", region, endpoint_url=server, config=config, **keys)

    def never_send(request, **_):
        raise LookupError(request.url)

    s3.meta.events.register("before-send", never_send)
    with pytest.raises(LookupError) as caught:
        s3.get_object(Bucket=bucket, Key="key")
    rest = Rest({"settings": {"endpoint": s3.meta.endpoint_url}}, bucket, 1)
    assert f"https://{rest._host}{rest._base}/key" == str(caught.value)


@pytest.fixture
def with_store(client, minio):
    """Runs code on Python 3.6, with only what is sent to hosts."""
    for name, source in Bundle().sources.items():
        client.write(name, source)
    access = {"url": minio.url, "settings": {"endpoint": minio.env["AWS_ENDPOINT_URL"], "region": "us-east-1"}}
    access["keys"] = {"id": minio.env["AWS_ACCESS_KEY_ID"], "secret": minio.env["AWS_SECRET_ACCESS_KEY"]}
    start = "import os, resource\nfrom offsite.shared.errors import *\nfrom offsite.shared.stores.base import *\n"
    start += f"access = {access!a}\nstore = open_store(access, 30, 'run.0/')\n"

    def run(*parts):
        return client.start(python36(), "-S", "-c", start + "".join(map(textwrap.dedent, parts))).wait()

    return run


def test_odd_names_and_a_large_file_arrive_as_botocore_reads_them(with_store, minio):
    with_store(f"""
        names = {ODD_NAMES!a}
        for name in names:
            store.write("odd/" + name, name.encode())
        assert sorted(store.list("odd/")) == sorted(names)
        assert all(store.read("odd/" + name) == name.encode() for name in names)

        with open("large", "wb") as file:
            for number in range(20):
                file.seek(number * 10**7)
                file.write(b"%d" % number)
        assert store.upload("large", "large")
        store.download("large", "back/large", store.list("large")[""])
        assert not os.system("cmp large back/large")
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 130000
    """).check()
    assert {name: minio.read("odd/" + name).decode() for name in minio.names("odd/")} == {n: n for n in ODD_NAMES}
    assert minio.call("get_object", Key="runs/large", Range="bytes=189999999-") == b"\x0019"


def test_damage_and_late_errors_are_failures_and_leave_nothing_behind(with_store, minio):
    checks = """
        open("file", "wb").write(bytes(9 * 10**6))
        faults += [("partNumber=2", "damage"), ("uploadId", "error in a 200")]
        assert store.upload("again", "file") and not faults

        faults += [("POST /", None)] + [("POST /", "error in a 200")] * 99
        assert "InternalError: late" in fails(store.upload, "never", "file")
        faults += [("PUT /", "error in a 200")] * 9
        fails(store.write, "never", b"")

        faults += [("GET /", "damage")]
        assert "damaged" in fails(store.download, "again", "back/file", None) and not os.listdir("back")

        faults += [("uploadId", "refuse")] * 99
        fails(store.upload, "cut off", "file")
    """
    with_store(MEDDLER, checks).check()
    assert minio.read("again") == bytes(9 * 10**6) and not minio.names("never") and not minio.unfinished("never")
    assert minio.unfinished("cut off")
    with_store("store.abort_unfinished('other.')").check()
    assert minio.unfinished("cut off")
    with_store("store.abort_unfinished('run.')").check()
    assert not minio.unfinished("cut off") and minio.names() == ["again"]
