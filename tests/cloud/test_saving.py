"""What a machine keeps in its bucket: a checkpoint through its rotation, and the roll of a pod's workers."""

import json
import types

import pytest
from lab import PYTHON, bash, gate, wait_until

from offsite.agent.backup import outstanding
from offsite.backends.google.agent import notices, pod
from offsite.shared.stores.base import Blob
from offsite.shared.tree.entries import FILE, Entry


def test_the_manifest_has_a_whole_checkpoint_while_the_trainer_replaces_it(client, cloud, targets, lab):
    job = bash(
        "cd outputs; echo one > step-1.pt; ln -s step-1.pt last; echo complete > best",
        gate("rotate"),
        "exec 3> step-2.pt 4> best; rm step-1.pt; ln -sf step-2.pt last; printf t >&3; printf c >&4; touch begun",
        gate("finish"),
        "echo wo >&3; exec 3>&- 4>&-",
        gate("never"),
    )
    client.detach("--on", "vm", "--checkpoint", "outputs/step-*.pt", *job)

    def listed_with(name):
        (text,) = [data for key, data in dict(cloud.storage.objects).items() if "/.offsite/" in key and "/runs/" in key]
        rows = {row[0].removeprefix("results/outputs/"): row[4] for row in json.loads(text)["files"]}
        return name in rows and {path: link for path, link in rows.items() if "/" not in path}

    wait_until(lambda: listed_with("step-1.pt") and listed_with("best"), "the first checkpoint")
    lab.open_gate("rotate")
    rows = wait_until(lambda: listed_with("begun"), "an upload during the rotation")
    assert rows == {"step-1.pt": "", "last": "step-1.pt", "best": "", "begun": ""}
    assert any(key.endswith("/step-1.pt") for key in dict(cloud.storage.objects))
    assert [data for key, data in dict(cloud.storage.objects).items() if key.endswith("/best")] == [b"complete\n"]
    lab.open_gate("finish")
    rows = wait_until(lambda: listed_with("step-2.pt"), "the second checkpoint")
    assert rows == {"step-2.pt": "", "last": "step-2.pt", "best": "", "begun": ""}
    wait_until(lambda: not any(key.endswith("/step-1.pt") for key in dict(cloud.storage.objects)), "its deletion")


def manifest_text(cloud):
    return b"".join(
        data for key, data in dict(cloud.storage.objects).items() if "/.offsite/" in key and "/runs/" in key
    )


def test_a_cut_checkpoint_does_not_cost_the_bucket_the_one_before(client, cloud, targets, lab):
    job = bash(
        '[ -z "$1" ] || { echo "resumed from $1"; exit; }',
        "cd outputs; echo one > one; python3 -m zipfile -c step-1.pt one",
        gate(),
        "head -c 60 step-1.pt > step-2.pt; rm step-1.pt; exit 137",
    )
    options = ["--checkpoint", "outputs/step-*.pt", "--resume-args", "job {{checkpoint}}"]
    client.detach("--on", "vm", "--name", "fit", *options, *job)
    wait_until(lambda: b"results/outputs/step-1.pt" in manifest_text(cloud), "the first checkpoint")
    lab.open_gate()
    cloud.wait_for()

    assert "resumed from outputs/step-1.pt" in client.run("resume", "fit").check().stdout


def test_a_run_resumes_from_the_bucket_with_its_code_and_its_newest_folder(client, cloud, targets):
    client.write(
        "train.sh",
        """[ -z "$1" ] || { echo "resumed from $1"; exit; }
        for name in zebra mole ant; do
            mkdir outputs/$name; echo weights > outputs/$name/model; touch -d "$((age += 1)) hours ago" outputs/$name/*
        done
        touch outputs/mole/model; exit 3""",
    )
    options = ["--checkpoint", "outputs/*/", "--resume-args", "{{checkpoint}}"]
    client.detach("--on", "vm", "--name", "fit", *options, "bash", "train.sh")
    cloud.wait_for()
    client.write("train.sh", "echo edited since")

    assert "resumed from outputs/mole" in client.run("resume", "fit").check().stdout
    assert not any(key.startswith("runs/fit/") and "train.sh" in key for key in cloud.storage.objects)


