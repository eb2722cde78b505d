"""The commands, over real ssh. The host has Python 3.6."""

import os

import pytest
from lab.process import wait_until
from tree.helpers import contents, write

MB = 2**20


@pytest.fixture
def old_host(lab):
    return lab.add_host("gpu-1", python="3.6", bashrc="echo welcome", disk="24m")


def test_push_resumes_sends_only_changes_and_pull_brings_it_back(client, old_host):
    big = os.urandom(6 * MB)
    write(client.project, {"set/big.lmdb": big, "set/z/é 0.0": "chunk"})
    there = old_host.path("/home/alice/my data/set")
    push = ["set", "--on", "gpu-1", "--to", "~/my data/set"]
    assert sorted(client.json("push", *push, "--dry-run")["paths"]) == ["big.lmdb", "z/é 0.0"]
    assert not there.parent.exists() and not old_host.path("/home/alice/.offsite").exists()

    slow = client.spawn("push", *push, "--bwlimit", "2MB")
    wait_until(lambda: any(file.stat().st_size > MB for file in there.glob(".offsite-partial/*")), "a part to arrive")
    slow.kill()
    assert not (there / "big.lmdb").exists()
    assert client.json("push", *push)["sent"] <= 5 * MB + 5
    assert contents(there) == contents(client.project / "set")

    write(client.project, {"set/big.lmdb": big[:MB] + b"inserted" + big[MB:]})
    assert client.json("push", *push)["sent"] < MB / 8
    assert client.run("pull", "gpu-1:my data/set", "--to", "back").check().stdout == f"{client.project}/back\n"
    assert contents(client.project / "back") == contents(client.project / "set")
    assert client.run("pull", "gpu-1:~/my data/set/z/é 0.0").check().stdout == f"{client.project}/é 0.0\n"
    client.run("pull", "gpu-1:nowhere").refused(2, "no file or folder")

    write(client.project, {"set/too big": bytes(30 * MB)})
    client.run("push", *push).refused(125, "not enough room")
    client.run("push", "set", "--to", "~/nas/set").check()
    assert contents(client.home / "nas/set") == contents(client.project / "set")
    client.run("push", "set", "--to", "set/inner").refused(2, "inside")


JOB = """
    cd outputs; mkdir -p 12:00; cat ../data/input > 12:00/epoch_1_last.pt; touch -d '1 min ago' 12:00/*
    ln -s "$PWD/12:00/epoch_1_last.pt" best.pt; ln -s /etc/passwd secret
    exec 3> 12:00/epoch_2_last.pt; printf half >&3
    echo 'wandb: Syncing run misty-sea-7'
    until [ -e ~/go ]; do echo more >> growing.pt; sleep 0.02; done
    printf ' and whole' >&3
"""


def test_pull_from_a_live_run_then_after_it_and_after_a_purge(client, old_host):
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1"]\narchive = "~/archive"')
    client.write("job.sh", JOB)
    client.write("data/input", "one")
    client.write("offsite.toml", '[jobs.train]\ncommand = "bash job.sh"\non = "lab"\ndata = ["data"]')
    client.run("run", "train", "--name", "otter", "-d").check()
    wait_until(lambda: client.show("otter")["wandb_run_name"], "the W&B name")
    home = client.project / "offsite-results/otter/outputs"

    latest = client.run("pull", "misty-sea-7", "--latest", "*last*.pt").check()
    assert latest.stdout == f"{home}/12:00/epoch_1_last.pt\n"
    assert contents(home) == {"12:00/epoch_1_last.pt": b"one"}
    client.run("pull", "otter", "--latest", "*.ckpt").refused(125, "matches")
    live = client.json("pull", "otter")
    assert not live["complete"] and list(live["problems"]) == ["outputs/growing.pt"]

    write(home, {"12:00/epoch_1_last.pt": "edited"})
    old_host.write("/home/alice/go", "")
    client.run("wait", "otter").check()
    assert client.json("pull", "otter")["complete"]
    pulled = contents(home)
    assert pulled.pop("growing.pt").startswith(b"more\n")
    assert pulled == {
        "12:00/epoch_1_last.pt": b"edited",
        "12:00/epoch_1_last.remote.pt": b"one",
        "12:00/epoch_2_last.pt": b"half and whole",
        "best.pt": "12:00/epoch_1_last.pt",
    }
    assert sorted(file.name for file in home.parent.iterdir()) == [".offsite", "outputs"]

    old_host.sh("rm -r /home/alice/.offsite/projects/*/work/*").check()
    assert client.json("pull", "otter", "--to", "again")["files"] == 3

    client.run("run", "--on", "lab", "--name", "otter", "--fresh", "touch", "new").check()
    assert contents(home.parent) == {"new": b""}
    assert (client.project / "offsite-results/otter.1/outputs/12:00/epoch_2_last.pt").exists()


def test_a_sweep_and_the_ranks_of_a_run_each_get_a_folder(client, pool):
    client.run("run", "--on", "gpu-1", "--name", "s", "--grid", "x=a,b", "-o", "pull=false", "touch", "{{x}}").check()
    assert [each["name"] for each in client.json("pull", "s", "--to", "all")] == ["s/00", "s/01"]
    assert {"00/a", "01/b"} <= set(contents(client.project / "all"))

    client.run("run", "--on", "gpu-1", "--name", "taken", "touch", "single").check()
    client.run("run", "--on", "gpu-1", "--name", "taken", "--fresh", "--grid", "x=a,b", "touch", "{{x}}").check()
    assert {"taken.1/single", "taken/00/a", "taken/01/b"} <= set(contents(client.project / "offsite-results"))
    assert not (client.project / "offsite-results/taken/single").exists()

    script = "head -c 400000 /dev/zero > big; echo $OFFSITE_NODE_RANK > rank"
    client.run("run", "--on", "gpu-*", "--name", "two", "--nodes", "2", "sh", "-c", script).check()
    each = {"big": bytes(400_000), "rank": b"0\n", "nodes/1/big": bytes(400_000), "nodes/1/rank": b"1\n"}
    assert contents(client.project / "offsite-results/two") == each
