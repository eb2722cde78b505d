"""The contract of `Store`: Google's bucket, S3 and a store of the tests' own must behave alike."""

import re
import textwrap
from pathlib import Path

import pytest
from lab import bash
from lab.google import ARCHIVE

STORES = {
    "memory": "from memory_store import MemoryStore\nstore = MemoryStore()\n",
    "google": f"from offsite.backends.google.gcloud import Login\nstore = Login().bucket({ARCHIVE!r})\n",
    "s3": """
import os
from offsite.backends.s3.login import Login
from offsite.shared.stores.base import open_store
store = open_store(Login(os.environ["URL"], None, 30).access(), 30)
""",
}
UPLOADER = """
import os, sys
from offsite.agent.backup import Uploader, all_runs
from offsite.shared.errors import OffsiteError
from offsite.shared.stores import backups

def save():
    Uploader(store, {"id": "machine"}, True).save(all_runs(os.path.expanduser("~/.offsite")))

def manifest():
    (run,) = all_runs(os.path.expanduser("~/.offsite"))
    return backups.stored_manifest(store, run.latest().spec)
"""


@pytest.fixture(params=STORES)
def with_store(request, client):
    if request.param == "s3":
        client.env["URL"] = request.getfixturevalue("minio").url
    elif request.param == "google":
        request.getfixturevalue("cloud")
    client.write("memory_store.py", Path(__file__).with_name("memory_store.py").read_text())
    return lambda *parts: client.python(STORES[request.param] + "".join(map(textwrap.dedent, parts))).check()


def test_objects_are_written_listed_read_and_deleted(with_store):
    with_store("""
        assert store.read("a/one") is None and store.list("") == {}
        store.write_if("a/one", b"first", None)
        store.write_if("a/one", b"second", None)
        first = store.list("a/")["one"]
        assert (store.read("a/one"), first.size) == (b"first", 5)

        store.write_if("a/one", b"third", first.version)
        store.write_if("a/one", b"fourth", first.version)
        assert store.read("a/one") == b"third" and store.list("a/")["one"].version != first.version

        assert store.upload("b/code", "memory_store.py")
        store.download("b/code", "back/code", store.list("b/")["code"])
        assert open("back/code").read() == open("memory_store.py").read()

        store.delete("missing")
        store.delete_all("a/")
        assert list(store.list("")) == ["b/code"]
    """)


def test_a_run_is_backed_up_once_and_its_results_outlast_its_removal(with_store, client):
    client.run("run", "--name", "fit", *bash("echo trained", "echo weights > outputs/model")).check()
    client.write("~/.offsite/projects/project/runs/fit/attempts/1/saving-1", "{}")
    checks = """
        save()
        saved, objects = manifest(), store.list("")
        assert "saving-1" not in str(saved["files"])
        assert saved["complete"] and saved["machine"] == {"id": "machine"}
        assert store.read("fit/outputs/model") == b"weights\\n"
        assert store.read(backups.object_name(saved, "records/attempts/1/log")) == b"trained\\n"
        assert store.list(backups.object_name(saved, backups.CODE))

        save()
        assert store.list("") == objects

        backups.delete_backup(store, saved["project"], saved["id"])
        assert not manifest() and not store.list(".offsite/") and store.read("fit/outputs/model")
        print(*sys.modules)
    """
    loaded = with_store(UPLOADER, checks).stdout.split()
    assert ("offsite.backends" in loaded) != ("memory_store" in loaded)


def test_one_refused_object_holds_up_no_other(with_store, client):
    deep = "outputs/" + "/".join(["d" * 200] * 6)
    job = bash(f"mkdir -p {deep}", f"touch {deep}/file", "echo weights > outputs/model")
    client.run("run", "--name", "fit", "-o", "pull=false", *job).check()
    checks = """
        try:
            save()
        except OffsiteError as error:
            print(error)
        assert not manifest()["complete"] and store.read("fit/outputs/model") == b"weights\\n"
    """
    assert re.search("name is not valid|ObjectName|KeyTooLong", with_store(UPLOADER, checks).stdout)
