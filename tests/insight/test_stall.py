"""--stall, on jobs that really hang."""

import pytest
from lab import BOARD, PYTHON, VENV, bash, gate, python36, wait_until
from lab.containers import IMAGE, add_apptainer, add_podman, stop_podman

from offsite.agent.attempt.rank_stacks import Frame, PythonProcess, ranks_among
from offsite.agent.attempt.stack_hook import kept_on_path
from offsite.shared.records.stalls import compare, finding

STALL = ["--name", "x", "--stall", "2s", "-o", "grace=2s"]
# A busy machine takes longer than the limit to start a trainer, so the job is kept talking until its ranks are there.
HANG = f"""
    import ctypes, os, sys

    def arrive(rank):
        open("{BOARD}/arrived-%s" % rank, "w").close()

    def hold_the_gil(rank):
        arrive(rank)
        while True: ctypes.PyDLL(None).sleep(1000)

    if __name__ == "__main__":
        hold_the_gil(os.environ.get("SLURM_PROCID", "0") if sys.argv[1:] else os.environ["OFFSITE_NODE_RANK"])
"""
TRAINER = """
    import torch, torch.distributed as dist
    from hang import arrive, hold_the_gil

    dist.init_process_group("gloo")
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(100), num_workers=2)):
        if step == 2 and dist.get_rank() == 1:
            hold_the_gil(1)
        if step == 2:
            arrive(0)
        dist.all_reduce(batch)
"""
IN_C = "hang.py:9 in hold_the_gil"
# For twice the limit.
BUSY = "for n in $(seq 45); do {}; sleep 0.1; done"


def until_arrived(command, ranks=1):
    arrived = " && ".join(f"[ -e {BOARD}/arrived-{rank} ]" for rank in range(ranks))
    return bash(f"until {arrived}; do echo starting; sleep 0.2; done &", command)


def stalled(client, *words):
    """The log, and the JSON of `show`."""
    client.write("hang.py", HANG)
    log = client.run("run", *STALL, *words, timeout=240).check(125).stdout
    run = client.show("x")
    assert (run["state"], run["reason"], run["cause"]["code"]) == ("failed", "stalled", "stalled"), run
    return log, run


def places(run):
    return {each["rank"]: each["where"] for each in run["stall"]["ranks"]}


def test_the_rank_that_never_reaches_a_collective_is_named(client, host):
    client.write("train.py", TRAINER)
    log, run = stalled(client, "--on", "gpu-1", "--gpus", "2", *until_arrived(f"{VENV}/bin/torchrun train.py", 2))
    assert places(run) == {
        0: "train.py:11 in <module>, waiting in all_reduce",
        1: f"{IN_C}, from train.py:8 in <module>",
    }
    assert run["stall"]["odd_ranks"] == [1] and f"Rank 1 differs from the rest: {IN_C}" in run["message"]
    assert log.count("--- Data loader worker") == 4 and "in _worker_loop" in log and "in all_reduce" in log
    shown = client.run("show", "x").check().stdout
    assert "stalled: The job printed nothing" in shown and "stall=2s" in shown
    assert f"rank 1 (differs): {IN_C}" in shown and "rank 0: train.py:11" in shown


@pytest.mark.parametrize("site", ["ssh", "slurm"], indirect=True)
def test_the_next_attempt_follows_without_the_laptop(lab, site):
    site.client.write("train.sh", f'[ "$1" = last.pt ] && exec touch {BOARD}/done; echo 1 >last.pt; sleep 1000')
    resuming = ["--checkpoint", "*.pt", "--resume-args", "{{checkpoint}}"]
    site.detach(*STALL, "--attempts", "3", *resuming, "sh", "train.sh")
    wait_until((lab.board / "done").exists, "the second attempt")
    assert site.client.json("wait", "x")["attempt"] == 2
    assert "(before it: 1 stalled)" in site.client.run("show", "x").stdout
    log = site.client.run("logs", "x", "--attempt", "1").stdout
    assert "$ sleep 1000" in log and "No Python stack could be read." in log


def test_the_commands_among_the_stacks_are_no_readings(client):
    client.run("run", "--name", "r", "--stall", "1s", *bash("echo loss=0.5; sleep 600; echo loss=2")).check(125)
    assert "loss=2" in client.run("logs", "r").stdout
    assert client.json("compare", "r", "--metric", "loss")[0]["metrics"]["loss"]["last"] == 0.5


