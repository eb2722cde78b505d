"""Google takes a machine down under a run: systemd signals every process, and the power goes soon after."""

import pytest
from lab import PYTHON, bash, gate, wait_until

TRAINER = """
import os, signal, sys, time

def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1)
    with open("outputs/step", "w") as checkpoint:
        checkpoint.write("last")
    sys.exit(0)

if os.path.exists("outputs/step"):
    sys.exit(print("resumed from", open("outputs/step").read()))
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(600)
"""
SPOT_TPU = ("--on", "pod", "--tpu", "v4-8", "--spot")


@pytest.mark.parametrize(
    ("options", "launcher"),
    [(SPOT_TPU, []), (SPOT_TPU, ["-m", "torch.distributed.run"]), (("--on", "vm", "--spot"), [])],
    ids=["no notice", "torchrun", "notice"],
)
def test_a_preempted_job_saves_and_its_machine_uploads(client, cloud, targets, options, launcher):
    client.write("train.py", TRAINER)
    name = client.detach(*options, "--name", "fit", PYTHON, *launcher, "train.py")["host"]
    client.wait_for_log("fit", "ready")
    if "vm" in options:
        assert cloud.compute.instances[name]["scheduling"]["preemptionNoticeDuration"] == {"seconds": "120"}

    cloud.preempt(name)

    run = client.show("fit")
    assert (run["state"], run["upload_complete"]) == ("preempted", True)
    assert cloud.storage.objects["runs/fit/outputs/step"] == b"last"


def test_a_job_that_will_not_end_is_killed_in_time_for_the_last_upload(client, cloud, targets):
    job = bash("trap '' TERM; echo ready", gate("never"))
    name = client.detach(*SPOT_TPU, "--name", "fit", "-o", "grace=5m", *job)["host"]
    client.wait_for_log("fit", "ready")

    cloud.preempt(name)

    run = client.show("fit")
    assert (run["state"], run["upload_complete"]) == ("preempted", True)


def test_a_follower_carries_on_from_what_was_saved_in_a_shutdown(client, cloud, targets):
    client.write("train.py", TRAINER)
    follower = client.spawn("run", "--on", "vm", "--name", "fit", "--attempts", "2", PYTHON, "train.py")
    follower.wait_for("ready")
    (name,) = cloud.machines()

    cloud.press_power_button(name)
    cloud.compute.end(name, "STOP")

    assert "resumed from last" in follower.wait().check().stdout
    assert cloud.machines() == {}


def test_the_monitor_logs_what_it_could_not_do(client, cloud, targets, lab):
    name = client.detach("--on", "vm", *bash(gate()))["host"]
    cloud.denied_to_machines = {"storage", "compute.instances.stop"}
    lab.open_gate()

    log = lab.hosts[name].path("~/.offsite/agent.log", "offsite")
    wait_until(lambda: log.exists() and "asking Google to stop the machine" in log.read_text(), "the log's entry")
    assert "Required 'storage.objects" in log.read_text() and "token-of" not in log.read_text()
