"""What `usage` counts."""

import os
import shutil
import time

from budgets.figures import HOUR, about, backdate, set_budget, taken
from formats.releases import as_released
from lab import bash, held


def test_every_attempt_counts_within_the_period_and_neither_fresh_nor_rm_hands_it_back(client, host, lab):
    client.run("run", "--on", "gpu-1", "--name", "r", "--gpus", "2", "true").check()
    client.run("resume", "r", "--gpus", "0.25").check()
    client.run("resume", "r", "--gpus", "all").check()
    backdate(host, "r", 170, 165)  # three of its hours are within the week
    backdate(host, "r", 10, 6, attempt=2)
    backdate(host, "r", 3, 1, attempt=3)
    assert client.json("usage")["gpu_hours"] == about(2 * 3 + 0.25 * 4 + 4 * 2)

    client.run("run", "--on", "gpu-1", "--name", "r", "--fresh", "--gpus", "0", "true").check()
    assert taken(client) == about(15)
    client.run("rm", *(run["name"] for run in client.json("ps"))).check()
    assert taken(client) == about(15)
    other = lab.client()
    other.configure('[targets.lab]\nhost = "gpu-1"')
    assert taken(other) == about(15)


def test_a_moved_run_counts_once_and_a_run_on_two_nodes_twice(client, pool):
    client.run("run", "--on", "gpu-1", "--name", "r", "true").check()
    backdate(pool[0], "r", 3, 0)
    client.run("resume", "r", "--on", "gpu-2").check()
    assert taken(client) == about(3)
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1", "gpu-2"]')
    client.detach("--on", "lab", "--name", "wide", "--nodes", "2", "--gpus", "2", "--time", "1h", *held())
    assert taken(client) == about(3 + 4)
    client.run("stop", "wide").check()


def test_live_and_queued_runs_count_at_their_limits_and_one_without_a_limit_is_named(client, host):
    client.detach("--on", "gpu-1", "--name", "endless", *held())
    client.detach("--on", "gpu-1", "--name", "fit", "--gpus", "2", "--time", "2h", "--attempts", "3", *held())
    client.detach("--on", "gpu-1", "--name", "next", "--gpus", "all", "--time", "30m", *held())
    usage = client.json("usage")
    assert (usage["reserved"]["gpu_hours"], usage["live_runs"]) == (about(12 + 2), 3)
    assert [each["name"] for each in usage["largest"]] == ["fit", "next", "endless"]
    assert usage["notices"] == ["Without a time limit, only the hours so far are counted for endless."]
    client.run("stop", "--all").check()
    assert taken(client) == about(0)


def test_a_further_attempt_that_has_begun_is_no_longer_reserved(client, host):
    job = bash('touch state; test "$OFFSITE_ATTEMPT" = 1 && exit 3', "echo ready; sleep 600")
    client.detach("--on", "gpu-1", "--name", "r", "--time", "1h", "--attempts", "3", "-o", "retry_on=3", *job)
    client.wait_for_log("r", "ready")
    assert taken(client) == about(2)
    client.run("stop", "r").check()


def test_a_hold_counts_in_place_of_its_runs_and_packed_trials_divide_their_gpu(client, slurm):
    set_budget(client, "gpu_hours = 6")
    client.run("hold", "-d", "--on", "hpc", "--name", "dev", "--gpus", "2").refused(2, "--time")
    client.json("hold", "-d", "--on", "hpc", "--name", "dev", "--gpus", "2", "--time", "2h")
    client.detach("--on", "dev", "--name", "inside", "--gpus", "2", *held())
    client.wait_for_state("inside", "running")
    assert taken(client) == about(4)

    shares = ["--on", "hpc", "--gpus", "0.5", "--time", "1h"]
    client.run("run", "-d", *shares, "--grid", "n=1,2,3,4,5", *held()).refused(75, "could take 3.")
    client.detach(*shares, "--grid", "n=1,2,3", *held())
    assert taken(client) == about(6)
    client.run("stop", "--all").check()


def test_the_runs_of_release_0_1_count(client, host):
    old = as_released(client, "0.1.0")
    old.run("run", "--on", "gpu-1", "--name", "old", "--gpus", "2", "true").check()
    backdate(host, "old", 3, 1)
    old.detach("--on", "gpu-1", "--name", "live", "--time", "1h", *held())
    assert taken(client) == about(5)
    client.run("stop", "live").check()


def test_a_lost_run_counts_until_its_last_sign_of_life(client, host):
    client.detach("--on", "gpu-1", "--name", "r", *held())
    client.wait_for_log("r", "ready")
    host.reboot()
    client.wait_for_state("r", "lost")
    backdate(host, "r", 2, -48)  # nobody looked for two days
    assert taken(client) == about(2)


def test_the_records_of_a_run_that_ended_long_ago_are_read_only_once(client, host):
    client.run("run", "--on", "gpu-1", "--name", "r", "true").check()
    backdate(host, "r", 3, 1)
    assert taken(client) == about(2)
    (folder,) = host.path("~/.offsite").glob("projects/*/runs/r")
    backdate(host, "r", 5, 0)
    for name, hours in (("attempts", 2), ("summary.json", 1)):
        os.utime(folder / name, (time.time() - hours * HOUR,) * 2)
    assert taken(client) == about(2)
    shutil.rmtree(client.home / ".local/state/offsite/usage")
    assert taken(client) == about(7)


def test_a_damaged_run_is_named(client, host):
    client.run("run", "--on", "gpu-1", "--name", "r", "true").check()
    next(host.path("~/.offsite").glob("projects/*/runs/r/attempts/1/spec.json")).write_text("{")
    assert client.json("usage")["notices"] == ["The records of r cannot be read, and are not counted."]
