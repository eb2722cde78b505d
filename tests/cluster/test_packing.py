"""A sweep that asks for shares runs several trials in each job."""

import os

import pytest
from formats.releases import as_released
from lab import SHORT_LIMIT, bash, gate, wait_until

TRIAL = bash("echo ready on $CUDA_VISIBLE_DEVICES with $OFFSITE_GPU_FRACTION", gate("go-{{i}}"))


def sweep(client, on, count, gpus, *options, job=TRIAL):
    values = ",".join(map(str, range(count)))
    return client.run("run", "-d", "--on", on, "--name", "s", "--gpus", gpus, "--grid", f"i={values}", *options, *job)


def trials(client):
    return sorted((run for run in client.json("ps") if run["name"].startswith("s/")), key=lambda run: run["name"])


def await_states(client, *wanted):
    def states():
        return [run["state"] for run in trials(client)]

    wait_until(lambda: states() == list(wanted), states)
    return trials(client)


def test_trials_share_a_job_and_each_ends_by_itself(lab, hpc, slurm):
    sweep(hpc, "hpc", 5, "0.25", "--cpus", "2", "--memory", "1GB", "--attempts", "2").check()
    runs = await_states(hpc, *["running"] * 5)
    places = [(run["job_id"], run["hosts"], run["gpu_ids"]) for run in runs]
    assert places[:4] == [places[0]] * 4 and places[4][0] != places[0][0]
    assert "--cpus-per-task=8 --mem=4G --gres=gpu:1" in slurm.calls("sbatch")[0]
    assert hpc.run("exec", "s/01", "--", "printenv", "OFFSITE_RUN", "OFFSITE_GPU_FRACTION").stdout == "s/01\n0.25\n"
    hpc.detach("--on", "hpc", "--name", "after", "--needs", "s/01", "true")

    hpc.run("stop", "s/00").check()
    lab.open_gate("go-1")
    hpc.run("wait", "after").check()
    node = next(node for node in slurm.nodes if node.name == runs[2]["hosts"][0])
    node.kill(f"keeper {hpc.show('s/02')['log_file'].partition('/attempts')[0]}")  # the supervisor too
    await_states(hpc, "stopped", "succeeded", "lost", "running", "running")

    lab.open_gate("go-3")
    wait_until(lambda: len(slurm.jobs()) == 2, slurm.jobs)  # the last trial's job, and the one after it
    hpc.run("stop", "s/04").check()
    assert hpc.run("logs", "s/03").stdout == f"ready on {runs[3]['gpu_ids'][0]} with 0.25\n"

    lab.open_gate("go-0")
    assert "gets one to itself" in hpc.run("resume", "s/00").check().stderr


def test_a_waiting_job_is_cancelled_with_its_last_trial_and_is_safe_from_the_release(hpc, slurm):
    sweep(hpc, "hpc", 2, "0.5", "-o", "scheduler_args=--hold").check()
    (job,) = slurm.jobs()
    (script,) = slurm.login.path("~/.offsite").glob("projects/*/*/*/*.sh")
    os.utime(script.parent, (0, 0))
    released = as_released(hpc, "0.1.0")
    assert {run["reason"] for run in released.json("ps")} == {"newer_format"}
    released.run("stop", "s/00")
    for client in (released, hpc):
        client.run("clean", "--on", "hpc").check()
    assert script.exists()
    await_states(hpc, "queued", "queued")

    hpc.run("stop", "s/00").check()
    assert list(slurm.jobs()) == [job]
    hpc.run("stop", "s/01").check()
    wait_until(lambda: not slurm.jobs(), slurm.jobs)
    os.utime(script.parent, (0, 0))
    hpc.run("clean", "--on", "hpc").check()
    assert not script.exists()


def test_only_the_trials_that_timed_out_go_on_in_the_next_job(hpc):
    job = bash("[ {{i}}$OFFSITE_ATTEMPT != 11 ] || sleep 600")
    sweep(hpc, "torque", 2, "0.5", "--attempts", "3", *SHORT_LIMIT, job=job).check()
    assert [run["attempt"] for run in await_states(hpc, "succeeded", "succeeded")] == [1, 2]


def test_a_preemption_reaches_every_trial_and_they_carry_on(hpc, slurm):
    slurm.add_settings(
        "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n"
        "PartitionName=spare Nodes=ALL PriorityTier=1 GraceTime=20\nPartitionName=urgent Nodes=ALL PriorityTier=9\n"
    )
    job = bash("echo ready {{i}}", "[ $OFFSITE_ATTEMPT = 2 ] || sleep 600")
    sweep(hpc, "hpc", 2, "0.5", "--partition", "spare", "--attempts", "2", job=job).check()
    await_states(hpc, "running", "running")
    wait_until(lambda: slurm.sh("squeue --steps -o %j").stdout.count("offsite-listener") == 2)
    slurm.sh("sbatch -p urgent -N2 --gres=gpu:4 -o /dev/null --wrap true", user="bob").check()
    await_states(hpc, "succeeded", "succeeded")
    assert [hpc.show(name)["earlier_attempts"][0]["state"] for name in ("s/00", "s/01")] == ["preempted"] * 2


def test_parallel_counts_trials_and_srun_is_not_packed(hpc):
    assert "--array=0-2%1\n" in sweep(hpc, "hpc", 9, "0.25", "--parallel", "6", "--dry-run").check().stdout
    assert "--array=0-4%1\n" in sweep(hpc, "hpc", 9, "0.25", "--parallel", "2", "--dry-run").check().stdout
    assert "--array=0-2\n" in sweep(hpc, "hpc", 9, "0.25", "--parallel", "9", "--dry-run").check().stdout
    apart = sweep(hpc, "hpc", 2, "0.25", job=["srun", "echo", "{{i}}"]).check()
    assert "each trial gets one to itself" in apart.stderr
    assert len({run["job_id"] for run in await_states(hpc, "succeeded", "succeeded")}) == 2


@pytest.mark.parametrize("pbs", [{"names_gpus": False}, {"form": "torque"}], indirect=True, ids=["count", "torque"])
def test_on_pbs_the_trials_of_a_job_have_one_card_between_them(lab, client, pbs):
    sweep(client, "pbs", 5, "1/3").check()
    runs = await_states(client, *["running"] * 5)
    cards = [(*run["hosts"], *run["gpu_ids"]) for run in runs]
    assert cards == [cards[0]] * 3 + [cards[3]] * 2 and cards[0] != cards[3]
    client.run("stop", "s/00").check()
    for number in range(5):
        lab.open_gate(f"go-{number}")
    await_states(client, "stopped", *["succeeded"] * 4)
