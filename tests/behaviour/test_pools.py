"""Plain hosts with no scheduler: choosing, claiming and queueing for GPUs."""

import re

import pytest
from lab import BOARD, VENV, Gpu, bash, gate, held, need_root, wait_until

WHERE = bash('echo "$(hostname) $CUDA_VISIBLE_DEVICES"')


def placed(client, *options, on="gpu-*"):
    return client.run("run", "--on", on, *options, *WHERE).check().stdout.strip()


def test_the_example_trainer_survives_its_client_and_resumes_after_a_stop(client, pool):
    pool[0].gpus.occupy(0, 1)
    pool[1].gpus.occupy(1)
    client.copy_example("digits")
    options = ["--on", "gpu-*", "--gpus", "2", "--name", "digits", "-o", f"venv={VENV}"]
    launch = client.spawn("run", "train", *options, "--", "--steps", "100000", "--step-delay", "0.02")
    launch.wait_for("step 20 ", timeout=200)
    assert "rank 0 of 2 on gpu-3" in launch.stdout and "rank 1 of 2 on gpu-3" in launch.stdout

    client.close()

    run = client.show("digits")
    assert (run["state"], run["host"], run["gpu_ids"]) == ("running", "gpu-3", [0, 1])
    client.run("stop", "digits").check()
    saved = int(re.search(r"stopped at step (\d+)", client.run("logs", "digits").stdout)[1])
    client.run("pull", "digits").check()
    outputs = client.project / "offsite-results/digits/outputs"
    assert (outputs / "last.pt").stat().st_size > 10_000 and list(outputs.glob("tensorboard/events.*"))

    resumed = client.run("resume", "digits", "--", "--steps", saved + 5, timeout=200).check()
    assert f"resumed from step {saved}\n" in resumed.stdout and f"step {saved + 5} loss=" in resumed.stdout


def test_two_users_six_jobs_three_gpus(lab, host):
    need_root("two users on one host")
    host.gpus.occupy(2)
    job = bash(
        f"mkdir {BOARD}/gpu$CUDA_VISIBLE_DEVICES || exit 9",
        f"echo $USER $CUDA_VISIBLE_DEVICES > {BOARD}/ran-$OFFSITE_RUN",
        gate(),
        f"rmdir {BOARD}/gpu$CUDA_VISIBLE_DEVICES",
    )
    users = [lab.client("alice"), lab.client("bob")]
    launches = [
        user.spawn("run", "--on", "gpu-1", "--name", f"{user.user}{n}", *job) for user in users for n in range(3)
    ]

    def states():
        return sorted(run["state"] for user in users for run in user.json("ps"))

    wait_until(lambda: states() == ["queued"] * 3 + ["running"] * 3, states)
    assert [gpu["free"] for gpu in users[1].json("gpus", "--on", "gpu-1")[0]["gpus"]] == [False] * 4
    lab.open_gate()

    assert [launch.wait().check().status for launch in launches] == [0] * 6
    ran = [file.read_text().split() for file in lab.board.glob("ran-*")]
    assert sorted(user for user, _ in ran) == ["alice"] * 3 + ["bob"] * 3
    assert {gpu for _, gpu in ran} == {"0", "1", "3"}


def test_hosts_are_chosen_by_order_free_gpus_type_and_memory(lab, client):
    lab.add_host("lab_2080_228", gpus=[Gpu("NVIDIA GeForce RTX 2080 Ti", 11264)] * 2).gpus.occupy(0)
    lab.add_host("lab_4090_230", gpus=[Gpu("NVIDIA GeForce RTX 4090", 24564)] * 2)
    lab.add_host("lab_a100_231", gpus=4)
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["lab_2080_*", "lab_4090_*", "lab_a100_*"]')

    assert placed(client, on="lab") == "lab_2080_228 1"
    assert placed(client, "--gpus", "2", on="lab") == "lab_4090_230 0,1"
    assert placed(client, "--gpus", "a100:2", on="lab") == "lab_a100_231 0,1"
    assert placed(client, "--gpu-memory", "20GB", on="lab") == "lab_4090_230 0"
    assert placed(client, "--gpus", "all", on="231") == "lab_a100_231 0,1,2,3"
    assert placed(client, "--gpus", "0", on="230") == "lab_4090_230"
    assert placed(client, "--gpus", "2", on="228,230") == "lab_4090_230 0,1"
    assert client.run("run", "--on", "230", "printenv", "CUDA_DEVICE_ORDER").check().stdout == "PCI_BUS_ID\n"


def test_preferred_ids_force_and_no_queue(client, host):
    host.gpus.occupy(1)

    assert placed(client, "--gpu-ids", "2,3") == "gpu-1 2,3"
    assert placed(client, "--gpu-ids", "1,3") in ("gpu-1 0,3", "gpu-1 3,0")
    assert placed(client, "--gpu-ids", "1,3", "--force") == "gpu-1 1,3"
    client.run("run", "--on", "gpu-1", "--gpus", "4", "--no-queue", "--name", "now", "true").refused(75, "gpu-1")
    assert "now" not in [run["name"] for run in client.json("ps", "--all")]


def test_torchrun_gets_its_process_count_and_a_port_of_its_own(lab, client, host):
    host.install(
        "torchrun", f'echo "$* / $PET_NPROC_PER_NODE / $CUDA_VISIBLE_DEVICES / $(env | grep ^PET_ | xargs)"\n{gate()}'
    )
    inferred = client.spawn("run", "--on", "gpu-1", "torchrun", "--nproc_per_node=3", "t.py").wait_for("t.py")
    corrected = client.spawn("run", "--on", "gpu-1", "--gpus", "1", "torchrun", "--nproc_per_node", "8", "t.py")
    corrected.wait_for(" / 3 / ")
    lab.open_gate()

    assert " / 0,1,2 / " in inferred.wait().check().stdout
    assert re.match(r"--nproc_per_node[ =]1 t.py", corrected.wait().check().stdout)
    assert "nproc_per_node" in corrected.stderr
    ports = {re.search(r"PET_(MASTER_PORT=|RDZV_ENDPOINT=\S+:)(\d+)", run.stdout)[2] for run in (inferred, corrected)}
    assert len(ports) == 2


