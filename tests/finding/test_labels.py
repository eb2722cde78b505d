"""Tags and notes: on the target, through every change of a run's life."""

import pytest
from formats.releases import as_released
from lab import bash, gate, held
from lab.google import ARCHIVE

TEXT = "$(touch x) 'a' \"b\" <i>é</i> {{name}}"


def labels(client, name):
    run = client.show(name)
    return run["tags"], run["note"]


def second_laptop(lab, client, cloud=None):
    other = cloud.connect(lab.client()) if cloud else lab.client()
    other.configure((client.home / ".config/offsite/config.toml").read_text())
    return other


@pytest.fixture
def server(lab, client):
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["old"]')
    return lab.add_host("old", python="3.6")


def test_another_laptop_sees_and_changes_them_on_live_and_ended_runs(lab, client, server):
    other = second_laptop(lab, client)
    assert client.detach("--on", "lab", "--name", "r", "--tag", "base", "--note", TEXT, *held())["tags"] == ["base"]
    other.run("tag", "r", TEXT, "base").check()
    assert labels(client, "r") == (["base", TEXT], TEXT)

    lab.open_gate()
    client.run("wait", "r").check()
    assert f"It was: {TEXT}" in other.run("note", "r", "two\nlines \x1b[2J").check().stderr
    assert "had no tag bse. Did you mean base?" in other.run("tag", "r", TEXT, "bse", "--remove").check().stderr
    assert labels(client, "r") == (["base"], "two\nlines \x1b[2J")
    assert "  [base] two lines ?[2J\n" in client.run("ps").stdout
    client.run("note", "r", "").check()

    client.run("tag", "r", "a,b").refused(2, "comma")
    client.run("tag", "r", "x" * 101).refused(2, "100 printable")
    client.run("tag", "r", *map(str, range(50))).refused(2, "50 tags", "51")
    client.run("note", "r", "x" * 2001).refused(2, "2,000")
    client.run("tag", "q", "a").refused(2, "no run called q")
    server.stop_sshd()
    client.drop_connections()
    client.run("tag", "r", "a").refused(125, "old")
    server.start_sshd()
    assert labels(client, "r") == (["base"], None)


def test_a_launch_refuses_what_is_over_the_limits(client):
    client.run("run", "--tag", "a,b", "true").refused(2, "comma")
    client.run("run", "--note", "x" * 2001, "true").refused(2, "2,000")


def test_they_survive_a_resume_a_move_and_a_rename(client, server):
    client.write("offsite.toml", '[jobs.fit]\ncommand = "true"\ntags = ["job", "stale"]\nnote = "from the job"')
    client.run("run", "fit", "--name", "r").check()
    client.run("tag", "r", "stale", "--remove").check()
    client.run("note", "r", "mine").check()
    client.run("resume", "r", "--tag", "flag").check()
    assert labels(client, "r") == (["job", "flag"], "mine")

    client.run("tag", "r", "flag", "--remove").check()
    client.run("resume", "r", "--on", "lab").check()
    assert labels(client, "r") == (["job"], "mine")
    client.run("tag", "r", "moved").check()
    client.run("resume", "r", "--on", "local", "--tag", "flag", "--note", "back").check()
    assert labels(client, "r") == (["job", "moved", "flag"], "back")

    client.run("run", "--name", "r", "--fresh", "true").check()
    assert [(run["tags"], run["note"]) for run in client.json("ps")] == [(["job", "moved", "flag"], "back"), ([], None)]


def test_laptops_that_tag_a_sweep_at_once_lose_nothing(lab, client, host):
    host.refuse_locks()
    client.configure('[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1"]')
    client.run("run", "--on", "lab", "--name", "s", "--grid", "n=0,1,2", "--tag", "0", *bash("echo {{n}}")).check()
    laptops = [client, second_laptop(lab, client)]
    for tagger in [laptops[number % 2].spawn("tag", "s", str(number)) for number in range(1, 7)]:
        assert "s (3 trials)" in tagger.wait().check().stderr
    client.run("tag", "s/01", "6", "--remove").check()
    assert ["".join(sorted(run["tags"])) for run in client.json("ps")] == ["0123456", "012345", "0123456"]


def test_runs_of_the_first_release_get_labels_arguments_and_a_metric(client):
    released = as_released(client, "0.1.0")
    for name, rate in (("a", "0.1"), ("b", "0.2")):
        released.run("run", "--name", name, "-o", "metric=loss", "echo", "--lr", rate, "loss=1").check()
    summary = client.home / ".offsite/projects/project/runs/a/summary.json"
    ended = summary.stat().st_mtime_ns

    assert labels(client, "b") == ([], None)
    client.run("tag", "a", "old").check()

    assert client.run("ps").stdout.splitlines()[1].split()[-4:] == ["1", "echo", "lr=0.1", "[old]"]
    assert summary.stat().st_mtime_ns == ended  # by which `ps` knows the last runs to end
    released.run("resume", "a").check()
    assert labels(client, "a") == (["old"], None)


def test_a_cloud_run_keeps_them_in_its_bucket(lab, client, cloud):
    client.configure(f'[targets.vm]\nkind = "gce"\ngpus = "l4"\ntime = "1h"\narchive = "{ARCHIVE}"')
    client.detach("--on", "vm", "--name", "r", "--tag", "launch", *bash(gate()))
    client.run("tag", "r", "live").check()
    lab.open_gate()
    cloud.wait_for()

    other = second_laptop(lab, client, cloud)
    for tagger in [client.spawn("tag", "r", "gone"), other.spawn("note", "r", TEXT)]:
        tagger.wait().check()
    assert labels(client, "r") == labels(other, "r") == (["launch", "live", "gone"], TEXT)
    client.run("exec", "r", "ls").refused(2, "target vm", "offsite pull r")

    cloud.fail("objects.insert", 403, "forbidden")
    client.run("tag", "r", "refused").refused(125, "403")
    assert labels(client, "r")[0] == ["launch", "live", "gone"]
    other.run("resume", "r", "--on", "local").check()
    assert labels(other, "r") == (["launch", "live", "gone"], TEXT)


def test_without_a_bucket_a_stopped_machine_refuses_them(client, cloud):
    client.configure('[targets.vm]\nkind = "gce"\ngpus = "l4"\ntime = "1h"')
    client.detach("--on", "vm", "--name", "r", "true")
    cloud.wait_for("TERMINATED")
    client.run("tag", "r", "a").refused(2, "stopped", "offsite pull r")

    client.run("pull", "r").check()
    assert "only on this computer" in client.run("tag", "r", "a").check().stderr
    assert labels(client, "r") == (["a"], None)


def test_a_kept_machine_saves_them_and_can_be_looked_at(client, cloud):
    client.configure(f'[targets.vm]\nkind = "gce"\ngpus = "l4"\ntime = "1h"\narchive = "{ARCHIVE}"')
    client.write("code.txt", "code")
    client.run("run", "--on", "vm", "--keep", "--vm", "box", "--name", "r", "true").check()
    client.run("tag", "r", "late").check()
    assert any(b"late" in data for name, data in cloud.storage.objects.items() if "/project/runs/" in name)
    assert client.run("exec", "r", "cat", "code.txt").check().stdout == "code"

    client.run("vm", "stop", "box").check()
    client.run("tag", "r", "a").refused(2, "offsite vm start box")
    client.run("shell", "r").refused(2, "offsite vm start box")
    client.run("vm", "delete", "box").check()
    assert labels(client, "r") == (["late"], None)
