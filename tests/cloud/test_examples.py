"""Runs the commands in the READMEs of the two cloud examples."""

import sys

from lab import VENV, need_commands, wait_until
from lab.containers import add_podman, containers_on
from lab.google import BUCKET
from lab.pages import readme_commands


def test_a_gpu_vm_for_one_run(client, cloud):
    need_commands("cargo", "cargo")
    client.copy_example("gce-vm")
    plan, smoke, sweep, keep, enter, delete = readme_commands("gce-vm")

    assert "at most $2.24" in client.run(*plan).check().stdout
    assert not cloud.requests
    assert client.run(*smoke).check().stdout == "weight 2.00\n"
    home = client.project / "offsite-results/smoke"
    pulled = {path.relative_to(home).as_posix() for path in home.rglob("*") if path.is_file()}
    record = {f".offsite/{name}" for name in ("README.md", "run.json", "attempt-1.log", "code.zip", "packages.txt")}
    assert pulled - {".offsite/.ledger"} == {"outputs/checkpoints/model.txt", "outputs/logs/steps.csv", *record}

    client.run(*sweep).check(101)
    trials = {run["name"]: run["state"] for run in client.json("ps") if "/" in run["name"]}
    assert trials == {"rates/00": "succeeded", "rates/01": "failed", "rates/02": "succeeded"}
    assert client.result("rates/02", "outputs/checkpoints/model.txt") == "3.00\n"
    assert "diverged" in client.run("logs", "rates/01").check().stdout
    assert (len(cloud.calls("instances.insert")), cloud.machines()) == (2, {})

    kept = client.run(*keep).check()
    assert kept.stdout == "weight 0.45\n" and "offsite vm delete workbench" in kept.stderr
    assert cloud.compute.instances["workbench"]["labels"]["purpose"] == "training"
    assert "L4" in client.run(*enter).check().stdout
    client.run(*delete).check()
    assert cloud.machines() == {}


def test_a_tpu_pod_runs_jax_in_containers(client, cloud):
    """JAX is real, on the CPU. The lab has no index, so the image's `pip` only notes what it is asked for."""
    client.copy_example("tpu-pod")
    client.env["WANDB_API_KEY"] = "hunter2"
    keys = f'venv = "{VENV}"\nmounts = ["{VENV}:ro", "{sys.base_prefix}:ro", "/usr/lib:ro"]\n'
    table = (client.project / "offsite.toml").read_text().replace("YOUR-BUCKET", BUCKET)
    client.write("offsite.toml", table + keys + 'env = { JAX_PLATFORMS = "cpu" }\n')
    create, listing, describe, train, everywhere, enter, delete = readme_commands("tpu-pod")
    cloud.os_login = True  # whose user is the one that the lab sets Podman up for
    cloud.host_options = {"hide": ["docker"]}

    client.run(*create).check()
    workers = [guest.host for guest in cloud.guests["pod"]]
    for worker in workers:
        add_podman(worker)
        worker.write("~/base/pip", '#!/bin/sh\necho "$*" > /etc/asked\n', mode=0o755)
        worker.write("~/base/Dockerfile", "FROM localhost/lab-python\nCOPY pip /usr/bin/\n")
        worker.run("podman", "build", "--tag", "python:3.12-slim", "base", user="alice").check()
    assert "v4-16" in client.run(*listing).check().stdout
    assert workers[1].address in client.run(*describe).check().stdout

    client.run("run", "train", "--vm", "pod", "--name", "fit", "-d", "-o", "command=cat /etc/asked; sleep 600").check()
    wait_until(lambda: client.run("logs", "fit").stdout.count("jax[tpu]") == 2, lambda: client.run("logs", "fit"))
    inspect = 'podman inspect --format "{{.HostConfig.Privileged}} {{.HostConfig.NetworkMode}}" $(podman ps -q)'
    assert [worker.sh(inspect, user="alice").check().stdout for worker in workers] == ["true host\n"] * 2

    output = client.run(*train).check().stdout
    assert all(f"process {number} of 2: weight 1.500, tracker on" in output for number in (0, 1))
    assert client.result("fit", "nodes/1/outputs/weight.txt") == "1.500\n"
    assert list((client.project / "offsite-results/fit/outputs/tensorboard").glob("events.*"))
    assert [containers_on(worker) for worker in workers] == [[], []]
    assert sorted(client.run(*everywhere).check().stdout.split()[1::2]) == ["pod-w-0", "pod-w-1"]
    assert client.run(*enter).check().stdout == "pod-w-1\n"
    client.run(*delete).check()
    assert cloud.machines() == {}
