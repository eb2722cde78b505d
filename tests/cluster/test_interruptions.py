"""What a scheduler does to a running job: it preempts it with a grace, suspends it, or moves its limit."""

import json
import signal

import pytest
from lab import BOARD, SHORT_LIMIT, bash, gate, wait_until
from lab.altered import alter_agent

from offsite.backends.slurm.agent.scheduler import may_preempt

# The grace is far longer than a test waits, so only its first signal can end an attempt.
GRACE_TIME = """\
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=spare Nodes=ALL GraceTime=900
PartitionName=urgent Nodes=ALL PriorityTier=9
"""
# It takes a while to save, and then exits with 0, as Lightning does.
TRAINER = """
    import os, signal, sys, time
    mine = "outputs/saved-" + os.uname().nodename
    def save(*_):
        time.sleep(1)
        open(mine, "w").close()
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    if os.environ["OFFSITE_ATTEMPT"] != "1":
        sys.exit(print("resumed from", *os.listdir("outputs")))
    print("training")
    time.sleep(600)
"""
SCRIPT = "#!/bin/bash\n#SBATCH --gres=gpu:4 --cpus-per-task=16 --mem=2G\nsrun --exact python3 train.py\n"


def attempt_file(host, name, file):
    return next(host.path("~/.offsite").glob(f"projects/*/runs/{name}/attempts/1/{file}"))


def is_stopped(host, pid):
    return host.run("ps", "-o", "state=", "-p", str(pid)).stdout.strip() == "T"


def test_a_preemptions_grace_reaches_a_plain_job_and_a_script_that_uses_srun(hpc, slurm):
    slurm.add_settings(GRACE_TIME)
    hpc.write("train.py", TRAINER)
    hpc.write("train.sbatch", SCRIPT)
    jobs = {"plain": ["--gpus", "4", "python3", "train.py"], "script": ["train.sbatch"]}
    for name, words in jobs.items():
        hpc.detach("--on", "hpc", "--name", name, "--partition", "spare", "--attempts", "2", *words)
    for name in jobs:
        hpc.wait_for_log(name, "training")

    slurm.sh("sbatch -p urgent -N2 --gres=gpu:4 -o /dev/null --wrap true", user="bob").check()

    for name in jobs:
        assert hpc.wait_for_state(name, "succeeded", "failed")["attempt"] == 2
        assert "resumed from saved-node" in hpc.run("logs", name).stdout
        assert json.loads(attempt_file(slurm.login, name, "end.json").read_text())["state"] == "preempted"


def test_every_node_has_the_whole_of_a_preemptions_grace(hpc, slurm):
    slurm.add_settings(GRACE_TIME)
    alter_agent(hpc, "agent/runs/spec", "DEFAULT_GRACE = 0.1")  # less than the trainer needs
    hpc.write("train.py", TRAINER)
    hpc.detach(
        "--on", "hpc", "--name", "r", "--partition", "spare", "--nodes", "2", "--gpus", "4", "python3", "train.py"
    )
    wait_until(lambda: hpc.run("logs", "r").stdout.count("training") == 2)

    slurm.sh("sbatch -p urgent -N2 --gres=gpu:4 -o /dev/null --wrap true", user="bob").check()

    assert hpc.wait_for_state("r", "preempted", "succeeded", "failed", "lost")["state"] == "preempted"
    assert len(list(slurm.login.path("~/.offsite").glob("projects/*/work/*/outputs/saved-*"))) == 2


def test_a_cancel_is_told_from_a_preemption_when_scontrol_gives_no_answer(hpc, slurm):
    slurm.add_settings(GRACE_TIME)
    # A cancel signals the steps first, and can kill the very scontrol that asks why.
    slurm.intercept("scontrol", '[ -z "$SLURM_JOB_ID" ] || { touch ~/asked-$SLURM_JOB_ID; exit 1; }; exec $real "$@"')
    jobs = {}
    for name in ("preempted", "stopped"):
        hpc.detach("--on", "hpc", "--name", name, *bash("echo ready", gate()))
        hpc.wait_for_log(name, "ready")
        jobs[name] = hpc.show(name)["job_id"]
    wait_until(lambda: slurm.sh("squeue --steps -o %j").stdout.count("offsite-listener") == 2)

    slurm.sh("scancel --signal=TERM {preempted}".format(**jobs)).check()
    cancel = "scancel --signal=TERM {stopped}; until [ -e ~/asked-{stopped} ]; do sleep 0.02; done; scancel {stopped}"
    slurm.sh(cancel.format(**jobs)).check()

    for name in jobs:
        hpc.wait_for_state(name, name)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"slurm.conf": "#PreemptType=preempt/qos\nPreemptType=preempt/none\nInclude more.conf", "more.conf": ""},
            False,
        ),
        ({"slurm.conf": "include parts/*.conf", "parts/a.conf": "preempttype = preempt/qos"}, True),
        ({"slurm.conf": "Include %c.conf"}, True),
        ({}, True),
    ],
)
def test_a_job_listens_unless_the_site_surely_never_preempts(tmp_path, files, expected):
    (tmp_path / "parts").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert may_preempt(str(tmp_path / "slurm.conf")) is expected


def test_the_tasks_of_srun_have_time_to_save_when_offsite_ends_the_job(hpc, slurm):
    hpc.write("train.py", TRAINER)
    hpc.write("train.sbatch", SCRIPT)
    hpc.detach("--on", "hpc", "--name", "r", "--nodes", "2", "train.sbatch")
    wait_until(lambda: hpc.run("logs", "r").stdout.count("training") == 2)
    hpc.run("stop", "r").check()
    assert len(list(slurm.login.path("~/.offsite").glob("projects/*/work/*/outputs/saved-*"))) == 2


