"""Runs that archive to a real MinIO, and what is left of them when their host or the store goes."""

import json
import os

import pytest
from lab import BOARD, bash, gate, wait_until
from lab.minio import KEY_ID, SECRET

# Each attempt saves a checkpoint in place of the last. The first then waits.
TRAINER = bash(
    'echo "attempt $OFFSITE_ATTEMPT finds [$(cat outputs/step-* 2>&-)] $(cat data/* 2>&-)"',
    'old=$(ls outputs/step-* 2>&-); echo "saved by $OFFSITE_ATTEMPT" >outputs/step-$OFFSITE_ATTEMPT; rm -f $old',
    f'[ "$OFFSITE_ATTEMPT" != 1 ] || {gate()}',
)


@pytest.fixture
def targets(lab, client, minio):
    """Returns the two hosts. The first has the oldest Python."""
    client.configure("\n".join(f'[targets.{name}]\nkind = "ssh"\ntimeout = "4s"\n{minio.archive}' for name in "ab"))
    return lab.add_host("a", python="3.6"), lab.add_host("b")


def second_laptop(lab, client, minio):
    other = minio.connect(lab.client())
    other.configure((client.home / ".config/offsite/config.toml").read_text())
    return other


def test_every_target_archives_as_it_goes_and_keeps_the_keys_to_itself(site, lab, minio):
    client = site.client
    job = bash(
        "env; echo first >outputs/step-1", gate(), "head -c 9000000 /dev/zero >outputs/step-2; rm outputs/step-1"
    )
    run = site.detach("--name", "fit", "-o", f"archive={minio.url}", *job)
    minio.wait_for(run, "outputs/step-1")

    def holding_keys():
        on_laptop = client.sh(f"grep -rsl {SECRET[:-1]}[{SECRET[-1]}] ~").stdout.splitlines()
        return {*on_laptop, *(found for machine in lab.machines for found in machine.files_holding(SECRET))}

    holders = holding_keys()
    assert holders and all(found.startswith("/") and not os.stat(found).st_mode & 0o077 for found in holders), holders

    lab.open_gate()
    client.run("wait", "fit").check()
    assert minio.names("fit/outputs/") == ["step-2"] and minio.read("fit/outputs/step-2") == bytes(9000000)
    assert minio.manifest(run)["complete"] and not minio.names(".offsite/unfinished/")
    assert not any(key.encode() in minio.read(name) for name in minio.names() for key in (SECRET, KEY_ID))
    assert not holding_keys()
    if site.kind in ("gce", "tpu"):  # which need not keep their disks
        client.close()
        wait_until(lambda: client.run("vm", "list", "--json").check().json() == [], "the machine to delete itself")
        client.run("pull", "fit").check()
        assert len(client.result("fit", "outputs/step-2")) == 9000000


def test_a_run_whose_host_is_deleted_goes_on_from_a_second_laptop(lab, client, minio, targets):
    client.write("data/set", "the data")
    run = client.detach("--on", "a", "--name", "fit", "--data", "data", *TRAINER)
    minio.wait_for(run, "outputs/step-1")
    targets[0].destroy()

    other = second_laptop(lab, client, minio)
    other.write("data/set", "the data")
    (seen,) = other.json("ps")
    assert (seen["state"], seen["ended"], seen["reachable"]) == ("running", False, False)
    assert "attempt 1 finds" in other.run("logs", "fit").check().stdout
    assert "offsite stop fit --force" in other.run("show", "fit").check().stdout
    assert "incomplete" in other.run("pull", "fit").check().stderr
    assert other.result("fit", "outputs/step-1") == "saved by 1\n"
    other.run("resume", "fit", "--on", "b").refused(125, "must not overlap", "offsite stop fit --force")

    assert other.json("stop", "fit", "--force")["state"] == "lost"
    assert "attempt 2 finds [saved by 1] the data" in other.run("resume", "fit", "--on", "b").check().stdout
    assert minio.names("fit/outputs/") == ["step-2"]
    assert [(each["host"], each["state"], each["attempt"]) for each in client.json("ps")] == [("b", "succeeded", 2)]

    client.run("rm", "fit").check()
    assert other.json("ps", "--all") == [] and minio.names("fit/outputs/") == ["step-2"]
    assert not minio.names(".offsite/project/runs/") and not minio.names(".offsite/project/files/")


