"""Disks that have no hard links, or that cache what they know of a file."""

import json
import subprocess

import pytest
from lab import PYTHON, bash, gate, wait_until
from lab.altered import alter_agent
from lab.caching_disk import caching

NO_LINKS = """
import errno, os
def _refuse(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")
os.link = _refuse
"""


def test_a_host_without_hard_links_runs_builds_archives_and_resumes(lab, client, host):
    alter_agent(client, "shared/files", NO_LINKS)
    client.configure('[targets.nas]\nkind = "ssh"\nhost = "gpu-1"\nscratch = "~/scratch"\narchive = "~/archive"')
    client.write("data/rows", "1\n")
    keys = ["-o", "setup=true", "-o", 'data=["data"]', "-o", "output=~/fixed"]
    job = bash("cat data/rows >>$OFFSITE_OUTPUT_DIR/result", "cat data/rows >copy")

    client.run("run", "--on", "nas", "--name", "r", *keys, *job).check()
    client.write("data/more", "")
    client.run("resume", "r", "--sync").check()

    assert host.path("~/fixed/result").read_text() == "1\n1\n"
    assert host.path("~/archive/r/copy").read_text() == "1\n"
    assert not list(host.path("~").rglob("*.tmp"))
    client.run("doctor", "--on", "nas").check()


def test_without_hard_links_one_writer_wins_and_a_dead_one_is_outlasted(tmp_path):
    program = f"""{NO_LINKS}
import json, multiprocessing
from offsite.shared import files

def claim(writer):
    won = [name for name in range(200) if files.create_json(f"{tmp_path}/{{name}}", dict(writer=writer))]
    assert all(files.read_json(f"{tmp_path}/{{name}}") == dict(writer=writer) for name in won)
    return won

with multiprocessing.get_context("fork").Pool(4) as pool:
    print(json.dumps(sorted(sum(pool.map(claim, range(4)), []))))
os.mkdir("{tmp_path}/late.lock.tmp")
files.DEAD_LOCK_SECONDS = 0.1
assert files.create_json("{tmp_path}/late", dict())
"""
    assert json.loads(subprocess.check_output([PYTHON, "-c", program])) == list(range(200))


@pytest.fixture
def caching_login_node(client, slurm):
    with caching(client, slurm.login):
        yield


def test_a_login_node_that_caches_attributes_sees_each_change_at_once(lab, client, slurm, caching_login_node):
    job = bash("echo one | tee outputs/result", gate("more"), "echo two", gate(), "echo three | tee outputs/result")
    client.detach("--on", "cluster", "--name", "r", "-o", "scheduler_args=--hold", *job)
    assert client.show("r")["state"] == "queued"
    follower = client.spawn("logs", "-f", "r")

    slurm.sh(f"scontrol release {' '.join(slurm.jobs())}").check()

    client.wait_for_state("r", "running")
    assert client.run("exec", "r", "--", "hostname").check().stdout.startswith("node")
    follower.wait_for("one")
    wait_until(lambda: client.run("pull", "r").check() and (client.project / "offsite-results/r/outputs").exists())
    lab.open_gate("more")
    follower.wait_for("two")
    lab.open_gate()
    assert follower.wait().stdout == "one\ntwo\nthree\n"
    client.run("wait", "r").check()
    client.run("pull", "r").check()
    assert client.result("r", "outputs/result") == "three\n"
    client.run("resume", "r", "-o", "scheduler_args=[]").check()
    assert client.show("r")["attempt"] == 2


def test_a_held_job_is_released_by_a_login_node_that_caches_attributes(lab, client, slurm, caching_login_node):
    trial = bash(gate(), "echo {{n}} > outputs/n")
    client.detach("--on", "cluster", "--name", "sw", "--grid", "n=1,2", *trial)
    client.detach("--on", "cluster", "--name", "one", "--input", "n=sw/01:n", "cp", "n", "outputs/m")
    client.detach("--on", "cluster", "--name", "last", "--input", "m=one:m", "cat", "m")
    lab.open_gate()
    wait_until(lambda: not slurm.jobs(), slurm.jobs)
    assert client.run("logs", "last").stdout == "2\n"


@pytest.mark.parametrize("side", ["login node", "node"])
def test_a_hold_serves_at_once_though_either_side_caches_attributes(client, slurm, side):
    with caching(client, slurm.login if side == "login node" else slurm.nodes[0]):
        client.json("hold", "-d", "--on", "cluster", "--name", "dev", "--gpus", "1", "--partition", "debug")
        client.wait_for_log("dev", "is ready")
        for word, options in (("one", []), ("two", ["--no-queue"]), ("three", [])):
            client.write("word", word + "\n")
            result = client.run("run", "--on", "dev", "--name", "r", *options, *bash("cat word | tee copy")).check()
            assert result.stdout == client.result("r", "copy") == word + "\n"
        client.detach("--on", "dev", "--name", "long", *bash(gate()))
        client.run("stop", "dev").check()
        assert client.show("long")["state"] == "preempted"
        wait_until(lambda: not slurm.jobs(), slurm.jobs)


def test_what_pruned_trials_shared_is_removed_by_a_login_node_that_caches_attributes(client, slurm, caching_login_node):
    trial = bash("for epoch in 1 2 3; do echo loss={{n}}; done", "[ {{n}} = 1 ] || sleep 600", "echo loss=0")
    sweep = ["--grid", "n=2,1,3", "--grid", "seed=1,2", "--mean-over", "seed", "--metric", "loss", "--early-stop"]
    client.detach("--on", "cluster", "--name", "s", "--gpus", "1", "--time", "5m", *sweep, *trial)
    client.run("run", "--on", "cluster", "--needs", "s", "true").check()
    assert [each["reason"] for each in client.json("show", "s")] == ["exited"] * 2 + ["pruned"] * 4
    client.run("rm", "s").check()
    assert slurm.login.sh("ls -A /mnt/cached/offsite/projects/*/sweeps").check().stdout == ""


def test_a_folder_is_removed_whole_though_one_of_its_files_is_remembered_as_missing(slurm, client, caching_login_node):
    client.run("run", "--on", "cluster", "--name", "r", "true").check()
    late = client.show("r")["work_folder"] + "/outputs/late"
    slurm.sh(f"mkdir -p $(dirname {late}); test ! -e {late}").check()
    slurm.nodes[0].run("touch", late, user="alice").check()
    client.run("rm", "r").check()
    slurm.nodes[0].run("test", "!", "-e", late, user="alice").check()
