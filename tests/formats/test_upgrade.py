"""A user upgrades while a release's runs are queued or running, or keeps the release on a second laptop."""

import pytest
from formats.scenes import files
from lab import SHORT_LIMIT, bash, gate, held, wait_until

SAVE = 'echo "attempt $OFFSITE_ATTEMPT with ${*:-nothing}"; echo saved > outputs/$OFFSITE_ATTEMPT.state'
RESUMING = ("--checkpoint", "outputs/*.state", "--resume-args", "{{checkpoint}}")


def write_job(client, *lines):
    client.write("job.sh", "\n".join([SAVE, "echo ready", *lines]))
    return (*RESUMING, "bash", "job.sh")


def pulled(client, name):
    return sorted(files(client.project / "offsite-results" / name))


def states(client):
    return {run["name"]: run["state"] for run in client.json("ps")}


@pytest.mark.parametrize("site", ["ssh", "slurm", "pbs", "gce"], indirect=True)
def test_a_running_run_is_followed_pulled_stopped_and_resumed(site, released, client, lab):
    job = write_job(client, gate("more"), "echo more", gate("finish"))
    released.detach("--on", site.target, "--name", "r", "--gpus", "1", "--attempts", "3", "--time", "10m", *job)
    follower = client.spawn("logs", "-f", "r").wait_for("ready")
    assert states(client) == {"r": "running"}
    lab.open_gate("more")
    follower.wait_for("more")
    assert client.run("exec", "r", "--", "printenv", "OFFSITE_RUN").check().stdout == "r\n"
    client.run("pull", "r").check()
    assert pulled(client, "r") == ["outputs/1.state"]

    stopped = client.json("stop", "r")
    assert (stopped["state"], stopped["attempt"]) == ("stopped", 1)
    assert follower.wait().stdout.startswith("attempt 1 with nothing\nready\nmore\n")

    lab.open_gate("finish")
    assert client.run("resume", "r").check().stdout == "attempt 2 with outputs/1.state\nready\nmore\n"
    assert pulled(client, "r") == ["outputs/1.state", "outputs/2.state"]


def test_old_and_new_runs_share_the_queue_of_a_plain_host(host, released, client, lab):
    every_gpu = ("--on", host.name, "--gpus", "all")
    job = write_job(client)
    released.detach(*every_gpu, "--name", "first", *held("first"))
    client.detach(*every_gpu, "--name", "new", *held("new"))
    client.wait_for_log("first", "ready")
    for name in ("patient", "withdrawn"):
        released.detach(*every_gpu, "--name", name, *job)
    assert states(client) == {"first": "running", "new": "queued", "patient": "queued", "withdrawn": "queued"}
    assert client.json("stop", "withdrawn")["state"] == "stopped"
    client.run("clean", "--on", host.name).check()

    lab.open_gate("first")
    client.wait_for_log("new", "ready")
    assert states(client) == {"first": "succeeded", "new": "running", "patient": "queued", "withdrawn": "stopped"}
    lab.open_gate("new")
    assert client.run("logs", "-f", "patient").check().stdout == "attempt 1 with nothing\nready\n"
    assert client.run("resume", "withdrawn").check().stdout == "attempt 2 with nothing\nready\n"
    client.run("pull", "patient").check()
    assert (pulled(client, "patient"), pulled(client, "withdrawn")) == (["outputs/1.state"], ["outputs/2.state"])


def test_a_slurm_chain_that_is_still_queued_runs_to_its_end(slurm, released, client):
    blocker = slurm.sh("sbatch --parsable -N2 --gres=gpu:4 -o /dev/null --wrap 'sleep 600'").check().stdout.strip()
    wait_until(lambda: slurm.jobs() == {blocker: "RUNNING"}, slurm.jobs)
    job = write_job(client, "[ $OFFSITE_ATTEMPT = 2 ] || sleep 600")
    released.detach("--on", "hpc", "--name", "chain", "--gpus", "1", "--attempts", "3", *SHORT_LIMIT, *job)
    assert states(client) == {"chain": "queued"}
    client.run("clean", "--on", "hpc").check()

    slurm.sh(f"scancel {blocker}").check()
    assert client.json("wait", "chain")["attempt"] == 2
    assert client.run("logs", "chain").stdout == "attempt 2 with outputs/1.state\nready\n"
    client.run("pull", "chain").check()
    assert pulled(client, "chain") == ["outputs/1.state", "outputs/2.state"]
    wait_until(lambda: not slurm.jobs(), slurm.jobs)


