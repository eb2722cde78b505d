"""The example trainer, over several attempts and several nodes."""

import itertools
import re
import time
from signal import SIGCONT, SIGSTOP

import pytest
from lab import PYTHON, SHORT_LIMIT, wait_until

PYTHON_MODULE = ["-o", "modules=Python/3"]


def weights(log):
    return re.search(r"final weights (\w+)", log)[1]


@pytest.mark.timeout(600)
def test_three_attempts_with_no_client_give_the_weights_of_one_unbroken_run(hpc, slurm):
    hpc.copy_example("digits")
    began = time.monotonic()
    unbroken = hpc.start(PYTHON, "train.py", "--steps", "200", "--output", "../unbroken").wait().check().stdout
    # Enough to load PyTorch on this machine, also if its load grows. The rest of an attempt is mostly sleep.
    limit = min(max(40, round(3 * (time.monotonic() - began))), 95)
    slow_twice = 'python train.py --steps 200 --step-delay $((OFFSITE_ATTEMPT < 3)) "$@"'
    words = ["--name", "long", "--time", f"{limit}s", "--attempts", "4", "--checkpoint", "outputs/last.pt"]
    words += ["--resume-args=--resume", "-o", "scratch=$SCRATCH/o", "-o", "archive=$DATA/runs", "-o", "grace=5s"]
    hpc.json("run", "-d", "--on", "hpc", *words, *PYTHON_MODULE, "bash", "-c", slow_twice, "-")
    hpc.drop_connections()
    hpc.machine.partition()
    wait_until(lambda: not slurm.jobs(), slurm.jobs, timeout=480)
    hpc.machine.heal()
    run = hpc.show("long")
    assert (run["state"], run["attempt"]) == ("succeeded", 3), run["message"]
    logs = [hpc.run("logs", "long", "--attempt", str(n)).stdout for n in (1, 2, 3)]
    for earlier, later in itertools.pairwise(logs):
        assert "resumed from step " + re.search(r"stopped at step (\d+)", earlier)[1] in later
    assert weights(logs[2]) == weights(unbroken)
    assert slurm.login.path("/mnt/data/alice/runs/long/outputs/last.pt").is_file()


def test_torchrun_trains_on_two_nodes_until_one_rank_is_killed(hpc, slurm):
    hpc.copy_example("digits")
    words = ["--nodes", "2", "--gpus", "1", "-o", "launcher=torchrun", *PYTHON_MODULE, "--attempts", "2"]
    follower = hpc.spawn("run", "--on", "hpc", *words, "python", "train.py", "--steps", "99999", "--step-delay", "0.02")
    follower.wait_for("step 20 ").wait_for("rank 1 of 2 on node2")
    # The worse order: the launcher of the rank that was only left alone exits first.
    slurm.nodes[1].kill("torch.distributed.run", SIGSTOP)
    slurm.nodes[1].kill("-u train.py")
    wait_until(lambda: not [each for each in slurm.nodes[0].processes() if "torch.distributed.run" in each.command])
    slurm.nodes[1].kill("torch.distributed.run", SIGCONT)
    result = follower.wait().check(1)
    assert "rank 0 of 2 on node1" in result.stdout
    assert "Node 1 (node2)" in result.stderr
    wait_until(lambda: not slurm.jobs())
    assert [node.strays() for node in slurm.nodes] == [[], []]


def test_slurms_warning_and_warn_signal_reach_torchruns_workers(hpc, slurm):
    worker = """
        import os, signal
        signal.signal(signal.SIGUSR1, lambda *_: print(f"warned {os.environ['RANK']}\\n", end=""))
        print(f"ready {os.environ['RANK']}\\n", end="")
        signal.pause()
    """
    hpc.write("worker.py", worker)
    began = time.monotonic()
    follower = hpc.spawn("run", "--on", "hpc", "--name", "w", "--gpus", "2", *PYTHON_MODULE, "torchrun", "worker.py")
    follower.wait_for("ready 0").wait_for("ready 1")
    start_up = round(1.5 * (time.monotonic() - began))
    slurm.sh(f"scancel --batch --signal=USR1 {next(iter(slurm.jobs()))}").check()
    assert {"warned 0", "warned 1"} <= set(follower.wait().check().stdout.splitlines())
    timed = hpc.run("resume", "w", "--time", f"{start_up + 5}s", "-o", "grace=5s", "-o", "warn_signal=USR1").check(124)
    assert {"warned 0", "warned 1"} <= set(timed.stdout.splitlines())


def test_a_timed_out_attempt_is_warned_and_archived_and_restored_after_a_purge(hpc, slurm):
    script = """
        trap 'echo $LR >outputs/saved; exit' USR1
        cat outputs/saved && exec echo "now $LR"
        sleep 600 & wait
    """
    hpc.write("train.sh", script)
    words = ["--name", "big", *SHORT_LIMIT, "--attempts", "2", "--checkpoint", "outputs/*.pt", "--env", "LR=0.25,0.5"]
    words += ["-o", "warn_signal=USR1", "-o", "scale_with_gpus=LR", "-o", "pull=false"]
    words += ["-o", "scratch=$SCRATCH/o", "-o", "archive=$DATA/runs"]
    hpc.run("run", "--on", "torque", "--gpus", "1", *words, "bash", "train.sh").check(124)
    assert hpc.show("big").items() >= {"attempt": 1, "reason": "no_checkpoint"}.items()
    assert slurm.login.path("/mnt/data/alice/runs/big/outputs/saved").read_text() == "0.25,0.5\n"
    slurm.sh("rm -rf $SCRATCH/o").check()
    resumed = hpc.run("resume", "big", "--gpus", "4", "--time", "1m").check()
    assert resumed.stdout == "0.25,0.5\nnow 1.0,2.0\n"
    assert "1.0,2.0" in resumed.stderr


def test_a_fixed_output_is_locked_until_its_job_is_proven_dead(hpc, slurm):
    words = ["--on", "hpc", "-o", "output=$DATA/experiment"]
    name = hpc.json("run", "-d", *words, "sleep", "600")["name"]
    node = slurm.login.lab.hosts[hpc.wait_for_state(name, "running")["hosts"][0]]
    assert name in hpc.run("run", *words, "true").check(75).stderr
    for number in (19, 9):
        node.signal([each.pid for each in node.processes() if each.uid], number)
    wait_until(lambda: not slurm.jobs())
    hpc.run("run", *words, "echo", "mine").check()
    assert slurm.login.path("/mnt/data/alice/experiment/logs/latest.log").read_text() == "mine\n"


def test_on_plain_hosts_the_first_failure_ends_every_rank(client, pool):
    command = 'echo "$OFFSITE_NODE_RANK of $OFFSITE_NODES"; [ $OFFSITE_NODE_RANK = 1 ] && exit 7; sleep 600'
    result = client.run("run", "--on", "gpu-*", "--nodes", "3", "bash", "-c", command).check(7)
    assert "[node 1] 1 of 3" in result.stdout
