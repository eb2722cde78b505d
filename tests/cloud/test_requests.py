"""What offsite asks of Google. Even code that sends nothing runs on a laptop of the lab."""

import pytest
from lab.google import ARCHIVE
from lab.google.compute import check_instance, gpus_of, takes_its_disk
from lab.google.discovery import route
from lab.google.tpu import check_node, workers_of

BODIES = """
import itertools, json
from offsite.backends.google.compute import catalog
from offsite.backends.provider import provider_for
from offsite.channel.client import Client
from offsite.config.keys import GpuRequest, Job, Target

def request(job, runs, kind, archive=None, **keys):
    provider = provider_for(Target(name="t", kind=kind, archive=archive, backend_keys=keys), "project", Client())
    made = provider.request(job, runs)
    return made, provider.machines.fleet_in("p").body(made, "us-east1-b", "key")

IMAGES = {"v100": "lab-project/proprietary-driver"}
vms, tpus = [], []
sizes = [(None, 0), *((name, count) for name, family in catalog.GPUS.items() for count in family.machines)]
for (name, count), spot, archive in itertools.product(sizes, (False, True), (None, "gs://bucket")):
    job = Job(gpus=GpuRequest(count, name), spot=spot, time=3600, attempts=2)
    vms.append([count, archive, request(job, 3, "gce", archive, boot_image=IMAGES.get(name))[1]])
for series in ("n1", "n4", "c4", "c4a", "c4d"):
    vms.append([0, None, request(Job(time=3600, attempts=2), 3, "gce", machine_type=series + "-standard-4")[1]])
for name, spot, queued in itertools.product(("v2-8", "v4-32", "v5e-4", "v5p-16", "v6e-16"), *[(False, True)] * 2):
    made, body = request(Job(tpu=name, spot=spot, time=60), 1, "tpu", "gs://bucket", queued=queued)
    tpus.append([made.shape.workers, queued, body])
print(json.dumps([vms, tpus]))
"""


def test_every_machine_in_the_catalog_keeps_googles_rules(client, cloud):
    vms, tpus = client.python(BODIES).check().json()
    insert, path = route("POST", "/compute/v1/projects/p/zones/us-east1-b/instances")
    for count, archive, body in vms:
        insert.check_request(path, {}, body)
        check_instance(body, "us-east1-b")
        assert len(gpus_of(body)) == count and takes_its_disk(body)
        assert body["scheduling"]["maxRunDuration"] == {"seconds": str(3 * 2 * 3600 + 1800)}
        assert body["scheduling"]["instanceTerminationAction"] == ("DELETE" if archive else "STOP")
    for workers, queued, body in tpus:
        create, path = route("POST", f"/v2/projects/p/locations/z/{'queuedResources' if queued else 'nodes'}")
        create.check_request(path, {}, body)
        node = body["tpu"]["nodeSpec"][0]["node"] if queued else body
        check_node(node, "name")
        assert workers_of(node) == workers
    assert len(vms) > 100
    assert not cloud.requests


TRANSFERS = f"""
import os, pathlib
from offsite.backends.google.agent import bucket
from offsite.backends.google.gcloud import Login

bucket.CHUNK = 2**18
store = Login().bucket("{ARCHIVE}")
for name in ("a b/large#1", "a b/small?", "a b/z"):
    store.upload(name, "large" if "large" in name else "small")
for name, blob in store.list("a b/").items():
    store.download("a b/" + name, "back/" + name, blob)
"""


def test_transfers_outlast_every_passing_fault(client, cloud):
    large = bytes(range(256)) * 3000
    client.write("large", large)
    client.write("small", "little")
    cloud.page_size = 1
    cloud.fail("objects.insert", 403, "rateLimitExceeded")
    cloud.after("objects.insert", lambda _: cloud.expire_token())
    cloud.lose_reply("objects.chunk")
    cloud.fail("objects.list", 503, "backendError")
    cloud.fail("objects.get", 429, "rateLimitExceeded")
    client.python(TRANSFERS).check()
    assert cloud.storage.objects["runs/a b/large#1"] == large
    back = {path.name: path.read_bytes() for path in (client.project / "back").iterdir()}
    assert back == {"large#1": large, "small?": b"little", "z": b"little"}


PATIENCES = f"""
import threading
from offsite.backends.google.gcloud import Login
from offsite.shared.errors import UnreachableError

login = Login()

def hurried():
    try:
        login.within(0.1).bucket("{ARCHIVE}").list("")
    except UnreachableError:
        print("gave up")

thread = threading.Thread(target=hurried)
thread.start()
print(login.bucket("{ARCHIVE}").read("missing"))
thread.join()
"""


def test_a_hurried_thread_shortens_no_other_threads_retries(client, cloud, lab):
    cloud.fail("objects.list", 503, "backendError", times=100)
    cloud.fail("objects.get", 503, "backendError", times=2)

    assert sorted(client.python(PATIENCES).check().stdout.splitlines()) == ["None", "gave up"]
    assert (lab.board / "gcloud.calls").read_text().count("print-access-token") == 1


def test_an_object_without_an_md5_is_checked_by_its_size(client, cloud):
    client.write("large", "large")
    client.write("small", "little")
    cloud.before("objects.list", lambda _: [cloud.storage.make_composite(name) for name in cloud.storage.objects])
    cloud.before("objects.get", lambda _: cloud.storage.objects.update({"runs/a b/z": b"cut"}))

    assert "expected 6 bytes, found 3 bytes" in client.python(TRANSFERS).check(1).stderr
    assert sorted(path.read_text() for path in (client.project / "back").iterdir()) == ["large", "little"]


@pytest.mark.parametrize("fault", ["damage", "denial"])
def test_a_failed_download_leaves_no_file(client, cloud, fault):
    client.write("large", "large")
    client.write("small", "little")
    if fault == "damage":
        cloud.before("objects.get", lambda request: cloud.storage.objects.update({request.path["object"]: b"other"}))
    else:
        cloud.fail("objects.get", 403, "forbidden", "no storage.objects.get access")
    stderr = client.python(TRANSFERS).check(1).stderr
    assert ("damaged" if fault == "damage" else "no storage.objects.get access") in stderr
    assert len(cloud.calls("objects.get")) == 1
    assert not list((client.project / "back").iterdir())


def test_the_client_loads_nothing_of_the_agent(client, cloud):
    code = "import sys, offsite.backends.google.gce, offsite.backends.google.tpu; print(*sys.modules)"
    assert "offsite.agent" not in client.python(code).check().stdout.split()
