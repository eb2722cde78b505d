"""A Slurm that refuses, lies, hangs or forgets."""

import time

import pytest
from lab import BOARD, gate, wait_until

COUNT = ["bash", "-c", "echo >>~/starts"]


def starts(slurm):
    file = slurm.login.path("~/starts")
    return len(file.read_text()) if file.exists() else 0


@pytest.mark.parametrize("target", ["hpc", "torque"])
def test_a_refusal_has_slurms_words_and_the_cure(hpc, slurm, target):
    def refused(*args):
        return hpc.run("run", "--on", target, "--name", "same", *args, "true").check(125).stderr

    said = refused("--partition", "nope")
    assert "Invalid partition name" in said
    assert "debug: 1 nodes, 4 GPUs (a100), up to 00:30:00" in said
    assert "--attempts" in refused("--partition", "debug", "--time", "1h")
    assert hpc.json("ps", "--all", "--on", target) == []


def test_a_refused_link_undoes_the_chain_though_its_first_job_has_started(hpc, slurm):
    started = "until /usr/bin/squeue -h -t R | grep -q .; do sleep 0.1; done"
    refusal = "echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1"
    slurm.intercept("sbatch", f'[[ "$*" = *afterany* ]] && {{ {started}; {refusal}; }}; exec $real "$@"')
    result = hpc.run("run", "--on", "hpc", "--attempts", "3", "--time", "1m", *COUNT).check(75)
    assert "QOSMaxSubmitJobPerUserLimit" in result.stderr
    wait_until(lambda: not slurm.jobs())
    assert (starts(slurm), hpc.json("ps", "--all", "--on", "hpc")) == (0, [])


@pytest.mark.parametrize(
    "lie",
    [
        "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1",
        "exec sleep 600",
        "echo 424242",
    ],
)
def test_a_job_that_was_taken_runs_once_whatever_sbatch_says(hpc, slurm, lie):
    slurm.intercept("sbatch", f'$real "$@" >/dev/null; {lie}')
    hpc.run("run", "--on", "hpc", *(["-o", "timeout=3s"] if "sleep" in lie else []), *COUNT).check()
    assert (starts(slurm), len(slurm.calls("sbatch"))) == (1, 1)


def test_a_launch_that_is_cut_off_before_sbatch_answers_is_not_called_queued(lab, hpc, slurm):
    slurm.intercept("sbatch", f'touch {BOARD}/asked; {gate()}; echo "sbatch: error: Invalid account" >&2; exit 1')
    launch = hpc.spawn("run", "-d", "--on", "hpc", "-o", "timeout=8s", *COUNT)
    wait_until((lab.board / "asked").exists, "sbatch to be called")
    hpc.drop_connections()
    assert "is queued" not in launch.wait().refused(125, "hpc").stderr
    lab.open_gate()
    wait_until(lambda: hpc.json("ps", "--all", "--on", "hpc") == [], "the launch to be undone")


def test_a_job_that_turns_up_after_a_failed_launch_runs_nothing(hpc, slurm):
    slurm.intercept("sbatch", '$real --hold "$@" >/dev/null; echo "Socket timed out" >&2; exit 1')
    slurm.intercept("squeue", "exit 1")
    assert "Socket timed out" in hpc.run("run", "--on", "hpc", "--name", "same", *COUNT).check(125).stderr
    (late,) = slurm.jobs()
    slurm.intercept("sbatch")
    slurm.intercept("squeue")
    slurm.sh(f"scontrol release {late}").check()
    hpc.run("run", "--on", "hpc", "--name", "same", *COUNT).check()
    wait_until(lambda: not slurm.jobs())
    assert starts(slurm) == 1


def test_silence_and_forgetting_change_no_state_until_the_job_is_gone(hpc, slurm):
    name = hpc.json("run", "-d", "--on", "hpc", "sleep", "600")["name"]
    run = hpc.wait_for_state(name, "running")
    slurm.intercept("squeue", "echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1")
    silent = hpc.show(name)
    assert (silent["state"], silent["reachable"]) == ("running", False)
    assert "Unable to contact" in silent["message"]
    slurm.intercept("squeue", "true")
    slurm.intercept("sacct", f"echo '{run['job_id']}|TIMEOUT|0:0|1500000000|1500000060|{name}'")
    assert hpc.show(name)["state"] == "running"
    slurm.intercept("sacct")
    node = slurm.login.lab.hosts[run["hosts"][0]]
    node.signal([each.pid for each in node.processes() if each.uid], 19)
    node.signal([each.pid for each in node.processes() if each.uid])
    assert hpc.wait_for_state(name, "lost")["exit_code"] is None


def test_accounting_tells_how_a_forgotten_job_ended(hpc, slurm):
    slurm.intercept("sbatch", "echo 424242")
    name = hpc.json("run", "-d", "--on", "hpc", "true")["name"]
    now = int(time.time())
    slurm.intercept("sacct", f"echo '424242|CANCELLED by 0|0:0|{now}|{now}|{name}'")
    assert "CANCELLED by 0" in hpc.wait_for_state(name, "stopped")["message"]


def test_a_root_that_compute_nodes_cannot_see(hpc):
    result = hpc.run("run", "--on", "hpc", "-o", "root=/tmp/login-only", "true").check(125)
    assert "cannot see or write /tmp/login-only" in result.stderr
