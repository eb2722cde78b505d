"""One allocation that is kept, and the runs inside it."""

import json
import re

import pytest
from formats.releases import as_released
from lab import BOARD, bash, gate, held, wait_until

SHOW = "echo $(hostname) has $CUDA_VISIBLE_DEVICES."
# It takes a moment to save, and then exits with 0, as Lightning does.
SAVER = bash("trap 'sleep 1; echo saved; exit 0' TERM", "echo ready", "sleep 600 & wait")


def hold(client, *options, on="hpc", name="dev"):
    client.json("hold", "-d", "--on", on, "--name", name, *options)
    client.wait_for_log(name, "is ready")
    return client.show(name)


def start(client, name, *words):
    client.detach("--on", "dev", "--name", name, *words)
    return client.wait_for_log(name, "ready")


def ended(client, name):
    client.run("wait", name)
    run = client.show(name)
    return run["state"], run["reason"]


def test_runs_start_in_a_hold_with_todays_code_and_no_new_job(lab, hpc, slurm):
    slurm.sh("sbatch -w node1 --gres=gpu:1 -o /dev/null --wrap 'sleep 600'", user="bob").check()
    wait_until(lambda: "RUNNING" in slurm.jobs().values())
    made = hold(hpc, "--gpus", "2", "--time", "20m", "--partition", "debug")
    assert (made["is_hold"], made["gpu_ids"]) == (True, [1, 2])
    slurm.forget_calls()

    for word in ("first", "second"):
        hpc.write("train.sh", f"echo {word}; echo {word} >made; exit 3")
        assert hpc.run("run", "--on", "dev", "--name", word, "bash", "train.sh").check(3).stdout == word + "\n"
        assert hpc.result(word, "made") == word + "\n"

    logs = [start(hpc, name, *bash(SHOW, "echo ready", gate(name))) for name in "ab"]
    assert [log.splitlines()[0] for log in logs] == ["node1 has 1.", "node1 has 2."]
    hpc.run("run", "--on", "dev", "--no-queue", "true").refused(75, "claimed by alice:a")
    hpc.run("run", "--on", "dev", "--gpus", "3", "true").refused(2, "can never fit", "2 x ")
    assert hpc.detach("--on", "dev", "--name", "c", *bash(SHOW))["state"] == "queued"
    (cards,) = hpc.json("gpus", "--on", "dev")
    assert (cards["host"], [(gpu["index"], gpu["free"]) for gpu in cards["gpus"]]) == ("dev", [(1, False), (2, False)])
    assert re.search(r"(?m)^dev +running +node1 +2\(#1,2\) .* 1\dm.* left", hpc.run("ps").stdout)
    lab.open_gate("b")
    hpc.run("wait", "c").check()
    assert hpc.run("logs", "c").stdout == "node1 has 2.\n"
    run = hpc.show("c")
    assert (run["target"], run["hold"], run["job_id"]) == ("hpc", "dev", made["job_id"])
    assert slurm.calls("sbatch", "srun") == []

    assert hpc.run("exec", "a", "--", *bash(SHOW)).check().stdout == "node1 has 1.\n"
    assert {run["name"] for run in hpc.json("stop", "--all", "--on", "dev")} == {"a"}
    assert (hpc.show("a")["state"], hpc.show("dev")["state"]) == ("stopped", "running")
    hpc.run("stop", "dev").check()
    slurm.sh("scancel -u bob", user="bob").check()