@pytest.mark.without_spares
def test_a_queue_is_first_come_and_runs_with_the_laptop_off(lab, client, host):
    host.gpus.occupy(0, 1, 2)
    for name, gpus in (("large", "4"), ("small", "3"), ("cancelled", "2")):
        run = client.detach("--on", "gpu-1", "--name", name, "--gpus", gpus, *bash(f"echo {name} >> {BOARD}/order"))
        assert run["state"] == "queued"
    assert client.show("large")["message"]
    client.run("stop", "cancelled").check()
    client.machine.power_off()

    host.gpus.release(0, 1, 2)

    wait_until(lambda: not host.strays(), "the queue to empty")
    assert (lab.board / "order").read_text().split() == ["large", "small"]


@pytest.mark.parametrize("shared_home", [False, True])
@pytest.mark.without_spares
def test_a_followed_run_moves_to_the_host_that_comes_free(lab, client, shared_home):
    hosts = [lab.add_host(f"gpu-{n}", gpus=1, shared_home=shared_home) for n in (1, 2)]
    for host in hosts:
        host.gpus.occupy(0)
    client.write("train.sh", f"hostname | tee -a {BOARD}/starts outputs/where")
    launch = client.spawn("run", "--on", "gpu-*", "--name", "mover", "bash", "train.sh")
    wait_until(lambda: [(run["state"], run["host"]) for run in client.json("ps")] == [("queued", "gpu-1")], "a queue")

    hosts[1].gpus.release(0)

    assert launch.wait().check().stdout == client.result("mover", "outputs/where") == "gpu-2\n"
    hosts[0].gpus.release(0)
    wait_until(lambda: not hosts[0].strays(), "the first host to let go")
    assert (lab.board / "starts").read_text() == "gpu-2\n"
    listed = client.json("ps", "--all", "--on", "gpu-*")
    assert [(run["state"], run["host"], run["attempt"]) for run in listed] == [("succeeded", "gpu-2", 1)]


def test_hosts_that_share_a_home_do_not_mistake_each_others_runs(lab, client):
    for number in (1, 2):
        lab.add_host(f"gpu-{number}", gpus=1, shared_home=True)
    for name in ("a", "b"):
        client.detach("--on", "gpu-*", "--name", name, *held())
        client.wait_for_state(name, "running")

    for viewer in (client, lab.client()):
        listed = viewer.json("ps", "--on", "gpu-*")
        assert sorted((run["name"], run["host"], run["state"]) for run in listed) == [
            ("a", "gpu-1", "running"),
            ("b", "gpu-2", "running"),
        ]
    client.run("run", "--on", "gpu-2", "--name", "a", "true").refused(2, "--replace")
    client.run("stop", "--all").check()
    assert [run["state"] for run in client.json("ps", "--all")] == ["stopped", "stopped"]


def test_sick_hosts_and_unreadable_cards_are_named_and_skipped(lab, client):
    dead, hanging, broken = (lab.add_host(f"gpu-{name}", gpus=1) for name in ("dead", "hanging", "broken"))
    unreadable = Gpu(total_mib="[N/A]", used_mib="[Insufficient Permissions]")
    well = lab.add_host(
        "gpu-well",
        gpus=[unreadable, Gpu(mig="Enabled", utilization="[N/A]"), Gpu(used_mib=5000), Gpu(), Gpu(used_mib=300)],
    )
    dead.power_off()
    hanging.gpus.hang()
    broken.gpus.break_driver()
    trainer = well.spawn("sleep", "600", user="bob")
    pid = wait_until(lambda: [each.pid for each in well.processes() if each.name == "sleep"])[0]
    well.gpus.change(3, processes=((pid, "python", 100),))
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-*"]\ntimeout = "5s"')

    table, listing = client.spawn("gpus", "--on", "lab"), client.spawn("gpus", "--on", "lab", "--json")
    launch = client.run("run", "--on", "lab", *WHERE).check()

    assert launch.stdout == "gpu-well 4\n"
    assert all(host.name in launch.stderr for host in (dead, hanging, broken))
    hosts = {host["host"]: host for host in listing.wait().check().json()}
    assert hosts["gpu-dead"]["reachable"] is False and hosts["gpu-hanging"]["error"]
    assert "Driver/library version mismatch" in hosts["gpu-broken"]["error"]
    cards = hosts["gpu-well"]["gpus"]
    assert [card["free"] for card in cards[:4]] == [False] * 4
    assert (cards[0]["memory_total_mib"], cards[0]["memory_used_mib"], cards[2]["memory_used_mib"]) == (
        None,
        None,
        5000,
    )
    assert "MIG" in table.wait().check().stdout
    assert "bob" in table.stdout or lab.uid("bob") == lab.uid("alice")
    trainer.kill()


def test_a_local_run_keeps_the_devices_that_it_was_given(client):
    client.machine.gpus.set(2)
    mask = client.machine.gpus[1].uuid
    show = ["printenv", "CUDA_VISIBLE_DEVICES"]

    assert client.run("run", *show, env={"CUDA_VISIBLE_DEVICES": mask}).check().stdout == f"{mask}\n"
    assert client.run("run", "--gpus", "1", *show, env={"CUDA_VISIBLE_DEVICES": mask}).check().stdout == "1\n"
