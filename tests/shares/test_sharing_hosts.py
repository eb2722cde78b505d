"""Shares of a GPU on plain hosts."""

import re

import pytest
from formats.releases import as_released
from lab import BOARD, bash, gate, held, wait_until
from lab.containers import IMAGE, add_podman, stop_podman


@pytest.fixture
def card(lab):
    """A host with one GPU."""
    return lab.add_host("one", gpus=1)


def start(client, host, name, gpus, *options):
    return client.detach("--on", host.name, "--name", name, "--gpus", gpus, *options, *held(name))


def has_room(client, host, gpus):
    result = client.run("run", "--on", host.name, "--gpus", gpus, "--no-queue", "true")
    assert result.status in (0, 75), result.output
    return result.status == 0


def states(client):
    return {run["name"]: run["state"] for run in client.json("ps")}


def test_shares_fill_a_card_before_they_take_another_and_are_shown(client, host):
    sizes = {"a": "0.5", "b": "a100:0.75", "c": "0.25", "d": "0.25"}
    runs = [start(client, host, name, size) for name, size in sizes.items()]
    assert [(run["gpu_ids"], run["gpu_fraction"]) for run in runs] == [
        ([0], 0.5),
        ([1], 0.75),
        ([1], 0.25),
        ([0], 0.25),
    ]
    assert start(client, host, "whole", "1")["gpu_ids"] == [2]
    assert start(client, host, "chosen", "0.25", "--gpu-ids", "3")["gpu_ids"] == [3]
    assert start(client, host, "forced", "0.5", "--gpu-ids", "1", "--force")["gpu_ids"] == [1]

    assert [gpu.get("share_left") for gpu in client.json("gpus", "--on", host.name)[0]["gpus"]] == [0.25, 0, None, 0.75]
    assert "shared (0.75) by alice:a, alice:d" in client.run("gpus", "--on", host.name).stdout
    assert "0.75(#1)" in client.run("ps").stdout
    assert "0.75 (#1)" in client.run("show", "b").stdout
    too_large = client.run("run", "--on", host.name, "--gpus", "0.25", "--gpu-memory", "20GB", "true")
    too_large.refused(2, "0.25 x GPU", "never fit")
    client.run("stop", "--all").check()


def test_a_shared_card_is_taken_for_everyone_else_until_its_last_share_has_gone(lab, client, card):
    bob, released = lab.client(user="bob"), as_released(client, "0.1.0")
    start(client, card, "first", "0.25")
    client.detach("--on", card.name, "--name", "second", "--gpus", "0.25", "sleep", "6000")
    first = next(each for each in card.processes() if f"{BOARD}/first" in each.command)
    by_pid = {each.pid: each for each in card.processes()}
    card.signal([by_pid[first.parent].parent, first.parent, first.pid], 9)  # its keeper, supervisor and job
    client.wait_for_state("first", "lost")

    assert not has_room(bob, card, "0.25")
    assert not has_room(client, card, "1")
    assert not has_room(released, card, "1")
    assert not has_room(client, card, "0.8")
    assert has_room(client, card, "0.75")

    start(released, card, "old", "1")
    client.run("stop", "second").check()
    client.wait_for_log("old", "ready")
    assert not has_room(client, card, "0.25")
    client.run("stop", "old").check()
    assert has_room(bob, card, "0.25")


def test_shares_that_start_together_never_exceed_a_card(lab, client, card):
    launch = ("run", "-d", "--on", card.name, "--gpus", "1/3", "--name")
    for process in [client.spawn(*launch, f"r{n}", *held()) for n in range(5)]:
        process.wait().check()
    wait_until(lambda: sorted(states(client).values()) == ["queued"] * 2 + ["running"] * 3, lambda: states(client))
    assert len(client.json("gpus", "--on", card.name)[0]["gpus"][0]["claims"]) == 3
    lab.open_gate()
    wait_until(lambda: set(states(client).values()) == {"succeeded"})


def test_a_sharers_own_use_leaves_room_and_a_strangers_does_not(client, card):
    job = bash("env -i sleep 6000 & echo worker $!", "wait")
    client.detach("--on", card.name, "--name", "r", "--gpus", "0.25", *job)
    own = (int(re.search(r"worker (\d+)", client.wait_for_log("r", "worker"))[1]), "python", 15000)
    card.gpus.change(0, used_mib=15400, processes=(own,))
    assert has_room(client, card, "0.25")

    card.gpus.change(0, used_mib=25000)
    assert not has_room(client, card, "0.25")
    by_hand = card.spawn("sleep", "7000", user="alice")
    stranger = wait_until(lambda: [each for each in card.processes() if each.command == "sleep 7000"])[0]
    card.gpus.change(0, used_mib=15900, processes=(own, (stranger.pid, "python", 500)))
    assert not has_room(client, card, "0.25")
    assert "shared (0.25) by alice:r, and also used by alice" in client.run("gpus", "--on", card.name).stdout
    by_hand.kill()
    client.run("stop", "r").check()