def test_a_stopped_hold_gives_its_runs_their_grace_and_they_carry_on_elsewhere(hpc, slurm):
    hold(hpc, "--gpus", "1")
    assert hpc.run("run", "--on", "dev", "--name", "again", "false").status == 1
    assert hpc.run("resume", "again", "--json").json()["hold"] == "dev"
    start(hpc, "a", *SAVER)
    hpc.detach("--on", "dev", "--name", "b", *bash(SHOW))

    hpc.run("stop", "dev").check()

    assert [ended(hpc, name) for name in "ab"] == [("preempted", "hold_ended")] * 2
    assert hpc.run("logs", "a").stdout == "ready\nsaved\n" and hpc.run("logs", "b").stdout == ""
    hpc.run("run", "--on", "dev", "true").refused(75, "takes no more runs", "offsite resume dev")
    assert hpc.json("run", "--on", "dev,hpc", "true")["hold"] is None
    resumed = hpc.json("resume", "b")
    assert (resumed["state"], resumed["hold"], len(resumed["gpu_ids"])) == ("succeeded", None, 1)
    hpc.json("resume", "dev", "-d")
    assert hpc.json("resume", "b", "--on", "dev")["hold"] == "dev"
    hpc.run("stop", "dev").check()


def test_runs_time_out_with_their_hold_and_a_following_client_carries_on(hpc):
    hpc.json("hold", "-d", "--on", "hpc", "--name", "dev", "--gpus", "2", "--time", "40s")
    hpc.detach("--on", "dev", "--name", "a", "--time", "1h", *SAVER)
    first_attempt = bash('[ "$OFFSITE_ATTEMPT" != 1 ] || sleep 600')
    followed = hpc.spawn("run", "--json", "--on", "dev", "--name", "b", "--attempts", "2", *first_attempt)
    wait_until(lambda: ("b", "running") in [(run["name"], run["state"]) for run in hpc.json("ps")])
    hpc.detach("--on", "dev", "--name", "c", "--gpus", "2", "echo", "ran")

    assert [ended(hpc, name) for name in "ac"] == [("timed_out", "hold_expired")] * 2
    assert hpc.run("logs", "a").stdout == "ready\nsaved\n" and hpc.run("logs", "c").stdout == ""
    assert ended(hpc, "dev") == ("timed_out", "time_limit")
    last = followed.wait().check().json()
    assert (last["attempt"], last["hold"]) == (2, None)


def test_a_run_that_had_to_end_well_before_its_hold_does_not_carry_on_in_it(hpc):
    hold(hpc, "--time", "40s")
    words = ["-o", "grace=1h", "--attempts", "2", *bash('[ "$OFFSITE_ATTEMPT" != 1 ] || sleep 600')]
    run = hpc.json("run", "--on", "dev", *words)
    assert (run["attempt"], run["hold"]) == (2, None)
    hpc.run("stop", "dev").check()


def test_a_suspended_hold_loses_no_time_and_its_runs_keep_their_grace(hpc, slurm):
    def deadline(name):
        (file,) = slurm.login.path("~/.offsite").glob(f"projects/*/runs/{name}/attempts/1/status.json")
        return json.loads(file.read_text())["deadline"]

    made = hold(hpc, "--time", "40s")
    start(hpc, "a", "-o", "grace=1h", *SAVER)
    before = wait_until(lambda: hpc.show("a")["deadline"])
    # Slurm takes two seconds to stop a job.
    slurm.sh(f"scontrol suspend {made['job_id']}; sleep 7; scontrol resume {made['job_id']}", user=None).check()
    assert ended(hpc, "a") == ("timed_out", "hold_expired")
    assert 1 < deadline("a") - before < deadline("dev") - made["deadline"] + 1.5
    assert hpc.run("logs", "a").stdout == "ready\nsaved\n"
    hpc.run("stop", "dev").check()


def test_a_raised_limit_reaches_the_runs_of_a_hold_but_does_not_raise_their_own(hpc, slurm):
    made = hold(hpc, "--time", "70s")
    start(hpc, "a", "-o", "grace=25s", *SAVER)
    start(hpc, "own", "--time", "2m", "-o", "grace=25s", *SAVER)
    slurm.sh(f"scontrol update JobId={made['job_id']} TimeLimit=30", user=None).check()
    wait_until(lambda: all(hpc.show(name)["deadline"] > made["deadline"] for name in ("a", "own")))
    limits = [run["deadline"] - run["started_at"] for run in map(hpc.show, ("a", "own"))]
    assert limits[0] > 25 * 60 and abs(limits[1] - 120) < 10
    hpc.run("stop", "dev").check()