def test_output_and_results_are_progress_and_background_files_are_not(client):
    job = bash(
        "mkdir -p wandb/run-1-a/{logs,files}; cd wandb/run-1-a",
        "while sleep 0.1; do for f in run-a.wandb logs/debug.log files/wandb-summary.json; do date >>$f; done; done &",
        BUSY.format("printf ."),
        BUSY.format("echo $n >files/model.pt"),
        "echo all done; sleep 1000",
    )
    log, _ = stalled(client, "-o", "prepare=sleep 3", *job)
    assert 0 < log.index("all done") < log.index("the job has stalled")


def test_time_spent_suspended_does_not_count(hpc_job):
    client, slurm = hpc_job
    client.detach("--on", "hpc", "--name", "x", "--stall", "10s", *bash(f"echo $SLURM_JOB_ID >{BOARD}/job", gate()))
    job = f"$(cat {BOARD}/job)"
    # Slurm takes two seconds to stop a job.
    pause = f"sleep 1; scontrol suspend {job}; sleep 13; scontrol resume {job}; sleep 2"
    slurm.sh(f"{gate('job')}; {pause}; touch {BOARD}/go", user=None).check()
    assert client.json("wait", "x")["state"] == "succeeded"


@pytest.fixture
def hpc_job(client, slurm):
    yield client, slurm
    wait_until(lambda: not slurm.jobs(), slurm.jobs)


def test_a_python_that_has_not_registered_is_described_and_not_signalled(client):
    client.write("again.py", "import os; os.execvp('sleep', ['sleep', '999'])")
    job = until_arrived("python3 again.py & first=$!; python3 -I hang.py $HOME & wait -n $first $!; echo one has died")
    log, run = stalled(client, "--secret", "HOME", *job)
    assert "$ python3 -I hang.py ***\nThis Python gave no stack" in log and "$ sleep 999" in log
    assert "\none has died" not in log and run["stall"]["ranks"] == []


def test_the_jobs_own_path_and_sitecustomize_are_as_without_it(client):
    client.write("mine/sitecustomize.py", "WHOSE = 'mine'")
    report = "import sys; print(getattr(sys.modules.get('sitecustomize'), '__file__', None), sys.path)"
    job = bash(*(f'{python} -c "{report}" | sed "s|$PWD||g"' for python in ("/usr/bin/python3", PYTHON, python36())))
    for options in ([], ["--env", "PYTHONPATH=:mine"]):
        usual = client.run("run", *options, *job).check().stdout
        assert client.run("run", "--stall", "1h", *options, *job).check().stdout == usual
        assert ("/mine/sitecustomize.py" in usual) == bool(options)


def test_python_36_in_a_command_that_sets_its_own_path(client):
    client.write("lib/first.py", "import hang\nhang.hold_the_gil(0)")
    _, run = stalled(client, *until_arrived(f"PYTHONPATH=lib {python36()} -m first"))
    assert places(run) == {0: f"{IN_C}, from lib/first.py:2 in <module>"}


@pytest.mark.parametrize("tool", ["podman", "apptainer"])
def test_in_a_container(lab, client, tool):
    host = lab.add_host("boxed", hide=["docker"])
    image = add_apptainer(host) if tool == "apptainer" else add_podman(host) or IMAGE
    client.write("train.py", "import time\nopen('up', 'w')\ntime.sleep(1000)")
    job = bash("until [ -e up ]; do echo starting; sleep 0.2; done &", "python train.py")
    try:
        options = ["--on", "boxed", "--image", image, "-o", f"container_tool={tool}", "--stall", "5s"]
        assert places(stalled(client, *options, *job)[1]) == {0: "train.py:3 in <module>"}
    finally:
        if tool == "podman":
            stop_podman(host)


@pytest.mark.parametrize("site", ["pool", "slurm"])
def test_one_busy_node_is_progress_and_then_every_nodes_stacks_reach_the_log(request, client, site):
    request.getfixturevalue(site)
    turns = [(0, "echo step"), (1, "echo $n >model.pt")]
    lines = [
        f"if [ $OFFSITE_NODE_RANK = {node} ]; then {BUSY.format(work)}; touch {BOARD}/{node}; fi; {gate(node)}"
        for node, work in turns
    ]
    job = bash(*lines, until_arrived("python3 hang.py", 2)[-1])
    log, run = stalled(client, "--on", "gpu-*" if site == "pool" else "hpc", "--nodes", "2", *job)
    assert places(run) == dict.fromkeys([0, 1], f"{IN_C}, from hang.py:12 in <module>")
    assert "\n--- Rank 0" in log and "[node 1] --- Rank 1" in log and log.count("line 9 in hold_the_gil") == 2
    assert "Every rank is in the same place" in run["message"]


