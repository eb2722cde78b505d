"""retry_on: a further attempt after the failures that it names, and after no others."""

import re

import pytest
from lab import BOARD, REPO, bash, gate, wait_until

from offsite.operations.planning.retries import CAUSES


def test_a_status_and_a_cause_are_retried_without_the_laptop_and_another_failure_is_final(lab, site):
    site.client.write("offsite.toml", '[jobs.train]\ncommand = "sh train.sh"\nattempts = 5\nretry_on = [75, "NCCL"]')
    script = f"""
        case $OFFSITE_ATTEMPT in
        1) exit 75 ;;
        2) echo "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp"; exit 1 ;;
        esac
        touch {BOARD}/third
        echo "RuntimeError: CUDA out of memory"; exit 1
    """
    site.client.write("train.sh", script)
    site.detach("--name", "x", "train")
    wait_until((lab.board / "third").exists, "the third attempt")
    site.client.run("wait", "x").check(1)
    shown = site.client.run("show", "x").check().stdout
    assert "3 of 5 (before it: 1 failed with status 75, 2 failed with status 1)" in shown
    assert "gpu_out_of_memory: The GPU ran out of memory." in shown


@pytest.mark.parametrize(
    "command",
    [["python3", "-c", "{}[0]"], ["false"], ["no-such-tool"], bash("kill -KILL $$"), ["-o", "setup=false", "true"]],
    ids=["exception", "exited", "missing_command", "killed", "build_failed"],
)
def test_the_word_that_show_prints_is_the_one_that_it_takes(client, command, request):
    client.run("run", "--name", "x", "--attempts", "2", "-o", "retry_on=75,nccl", *command)
    word = re.search(r"cause +(\w+): ", client.run("show", "x").stdout)[1]
    assert (word, client.show("x")["attempt"]) == (request.node.callspec.id, 1)
    client.run("run", "--name", "y", "--attempts", "2", "-o", f"retry_on={word}", *command)
    assert client.show("y").items() >= {"attempt": 2, "state": "failed"}.items()


def test_every_node_starts_again_after_one_has_failed(client, pool):
    job = bash(f"case $OFFSITE_ATTEMPT$OFFSITE_NODE_RANK in 10) {gate('never')} ;; 11) exit 137 ;; esac", "echo ran")
    options = ["--on", "gpu-*", "--nodes", "2", "--attempts", "3", "-o", "retry_on=75,137"]
    assert sorted(client.run("run", *options, *job).check().stdout.splitlines()) == ["[node 1] ran", "ran"]


def test_a_stop_is_never_retried(client):
    job = bash("trap 'exit 75' TERM", "echo ready", gate("never"))
    client.detach("--name", "x", "--attempts", "3", "-o", "retry_on=75,exited", *job)
    client.wait_for_log("x", "ready")
    client.run("stop", "x").check()
    assert client.show("x").items() >= {"state": "stopped", "attempt": 1, "exit_code": 75}.items()


def test_what_cannot_work_is_refused_or_named(client):
    for word, *said in (
        ("ncll", "Did you mean `nccl`?"),
        ("weather", "gpu_out_of_memory", "segfault"),
        ("0", "success"),
        ("256", "from 1 to 255"),
        ("-9", "128 + N"),
        ("stopped", "A stop is final"),
        ("pruned", "A stop is final"),
        ("no_checkpoint", "overwrite"),
    ):
        client.run("run", "--attempts", "2", "-o", f"retry_on=1,{word}", "true").refused(2, word, *said)
    assert client.json("ps", "--all") == []
    assert "no effect with one attempt" in client.run("run", "-o", "retry_on=1", "true").check().stderr
    said = client.run("run", "--attempts", "2", "-o", "retry_on=hold_expired,preempted", "true").check().stderr
    assert "`hold_expired` in `retry_on` changes nothing. With --attempts, another attempt follows it only" in said
    assert "on a cluster, and elsewhere only while `offsite run` follows" in said


def test_the_manual_lists_every_cause():
    page = (REPO / "docs/reference/exit-statuses.md").read_text()
    assert [cause for cause in CAUSES if f"`{cause}`" not in page] == []


def test_the_next_job_of_a_chain_follows_one_that_vanished(client, slurm):
    job = bash("[ $OFFSITE_ATTEMPT = 2 ] || kill -KILL $(ps -o ppid= $PPID) $PPID")
    client.detach("--on", "hpc", "--name", "x", "--attempts", "2", "-o", "retry_on=vanished", *job)
    assert client.json("wait", "x")["attempt"] == 2
    wait_until(lambda: not slurm.jobs(), slurm.jobs)


def test_a_shell_takes_neither_stall_nor_retry_on_from_its_job(client):
    client.write("offsite.toml", '[jobs.train]\ncommand = "true"\nstall = "1s"\nattempts = 2\nretry_on = [1]')
    said = client.run("shell", "train", "--name", "x", input="true\n").check().stderr
    assert "retry_on" not in said and not {"stall", "retry_on"} & set(client.show("x")["options"])