def test_a_hold_that_is_being_stopped_takes_no_runs_and_ends_without_its_client(lab, hpc):
    hold(hpc)
    start(
        hpc, "a", "-o", "grace=10m", *bash(f"trap 'echo saving; {gate()}; exit' TERM", "echo ready", "sleep 600 & wait")
    )
    stop = hpc.spawn("stop", "dev")
    hpc.wait_for_log("a", "saving")
    stop.kill()
    hpc.drop_connections()
    hpc.run("run", "--on", "dev", "true").refused(75, "takes no more runs")
    lab.open_gate()
    assert (ended(hpc, "a"), ended(hpc, "dev")) == (("preempted", "hold_ended"), ("stopped", "stopped"))


def test_runs_that_waited_for_a_hold_start_in_their_order(hpc, slurm):
    hpc.json("hold", "-d", "--on", "hpc", "--name", "dev", "--gpus", "1", "-o", "scheduler_args=--hold")
    for name in "abcde":
        hpc.detach("--on", "dev", "--name", name, *bash(f"printf {name} >>~/order"))
    slurm.sh("scontrol release " + hpc.show("dev")["job_id"]).check()
    hpc.run("wait", "e").check()
    assert slurm.login.path("~/order").read_text() == "abcde"
    hpc.run("stop", "dev").check()


def test_a_driver_that_failed_when_the_hold_started_is_asked_again(hpc, slurm):
    slurm.nodes[0].gpus.break_driver()
    hold(hpc, "--gpus", "2", "--partition", "debug")
    hpc.run("run", "--on", "dev", "true").refused(125, "cannot be read", "nvidia-smi")
    slurm.nodes[0].gpus.repair()
    assert hpc.run("run", "--on", "dev", *bash(SHOW)).check().stdout == "node1 has 0.\n"
    hpc.run("stop", "dev").check()


def test_a_hold_is_a_target_for_jobs_for_builds_and_for_top(lab, hpc, slurm):
    hpc.write("offsite.toml", '[jobs.a]\ncommand = "echo $X"\non = "dev"\nper_target.dev.env.X = "its own"')
    hold(hpc, "--gpus", "1")
    assert hpc.run("run", "a").check().stdout == "its own\n"
    hpc.run("env", "build", "a").check()
    assert len(slurm.calls("sbatch")) == 1
    hpc.run("run", "--on", "hpc", "--name", "outside", "true").check()
    start(hpc, "inside", *held())
    top = hpc.spawn("top", "--on", "dev", terminal=True).wait_for("claimed by")
    top.type("q")
    assert "outside" not in top.wait().check().stdout
    hpc.run("stop", "dev").check()


def test_top_shows_a_run_as_the_release_last_saw_it_without_a_word_of_holds(client, host):
    as_released(client, "0.1.0").run("run", "--on", host.name, "--name", "earlier", "true").check()
    client.drop_connections()
    host.stop_sshd()
    top = client.spawn("top", terminal=True).wait_for("Log of earlier")
    top.type("q")
    top.wait().check()


def test_a_runs_own_limit_holds_and_its_next_attempt_stays_in_the_hold(hpc, slurm):
    hold(hpc, "--time", "20m")
    words = ["--time", "4s", "--attempts", "2", *bash('[ "$OFFSITE_ATTEMPT" != 1 ] || sleep 600')]
    run = hpc.json("run", "--on", "dev", *words)
    assert (run["attempt"], run["hold"], run["gpu_ids"], len(slurm.calls("sbatch"))) == (2, "dev", [], 1)
    hpc.run("stop", "dev").check()