def test_an_ended_run_is_repeated_and_built_on_without_its_host_and_keeps_its_secret(lab, client, minio, targets):
    client.write("code", "the code")
    job = bash("echo token $TOKEN; cat code | tee outputs/model")
    client.env["TOKEN"] = "only-for-the-job"
    client.run("run", "--on", "a", "--name", "fit", "--secret", "TOKEN", "-o", "pull=false", *job).check()
    assert not any(b"only-for-the-job" in minio.read(name) for name in minio.names())
    targets[0].destroy()

    other = second_laptop(lab, client, minio)
    other.env["TOKEN"] = "another-token"
    assert other.run("logs", "fit").check().stdout == "token ****************\nthe code"
    assert "the code" in other.run("rerun", "fit", "--on", "b").check().stdout
    assert other.run("run", "--on", "b", "--input", "model=fit:outputs/model", "cat", "model").stdout == "the code"
    other.run("run", "--on", "b", "--name", "fit", "true", env={"LOGNAME": "colleague"}).refused(
        2, "offsite resume fit"
    )


def test_a_host_that_comes_back_ends_its_attempt_and_writes_no_more(lab, client, minio, targets):
    first, _ = targets
    run = client.detach("--on", "a", "--name", "fit", *TRAINER)
    minio.wait_for(run, "outputs/step-1")
    first.partition()
    client.run("stop", "fit", "--force").check()
    client.run("resume", "fit", "--on", "b").check()

    first.heal()
    wait_until(first.path("~/.offsite/projects/project/runs/fit/attempts/1/end.json").exists, "its end")
    assert not any("step-" in each.command for each in first.processes())
    assert minio.names("fit/outputs/") == ["step-2"] and minio.manifest(run)["attempt"] == 2
    assert first.path("~/.offsite/projects/project/runs/fit/attempts/2/moved.json").exists()
    assert "attempt 3 finds" in client.run("resume", "fit", "--on", "a").check().stdout


def test_a_host_that_only_the_laptop_has_lost_is_stopped_through_the_bucket(client, minio, targets):
    run = client.detach("--on", "a", "--name", "fit", *TRAINER)
    minio.wait_for(run, "outputs/step-1")
    client.drop_connections()
    client.machine.run("ip", "route", "add", "unreachable", targets[0].address).check()

    client.run("stop", "fit").refused(125, "--force")
    stopped = client.run("stop", "fit", "--force", "--json").check()
    assert "a is alive" in stopped.stderr and stopped.json()["state"] == "stopped"
    assert not any("step-" in each.command for each in targets[0].processes())


def test_an_ended_run_moves_at_once_unless_a_later_attempt_may_be_running(lab, client, minio, targets):
    first, _ = targets
    lab.open_gate()
    for name in ("one", "two"):
        client.run("run", "--on", "a", "--name", name, *TRAINER).check()
    # The bucket hears of this attempt only from the laptop, since it waits for another run.
    client.detach("--on", "a", "--name", "other", *bash(gate("never")))
    client.run("resume", "two", "-d", "--needs", "other").check()
    client.drop_connections()
    client.machine.run("ip", "route", "add", "unreachable", first.address).check()

    client.run("resume", "two", "--on", "b").refused(125, "must not overlap")
    client.run("resume", "one").refused(125, "--on TARGET")
    assert "finds [saved by 1]" in client.run("resume", "one", "--on", "b").check().stdout

    client.machine.run("ip", "route", "delete", "unreachable", first.address).check()
    assert {each["name"]: each["host"] for each in client.json("ps")} == {"one": "b", "two": "a", "other": "a"}
    assert first.path("~/.offsite/projects/project/runs/one/attempts/2/moved.json").exists()
    client.run("stop", "--all").check()


def test_outages_delay_the_copy_and_a_copy_that_failed_is_finished_later(lab, client, minio, targets):
    first, _ = targets
    job = bash(
        "echo 1 | tee kept >outputs/step-1; while :; do echo 1 >>loss.csv; sleep 0.1; done &",
        gate(),
        "echo 2 >outputs/step-2; rm outputs/step-1; echo saved",
        gate("end"),
    )
    *runs, purged = [client.detach("--on", "a", "--name", name, *job) for name in ("patient", "stopped", "purged")]
    for run in (*runs, purged):
        for path in ("outputs/step-1", "kept", "loss.csv"):  # the last is never quiet
            minio.wait_for(run, path)
    minio.call("delete_object", Key="runs/patient/kept")
    minio.cut_off(first)
    lab.open_gate()
    client.wait_for_log("stopped", "saved")

    client.wait_for_log("purged", "saved")
    client.run("stop", "purged").check()
    first.run("rm", "-r", purged["work_folder"]).check()
    message = client.json("stop", "stopped")["message"]
    assert "was not made" in message and "offsite archive stopped" in message
    assert minio.names("stopped/outputs/") == ["step-1"] and not first.files_holding(SECRET)[1:]
    client.run("rm", "stopped").refused(2, "offsite archive stopped")
    lab.open_gate("end")
    client.wait_for_log("patient", "Its last copy waits")

    minio.reconnect(first)
    assert client.json("wait", "patient")["message"] is None
    client.run("archive", "stopped").check()
    assert "was not made" not in client.show("stopped")["message"]
    for run in runs:
        assert minio.names(run["name"] + "/outputs/") == ["step-2"] and minio.manifest(run)["complete"]
    assert minio.read("patient/kept") == b"1\n"

    # What the job had replaced is now the only checkpoint.
    client.run("archive", "purged").refused(125, "gone or empty")
    assert minio.names("purged/outputs/") == ["step-1"] and not minio.manifest(purged)["complete"]


