"""Runs inside a held allocation."""

import time

from lab import BOARD, Lab, Slurm, wait_until

from .launching import CLUSTER, RTT_MS, write_project
from .measure import compared, medians, read_stamp, timed

TRIALS, GPUS = 200, 4
TRIAL = f"sleep 1; echo $EPOCHREALTIME >>{BOARD}/ends\n"


def _hold(lab, files):
    client = write_project(lab.client(), files)
    client.configure(CLUSTER)
    client.run("hold", "-d", "--on", "cluster", "--name", "dev", "--gpus", str(GPUS), "--time", "1h").check()
    client.wait_for_log("dev", "is ready")
    return client


def launch(repeats=9):
    with Lab(RTT_MS) as lab:
        Slurm(lab)
        lab.add_host("gpu-1", gpus=GPUS)
        client = _hold(lab, 500)

        def on(target):
            def sample():
                with (client.project / "part0/module0.py").open("a") as file:
                    file.write("# edited\n")
                timing = timed(client, f"offsite run -d --on {target} --gpus 1 bash train.sh")
                started = wait_until(lambda: read_stamp(lab, "started"), f"the job on {target}")
                client.run("wait", timing.output.split()[-1]).check()
                return started - timing.began

            return sample

        held, plain = medians(repeats, on("dev"), on("gpu-1"))
        yield compared("Command to job start in a hold", held, "a plain host", plain, 2)


def sweep(repeats=1):
    """From the command to the end of the last trial. Slurm's array gets as many GPUs, and none of it is offsite's."""
    with Lab(RTT_MS) as lab:
        cluster = Slurm(lab)
        client = _hold(lab, 20)
        client.write("trial.sh", TRIAL)
        ends = lab.board / "ends"

        def until_the_last_ends(start):
            def sample():
                ends.write_text("")
                ends.chmod(0o666)
                began = start()
                wait_until(lambda: len(ends.read_text().split()) == TRIALS, "the trials", timeout=1800)
                return max(map(float, ends.read_text().split())) - began

            return sample

        def in_hold():
            grid = ",".join(map(str, range(TRIALS)))
            return timed(client, f"offsite run -d --on dev --gpus 1 --grid n={grid} bash trial.sh {{{{n}}}}").began

        def as_array():
            began, options = time.time(), f"--array=1-{TRIALS}%{GPUS} --gres=gpu:1 -o /dev/null"
            cluster.sh(f"sbatch {options} <<'END'\n#!/bin/bash\n{TRIAL}END").check()
            return began

        ours, array = medians(repeats, *map(until_the_last_ends, (in_hold, as_array)), warm_up=False)
        what = f"{TRIALS} trials of 1 s in a hold with {GPUS} GPUs"
        yield compared(what, ours, "the ideal", TRIALS / GPUS, 1.25)
        yield compared(what, ours, "Slurm's own array", array)
