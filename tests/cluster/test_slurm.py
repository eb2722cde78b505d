"""A real Slurm, through its own commands and through Torque's."""

import json
import re

import pytest
from lab import wait_until

WAIT = ["bash", "-c", "echo started $OFFSITE_ATTEMPT; sleep 600 & wait"]


def detach(client, *args):
    return client.json("run", "-d", *args)


def test_a_bare_login_node_gets_one_sbatch_of_the_script_that_a_dry_run_shows(client, slurm):
    words = ["--on", "hpc", "--name", "first", "--gpus", "2", "--cpus", "3", "--memory", "2GB", "--time", "90s", "env"]
    plan = client.run("run", "--dry-run", *words).check().output
    assert slurm.calls("sbatch") == []
    slurm.forget_calls()
    detach(client, *words)
    wait_until(lambda: not slurm.jobs())
    assert [call.split()[0] for call in slurm.calls()] == ["sbatch"]
    (script,) = slurm.login.path("~/.offsite").glob("projects/*/launches/*/*.sh")
    for line in re.split(r"\b[0-9a-f]{8,}\b|\n", script.read_text()):
        assert line in plan
    env = dict(line.partition("=")[::2] for line in client.run("logs", "first").stdout.splitlines())
    expected = {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_CPUS_PER_TASK": "3", "SLURM_MEM_PER_NODE": "2048"}
    assert env.items() >= (expected | {"SCRATCH": "/mnt/scratch/alice"}).items()
    assert not {"SLURM_NTASKS", "SLURM_PROCID", "SSH_CONNECTION"} & env.keys()
    run = client.show("first")
    assert (run["state"], run["gpu_ids"], run["job_id"]) == ("succeeded", [0, 1], env["SLURM_JOB_ID"])
    (started,) = slurm.login.path("~/.offsite").glob("projects/*/runs/first/attempts/1/started.json")
    node = slurm.login.lab.hosts[run["hosts"][0]]
    assert json.loads(started.read_text())["gpu_uuids"] == [node.gpus[0].uuid, node.gpus[1].uuid]


def test_from_the_login_node_nothing_of_the_submitter_reaches_the_job(lab, slurm):
    client = lab.client(machine=slurm.login)
    slurm.intercept("sbatch", 'env >/tmp/submitter; echo "sbatch: using the default account" >&2; exec $real "$@"')
    env = {"CONDA_PREFIX": "/old", "TOKEN": "hunter2", "SBATCH_PARTITION": "none", "SQUEUE_NAMES": "other"}
    words = ["--on", "slurm", "--partition", "debug", "--gpus", "A100:1", "--secret", "TOKEN", "env"]
    result = client.run("run", *words, env=env).check()
    assert "using the default account" in result.stderr
    assert "TOKEN=hunter2" in result.stdout
    assert "CONDA_PREFIX" not in result.stdout
    assert client.env["PATH"].partition(":")[0] not in re.search(r"(?m)^PATH=.*", result.stdout)[0]
    assert "hunter2" not in slurm.login.path("/tmp/submitter").read_text()


@pytest.mark.parametrize("target", ["hpc", "torque"])
def test_a_busy_cluster(hpc, slurm, target):
    slurm.sh("sbatch -N2 --gres=gpu:3 -t 60 -o /dev/null --wrap 'sleep 600'").check()
    wait_until(lambda: list(slurm.jobs().values()) == ["RUNNING"])
    refused = hpc.run("run", "--on", target, "--gpus", "2", "--no-queue", "true").check(75)
    assert "2 of 8 GPUs free" in refused.stderr
    for name in ("one", "two"):
        detach(hpc, "--on", target, "--name", name, "--gpus", "all", "--attempts", "2", "--time", "5m", "true")
    run = wait_until(lambda: (run := hpc.show("one"))["estimated_start"] and run["reason"] != "pending" and run)
    assert (run["state"], run["message"]) == ("queued", "Waiting for resources to become free (Resources).")
    slurm.forget_calls()
    assert len(hpc.json("ps", "--on", target)) == 2
    assert len(slurm.calls()) == 1
    (host,) = hpc.json("gpus", "--on", target)
    load = {"name": "gpu", "gpu_type": "a100", "gpus_total": 8, "gpus_free": 2, "running": 1, "pending": 2}
    assert any(partition.items() >= load.items() for partition in host["partitions"]), host
    assert sum(gpu["free"] for gpu in host["gpus"]) == 2
    hpc.run("stop", "--all").check()
    assert list(slurm.jobs().values()) == ["RUNNING"]
    slurm.sh("scancel --me").check()


def test_an_sbatch_script_runs_as_it_is(hpc):
    script = """\
        #!/bin/bash
        #SBATCH --job-name=mine --nodes=2 --ntasks-per-node=2
        #SBATCH --gres=gpu:1 --time=10 --output=logs/%j.out
        cd "$SLURM_SUBMIT_DIR"
        echo "once $1 $SLURM_JOB_NAME $SLURM_NTASKS $(ls train.sbatch)"
        srun bash -c 'echo "task $(hostname) $CUDA_VISIBLE_DEVICES"'
    """
    hpc.write("train.sbatch", script)
    result = hpc.run("run", "--on", "hpc", "--gpus", "2", "train.sbatch", "word").check()
    tasks = [f"task node{n} 0,1" for n in (1, 1, 2, 2)]
    assert sorted(result.stdout.splitlines()) == ["once word mine 4 train.sbatch", *tasks]
    assert "--output=logs/%j.out" in result.stderr


def test_the_chosen_cluster_is_used_for_every_call(hpc, slurm):
    for command in ("qsub", "qstat", "qdel", "squeue", "scancel"):
        slurm.intercept(command, '[ "$LAB_CLUSTER" = beta ] || exit 9; exec $real "$@"')
    hpc.write("job.pbs", '#!/bin/bash\n#PBS -l nodes=1:ppn=2:gpus=1\ncd $PBS_O_WORKDIR; ls "$0"\nsleep 600\n')
    assert "gamma" in hpc.run("run", "--on", "torque", "-o", "cluster=gamma", "true").check(2).stderr
    run = detach(hpc, "--on", "torque", "-o", "cluster=beta", "--attempts", "2", "job.pbs")
    hpc.wait_for_log(run["name"], "job.pbs")
    assert hpc.show(run["name"]).items() >= {"reachable": True, "gpu_ids": [0]}.items()
    hpc.run("stop", run["name"]).check()
    assert slurm.calls("qdel")


def test_the_cluster_in_sbatchs_reply_is_kept(hpc, slurm):
    slurm.intercept("sbatch", 'echo "$($real --hold "$@");alpha"')
    for command in ("squeue", "scancel"):
        slurm.intercept(command, '[ "$1" = --clusters=alpha ] && exec $real "${@:2}"')
    run = detach(hpc, "--on", "hpc", "true")
    assert hpc.show(run["name"])["reason"] == "held"
    hpc.run("stop", run["name"]).check()


@pytest.mark.parametrize(("then", "now"), [("alpha", "beta"), ("", "beta")])
def test_the_cluster_that_a_variable_chose_is_kept(lab, slurm, then, now):
    client = lab.client(machine=slurm.login)
    client.configure('[targets.here]\nkind = "slurm"\ncluster_command = "true"')
    slurm.intercept("sbatch", "echo 424242")
    row = "424242|CANCELLED by 0|0:0|$(date +%s)|$(date +%s)|r"
    slurm.intercept("sacct", f'[ "$1" = {"--clusters=alpha" if then else "--noheader"} ] && echo "{row}"')
    slurm.intercept("squeue", "exit 1")
    client.run("run", "-d", "--on", "here", "--name", "r", "true", env={"SLURM_CLUSTERS": then} if then else {}).check()
    slurm.intercept("squeue", f'[ "$SLURM_CLUSTERS" = "{then}" ]')
    assert json.loads(client.run("show", "r", "--json", env={"SLURM_CLUSTERS": now}).stdout)["state"] == "stopped"


def test_a_warning_that_comes_during_the_login_does_not_end_the_job(hpc, slurm):
    slurm.login.write("~/.bash_profile", '[ -z "$SLURM_JOB_ID" ] || kill -USR1 $$\n')
    script = "trap 'echo it can be trapped' USR1; kill -USR1 $$"
    assert hpc.run("run", "--on", "hpc", "bash", "-c", script).check().stdout == "it can be trapped\n"


def test_a_warning_near_the_limit_and_a_preemption_in_a_cancels_words_keep_the_chain(hpc, slurm):
    script = """\
        #!/bin/bash
        #SBATCH --time=5 --signal=B:USR1@300
        trap 'exit 0' USR1
        [ $OFFSITE_ATTEMPT = 1 ] && scancel --batch --signal=USR1 $SLURM_JOB_ID
        [ $OFFSITE_ATTEMPT = 2 ] && scancel $SLURM_JOB_ID
        [ $OFFSITE_ATTEMPT = 3 ] || { sleep 600 & wait; }
    """
    hpc.write("train.sbatch", script)
    slurm.intercept("scontrol", "echo PreemptTime=2026-01-01T00:00:00")
    hpc.run("run", "--on", "hpc", "--name", "w", "--attempts", "3", "train.sbatch").check()
    ends = sorted(slurm.login.path("~/.offsite").glob("projects/*/runs/w/attempts/*/end.json"))
    assert [json.loads(end.read_text())["reason"] for end in ends] == ["time_limit", "preempted", "exited"]


def test_a_total_of_gpus_is_not_asked_of_each_node(hpc):
    words = ["--nodes", "2", "--gpus", "4", "-o", "gpu_flag=gpus", "-o", "grace=1s"]
    detach(hpc, "--on", "hpc", "--name", "r", *words, "bash", "-c", "echo has $CUDA_VISIBLE_DEVICES; sleep 600")
    hpc.wait_for_log("r", "[node 1] has 0,1,2,3")
    assert hpc.run("exec", "r", "--worker", "1", "--", "hostname").check().stdout == "node2\n"
    hpc.run("stop", "r").check()


@pytest.mark.parametrize("target", ["hpc", "torque"])
def test_a_sweep_is_an_array_within_the_sites_limit(hpc, slurm, target):
    tool = {"hpc": "sbatch", "torque": "qsub"}[target]
    refusal = "echo 'error: Invalid job array specification' >&2; exit 1"
    slurm.intercept(tool, f'[[ "$*" = *[=\\ ]0-[2-9]* ]] && {{ {refusal}; }}; exec $real "$@"')
    alone = "mkdir ~/turn && echo trial {{x}} && sleep 0.2 && rmdir ~/turn"
    hpc.run("run", "--on", target, "--name", "s", "--grid", "x=a,b,c", "--parallel", "1", "bash", "-c", alone).check()
    assert [hpc.run("logs", f"s/0{n}").stdout for n in range(3)] == [f"trial {x}\n" for x in "abc"]
    assert len(slurm.calls(tool)) == 3


def test_a_chain_carries_on_after_preemption_and_node_loss_but_not_after_a_cancel(lab, client, slurm):
    def running(attempt):
        client.wait_for_log("long", f"started {attempt}")
        return client.show("long")

    slurm.add_settings(PREEMPTION)
    detach(client, "--on", "hpc", "--name", "long", "--gpus", "4", "--attempts", "5", "-o", "grace=1s", *WAIT)
    running(1)
    slurm.sh("sbatch -p urgent -N2 --gres=gpu:4 -o /dev/null --wrap true", user="bob").check()
    (node,) = running(2)["hosts"]
    lab.hosts[node].power_off()
    slurm.sh(f"scontrol update nodename={node} state=down reason=power", user=None).check()
    slurm.sh(f"scancel {running(3)['job_id']}").check()
    run = client.wait_for_state("long", "stopped")
    assert (run["attempt"], run["reason"]) == (3, "cancelled")
    wait_until(lambda: not slurm.jobs(), slurm.jobs)
    ends = sorted(slurm.login.path("~/.offsite").glob("projects/*/runs/long/attempts/*/end.json"))
    assert [json.loads(end.read_text())["reason"] for end in ends] == ["preempted", "node_lost", "cancelled"]
    assert client.run("logs", "long", "--attempt", "2").stdout == "started 2\n"


PREEMPTION = """\
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=9
"""


def test_slurms_packages_without_a_cluster_do_not_make_a_login_node(lab, client):
    lab.add_host("desk", schedulers=True)
    assert client.run("run", "--on", "desk", "hostname").check().stdout == "desk\n"


def test_exec_joins_an_array_element_on_each_of_its_nodes(hpc):
    detach(hpc, "--on", "torque", "--name", "s", "--grid", "x=a,b", "--nodes", "2", "--gpus", "1", *WAIT)
    hpc.wait_for_log("s/00", "[node 1] started")
    joined = hpc.run("exec", "s/00", "--worker", "all", "--", "bash", "-c", "echo $(hostname) $OFFSITE_RUN").check()
    assert sorted(re.findall(r"node\d s/00", joined.stdout)) == ["node1 s/00", "node2 s/00"]
    hpc.run("stop", "--all").check()
