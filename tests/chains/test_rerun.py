"""`rerun`: a new run from what an earlier one was made of."""

import pytest
from lab import bash

JOB = """
    [jobs.train]
    command = "cat code.txt rows.txt; echo {{lr}} $SEED $*; ls outputs; touch outputs/last.pt"
    name = "first"
    vars.lr = "0.1"
    data = ["rows.txt"]
    checkpoint = "outputs/last.pt"
"""


@pytest.mark.parametrize("elsewhere", [False, True])
def test_it_repeats_code_options_and_data_from_a_second_laptop(lab, client, pool, elsewhere):
    client.configure('[targets.lab]\nhost = "gpu-1"\nenv.SEED = "7"')
    client.write("offsite.toml", JOB)
    client.write("code.txt", "then\n")
    client.write("rows.txt", "rows\n")
    first = client.run("run", "train", "--on", "lab", "--set", "lr=0.3", "--note", "the first").check().stdout
    assert first == "then\nrows\n0.3 7\n"

    other = lab.client()
    other.configure('[targets.lab]\nhost = "gpu-1"\nenv.SEED = "8"')
    other.write("code.txt", "now\n")
    again = other.run("rerun", "first", "--name", "second", *(["--on", "gpu-2"] * elsewhere)).check()
    if elsewhere:
        assert again.stdout == "then\nrows\n0.3\n" and "because of the target: env" in again.stderr
    else:
        assert again.stdout == first and "warning" not in again.stderr
    before, after = other.show("first"), other.show("second")
    assert (after["rerun_of"], after["attempt"], after.get("note"), before["attempt"]) == (before["id"], 1, None, 1)
    assert other.run("rerun", "second", "--set", "lr=1").check().stdout.startswith("then\nrows\n1")
    other.run("rerun", "first", "--name", "second").refused(2, "already a run called second", "--fresh")
    other.run("rerun", "first", "--name", "first", "--fresh").refused(2, "a name of its own")
    other.run("rerun", "first", "--name", "second", "--fresh").check()


def test_a_trial_or_a_whole_sweep_is_repeated(client, host):
    client.run("run", "--on", host.name, "--name", "sw", "--grid", "lr=1,2", "echo", "{{flags}}").check()
    assert client.run("rerun", "sw/01", "--name", "one", "--", "--seed", "3").check().stdout == "--lr=2 --seed 3\n"
    assert client.run("resume", "one").check().stdout == "--lr=2 --seed 3\n"
    client.run("rerun", "sw/01", "--set", "lr=5").refused(2, "--set lr")
    trials = client.json("rerun", "sw", "--name", "again")
    assert [(run["name"], run["settings"]) for run in trials] == [("again/00", {"lr": "1"}), ("again/01", {"lr": "2"})]
    assert client.run("logs", "again/00").stdout == "--lr=1\n"


def test_what_cannot_be_held_equal_is_named_or_refused(client, host):
    on = ["run", "--on", host.name]
    client.run(*on, "--name", "there", "--in-place", "~", "true").check()
    client.run("rerun", "there").refused(2, "ran in place")
    client.run(*on, "--name", "fixed", "-o", "output=~/out", "true").check()
    client.run("rerun", "fixed").refused(2, "over the results of fixed")
    client.run("rerun", "fixed", "-o", "output=~/out2").check()

    client.write("rows.txt", "then\n")
    client.env["TOKEN"] = "hunter2"
    client.run(*on, "--name", "a", "--secret", "TOKEN", "--data", "rows.txt", *bash("cat rows.txt")).check()
    client.run("resume", "a").check()
    client.write("rows.txt", "now\n")
    host.sh("rm -r /home/alice/.offsite/projects/project/data").check()
    again = client.run("rerun", "a").check()
    assert again.stdout == "now\n"
    for notice in ("today's is sent", "read again: TOKEN", "launched more than once"):
        assert notice in again.stderr


def test_a_dry_run_changes_nothing(client, host):
    client.run("run", "--on", host.name, "--name", "a", "echo", "one").check()
    plan = client.run("rerun", "a", "--dry-run").check().stdout
    assert "echo one" in plan and "that of a" in plan and len(client.json("ps")) == 1


def test_the_command_is_the_same_or_its_change_is_named(client, pool):
    pool[0].install("torchrun", '#!/bin/sh\necho "$@" on $CUDA_VISIBLE_DEVICES')
    client.write("train.py", "")
    client.write("~/.config/offsite/config.toml", '[targets.lab]\nhost = "gpu-1"\ngpus = 2')
    first = client.run("run", "--on", "lab", "--name", "a", "torchrun", "--nproc-per-node=4", "train.py").check()
    client.write("~/.config/offsite/config.toml", '[targets.lab]\nhost = "gpu-1"')
    assert client.run("rerun", "a").check().stdout == first.stdout == "--nproc-per-node=2 train.py on 0,1\n"

    client.write("offsite.toml", 'jobs.j = { command = "echo 32", per_target.gpu-2.command = "echo 256" }')
    client.run("run", "j", "--on", "lab", "--name", "b").check()
    assert "It was: echo 32" in client.run("rerun", "b", "--on", "gpu-2").check().stderr
    assert client.json("rerun", "b", "--gpu-ids", "0,1")["gpu_ids"] == [0, 1]


def test_an_option_that_is_given_one_at_a_time_adds_to_the_runs_own(client, host):
    client.write("rows", "then\n")
    client.env |= {"A": "secret-a", "B": "secret-b"}
    job = bash("cat rows; cat more 2>/dev/null; echo $A $B")
    client.run("run", "--on", host.name, "--name", "a", "--data", "rows", "--secret", "A", *job).check()
    client.write("rows", "now\n")
    client.write("more", "more\n")
    assert (
        client.run("rerun", "a", "--data", "more", "--secret", "B").check().stdout == "then\nmore\nsecret-a secret-b\n"
    )
