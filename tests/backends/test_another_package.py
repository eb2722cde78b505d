"""A back end that is installed beside offsite. The behaviour suite runs on it too, as the kind `spool`."""

import json

import pytest
from formats.releases import as_released
from lab import bash, held, wait_until


def uninstall(client):
    del client.env["PYTHONPATH"]


def test_its_own_key_reaches_its_scheduler(spool_site, client, lab):
    assert "#SPOOL --slots=2" in spool_site.run("--dry-run", "true").check().output
    spool_site.detach("--name", "first", *held())
    client.wait_for_log("first", "ready")

    spool_site.detach("--name", "behind", "-o", "spool_slots=1", "true")
    spool_site.run("--name", "beside", "true").check()

    behind = client.show("behind")
    assert (behind["state"], behind["job_id"]) == ("queued", "2") and "slot of the spool" in behind["message"]
    lab.open_gate()
    client.run("wait", "first").check()
    client.run("wait", "behind").check()
    spool_site.run("-o", "spool_slots=many", "true").refused(2, "spool_slots")


def test_keys_without_effect_are_named_and_what_it_lacks_is_refused(spool_site, client, spool_host):
    said = client.run("run", "--on", "local", "-o", "spool_slots=3", "true").check().stderr
    assert "`spool_slots` has no effect on local" in said
    said = spool_site.run("--dry-run", "--memory", "1GB", "-o", "gpu_flag=gres", "true").check().stderr
    assert "`memory` has no effect on queue" in said and "`gpu_flag` has no effect" in said
    assert "spool_slots" not in said

    spool_site.run("--tmux", "true").refused(2, "--tmux does not work on queue")
    spool_site.run("--nodes", "2", "true").refused(2, "--nodes does not work on queue")
    assert not spool_host.path("~/.spool").exists()


def test_a_sweep_is_an_array_that_counts_from_one(spool_site, client):
    spool_site.run("--name", "s", "--grid", "x=a,b,c", *bash("echo {{x}} $SPOOL_JOB > outputs/seen")).check()
    trials = sorted(run["name"] for run in client.json("ps", "--all"))
    assert [client.result(name, "outputs/seen") for name in trials] == ["a 1.1\n", "b 1.2\n", "c 1.3\n"]


def test_a_cancel_through_the_scheduler_ends_the_chain(spool_site, client, spool_host):
    spool_site.detach("--name", "r", "--attempts", "2", *held())
    client.wait_for_log("r", "ready")
    assert client.run("exec", "r", "--", "printenv", "OFFSITE_RUN").check().stdout == "r\n"

    spool_host.run("spool", "cancel", "1", user="alice").check()

    run = client.wait_for_state("r", "stopped")
    assert (run["reason"], run["attempt"]) == ("cancelled", 1)


def test_its_transport_is_used_and_the_index_makes_it_again(spool_site, client, spool_host):
    def agents():
        return [each for each in spool_host.processes() if "sys.stdin.buffer" in each.command]

    spool_host.install("env", 'echo "$1" >> ~/marks; exec /usr/bin/env "$@"')
    (checked,) = client.json("doctor", "--on", "queue")
    assert {"marked ssh box", "spool answers: spool"} <= {each["detail"] for each in checked["checks"]}
    assert client.json("gpus", "--on", "queue")[0]["partitions"][0]["gpus_total"] == 4
    spool_site.detach("--name", "r", *held())
    client.wait_for_log("r", "ready")
    wait_until(lambda: not agents(), agents)

    client.write("~/.config/offsite/config.toml", "")
    spool_host.path("~/marks").unlink()

    assert [(run["name"], run["state"], run["reachable"]) for run in client.json("ps")] == [("r", "running", True)]
    assert "CAME_BY=marked-ssh" in spool_host.path("~/marks").read_text()
    client.run("stop", "r").check()


def test_clients_without_it_still_list_the_hosts_other_runs(spool_site, client, spool_host, lab):
    client.run("run", "--on", "box", "-o", "kind=ssh", "--name", "plain", "true").check()
    spool_site.detach("--name", "spooled", *held())
    client.wait_for_log("spooled", "ready")
    specs = spool_host.path("~/.offsite").glob("projects/*/runs/*/attempts/1/spec.json")
    formats = {spec["name"]: spec["format"] for spec in (json.loads(path.read_text()) for path in specs)}
    assert formats == {"plain": 1, "spooled": 2}

    uninstall(client)
    client.write("~/.config/offsite/config.toml", '[targets.lab]\nkind = "ssh"\nhost = "box"')

    released = {run["name"]: run for run in as_released(client, "0.1.0").json("ps", "--all")}
    assert released["plain"]["state"] == "succeeded" and "newer offsite" in released["spooled"]["message"]
    today = {run["name"]: run for run in client.json("ps", "--all")}
    assert today["plain"]["state"] == "succeeded"
    assert not today["spooled"]["ended"] and "spool, belongs to a back end" in today["spooled"]["message"]
    lab.open_gate()
    client.wait_for_state("spooled", "succeeded")


def test_without_the_package_its_kind_is_a_clear_error(spool_site, client):
    uninstall(client)
    spool_site.run("true").refused(2, "spool", "install")
    client.write("~/.config/offsite/config.toml", '[targets.queue]\nkind = "spool"\nhost = "box"')
    spool_site.run("true").refused(2, "'spool' is not a kind of target", "install")


@pytest.mark.parametrize("package", ["offsite_spool.agnet", "offsite_spool.provider", "nowhere.agent"])
def test_a_back_end_whose_agent_is_missing_trains_nothing_on_the_login_node(spool_site, lab, package):
    declaration = lab.board / "offsite-spool/offsite_spool/__init__.py"
    declaration.write_text(declaration.read_text().replace("offsite_spool.agent", package))
    spool_site.run("true").refused(2, package)


def test_after_an_uninstall_the_index_passes_over_its_hosts(spool_site, client):
    client.configure('[targets.here]\nkind = "spool"')
    client.machine.install("spool", "exit 1")
    client.run("run", "--on", "here", "true").refused(125, "spool refused the job")
    spool_site.run("true").check()

    uninstall(client)
    client.write("~/.config/offsite/config.toml", "")

    assert client.json("ps", "--all") == []
    client.run("run", "true").check()