@pytest.mark.parametrize("blow", ["cancel", "preempt", "lose the node", "kill the server"])
def test_whatever_ends_the_allocation_its_runs_are_preempted(hpc, slurm, blow):
    if blow == "preempt":
        preemption = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
        slurm.add_settings(preemption + "PartitionName=spare Nodes=ALL GraceTime=900\n")
        slurm.add_settings("PartitionName=urgent Nodes=ALL PriorityTier=9\n")
    made = hold(hpc, "--gpus", "1", *(["--partition", "spare"] if blow == "preempt" else []))
    (node,) = [node for node in slurm.nodes if node.name in made["hosts"]]
    start(hpc, "a", *SAVER)
    start(hpc, "hasty", "--gpus", "0", *bash("trap 'exit 0' TERM", "echo ready", "sleep 600 & wait"))
    hpc.detach("--on", "dev", "--name", "b", "true")

    if blow == "cancel":
        slurm.sh(f"scancel {made['job_id']}").check()
    elif blow == "preempt":
        slurm.sh("sbatch -p urgent -N2 --gres=gpu:4 -o /dev/null --wrap true", user="bob").check()
    elif blow == "lose the node":
        slurm.lose(node)
    else:
        node.kill("offsite.agent.attempt.hold_server")

    assert [ended(hpc, name)[0] for name in ("a", "hasty", "b")] == ["preempted"] * 3
    assert blow != "preempt" or "saved" in hpc.run("logs", "a").stdout
    hpc.run("wait", "dev")


def test_an_idle_hold_releases_itself_but_not_while_a_run_is_live(lab, hpc, slurm):
    blocker = slurm.sh("sbatch --parsable -N2 --gres=gpu:4 -o /dev/null --wrap 'sleep 600'", user="bob").check()
    wait_until(lambda: "RUNNING" in slurm.jobs().values())
    hpc.json("hold", "-d", "--on", "hpc", "--name", "dev", "--gpus", "1", "--idle", "1s")
    hpc.detach("--on", "dev", "--name", "a", *bash("sleep 3", "echo ready", gate()))
    hpc.detach("--on", "dev", "--name", "unfit", "--gpus", "h100", "true")
    assert hpc.show("a")["reason"] == "waiting_for_hold"
    hpc.run("run", "--on", "dev", "--gpus", "2", "true").refused(2, "has asked for 1 GPUs")
    slurm.sh(f"scancel {blocker.stdout}", user="bob").check()

    hpc.wait_for_log("a", "ready")
    assert hpc.show("dev")["state"] == "running" and ended(hpc, "unfit") == ("failed", "never_fits")
    lab.open_gate()
    assert (ended(hpc, "dev"), ended(hpc, "a")) == (("succeeded", "idle"), ("succeeded", "exited"))


def test_a_run_whose_processes_are_killed_is_found_lost_and_the_hold_goes_on(hpc, slurm):
    made = hold(hpc, "--gpus", "1")
    (node,) = [node for node in slurm.nodes if node.name in made["hosts"]]
    start(hpc, "a", *held())
    node.kill("offsite.agent.attempt.dispatcher")
    assert ended(hpc, "a") == ("lost", "supervisor_killed")
    hpc.run("run", "--on", "dev", "true").check()
    hpc.run("stop", "dev").check()


def test_a_sweep_and_a_batch_script_run_as_on_a_lab_server(hpc, slurm):
    made = hold(hpc, "--gpus", "2")
    slurm.forget_calls()
    exclusive = f"flock -n {BOARD}/gpu-$CUDA_VISIBLE_DEVICES sleep 0.3"
    trials = hpc.json("run", "--on", "dev", "--grid", "x=1,2,3,4,5", *bash("echo {{x}}", exclusive))
    assert {trial["state"] for trial in trials} == {"succeeded"}
    hpc.write("job.sbatch", "#!/bin/bash\n#SBATCH --gres=gpu:1 --mem=1G\nsrun echo $SLURM_JOB_ID $SLURM_GPUS_ON_NODE\n")
    result = hpc.run("run", "--on", "dev", "job.sbatch").check()
    assert result.stdout.split()[0] != made["job_id"] and result.stdout.split()[1] == "1"
    assert "`memory` has no effect in the hold dev" in result.stderr and slurm.calls("sbatch", "srun") == []
    hpc.run("stop", "dev").check()


