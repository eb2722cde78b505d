"""Cloud machines, on the stand-in for Google."""

import json

import pytest
from budgets.figures import HOUR, about, set_budget, taken
from lab import held

L4 = 0.85 + 20 / 730  # an hour, with its disk


def backdate_machines(client, hours):
    for path in client.home.glob(".local/state/offsite/machine-history/*.json"):
        history = json.loads(path.read_text())
        history["periods"][0]["start"] -= hours * HOUR
        path.write_text(json.dumps(history))


def test_a_machine_counts_for_its_lifetime_and_what_it_has_cost_outlasts_it(client, cloud, targets):
    set_budget(client, "cost = 2", "gpu_hours = 100")
    client.run("run", "--on", "plain", "--time", "2h", "true").refused(75, "$2.00 in 7d", "could take $2.19")
    client.run("run", "--on", "plain", "--gpus", "t4", "true").refused(2, "price of n1-standard-8", "prices =")
    assert not cloud.calls("instances.insert")
    client.detach("--on", "plain", "--name", "fit", *held())
    assert (taken(client, "cost"), taken(client)) == (pytest.approx(1.5 * L4, abs=0.01), about(1.5))
    client.run("run", "--on", "plain", "true").refused(75, "reserved (fit-")

    client.run("vm", "delete", client.show("fit")["host"]).check()
    backdate_machines(client, 1)
    usage = client.json("usage")
    assert (usage["cost"], usage["gpu_hours"]) == (about(L4), about(1))
    assert (usage["reserved"], usage["live_runs"]) == ({"gpu_hours": 0, "cost": 0}, 0)


def test_a_kept_machine_counts_at_each_start_and_its_runs_add_nothing(client, cloud, targets):
    set_budget(client, "cost = 1")
    client.run("vm", "create", "box", "--on", "plain", "--time", "2h").refused(75, "could take $1.75")
    client.run("vm", "create", "box", "--on", "plain").check()
    client.run("run", "--vm", "box", "true").check()
    assert taken(client, "cost") == pytest.approx(L4, abs=0.01)
    client.run("vm", "stop", "box").check()
    backdate_machines(client, 0.5)
    assert taken(client, "cost") == about(L4 / 2)
    client.run("vm", "start", "box").refused(75, "could take $0.88")
    client.run("run", "--vm", "box", "true").refused(75, "could take $0.88")
    assert cloud.machines() == {"box": "TERMINATED"}
    client.write("offsite.toml", 'project = "another"')
    assert taken(client, "cost") == 0
    client.run("vm", "delete", "box").check()


def test_a_run_that_has_left_its_machine_counts_once_and_another_laptop_learns_of_it(client, cloud, targets, lab, host):
    client.detach("--on", "vm", "--name", "fit", "true")
    cloud.wait_for()
    other = cloud.connect(lab.client())
    other.configure((client.home / ".config/offsite/config.toml").read_text())
    (mine,), (theirs,) = client.json("usage")["largest"], other.json("usage")["largest"]
    assert mine["name"].startswith("fit-") and mine["cost"] > 0
    assert theirs["cost"] == pytest.approx(mine["cost"], rel=0.2)

    client.run("resume", "fit", "--on", "gpu-1", "--gpus", "0").check()
    other.configure('[targets.lab]\nhost = "gpu-1"')
    assert [each["name"] for each in other.json("usage")["largest"]] == [mine["name"]]


def test_tpu_chips_count_as_gpus_and_an_unknown_price_is_named(client, cloud, targets):
    set_budget(client, "gpu_hours = 10")
    client.run("run", "--on", "pod", "true").refused(75, "could take 12.")  # eight chips, with half an hour to set up
    client.run("run", "--on", "plain", "--gpus", "t4", "true").check()
    assert "price of n1-standard-8 is not known" in client.run("usage").check().stderr
    client.write("offsite.toml", "[targets.plain]\nprices = { n1-standard-8 = 100 }")
    usage = client.json("usage")
    assert usage["cost"] == pytest.approx(100 * usage["gpu_hours"], rel=0.01) and not usage["notices"]
