"""One real trainer, carried from target to target."""

import io
import re

import pytest
from lab import PYTHON, wait_until

STEPS = ["--steps", "200"]
# Each attempt but the last is slow, so that it is cut short in the middle of training.
TRAIN = f'exec {PYTHON} train.py {" ".join(STEPS)} --save-every 5 --step-delay 0.$((OFFSITE_ATTEMPT < 4 ? 9 : 0)) "$@"'


def weights(log):
    return re.search(r"final weights (\w+)", log)[1]


@pytest.mark.timeout(900)
def test_from_a_lab_host_to_kubernetes_to_grid_engine_and_through_s3_to_slurm(
    client, host, kubernetes_site, sge, slurm, minio
):
    torch = pytest.importorskip("torch")
    client.configure(f'[targets.grid]\nhost = "grid"\n{minio.archive}\n[targets.hpc]\nhost = "hpc"')
    client.copy_example("digits")
    unbroken = client.start(PYTHON, "train.py", *STEPS, "--output", "../unbroken")
    options = ["--checkpoint", "outputs/last.pt", "--resume-args=--resume", "-o", "requirements=false", "--gpus", "1"]

    def saved_step(attempt):
        def found():
            return re.findall(r"step (\d+) loss", client.run("logs", "fit", "--attempt", str(attempt)).stdout)

        return wait_until(found, f"a checkpoint of attempt {attempt}", timeout=240)[0]

    client.detach("--on", host.name, "--name", "fit", *options, "bash", "-c", TRAIN, "-")
    saved_step(1)
    client.run("stop", "fit").check()

    client.run("resume", "fit", "-d", "--on", "kube").check()
    saved_step(2)
    client.run("stop", "fit").check()

    run = client.json("resume", "fit", "-d", "--on", "grid")
    step = int(saved_step(3))

    def has_checkpoint():
        if "results/outputs/last.pt" not in (row[0] for row in minio.manifest(run).get("files", [])):
            return False
        return torch.load(io.BytesIO(minio.read("fit/outputs/last.pt")))["step"] >= step

    wait_until(has_checkpoint, "the bucket to have a checkpoint that Grid Engine made", timeout=120)
    for machine in sge.hosts:
        machine.destroy()
    client.drop_connections()
    client.run("resume", "fit", "--on", "hpc").refused(125, "stop fit --force")
    client.run("stop", "fit", "--force").check()
    last = client.run("resume", "fit", "--on", "hpc").check().stdout

    assert weights(last) == weights(unbroken.wait().check().stdout)
    logs = [client.run("logs", "fit", "--attempt", str(attempt)).check().stdout for attempt in (2, 3, 4)]
    resumed_at = [int(re.search(r"resumed from step (\d+)", log)[1]) for log in logs]
    assert 0 < resumed_at[0] < resumed_at[1] < step <= resumed_at[2] < 200
    assert [re.search(r"rank 0 of 1 on (offsite-fit|sge|node)", log)[1] for log in logs] == [
        "offsite-fit",
        "sge",
        "node",
    ]
    assert [(each["name"], each["state"], each["attempt"]) for each in client.json("ps")] == [("fit", "succeeded", 4)]