def test_a_slurm_array_is_stopped_in_part_and_resumed(slurm, released, client, lab):
    job = write_job(client, gate())
    released.detach("--on", "hpc", "--name", "grid", "--grid", "n=0,1,2", "--parallel", "1", "--env", "N={{n}}", *job)
    client.wait_for_log("grid/00", "ready")
    assert states(client) == {"grid/00": "running", "grid/01": "queued", "grid/02": "queued"}
    client.run("stop", "grid/01", "grid/00").check()
    lab.open_gate()
    client.run("wait", "grid/02").check()
    assert states(client) == {"grid/00": "stopped", "grid/01": "stopped", "grid/02": "succeeded"}

    client.run("resume", "grid").check()
    client.run("pull", "grid").check()
    saved = ["00/outputs/1.state", "00/outputs/2.state", "01/outputs/2.state", "02/outputs/1.state"]
    assert [path for path in pulled(client, "grid") if path.endswith(".state")] == saved
    wait_until(lambda: not slurm.jobs(), slurm.jobs)


@pytest.mark.parametrize("site", ["ssh", "slurm"], indirect=True)
def test_the_release_lists_reads_pulls_and_stops_todays_runs(site, released, client):
    job = write_job(client, "echo changed >> table.csv")
    client.write("table.csv", "")
    site.run("--name", "ended", "--gpus", "1", "-o", "pull=false", *job).check()
    site.detach("--name", "live", "--gpus", "1", *bash("touch outputs/early", "echo ready", gate()))
    released.wait_for_log("live", "ready")

    assert states(released) == {"ended": "succeeded", "live": "running"}
    assert released.show("ended")["details_error"] is None
    assert released.run("logs", "ended").stdout == "attempt 1 with nothing\nready\n"
    for name, results in (("ended", ["outputs/1.state", "table.csv"]), ("live", ["outputs/early"])):
        released.run("pull", name).check()
        assert pulled(client, name) == results
    assert released.json("stop", "live")["state"] == "stopped"


def test_removed_code_is_no_loss_to_either_version(host, released, client):
    client.write("app/offsite.toml", "")
    client.write("app/train.py", "code\n")
    client.sh("git init -q && git add -A && git commit -qm first").check()
    client.run("run", "--on", host.name, "--name", "new", "true", cwd="app").check()
    released.run("pull", "new", cwd="app").check()

    released.run("run", "--on", host.name, "--name", "old", "cat", "train.py", cwd="app").check()
    assert "2 files of unchanged code" in client.run("clean", "--on", host.name, cwd="app").check().output
    assert client.run("resume", "old", cwd="app").check().stdout == "code\n"
    synced = client.run("resume", "old", "--sync", cwd="app").check()
    assert synced.stdout == "code\n" and "--fresh has it" in synced.stderr


@pytest.mark.parametrize("site", ["ssh", "slurm"], indirect=True)
def test_a_run_of_the_release_is_waited_for_and_repeated(site, released, client, lab):
    released.detach("--on", site.target, "--name", "old", *write_job(client, gate()))
    site.detach("--name", "new", "--input", "state=old:*.state", "cat", "state")
    client.write("job.sh", "exit 1")
    lab.open_gate()
    client.run("wait", "new").check()
    assert client.run("logs", "new").stdout == "saved\n"
    again = client.run("rerun", "old").check()
    assert again.stdout == "attempt 1 with nothing\nready\n" and "packages of old were not recorded" in again.stderr