def test_a_node_that_hangs_after_the_first_has_finished(client, pool):
    job = until_arrived(f"if [ $OFFSITE_NODE_RANK = 0 ]; then touch {BOARD}/arrived-0; else python3 hang.py; fi", 2)
    assert list(places(stalled(client, "--on", "gpu-*", "--nodes", "2", *job)[1])) == [1]


def test_tasks_that_the_job_starts_on_other_nodes_itself(hpc_job):
    client, _ = hpc_job
    log, run = stalled(client, "--on", "hpc", "--nodes", "2", *until_arrived("srun python3 hang.py task", 2))
    assert [(each["rank"], each["node"]) for each in run["stall"]["ranks"]] == [(0, 0), (1, 1)], log
    assert "[node 1] --- Rank 1" in log


@pytest.mark.parametrize(
    "start",
    [
        "torch.multiprocessing.spawn(train, nprocs=2)",
        "Fabric(accelerator='cpu', devices=2, strategy='ddp').launch(lambda fabric: train(fabric.global_rank))",
    ],
    ids=["spawn", "lightning"],
)
def test_ranks_that_a_trainer_starts_itself(client, start):
    trainer = f"""
        import torch, hang

        def train(rank):
            batches = iter(torch.utils.data.DataLoader(torch.ones(9), num_workers=1))
            if rank:
                hang.hold_the_gil(1)
            hang.hold_the_gil(0)

        if __name__ == "__main__":
            {"from lightning.fabric import Fabric" if "Fabric" in start else ""}
            {start}
    """
    client.write("train.py", trainer)
    _, run = stalled(client, *until_arrived("python train.py", 2))
    assert places(run) == {0: f"{IN_C}, from train.py:8 in train", 1: f"{IN_C}, from train.py:7 in train"}


def test_a_wrapper_is_no_rank_and_pythons_side_by_side_have_no_numbers():
    wrapper = PythonProcess(1, [], {}, [Frame("/usr/lib/python3.9/subprocess.py", "1", "wait")])
    first, second = (PythonProcess(pid, [1], {}, [Frame("t.py", "1", "main")]) for pid in (2, 3))
    assert ranks_among([wrapper, first], 1) == [(1, first)]
    assert ranks_among([wrapper, first, second], 0) == [(None, first), (None, second)]


@pytest.mark.parametrize(
    ("where", "size", "said"),
    [
        ("barrier barrier save barrier", 4, "Rank 2 differs from the rest: save."),
        ("load load save", 3, "Rank 2 differs from the rest: save."),
        ("save barrier", 2, "Rank 0 differs from the rest: save."),
        ("save barrier load barrier", 4, "Ranks 0, 2 differ from the rest."),
        ("save load", 2, "No rank stands out."),
        ("barrier barrier", 3, "No process of rank 2 was found. Every rank is in the same place: barrier."),
    ],
)
def test_which_rank_differs(where, size, said):
    ranks = [{"rank": rank, "where": at, "in_collective": at == "barrier"} for rank, at in enumerate(where.split())]
    assert finding(compare(ranks, size)) == said


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cd a && A=1 PYTHONPATH='b c' python t.py", "cd a && A=1 PYTHONPATH=/hook:'b c' python t.py"),
        ("export PYTHONPATH=~/a; python t.py", "export PYTHONPATH=/hook:~/a; python t.py"),
        ("PYTHONPATH=a:$PYTHONPATH python t.py", None),
        ("PYTHONPATH= python t.py", None),
        ("python t.py PYTHONPATH=a", None),
    ],
)
def test_only_an_assignment_that_would_lose_the_hook_is_changed(text, expected):
    assert kept_on_path(["bash", "-c", text], "/hook") == ["bash", "-c", expected or text]


def test_env_keeps_the_hook():
    assert kept_on_path(["env", "A=1", "PYTHONPATH=a", "t"], "/hook") == ["env", "A=1", "PYTHONPATH=/hook:a", "t"]
    assert kept_on_path(["env", "t", "PYTHONPATH=a"], "/hook") == ["env", "t", "PYTHONPATH=a"]