@pytest.mark.parametrize("target", ["dev", "hpc"])
def test_a_sweep_that_grows_runs_its_failed_and_its_new_trials_as_one_launch(hpc, slurm, target):
    hold(hpc)
    trial = bash("[ {{x}}$OFFSITE_ATTEMPT != a1 ] && [ {{x}}$OFFSITE_ATTEMPT != b1 ]")
    hpc.run("run", "--on", target, "--name", "s", "--grid", "x=a,b,c", *trial).check(1)
    slurm.forget_calls()
    hpc.run("run", "--on", target, "--name", "s", "--grid", "x=a,b,c,d,e", *trial).check()
    assert [run["attempt"] for run in hpc.json("ps", "s")] == [2, 2, 1, 1, 1]
    assert len(slurm.calls("sbatch")) == (target == "hpc")
    hpc.run("stop", "dev").check()


def test_runs_share_a_card_of_a_hold(hpc):
    hold(hpc, "--gpus", "1")
    job = bash("echo $OFFSITE_GPU_FRACTION of $CUDA_VISIBLE_DEVICES", "echo ready", gate())
    assert [start(hpc, name, "--gpus", "0.5", "--no-queue", *job) for name in "ab"] == ["0.5 of 0\nready\n"] * 2
    hpc.run("run", "--on", "dev", "--gpus", "0.5", "--no-queue", "true").refused(75, "shared (1) by alice:a, alice:b")
    hpc.run("stop", "dev").check()


def test_another_laptop_finds_the_hold(hpc):
    hold(hpc)
    hpc.sh("rm -r ~/.local/state/offsite/index").check()
    assert hpc.json("run", "--on", "dev", "true")["hold"] == "dev"
    hpc.run("run", "--on", "dev", "--nodes", "2", "true").refused(2, "--nodes", "one node")
    hpc.run("hold", "--on", "dev", "--name", "inner").refused(2, "dev has none")
    hpc.run("hold", "--on", "hpc", "--name", "dev").refused(2, "taken by a live run")
    hpc.run("run", "--on", "dev", "--name", "dev", "--replace", "true").refused(2, "the hold itself")
    hpc.run("run", "--on", "dev", "--needs", "dev", "true").refused(2, "cannot wait for that hold")
    hpc.run("stop", "dev").check()
    hpc.run("resume", "dev", "--", "more").refused(2, "no command to take arguments")


def test_what_cannot_be_a_hold_is_refused(hpc, slurm, host):
    for on in ("local", host.name):
        hpc.run("hold", "--on", on).refused(2, f"{on} has none")
    hpc.run("hold", "--on", "hpc", "--name", "torque").refused(2, "name of a target")
    hpc.run("hold", "--on", "hpc", "-o", "nodes=2").refused(2, "one node")
    hpc.run("hold", "--on", "hpc", "-o", "image=ubuntu").refused(2, "no use for `image`")
    hpc.run("hold", "--on", "hpc", "--gpus", "0.5").refused(2, "whole GPUs")
    hpc.run("hold", "--on", "hpc", "--idle", "20").refused(2, "idle")
    hpc.run("run", "--name", "train", "true").check()
    hpc.run("hold", "--on", "hpc", "--name", "train").refused(2, "it is no hold")
    assert "--gres=gpu:2" in hpc.run("hold", "--on", "hpc", "--gpus", "2", "--dry-run").check().stdout
    assert slurm.calls("sbatch") == []


@pytest.mark.parametrize(
    "pbs", [{"form": "pro"}, {"form": "torque"}, {"names_gpus": False}], indirect=True, ids=["pro", "torque", "count"]
)
def test_a_hold_on_pbs(client, pbs):
    made = hold(client, "--gpus", "2", on="pbs")
    logs = [start(client, name, *bash(SHOW, SAVER[2])) for name in "ab"]
    assert [log.splitlines()[0] for log in logs] == ["mom1 has 0.", "mom1 has 1."]
    assert sum(call.startswith("qsub") for call in pbs.calls) == 1
    pbs.login.run("bash", "-lc", f"qdel {made['job_id']}", user="alice").check()
    assert [ended(client, name) for name in "ab"] == [("preempted", "hold_ended")] * 2
    assert "saved" in client.run("logs", "a").stdout
