"""With the laptop gone at any moment, no machine outlives its limit and no result is lost."""

import pytest
from lab import BOARD, bash, gate, wait_until

JOB = bash("echo ready", gate(), "echo weights > outputs/model; ln -s model outputs/last; echo done")
RESUMABLE = bash(
    'echo "attempt $OFFSITE_ATTEMPT on node $OFFSITE_NODE_RANK finds [$(cat outputs/step 2>&-)]"',
    '[ "$OFFSITE_ATTEMPT" = 1 ] || exit 0',
    'echo "step of $OFFSITE_NODE_RANK" > outputs/step',
    gate("never"),
)


def vms(client):
    return client.run("vm", "list", "--json").check().json()


def test_with_a_bucket_a_pod_deletes_itself_and_any_laptop_reads_it(client, cloud, targets, lab):
    job = bash("echo ready", gate(), "echo $OFFSITE_NODE_RANK > outputs/rank; ln -s rank outputs/last; echo done")
    client.detach("--on", "pod", "--name", "fit", "-o", "queued=true", "--secret", "KEY", *job, env={"KEY": "hunter2"})
    client.close()
    cloud.page_size = 2
    lab.open_gate()
    cloud.wait_for()

    other = cloud.connect(lab.client())
    other.configure((client.home / ".config/offsite/config.toml").read_text())
    assert [(run["name"], run["state"], len(run["hosts"])) for run in other.json("ps")] == [("fit", "succeeded", 2)]
    assert "[node 1] done" in other.run("logs", "fit").check().stdout
    other.run("pull", "fit").check()
    assert (other.result("fit", "outputs/last"), other.result("fit", "nodes/1/outputs/rank")) == ("0\n", "1\n")
    assert not any(b"hunter2" in data for data in cloud.storage.objects.values())

    assert client.show("fit")["cost"] > 0
    other.run("rm", "fit").check()
    assert client.json("ps") == []
    assert sorted(name for name in cloud.storage.objects if ".offsite-run" not in name) == [
        "runs/fit/nodes/1/outputs/rank",
        "runs/fit/outputs/rank",
    ]


@pytest.mark.case("F45")
def test_without_a_bucket_the_vm_stops_until_a_pull_has_succeeded(client, cloud, targets, lab):
    client.detach("--on", "plain", "--name", "fit", *JOB)
    cloud.log_out()
    listing = client.run("ps", "--json", "--on", "plain")
    assert listing.json()[0]["state"] == "running" and "gcloud auth login" in listing.stderr
    cloud.expire_token()
    client.close()
    lab.open_gate()
    cloud.wait_for("TERMINATED")

    logs = client.run("logs", "fit").check()
    assert logs.stdout == "ready\ndone\n" and "$20.00 a month" in logs.stderr
    assert "is left" in client.run("clean", "--on", "plain").check().stderr
    assert not cloud.calls("instances.start")

    client.write("taken", "a file, where the folder should go")
    assert client.run("pull", "fit", "--to", "taken/below").status != 0
    cloud.wait_for("TERMINATED")
    assert "month" not in client.run("pull", "fit").check().stderr
    assert client.result("fit", "outputs/last") == "weights\n"
    assert cloud.machines() == {}
    assert client.show("fit")["state"] == "succeeded"


def test_a_failed_upload_keeps_the_disk(client, cloud, targets, lab):
    client.detach("--on", "vm", "--name", "fit", *JOB)
    cloud.denied_to_machines = {"storage"}
    lab.open_gate()
    cloud.wait_for("TERMINATED")

    client.run("pull", "fit").check()

    assert client.result("fit", "outputs/model") == "weights\n"
    assert cloud.machines() == {}


@pytest.mark.case("F48")
def test_a_follower_replaces_a_preempted_pod_and_resumes_from_the_bucket(client, cloud, targets):
    follower = client.spawn("run", "--on", "pod", "--name", "fit", "--spot", "--attempts", "2", *RESUMABLE)

    def manifests_with_a_step():
        objects = dict(cloud.storage.objects)
        return [name for name in objects if "/runs/" in name and b"results/outputs/step" in objects[name]]

    wait_until(lambda: len(manifests_with_a_step()) == 2, "both workers' checkpoints in the bucket")
    (first,) = cloud.machines()
    cloud.before("nodes.create", lambda _: seen.append(cloud.machines()))
    seen = []
    cloud.preempt(first, node_state="TERMINATED")

    output = follower.wait().check().stdout
    assert "attempt 2 on node 0 finds [step of 0]" in output and "attempt 2 on node 1 finds [step of 1]" in output
    assert seen == [{}] and cloud.machines() == {}


def test_the_notice_of_a_preemption_is_used_to_save(client, cloud, targets):
    job = bash("trap 'echo last > outputs/step; exit 0' TERM; echo ready", gate("never"))
    name = client.detach("--on", "vm", "--name", "fit", "--spot", *job)["host"]
    client.wait_for_log("fit", "ready")

    cloud.guests[name][0].preempted = True

    cloud.wait_for()
    assert client.show("fit")["state"] == "preempted"
    assert cloud.storage.objects["runs/fit/outputs/step"] == b"last\n"


def test_tpus_end_at_their_lifetime_with_or_without_an_agent(client, cloud, targets):
    options = ["--on", "pod", "--tpu", "v4-8"]
    orphan = client.spawn("run", *options, "-o", "lifetime=1s", "true")
    cloud.after("nodes.create", lambda _: orphan.kill())
    orphan.wait()
    cloud.wait_for()
    assert [request.caller is not None for request in cloud.calls("nodes.delete")] == [True]

    job = bash("trap 'echo last > outputs/step; exit 0' TERM", gate("never"))
    client.run("run", *options, "--name", "long", "-o", "lifetime=12s", *job).check(124)
    assert client.show("long")["reason"] == "lifetime"
    assert client.result("long", "outputs/step") == "last\n"
    cloud.wait_for()


@pytest.mark.case("F45")
@pytest.mark.parametrize("signal", ["kill", "interrupt"])
def test_the_client_may_die_at_any_step(client, cloud, targets, lab, signal):
    """Each step is a request that Google gets, from the client or from its machine."""
    before_the_job = ["instances.insert", "getGuestAttributes", "testIamPermissions"]
    after_it = ["objects.get", "instances.delete"]
    for number, step in enumerate(before_the_job + after_it):
        name = f"run{number}"
        job = bash(f"echo {name} >> {BOARD}/starts; echo {name} > outputs/model")
        launch = client.spawn("run", "--on", "vm", "--name", name, *job)
        # The first object that a machine reads is the manifest of a run that has been launched.
        cloud.after(step, lambda _, launch=launch: getattr(launch, signal)())
        assert launch.wait().status != 0
        if step in before_the_job and signal == "kill":
            for instance in list(cloud.compute.instances.values()):
                assert instance["scheduling"]["maxRunDuration"] == {"seconds": "5400"}
                assert instance["scheduling"]["instanceTerminationAction"] == "DELETE"
            if step == "instances.insert":
                assert [vm["price_per_hour"] for vm in vms(client)] == [0.85]
            client.run("clean", "--on", "vm").check()
        cloud.wait_for()

    assert (lab.board / "starts").read_text().split() == ["run3", "run4"]
    for name in ("run3", "run4"):
        assert cloud.storage.objects[f"runs/{name}/outputs/model"].decode() == f"{name}\n"
    assert [run["state"] for run in client.json("ps", "--on", "vm")] == ["succeeded"] * 2
