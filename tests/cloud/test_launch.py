"""Making a machine: what is refused, what is tried again, and what is never left behind."""

from lab import bash, gate
from lab.google import ARCHIVE

STOCK_OUT = {"code": "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", "message": "no L4 here"}
QUOTA = {"code": "QUOTA_EXCEEDED", "message": "Quota 'NVIDIA_L4_GPUS' exceeded"}


def test_bad_usage_and_the_plan_need_no_login(client, cloud, lab):
    cloud.log_out()
    refusals = [
        ("--on gce --gpus l4", "--time"),
        ("--on gce --time 1h --gpus l5", "l4, a100"),
        ("--on gce --time 1h --gpus a100:3", "a100:4"),
        ("--on gce --time 1h --gpus a100:4 -o max_cost=20", "$22.06"),
        ("--on gce --time 1h --gpus t4 -o max_cost=20", "prices"),
        ("--on gce --time 1h --gpus v100", "boot_image"),
        ("--on gce --time 1h -o subnetwork=regions/x", "projects/PROJECT/regions/REGION/subnetworks/NAME"),
        ("--on gce --time 1h --nodes 2", "one node"),
        ("--on tpu --time 1h --tpu v4-8 -o disk=500GB", "100 GiB"),
        ("--on tpu --time 1h --tpu v4-8 -o boot_image=a/b -o disk_type=pd-ssd", "`boot_image` and `disk_type`"),
        ("--on tpu --time 1h --tpu v4-7", "multiples of 32"),
        ("--on tpu --time 1h --tpu v4-32", "gs://"),
        ("--on tpu --time 1h --tpu v4-8 --spot", "gs://"),
    ]
    for options, words in refusals:
        client.run("run", *options.split(), "true").refused(2, words)

    options = f"--on tpu --tpu v4-32 -o lifetime=2h -o archive={ARCHIVE} -o prices.v4=2 --dry-run"
    assert "$32.00 an hour, at most $64.00" in client.run("run", *options.split(), "true").check().stdout
    options = "--on gce --time 1h -o runtime=x -o queued=true --dry-run"
    for words in (["run", *options.split(), "true"], ["vm", "create", "box", *options.split()]):
        plan = client.run(*words).check().output
        assert "`runtime` has no effect on gce" in plan and "`queued` is ignored" in plan
    client.run("vm", "create", "box", *options.split(), "-o", "nodes=2").refused(2, "one node")
    options = "--on tpu --tpu v4-8 --time 1h --force --dry-run"
    assert "`force` has no effect on tpu" in client.run("run", *options.split(), "true").check().output
    assert not cloud.requests and not (lab.board / "gcloud.calls").exists()


def test_a_launch_outlasts_stock_outs_lost_replies_and_a_restart(client, cloud, targets):
    def installs_its_driver(guest):
        def restart(_):
            guest.host.reboot()
            guest.host.gpus.repair()

        guest.host.gpus.break_driver()
        # The second look at the instance comes after the driver has been found wanting.
        if cloud.calls("instances.insert")[-1].path["zone"] == "us-west1-a":
            cloud.after("getGuestAttributes", lambda _: cloud.before("instances.get", restart))

    zones = {"us-central1-a": STOCK_OUT, "us-east1-b": QUOTA, "us-east1-c": QUOTA, "us-west1-a": None}
    cloud.zone_errors, cloud.on_boot = zones, installs_its_driver
    cloud.failed_creates_linger = cloud.impatient_waits = True
    cloud.fail("instances.insert", 403, "rateLimitExceeded")
    cloud.lose_reply("instances.insert")
    cloud.fail("zoneOperations.wait", 503, "backendError")
    cloud.after("instances.delete", lambda _: cloud.expire_token())

    options = ["--on", "vm", "--name", "fit", "-o", f"zones={','.join(zones)}", "-o", "labels.team=vision"]
    result = client.run("run", *options, *bash("nvidia-smi -L >/dev/null; hostname > outputs/host")).check()

    inserts = cloud.calls("instances.insert")
    asked = dict.fromkeys((request.path["zone"], request.query["requestId"]) for request in inserts)
    assert [zone for zone, _ in asked] == ["us-central1-a", "us-east1-b", "us-west1-a"]
    assert inserts[-1].body["labels"]["team"] == "vision"
    assert "out of stock" in result.stderr and "quota" in result.stderr
    run = client.show("fit")
    assert (run["zone"], run["price_per_hour"], run["gpu_ids"]) == ("us-west1-a", 0.85, [0])
    assert client.result("fit", "outputs/host") == run["host"] + "\n"
    assert cloud.storage.objects["runs/fit/outputs/host"].decode() == run["host"] + "\n"
    assert cloud.machines() == {}
    assert not list(client.home.glob(".local/state/offsite/machines/*"))


