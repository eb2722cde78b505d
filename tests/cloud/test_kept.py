"""Machines that the user keeps."""

from lab import BOARD, bash, gate


def test_a_kept_vm_serves_the_inner_loop_through_a_stop_and_from_another_laptop(client, cloud, targets, lab):
    client.run("run", "--on", "plain", "--vm", "box", "true").refused(2, "box")
    assert "offsite vm delete box" in client.run("vm", "create", "box", "--on", "plain").check().stderr
    client.run("vm", "create", "box", "--on", "plain").refused(2, "already")
    client.write("train.sh", f"echo one >> outputs/history; echo ready; {gate('never')}")
    client.detach("--vm", "box", "--name", "fit", "bash", "train.sh")
    client.wait_for_log("fit", "ready")
    client.write("train.sh", "echo two >> outputs/history")
    client.run("run", "--vm", "box", "--name", "fit", "--replace", "bash", "train.sh").check()

    assert "$20.00 a month" in client.run("vm", "stop", "box").check().stderr
    assert cloud.machines() == {"box": "TERMINATED"}
    client.run("clean", "--on", "plain").check()
    client.run("run", "--vm", "box", "--nodes", "2", "true").refused(2, "one node")
    assert cloud.machines() == {"box": "TERMINATED"}
    client.run("resume", "fit").check()
    assert client.result("fit", "outputs/history") == "one\ntwo\ntwo\n"
    assert len(cloud.calls("instances.insert")) == 1

    other = cloud.connect(lab.client())
    other.configure((client.home / ".config/offsite/config.toml").read_text())
    assert other.show("fit")["attempt"] == 3
    box = other.run("vm", "describe", "box", "--json").check().json()
    assert (box["state"], box["kept"], box["at_deadline"], box["price_per_hour"]) == ("running", True, "stop", 0.85)
    other.run("vm", "delete", "box").check()
    assert cloud.machines() == {}


def test_results_that_went_with_a_deleted_vm_are_not_passed_off_as_none(client, cloud, targets):
    client.detach("--on", "plain", "--name", "fit", "touch", "model")
    cloud.wait_for("TERMINATED")
    client.run("vm", "delete", client.show("fit")["host"]).check()

    client.run("pull", "fit").refused(125, "no bucket")


def test_a_kept_vm_whose_upload_fails_is_deleted_only_by_force(client, cloud, targets):
    client.detach("--on", "vm", "--keep", "--vm", "box", *bash(gate("never")))
    cloud.denied_to_machines = {"storage"}

    client.run("vm", "delete", "box").refused(125, "only copy", "403", "--force")
    assert "may not be saved" in client.run("vm", "stop", "box").check().stderr
    cloud.guest_attributes = False
    client.run("vm", "delete", "box").refused(125, "only copy", "will not say")
    cloud.guest_attributes = True
    client.run("vm", "delete", "box").refused(125, "only copy", "did not finish")
    client.run("vm", "delete", "--force", "box").check()
    assert cloud.machines() == {}


def test_a_colleagues_machine_is_never_touched(client, cloud, targets, lab):
    colleague = cloud.connect(lab.client())
    colleague.env["CLOUDSDK_CORE_ACCOUNT"] = "colleague@example.com"
    colleague.run("vm", "create", "box", "--gpus", "0", "--time", "1h").check()

    assert client.run("vm", "list", "--json").check().json() == []
    client.run("vm", "delete", "box").refused(2, "box")
    client.run("vm", "create", "box", "--on", "vm").refused(125, "already exists")
    client.run("clean").check()
    assert cloud.machines() == {"box": "RUNNING"}


def test_a_pod_starts_on_all_workers_or_none(client, cloud, targets, lab):
    client.run("vm", "create", "pod", "--on", "pod").check()
    client.run("vm", "stop", "pod").refused(2, "cannot stop")
    job = bash(f"echo $JAX_PLATFORMS $(ls /tmp/libtpu_lockfile 2>&-) >> {BOARD}/starts")
    workers = [guest.host for guest in cloud.guests["pod"]]
    for worker in workers:
        # Any file will do for a device. The worker's own /dev is the machine's, so it gets a private one.
        worker.sh("mkdir /tmp/dev && cp -a /dev/{null,zero,urandom} /tmp/dev && touch /tmp/dev/accel0").check()
        worker.sh("mkdir /tmp/dev/shm && ln -s /proc/self/fd /tmp/dev/fd && mount --bind /tmp/dev /dev").check()
        worker.sh("touch /tmp/libtpu_lockfile", user="offsite").check()
    holder = workers[1].spawn("bash", "-c", "exec 3</dev/accel0; echo open; exec sleep 600", user="offsite")
    holder.wait_for("open")

    client.run("run", "--vm", "pod", *job).refused(75, "pod.1", "sleep")
    holder.kill()
    client.run("run", "--vm", "pod", "-o", "activate=[ $(hostname) = pod-w-0 ] || exit 1", *job).refused(125, "ode 1")
    assert not (lab.board / "starts").exists()

    client.run("run", "--vm", "pod", *job).check()
    assert (lab.board / "starts").read_text() == "tpu,cpu\n" * 2