def test_a_purged_work_folder_is_pulled_and_restored_and_a_name_is_used_again(lab, client, minio, targets):
    lab.open_gate()
    run = client.json("run", "--on", "a", "--name", "fit", "-o", "pull=false", *TRAINER)
    targets[0].run("rm", "-r", run["work_folder"]).check()

    client.run("pull", "fit").check()
    assert client.result("fit", "outputs/step-1") == "saved by 1\n"
    assert client.run("run", "--on", "b", "--input", "it=fit:outputs/step-1", "cat", "it").stdout == "saved by 1\n"

    # An attempt that could not fetch the files must leave the next one to do so.
    client.detach("--on", "a", "--name", "other", "-o", "archive=", *bash(gate("other")))
    client.run("resume", "fit", "-d", "--needs", "other").check()
    minio.cut_off(targets[0])
    lab.open_gate("other")
    assert "could not be fetched" in client.wait_for_state("fit", "failed")["message"]
    minio.reconnect(targets[0])
    assert "finds [saved by 1]" in client.run("run", "--on", "a", "--name", "fit", *TRAINER).check().stdout

    targets[0].run("rm", "-r", run["work_folder"]).check()
    assert "finds [saved by 3]" in client.run("resume", "fit", "--on", "b", "-o", "archive=").check().stdout
    fresh = client.json("run", "--on", "a", "--name", "fit", "--fresh", *TRAINER)
    assert (minio.names("fit/outputs/"), minio.names(f"fit.{fresh['id']}/outputs/")) == (["step-3"], ["step-1"])


def test_a_manifest_cannot_name_a_folder_of_the_laptop(client, minio, targets):
    run = client.json("run", "--on", "b", "--name", "fit", "true")
    manifest, mine = minio.manifest(run), client.write("mine/file", "").parent
    spec = json.loads(manifest["records"]["attempts/1/spec.json"])
    manifest["records"]["attempts/1/spec.json"] = json.dumps(spec | {"id": str(client.home)})
    minio.call("put_object", Key=f"runs/.offsite/project/runs/{run['id']}.0.json", Body=json.dumps(manifest).encode())
    targets[1].run("rm", "-r", "/home/alice/.offsite/projects").check()

    client.run("rm", "fit").check()
    assert mine.is_dir() and client.json("ps", "--all") == []


def test_several_nodes_and_a_sweep_outlive_their_hosts(lab, client, minio, pool):
    client.configure(f'[targets.lab]\nkind = "ssh"\nhosts = ["gpu-1", "gpu-2"]\n{minio.archive}')
    job = bash(f"cat outputs/* >>{BOARD}/found-$OFFSITE_NODE_RANK; echo $OFFSITE_NODE_RANK >outputs/rank")
    client.run("run", "--on", "lab", "--name", "wide", "--nodes", "2", "-o", "pull=false", *job).check()
    sweep = ["--grid", "x=1,2", "-o", "pull=false", *bash("echo {{x}} >outputs/x; exit $((OFFSITE_ATTEMPT < {{x}}))")]
    client.run("run", "--on", "lab", "--name", "grid", *sweep).check(1)
    for host in pool[:2]:  # the same names, and empty disks
        host.destroy()
        client.drop_connections()
        lab.add_host(host.name, gpus=2)

    client.run("pull", "grid").check()
    assert [client.result(f"grid/0{n}", "outputs/x") for n in (0, 1)] == ["1\n", "2\n"]
    client.run("resume", "grid", "--on", "gpu-3").check()
    client.run("resume", "wide").check()
    assert [(lab.board / f"found-{rank}").read_text() for rank in (0, 1)] == ["0\n", "1\n"]