def test_each_refusal_names_its_cure_and_leaves_no_machine(client, cloud, targets):
    def launch(*options):
        result = client.run("run", "--on", "vm", *options, "touch", "/run/board/started")
        assert cloud.machines() == {}
        return result

    launch("-o", "boot_image=common-cu121-ubuntu-2204").refused(125, "boot_image")
    cloud.fail("instances.insert", 403, "forbidden", "Required 'compute.instances.create' permission")
    launch("-o", "zones=us-east1-b,us-west1-a").refused(125, "compute.instances.create", "owner")
    assert len(cloud.calls("instances.insert")) == 2
    cloud.zone_errors = {"us-central1-a": STOCK_OUT}
    launch().refused(75, "no L4 here", "zones")
    cloud.zone_errors = {}
    cloud.denied_to_machines = {"compute.instances.delete"}
    launch().refused(125, "delete itself", "roles/compute.instanceAdmin.v1")
    cloud.denied_to_machines = {"tpu.nodes.delete"}
    launch("--on", "pod", "--tpu", "v4-8").refused(125, "delete itself", "roles/tpu.admin")
    cloud.denied_to_machines = {"storage"}
    launch().refused(125, ARCHIVE, "roles/storage.objectAdmin")
    cloud.guest_attributes = False
    launch().refused(125, "host keys", "guest attributes")
    cloud.log_out()
    launch().refused(125, "gcloud auth login")
    assert not (cloud.lab.board / "started").exists()
    assert not list(client.home.glob(".local/state/offsite/machines/*"))


def test_os_login_through_iap_and_docker_on_demand(client, cloud, targets, lab):
    cloud.os_login, cloud.account = True, "trainer@lab-project.example.com"
    client.env["CLOUDSDK_AUTH_IMPERSONATE_SERVICE_ACCOUNT"] = f"delegate@lab-project.example.com,{cloud.account}"
    sudo = '#!/bin/sh\necho "$*" >> /run/board/sudo; echo "E: Unable to locate package" >&2; exit 100\n'
    cloud.host_options = {"hide": ["docker", "podman"], "files": {"/usr/local/bin/sudo": sudo}}
    client.run("vm", "create", "box", "--on", "vm", "-o", "iap=true").check()

    assert client.run("vm", "ssh", "box", "--", "whoami").check().stdout == "alice\n"
    assert "accessConfigs" not in cloud.compute.instances["box"]["networkInterfaces"][0]
    assert "start-iap-tunnel box 22 --listen-on-stdin" in (lab.board / "gcloud.calls").read_text()
    client.run("run", "--vm", "box", "--image", "python", "true").refused(125, "no Docker", "boot_image")
    assert "apt-get" in (lab.board / "sudo").read_text()
    lab.hosts["box"].install("docker", "echo permission denied >&2; exit 1")
    lab.hosts["box"].install("sudo", 'echo "$*" >> /run/board/sudo; [[ "$*" != *pull* && "$*" != *inspect* ]]')
    client.run("run", "--vm", "box", "--image", "python", "true").refused(125, "could not be fetched")
    assert "-n docker pull -- python" in (lab.board / "sudo").read_text()

    lab.hosts["box"].change_host_key()
    client.drop_connections()
    client.run("vm", "ssh", "box", "--", "true").refused(125, "host key of box has changed", "not published")


def test_host_keys_are_read_again_when_the_machine_has_replaced_them(client, cloud, targets):
    def replace_keys(_):
        (guest,) = cloud.guests["box"]
        published = guest.published()
        guest.replace_host_key()
        guest.published = lambda: guest.__dict__.pop("published") and published  # one stale answer

    cloud.before("getGuestAttributes", replace_keys)
    client.detach("--on", "vm", "--keep", "--vm", "box", "--name", "fit", *bash(gate("never")))
    assert len(cloud.calls("getGuestAttributes")) == 2

    cloud.guests["box"][0].replace_host_key()
    client.drop_connections()
    assert client.show("fit")["reachable"]


def test_a_tpu_launch_tells_a_full_quota_from_a_rate_limit_and_need_not_read_the_project(client, cloud, targets):
    for message in (
        "Quota limit 'TPUV4PerProjectPerRegionForTPUAPI' has been exceeded. Limit: 0 in region us-east1.",
        'There is no more capacity in the zone "us-west1-a"',
        "Quota limit 'Maximum number of CreateNode requests per minute' has been exceeded.",
    ):
        cloud.fail("nodes.create", 429, "RESOURCE_EXHAUSTED", message)
    cloud.fail("projects.get", 403, "forbidden", "Required 'compute.projects.get' permission")

    zones = "zones=us-east1-b,us-east1-c,us-west1-a,us-central1-a"
    stderr = client.run("vm", "create", "box", "--on", "pod", "--tpu", "v4-8", "-o", zones).check().stderr

    assert "quota in us-east1-b" in stderr and "us-west1-a is out of stock" in stderr
    asked = [request.path["locationsId"] for request in cloud.calls("nodes.create")]
    assert asked == ["us-east1-b", "us-west1-a", "us-central1-a", "us-central1-a"]
    assert cloud.calls("projects.get")


def test_ctrl_c_takes_back_a_queued_request(client, cloud, targets):
    cloud.tpu.hold_queue = True
    cloud.lose_reply("queuedResources.create")
    launch = client.spawn("run", "--on", "pod", "-o", "queued=true", "true")
    cloud.wait_for("WAITING_FOR_RESOURCES")
    assert [vm["state"] for vm in client.run("vm", "list", "--json").check().json()] == ["queued"]

    launch.interrupt()

    assert launch.wait().status == 130
    assert cloud.machines() == {}


def test_a_tpu_says_that_it_runs_one_trial_at_a_time(client, cloud, targets):
    sweep = ["run", "--dry-run", "--on", "pod", "--tpu", "v4-8", "--grid", "n=1,2"]
    assert "`parallel` is 1 on pod" in client.run(*sweep, "--parallel", "2", "echo", "{{n}}").check().stderr
    assert "`parallel`" not in client.run(*sweep, "echo", "{{n}}").check().stderr