def test_a_task_that_exits_at_a_warning_for_steps_has_timed_out(hpc, slurm):
    hpc.write("train.py", TRAINER.replace("SIGTERM", "SIGUSR1"))
    hpc.write("train.sbatch", "#!/bin/bash\n#SBATCH --time=10 --signal=SIGUSR1@560\nsrun python3 train.py\n")
    hpc.detach("--on", "hpc", "--name", "r", "train.sbatch")
    hpc.wait_for_log("r", "training")
    job = hpc.show("r")["job_id"]
    wait_until(lambda: "offsite-listener" in slurm.sh("squeue --steps -o %j").stdout)
    slurm.sh(f"scancel --signal=USR1 {job}")  # Slurm itself looks only every 30 seconds.
    hpc.run("wait", "r").check(124)


def test_a_limit_that_was_raised_in_the_queue_holds(hpc, slurm):
    run = hpc.detach("--on", "hpc", "--name", "r", "--time", "2m", "-o", "scheduler_args=--hold", *bash(gate()))
    job = hpc.show("r")["job_id"]
    slurm.sh(f"scontrol update JobId={job} TimeLimit=30; scontrol release {job}", user=None).check()
    assert hpc.wait_for_state("r", "running")["deadline"] > run["created_at"] + 25 * 60
    hpc.run("stop", "r").check()


def test_a_raised_limit_holds_on_every_node(lab, hpc, slurm):
    raise_it = "[ $OFFSITE_NODE_RANK = 0 ] && touch ~/started"
    outlast = f"sleep 9; echo outlasted; {gate()}"
    # The supervisor's question waits for the administrator, however slow the machine is.
    slurm.intercept("squeue", f'[ -z "$SLURM_JOB_ID" ] || {gate("raised")}; exec $real "$@"')
    run = hpc.detach("--on", "hpc", "--name", "r", "--nodes", "2", *SHORT_LIMIT, *bash(raise_it, outlast))
    wait_until(slurm.login.path("~/started").exists)
    slurm.login.run("scontrol", "update", f"JobId={hpc.show('r')['job_id']}", "TimeLimit=30").check()
    lab.open_gate("raised")
    hpc.wait_for_log("r", "[node 1] outlasted")
    assert hpc.show("r")["deadline"] > run["created_at"] + 25 * 60
    lab.open_gate()
    hpc.run("wait", "r").check()


def test_a_suspended_pbs_job_stands_still_on_every_node_and_loses_no_time(lab, client, pbs):
    worker = f"setsid bash -c 'echo $$ >{BOARD}/$(hostname); {gate()}' & wait"
    lab.board.chmod(0o777)
    options = ["--nodes", "2", "--time", "1h"]
    client.detach("--on", "pbs", "--name", "r", *options, *bash(worker))
    files = {node: lab.board / node.name for node in pbs.nodes}
    pids = {node: int(wait_until(lambda f=file: f.exists() and f.read_text())) for node, file in files.items()}
    deadline = client.wait_for_state("r", "running")["deadline"]

    pbs.admin("qsig -s suspend 0.pbs")
    wait_until(lambda: all(is_stopped(node, pid) for node, pid in pids.items()), "the workers to stop")
    pbs.admin("sleep 3; qsig -s resume 0.pbs")

    wait_until(lambda: client.show("r")["deadline"] > deadline + 1, "a later deadline")
    lab.open_gate()
    client.run("wait", "r").check()


def test_a_limit_that_qalter_raised_is_followed(lab, client, pbs):
    def raise_it(reply):
        """Just before the supervisor asks, however slow the machine is."""
        pbs.tamper.clear()
        return 0, pbs.admin("qalter -l walltime=01:00:00 0.pbs; qstat -f 0.pbs"), ""

    client.detach("--on", "pbs", "--name", "r", "--time", "10s", *bash("sleep 11"))
    pbs.tamper["qstat"] = raise_it
    wait_until(lambda: not pbs.jobs())
    client.run("wait", "r").check()


def test_time_that_slurm_held_a_job_suspended_does_not_count(hpc, slurm):
    hpc.detach("--on", "hpc", "--name", "r", "--time", "1h", *bash("echo ready", gate()))
    run = hpc.wait_for_state("r", "running")
    # Slurm takes two seconds to stop a job.
    slurm.sh(f"scontrol suspend {run['job_id']}; sleep 6; scontrol resume {run['job_id']}", user=None).check()
    wait_until(lambda: hpc.show("r")["deadline"] > run["deadline"] + 1, "a later deadline")
    hpc.run("stop", "r").check()


@pytest.mark.parametrize("late", [0, 1])
def test_ranks_that_all_succeeded_have_not_timed_out_however_late_that_is_seen(lab, client, pool, late):
    client.configure('[targets.pair]\nhosts = ["gpu-1", "gpu-2"]')
    limit = ["--time", "6s", "-o", "grace=1s"]
    # The command itself holds its supervisor, so that it surely does so in time.
    command = bash(f"[ $OFFSITE_NODE_RANK != {late} ] || {{ echo $PPID >~/held; kill -STOP $PPID; }}")
    client.detach("--on", "pair", "--name", "r", "--nodes", "2", *limit, *command)
    held = pool[late].path("~/held")
    pid = int(wait_until(lambda: held.exists() and held.read_text()))
    pool[late].sh("sleep 7")
    pool[late].signal([pid], signal.SIGCONT)
    client.run("wait", "r").check()


def test_one_rank_that_is_still_running_times_the_run_out(client, pool):
    client.configure('[targets.pair]\nhosts = ["gpu-1", "gpu-2"]')
    command = bash("[ $OFFSITE_NODE_RANK = 0 ] || { trap '' TERM; sleep 600; }")
    client.run("run", "--on", "pair", "--nodes", "2", "--time", "3s", *command).check(124)