def test_shares_do_not_pass_a_whole_card_run_that_came_first(lab, client, card):
    bob = lab.client(user="bob")
    start(client, card, "early", "0.25")
    start(bob, card, "whole", "1")
    wait_until(lambda: client.json("gpus", "--on", card.name)[0]["gpus"][0]["waiting"])
    assert start(client, card, "late", "0.25")["state"] == "queued"
    lab.open_gate("early")
    bob.wait_for_log("whole", "ready")
    assert client.show("late")["state"] == "queued"
    lab.open_gate("whole")
    lab.open_gate("late")
    client.run("wait", "late").check()


def test_a_sweep_spreads_by_the_shares_that_each_host_has_room_for(lab, client, pool):
    pool[0].gpus.occupy(0)
    pool[2].gpus.occupy(0, 1)
    client.write("offsite.toml", f"[jobs.s]\ngpus = 0.5\ncommand = '{gate()} # {{{{i}}}}'\n")
    client.detach("s", "--on", "gpu-*", "--name", "s", "--grid", "i=1,2,3,4,5,6")
    wait_until(lambda: list(states(client).values()) == ["running"] * 6, lambda: states(client))
    places = sorted((run["host"], *run["gpu_ids"]) for run in client.json("ps"))
    assert places == sorted([("gpu-1", 1), ("gpu-2", 0), ("gpu-2", 1)] * 2)
    lab.open_gate()
    client.run("wait", "s").check()


def limits_in(text):
    return dict(re.findall(r"(?m)^(OFFSITE_GPU_FRACTION|(?:XLA|TF|CUPY|PYTORCH)_\w+)=(.*)$", text))


def test_the_limits_reach_the_job_its_container_exec_and_a_resumed_attempt(lab, client):
    host = lab.add_host("boxed", gpus=1, hide=["docker"])
    add_podman(host)
    limits = {
        "OFFSITE_GPU_FRACTION": "0.25",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.25",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUPY_GPU_MEMORY_LIMIT": "25%",
        "PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.25",
    }
    share = ("--on", host.name, "--gpus", "0.25")
    client.detach(*share, "--name", "boxed", "--image", IMAGE, "sh", "-c", "env; echo ready; sleep 600")
    assert limits_in(client.wait_for_log("boxed", "ready")) == limits
    assert limits_in(client.run("exec", "boxed", "--", "env").check().stdout) == limits
    client.run("stop", "boxed").check()
    stop_podman(host)

    client.python(f"import offsite; offsite.run(['env'], on='{host.name}', name='r', gpus=0.25).wait()").check()
    for again in ("resume", "rerun"):
        assert limits_in(client.run(again, "r").check().stdout) == limits
    assert limits_in(client.run("resume", "r", "--gpus", "1").check().stdout) == {}

    own = ("--env", "XLA_CLIENT_MEM_FRACTION=0.1", "--env", "CUPY_GPU_MEMORY_LIMIT=5%")
    seen = limits_in(
        client.run("run", *share, *own, "-o", "activate=export PYTORCH_ALLOC_CONF=x", "env").check().stdout
    )
    del limits["XLA_PYTHON_CLIENT_MEM_FRACTION"]
    assert seen == limits | {"XLA_CLIENT_MEM_FRACTION": "0.1", "CUPY_GPU_MEMORY_LIMIT": "5%", "PYTORCH_ALLOC_CONF": "x"}


RACE = """
import multiprocessing, random, time
from offsite.agent.gpus import claims

def race(seed):
    choice = random.Random(seed).choice
    for _ in range(200):
        sharer, parts = choice([1, 1, 1, 2]), choice([2500, 5000, 7500, 10000])
        held = claims.claim("GPU-0", "r", False, share=claims.Share(str(sharer), parts) if parts < 10000 else None)
        for change in (parts, -parts) if held else ():
            with taken.get_lock():
                taken[sharer] += change
                taken[0] = max(taken[0], taken[1] + taken[2])
                assert not (taken[1] and taken[2])
            time.sleep(0.002)
        claims.release(held or [])

taken = multiprocessing.Array("i", 3)  # the most so far, and each sharer's parts
multiprocessing.get_context("fork").Pool(6).map(race, range(6))
print(taken[0])
"""


def test_racing_claims_never_exceed_a_card_or_mix_users(client):
    assert client.python(RACE).check().stdout == "10000\n"
