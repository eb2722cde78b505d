"""What reaches the terminal, and the choices that show in it."""

import re

import pytest
from lab import bash

from offsite.agent.attempt.command import words_for
from offsite.cli import console


def test_a_tail_a_closed_pipe_and_a_traceback_on_request(client):
    client.run("run", "--name", "n", "seq", "200000").check()
    assert client.run("logs", "n", "--tail", "2").check().stdout == "199999\n200000\n"
    assert client.sh("offsite logs n | head -1; echo ${PIPESTATUS[0]}").stdout == "1\n141\n"
    client.run("logs", "nothing").refused(2, "no run")
    assert "Traceback" in client.run("logs", "nothing", "--debug").check(2).stderr


def test_a_transfer_tells_its_rate_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(console.time, "monotonic", lambda: 110.0)
    console.Bar("data", 400 * 2**20, started=100.0, animated=False).advance(100 * 2**20)
    assert capsys.readouterr().err == "data: 100 MB of 400 MB, 10 MB/s, 30s left\n"


def test_a_slow_push_draws_a_bar_on_a_terminal(client, host):
    client.write("data", bytes(range(256)) * 2**14)
    pushing = client.spawn("push", "data", "--on", host.name, "--bwlimit", "2MB", terminal=True)
    assert re.search(r"\d/4\.0 MiB", pushing.wait().check().stdout)


def test_the_first_target_that_can_start_is_taken_whatever_its_kind(client, host, slurm):
    for index in range(4):
        host.gpus.change(index, used_mib=host.gpus[index].total_mib // 5)
    job = ["--on", "gpu-1,hpc", "--gpus", "1", *bash("hostname")]
    assert client.run("run", *job).check().stdout.startswith("node")
    assert client.run("run", "-o", "gpu_busy_percent=50", *job).check().stdout == "gpu-1\n"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python t.py", "python -m torch.distributed.run t.py"),
        ("cd x && A=1 python3 t.py | tee log", "cd x && A=1 python3 -m torch.distributed.run t.py | tee log"),
        ("t.py --lr 1", "python -m torch.distributed.run t.py --lr 1"),
        ("A=1 ./train", "A=1 python -m torch.distributed.run --no-python ./train"),
        ("cd x; torchrun t.py", "cd x; torchrun t.py"),
    ],
)
def test_the_launcher_wraps_the_trainer_of_a_shell_string(command, expected):
    job = {"resume_args": None, "checkpoint": None, "launcher": "torchrun", "nodes": 1}
    spec = {"gpus": None, "script": None, "calls_srun": False, "job": job, "command": command, "words": {}}
    assert words_for(spec, {"checkpoint": "", "attempt": "1", "gpus": "2"})[-1].strip() == expected