def test_the_bucket_keeps_a_result_that_the_job_did_not_delete(client, cloud, targets):
    options = ["--on", "vm", "--keep", "--vm", "box", "--name", "fit"]
    client.run("run", *options, *bash("echo 1 | tee outputs/model.pt > outputs/table.csv")).check()
    client.run("run", *options, "-o", "results=outputs/*.csv", "true").check()
    client.run("vm", "delete", "box").check()

    assert {"runs/fit/outputs/model.pt", "runs/fit/outputs/table.csv"} <= set(cloud.storage.objects)


def test_doctor_warns_of_a_bucket_that_bills_for_replaced_files(client, cloud, targets):
    def warnings():
        (entry,) = client.json("doctor", "--on", "vm")
        return [check for check in entry["checks"] if check["status"] != "ok"]

    (warning,) = warnings()
    assert "for 7 days" in warning["detail"] and "--clear-soft-delete" in warning["cure"]
    cloud.fail("buckets.get", 403, "forbidden")
    assert not warnings()
    cloud.storage.settings = {"softDeletePolicy": {"retentionDurationSeconds": "0"}}
    assert not warnings()


@pytest.mark.parametrize(
    ("earlier", "now", "unfinished", "kept"),
    [
        ("c1.pt", "log", "", "c1.pt"),
        ("c1.pt", "c2.pt", "c2.pt", "c1.pt"),
        ("c1.pt", "c2.pt log", "log", ""),
        ("c1.pt c2.pt", "c3.pt", "c3.pt", "c2.pt"),
        ("c1.pt c2.pt", "c1.pt", "", "c2.pt"),
        ("c1/a c1/b", "c2/a", "", "c1/a c1/b"),
        ("c1/a c1/b", "c2/a c2/b", "c2/b", "c1/a c1/b"),
        ("c1/a c1/b", "c2/a c2/b", "", ""),
        ("last/a", "last", "", ""),
    ],
)
def test_a_deleted_result_is_listed_until_its_successor_is_safe(earlier, now, unfinished, kept):
    def tree(paths):
        return {path: Entry(FILE, 1, int("".join(filter(str.isdigit, path)) or 9)) for path in paths.split()}

    assert outstanding(tree(earlier), tree(now), unfinished.split()) == tree(kept)


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pod, "time", clock)
    monkeypatch.setattr(notices, "time", clock)
    return clock


def test_a_pod_waits_for_a_busy_worker_but_not_for_a_silent_one(clock):
    objects = {}
    bucket = types.SimpleNamespace(
        write=lambda name, _: objects.update({name: Blob(0, "", str(clock.now))}),
        list=lambda folder: {name.removeprefix(folder): blob for name, blob in objects.items()},
        delete=objects.pop,
    )
    first, second, _silent = (pod.Pod(bucket, "id", worker, 3) for worker in range(3))
    for _ in range(3):
        second.heartbeat()
        assert not first.others_are_done()
        clock.now += pod.SILENCE_SECONDS
    second.report()
    assert first.others_are_done()
    second.retract()
    second.heartbeat()
    assert not first.others_are_done()

    for _ in range(3):
        first.heartbeat()
        assert not second.others_are_done()
        clock.now += pod.SILENCE_SECONDS + 1
    assert second.others_are_done()


IMPATIENT_MONITOR = """
import os
from offsite.backends.google.agent import machine_monitor as monitor, pod

pod.SILENCE_SECONDS, monitor.RETRY_SECONDS, monitor.LINGER_SECONDS = 0, 0.1, 0
monitor.main([os.path.expanduser("~/.offsite")])
"""


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_pod_ends_itself_when_only_one_monitor_is_left(client, cloud, targets, lab, survivor):
    name = client.detach("--on", "pod", "--name", "fit", *bash(gate(), "touch outputs/model"))["host"]
    client.close()
    workers = [guest.host for guest in cloud.guests[name]]
    for worker in workers:
        worker.kill("agent.machine_monitor")
    workers[survivor].spawn(PYTHON, "-c", IMPATIENT_MONITOR, user="offsite", env={"GCE_METADATA_HOST": cloud.address})
    lab.open_gate()

    cloud.wait_for()
    assert f"runs/fit/{'nodes/1/' * survivor}outputs/model" in cloud.storage.objects


def test_polling_guest_attributes_keeps_within_googles_limit(clock):
    polling, times = notices.RateLimit(), []
    for clock.now in range(300):
        if polling.is_due():
            polling.count()
            times.append(clock.now)
    assert max(sum(start <= at <= start + 60 for at in times) for start in times) < 10
