"""A real MinIO server at lab.address. The fixture `minio` is a new bucket on it, and gives `client` the keys.

Bucket: url, archive (a line of TOML), env, connect(client), names(), read(name), unfinished(), manifest(run),
        call(method, **arguments), cut_off(*machines), reconnect(*machines)
botocore does the reading, in a process on the lab's network, so the tests never depend on offsite's own reader.
"""

import itertools
import json
from multiprocessing.connection import Client as connect

import pytest

from .needs import PYTHON, REPO, need
from .process import wait_until

PROGRAM = REPO / ".cache/minio/bin/minio"
KEY_ID, SECRET = "lab-key-id", "lab-secret-5c1e9a70"
READER = """
import sys
from multiprocessing.connection import Listener
import botocore.session

s3 = botocore.session.Session().create_client("s3")
with Listener("/run/lab/s3") as listener:
    while True:
        with listener.accept() as connection:
            method, arguments = connection.recv()
            try:
                answer = getattr(s3, method)(**arguments)
                answer = answer["Body"].read() if "Body" in answer else answer
            except Exception as error:
                answer = RuntimeError(repr(error))
            connection.send(answer)
"""


class Server:
    def __init__(self, lab):
        need(PROGRAM.exists(), "MinIO: scripts/setup fetches it where micromamba is installed")
        self.lab, self.numbers = lab, itertools.count(1)
        self.env = {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{lab.address}:9000",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        own = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        # CI tells it to use a disk that the system is on, too.
        own |= {"MINIO_CI_CD": "1", "MINIO_SCANNER_SPEED": "slowest"}
        lab.serve(PROGRAM, "server", "--quiet", "--address", f"{lab.address}:9000", "/root/minio", env=own)
        lab.serve(PYTHON, "-c", READER, env=self.env | {"AWS_MAX_ATTEMPTS": "1"})
        wait_until(self._answers, "MinIO to answer")

    def call(self, method, **arguments):
        with connect(str(self.lab.switch.state / "s3")) as connection:
            connection.send((method, arguments))
            answer = connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _answers(self):
        try:
            return self.call("list_buckets")
        except (OSError, RuntimeError):
            return False


class Bucket:
    def __init__(self, server):
        self._server, self.env, self.name = server, server.env, f"bucket-{next(server.numbers)}"
        self.url = f"s3://{self.name}/runs"
        self.archive = f'archive = "{self.url}"'
        self.call("create_bucket")

    def call(self, method, **arguments):
        return self._server.call(method, Bucket=self.name, **arguments)

    def connect(self, client):
        client.env |= self.env
        return client

    def names(self, prefix=""):
        """Under the archive's folder."""
        listed = self.call("list_objects_v2", Prefix="runs/" + prefix).get("Contents", [])
        return sorted(each["Key"].removeprefix("runs/" + prefix) for each in listed)

    def read(self, name):
        return self.call("get_object", Key="runs/" + name)

    def manifest(self, run, rank=0):
        """Empty until there is one. `run` is its JSON."""
        name = f".offsite/{run['project']}/runs/{run['id']}.{rank}.json"
        return json.loads(self.read(name)) if self.names(name) else {}

    def wait_for(self, run, path, rank=0):
        """Until the manifest lists that result."""
        wait_until(lambda: f"results/{path}" in (row[0] for row in self.manifest(run, rank).get("files", [])), path)

    def unfinished(self, name):
        """MinIO lists the uploads of one key at a time."""
        return self.call("list_multipart_uploads", Prefix="runs/" + name).get("Uploads", [])

    def cut_off(self, *machines):
        """An outage, as those machines see it. They still reach each other."""
        for machine in machines:
            machine.run("ip", "route", "replace", "unreachable", self._server.lab.address).check()

    def reconnect(self, *machines):
        for machine in machines:
            machine.run("ip", "route", "delete", "unreachable", self._server.lab.address)


@pytest.fixture(scope="session")
def minio_server(kept):
    return Server(kept.lab)


@pytest.fixture
def minio(minio_server, client):
    bucket = Bucket(minio_server)
    bucket.connect(client)
    return bucket
