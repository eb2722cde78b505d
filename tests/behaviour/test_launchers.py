"""A command that says by itself how many processes to start, or which cards to use."""

import re

import pytest
from lab import PYTHON, VENV, bash, gate, wait_until
from lab.altered import alter_agent

from offsite.shared.commands.launchers import fitted, shell_under_torchrun, words_under_torchrun

REPORT = """
    import os
    names = "RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES"
    os.write(1, f"worker {' '.join(os.environ.get(name, '-') for name in names)} {__debug__}\\n".encode())
"""


def workers(result):
    return sorted(line.partition("worker ")[2] for line in result.stdout.splitlines() if "worker " in line)


@pytest.fixture
def shared(client, host):
    """Someone else is using GPUs 0 and 1."""
    host.gpus.occupy(0, 1)
    return lambda *words: client.run("run", "--on", "gpu-1", *words)


@pytest.mark.parametrize(
    "words",
    [
        ["--gpus", "2", "env", "CUDA_VISIBLE_DEVICES=0,1", "printenv", "CUDA_VISIBLE_DEVICES"],
        ["-o", "command=cd . && CUDA_VISIBLE_DEVICES='0,1' printenv CUDA_VISIBLE_DEVICES"],
        bash("export CUDA_VISIBLE_DEVICES=0,1", "printenv CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_mask_in_the_command_gives_way_to_the_claimed_gpus(shared, words):
    result = shared(*words).check()
    assert result.stdout == "2,3\n" and "is ignored" in result.stderr


def test_a_count_that_another_program_passes_on_to_torchrun_is_followed(shared):
    words = ["bash", "-c", 'echo $CUDA_VISIBLE_DEVICES "$@"', "tune", "run", "--nproc_per_node", "2"]
    assert shared(*words).check().stdout == "2,3 run --nproc_per_node 2\n"
    assert shared("--gpus", "1", *words).check().stdout == "2 run --nproc_per_node 1\n"


def test_a_job_that_is_seen_on_another_card_gets_one_warning(lab, client, host):
    alter_agent(client, "agent/attempt/keeper", "SAMPLE_SECONDS = 0.1")
    host.gpus.occupy(0, 1)
    follower = client.spawn("run", "--on", "gpu-1", *bash("echo pid $$ .", gate())).wait_for(" .")
    host.gpus.occupy(1, 2, pid=int(follower.stdout.split()[1]))
    follower.wait_for("is using GPU #1")
    seen = len(host.gpus.calls())
    wait_until(lambda: len(host.gpus.calls()) > seen + 4, "two more samples")
    lab.open_gate()
    assert follower.wait().check().stderr.count("is using GPU") == 1


def test_a_mask_stands_where_no_gpus_are_claimed(client):
    result = client.run("run", "env", "CUDA_VISIBLE_DEVICES=1", "printenv", "CUDA_VISIBLE_DEVICES").check()
    assert result.stdout == "1\n" and "CUDA_VISIBLE_DEVICES" not in result.stderr


@pytest.mark.parametrize(
    ("files", "command", "warning"),
    [
        ({"run.sh": "export CUDA_VISIBLE_DEVICES=0,1"}, "bash run.sh", "run.sh chooses GPUs by itself"),
        ({"a.sh": ". lib/b.sh", "lib/b.sh": "deepspeed \\\n --num_gpus 1 t.py"}, "sh a.sh", "lib/b.sh chooses GPUs"),
        ({"t.py": "os.environ['CUDA_VISIBLE_DEVICES'] = '0'"}, "python3 t.py", "t.py chooses GPUs"),
        ({}, "for n in 0 1; do CUDA_VISIBLE_DEVICES=$n true; done", "The command chooses GPUs"),
        ({"run.sh": "torchrun --nproc_per_node=4 t.py"}, "bash run.sh", "starts 4 processes with torchrun"),
        ({}, "mpirun -np 2 true", "starts 2 processes with mpirun"),
        ({"run.sh": "# CUDA_VISIBLE_DEVICES=0\nCUDA_VISIBLE_DEVICES= true"}, "bash run.sh", None),
        ({"t.py": ""}, "python3 t.py --strategy deepspeed --num_gpus 4", None),
    ],
)
def test_a_choice_that_cannot_be_corrected_gets_a_warning(client, shared, files, command, warning):
    for name, text in files.items():
        client.write(name, text)
    said = shared("--dry-run", "-o", f"command={command}").check().stderr
    assert warning in said if warning else "GPU" not in said


def test_accelerate_gets_a_gpu_for_each_process_and_the_runs_port(client, shared, host):
    client.write("t.py", REPORT + "    assert os.environ['MASTER_PORT'] == os.environ['PET_MASTER_PORT']\n")
    launch = [f"{VENV}/bin/accelerate", "launch", "--multi_gpu", "--gpu_ids", "0,1", "--num_processes", "2", "t.py"]
    assert workers(shared(*launch).check()) == ["0 2 2,3 True", "1 2 2,3 True"]
    client.write("two.yaml", "distributed_type: MULTI_GPU\nnum_processes: 2\n")
    plan = shared("--dry-run", "--json", "accelerate", "launch", "--config_file", "two.yaml", "t.py").json()
    assert plan["gpus"]["count"] == 2
    corrected = shared("--dry-run", "--json", "--gpus", "1", "accelerate", "launch", "--num_processes=2", "t.py")
    assert corrected.json()["command"][2] == "--num_processes={{gpus}}" and "changed to match" in corrected.stderr


def test_deepspeed_is_not_given_the_count_that_makes_it_discard_the_mask(client, shared, host):
    host.install("deepspeed", 'echo "$CUDA_VISIBLE_DEVICES ${*/$MASTER_PORT/PORT}"')
    client.write("t.py", "")
    result = shared("deepspeed", "--num_gpus", "2", "t.py", "--num_gpus", "2").check()
    assert result.stdout == "2,3 --master_port=PORT t.py --num_gpus 2\n" and "is left out" in result.stderr


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("uv run deepspeed --include localhost:0,1 --master_port 9 t.py", "uv run deepspeed --master_port 9 t.py"),
        ("deepspeed --num_nodes 1 \\\n  --num_gpus=2 --module a", "deepspeed --master_port=7 --module a"),
        (["bash", "-c", "deepspeed --num_gpus 2 t.py"], ["bash", "-c", "deepspeed --master_port=7 t.py"]),
        (
            "A=$(pwd) B='a b' sh -c 'cd x; deepspeed t.py'",
            "A=$(pwd) B='a b' sh -c 'cd x; deepspeed --master_port=7 t.py'",
        ),
        (["/v/bin/deepspeed", "t.py"], ["/v/bin/deepspeed", "--master_port=7", "t.py"]),
        (["python", "t.py", "--note", "first; deepspeed --num_gpus 2\nCUDA_VISIBLE_DEVICES=0 next"], None),
        ('python t.py --note "first; deepspeed --num_gpus 2 (CUDA_VISIBLE_DEVICES=0)"', None),
        ("srun --export=ALL,CUDA_VISIBLE_DEVICES=0 t", None),
        ("deepspeed --hostfile h --num_gpus 2 t.py", None),
        ("pip install deepspeed && python t.py CUDA_VISIBLE_DEVICES=0", None),
        (["python", "-m", "a", "--strategy", "deepspeed", "--num_gpus", "2"], None),
        ("CUDA_VISIBLE_DEVICES=0 a & CUDA_VISIBLE_DEVICES=1 b", None),
    ],
)
def test_only_a_launchers_own_options_are_touched(command, expected):
    assert fitted(command, 2, 7) == (expected or command)


def test_srun_in_a_command_starts_its_tasks_once(client, slurm):
    task = ["srun", *bash("echo $SLURM_PROCID of $SLURM_NTASKS meets $MASTER_ADDR")]
    two = ["--on", "hpc", "--gpus", "2", "-o", "scheduler_args=--ntasks-per-node=2"]
    lines = client.run("run", *two, *task).check().stdout.splitlines()
    assert sorted(lines) == [f"{n} of 2 meets 127.0.0.1" for n in range(2)]
    lines = client.run("run", *two, "--nodes", "2", *task).check().stdout.splitlines()
    assert sorted(lines) == [f"{n} of 4 meets node1" for n in range(4)]

    client.write("t.py", REPORT)
    result = client.run("run", "--on", "hpc", "--nodes", "2", "srun", f"{VENV}/bin/torchrun", "t.py").check()
    assert workers(result) == ["0 2 - True", "1 2 - True"]


def test_a_launcher_that_would_train_alone_on_each_node_gets_a_warning(client, pool):
    client.write("t.py", "")
    for launcher in (["accelerate", "launch"], ["deepspeed"], ["torchrun", "--standalone"]):
        said = client.run("run", "--dry-run", "--on", "gpu-*", "--nodes", "2", *launcher, "t.py").check().stderr
        assert "each of the 2 would train alone" in said


LOST_PEER = "echo 'RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection closed by peer'"


@pytest.mark.parametrize("left_alone", [0, 1])
def test_the_node_that_failed_first_is_named_although_it_exits_last(lab, client, pool, left_alone):
    job = bash(
        f"case $OFFSITE_NODE_RANK in {left_alone}) {LOST_PEER}; exit 1;; 2) ;; *) exec sleep 600;; esac",
        gate(),
        "echo 'ValueError: bad batch'; exit 3",
    )
    follower = client.spawn("run", "--on", "gpu-*", "--nodes", "3", *job).wait_for("closed by peer")

    def has_job(host):
        return any(each.command.startswith(("bash -c case", "sleep 600")) for each in host.processes())

    wait_until(lambda: sum(map(has_job, pool)) == 2)
    lab.open_gate()
    said = follower.wait().check(3).stderr
    assert re.search(r"failed: Node 2 \(gpu-\d\): The command exited with status 3.*bad batch", said)


def test_nodes_that_have_all_lost_each_other_still_end(client, pool):
    said = client.run("run", "--on", "gpu-*", "--nodes", "2", *bash(LOST_PEER, "exit 1")).check(1).stderr
    assert "The ranks could not reach each other." in said


def test_lightning_finds_its_other_node_without_torchrun(client, pool):
    trainer = """
        import os, torch
        from lightning.fabric import Fabric

        fabric = Fabric(accelerator="cpu", devices=1, num_nodes=2, strategy="ddp")
        fabric.launch()
        print("worker", fabric.global_rank, int(fabric.all_reduce(1, reduce_op="sum")), flush=True)
        torch.distributed.destroy_process_group()
        os._exit(0)  # gloo's threads now and then abort a Python that is shutting down
    """
    client.write("t.py", trainer)
    result = client.run("run", "--on", "gpu-*", "--nodes", "2", "--time", "200s", PYTHON, "t.py", timeout=240).check()
    assert workers(result) == ["0 2", "1 2"]


def test_pythons_options_reach_torchruns_workers_and_so_does_the_grace(client, shared):
    client.write("t.py", REPORT + "    print('waits', os.environ['TORCH_ELASTIC_SHUTDOWN_TIMEOUT'])\n")
    options = ["--gpus", "2", "-o", "launcher=torchrun", "-o", "grace=5m"]
    result = shared(*options, "-o", f"command={PYTHON} -u -O -X utf8 t.py").check()
    assert workers(result) == ["0 2 2,3 False", "1 2 2,3 False"] and "waits 300" in result.stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python -u t.py -O", "python -u -m torch.distributed.run t.py -O"),
        ("python3 -m pkg.t", "python3 -m torch.distributed.run -m pkg.t"),
        ("python -W ignore -m t", "python -W ignore -m torch.distributed.run --no-python python -W ignore -m t"),
    ],
)
def test_a_string_and_a_list_go_under_torchrun_alike(command, expected):
    assert shell_under_torchrun(command) == " ".join(words_under_torchrun(command.split())) == expected


def test_a_move_keeps_the_gpu_that_the_run_got_by_default(client, host, slurm):
    job = bash("echo $OFFSITE_GPUS $CUDA_VISIBLE_DEVICES; false")
    client.run("run", "--on", "gpu-1", "--name", "r", *job).check(1)
    assert client.run("resume", "r", "--on", "hpc").check(1).stdout == "1 0\n"
    assert client.run("resume", "r").check(1).stdout == "1 0\n"
    assert client.run("resume", "r", "--gpus", "0").check(1).stdout == "0\n"
