"""A container that was rented by hand, and is reached as an ssh host."""

import os
import re

from faults.test_network_disks import NO_LINKS
from formats.releases import as_released
from lab import BOARD, bash, gate, held, wait_until
from lab.altered import alter_agent
from lab.rented import API_KEY, IMAGE_VARIABLES, ODD_VALUE, rent

REPORT = ["python3", "-c", "import json, os, sys; print(json.dumps({**os.environ, 'python': sys.executable}))"]
TRAIN = f"""
[ "$1" = --from ] && exec cat "$2" data/rows
echo step 350 > outputs/last.ckpt; echo ready
{gate("never")}
"""
OTHER_PYTHON = f'#!/bin/sh\ntouch {BOARD}/odd-python; exec /opt/conda/bin/python3 "$@"\n'
RESUMABLE = ["--checkpoint", "outputs/*.ckpt", "--resume-args", "--from {{checkpoint}}", "--data", "data"]


def start_training(client, *options, **more):
    client.write("train.sh", TRAIN)
    client.write("data/rows", "as launched\n")
    client.detach("--on", "pod", "--name", "r", *RESUMABLE, *options, "bash", "train.sh", **more)
    client.wait_for_log("r", "ready")
    client.write("data/rows", "edited\n")


def states(client):
    return [(run["name"], run["state"], run["reachable"]) for run in client.json("ps", "--all")]


def test_everything_gets_the_image_s_python_and_variables_and_no_record_gets_the_provider_s_keys(lab, client):
    own = "export PATH=/root/bin:$PATH FROM_LOGIN=login"
    pod = rent(lab, bashrc=own, variables={"FROM_LOGIN": "image", "GIVEN": "image", "LC_ALL": "C.utf8"})
    setup = 'setup=echo "$ODD" >/workspace/built; env'

    result = client.run("run", "--on", "pod", "--name", "r", "--env", "GIVEN=user", "-o", setup, *REPORT).check()

    assert "kept in  /workspace/.offsite (on the volume), in place of ~/.offsite" in result.stderr
    assert "warning" not in result.stderr
    seen = result.json()
    assert (seen["GIVEN"], seen["FROM_LOGIN"], seen["LC_ALL"], seen["ODD"]) == ("user", "login", "C.utf8", ODD_VALUE)
    assert seen["PIP_CACHE_DIR"].startswith("/workspace/") and seen["CUDA_VISIBLE_DEVICES"] == "0"
    assert pod.path(pod.VOLUME + "/built").read_text() == ODD_VALUE + "\n"
    client.detach("--on", "pod", "--name", "live", *held())
    client.wait_for_log("live", "ready")
    seen = client.run("exec", "live", *REPORT).check().json()
    assert seen["python"] == "/opt/conda/bin/python3" and seen["LD_LIBRARY_PATH"] == IMAGE_VARIABLES["LD_LIBRARY_PATH"]
    assert seen["PATH"] == "/root/bin:" + IMAGE_VARIABLES["PATH"]
    client.run("stop", "live").check()
    shell = client.spawn("shell", "live", terminal=True)
    shell.type("command -v python3; exit\n")
    assert "/opt/conda/bin/python3" in shell.wait().check().stdout
    assert [path for path in pod.files_holding(API_KEY) if not path.endswith("/config.json")] == []
    assert not client.machine.files_holding(API_KEY) and not pod.inside("/root/.offsite").exists()

    refusal = client.run("run", "--on", "pod", "--name", "boxed", "--image", "python:3", "true")
    refusal.refused(2, "itself a container", "rent the container with that image")
    assert len(states(client)) == 2


def test_with_sshd_as_process_1_the_variables_come_from_the_provider_s_file_or_are_missed_aloud(lab, client):
    saved = "".join(f'export {name}="{value}"\n' for name, value in IMAGE_VARIABLES.items())
    pod = rent(lab, "saved", first="sshd", image_files={"/etc/rp_environment": saved})
    rent(lab, "bare", first="sshd", python="system", volume=None)

    result = client.run("run", "--on", "saved", *REPORT).check()
    assert result.json()["ODD"] == ODD_VALUE and API_KEY not in result.stdout and "warning" not in result.stderr
    client.detach("--on", "saved", "--name", "r", *held())
    pod.reboot()  # whose id is not known
    assert client.show("r")["state"] == "lost"

    result = client.run("run", "--on", "bare", "--gpus", "1", *REPORT)
    result.refused(0, "variables of bare's image cannot be read", "A stop of bare can wipe the results")
    assert result.json()["python"] == "/opt/conda/bin/python3"
    checks = client.json("doctor", "--on", "bare")[0]["checks"]
    assert [each["status"] for each in checks if each["check"] == "rental"] == ["ok", "warning", "warning"]


def test_a_stop_loses_a_live_run_and_each_step_back_to_it_has_its_cure(lab, client):
    pod = rent(lab)
    start_training(client)
    pod.stop()
    pod.start(new_port=False)

    changed = client.run("resume", "r").refused(125, "rented container", f"-R '[{pod.address}]:{pod.port}'")
    client.sh(re.search("`(ssh-keygen.*?)`", changed.stderr)[1]).check()
    client.run("resume", "r").refused(125, "not known yet", "fingerprint")
    pod.stop()
    pod.start()
    client.run("ps").refused(0, f"compare {pod.address} and {pod.port - 1}", "Connect tab")
    pod.introduce(client)

    assert states(client) == [("r", "lost", True)] and client.show("r")["reason"] == "rebooted"
    assert client.run("resume", "r").check().stdout == "step 350\nas launched\n"
    assert states(client) == [("r", "succeeded", True)]


def test_a_new_pod_on_a_network_volume_waits_out_the_old_one_and_keeps_secrets_off_the_volume(lab, client):
    alter_agent(client, "shared/files", NO_LINKS)
    alter_agent(client, "shared/rented/restarts", "BEAT_SECONDS = 0.2")
    old = rent(lab, volume="network", used=False, variables={"HF_TOKEN": "hunter2"})
    client.detach("--on", "pod", "--name", "s", "--grid", "n=1,2", *held())
    client.wait_for_log("s/01", "ready")
    (beat,) = old.path(old.VOLUME + "/.offsite/containers").iterdir()
    for _ in range(5):  # by when the process that started the trials has left
        os.utime(beat, (0, 0))
        wait_until(lambda: beat.stat().st_mtime, "a sign of life from the trials")
    client.run("stop", "s").check()
    client.run("rm", "s").check()
    start_training(client, "--secret", "TOKEN", "-o", "setup=export A=1", env={"TOKEN": "hunter2"})
    (holder,) = (path for path in old.files_holding("hunter2") if not path.endswith("/config.json"))
    assert "/rootfs/run/" in holder and not os.stat(holder).st_mode & 0o077
    assert client.run("exec", "r", "printenv", "TOKEN").check().stdout == "hunter2\n"
    new = rent(lab, "other", volume="network", shared_volume=old)
    client.configure('[targets.both]\nhosts = ["pod", "other"]')
    sweep = ["run", "--on", "both", "--secret", "TOKEN", "--grid", "n=1,2", "true"]
    client.run(*sweep, env={"TOKEN": "hunter2"}).refused(2, "cannot share secrets")
    client.write("~/.config/offsite/config.toml", "")
    old.stop()

    assert [run["ended"] for run in client.json("ps", "--on", "other")] == [False]
    for beat in new.path(new.VOLUME + "/.offsite/containers").iterdir():
        os.utime(beat, (0, 0))
    resumed = client.run("resume", "r", "--on", "other", env={"TOKEN": "hunter2"}).check()

    assert resumed.stdout == "step 350\nas launched\n"
    pulled = client.project / "offsite-results/r"
    assert (pulled / "outputs/last.ckpt").exists() and not (pulled / "train.sh").exists()
    listing = client.run("ps", "--json").check()
    assert [run["host"] for run in listing.json()] == ["other"] and not listing.stderr
    wait_until(lambda: not new.files_holding("hunter2"), "the secret to go")


def test_a_container_that_shares_a_local_volume_leaves_the_other_s_run_alone(lab, client):
    odd = {"variables": {"PATH": "/odd place:/usr/bin"}, "image_files": {"/odd place/python3": OTHER_PYTHON}}
    pod = rent(lab)
    rent(lab, "other", shared_volume=pod, hostname=pod.hostname, **odd)  # as with Docker's --network host
    client.detach("--on", "pod", "--name", "r", *held())

    assert [run["state"] for run in client.json("ps", "--on", "other")] == ["running"]
    lab.open_gate()
    client.run("wait", "r").check()
    assert (lab.board / "odd-python").exists()  # which only the image's PATH names


def test_runs_of_release_0_1_stay_at_home_and_a_root_that_was_set_is_kept(lab, client):
    rent(lab, python="system")
    as_released(client, "0.1.0").detach("--on", "pod", "--name", "old", *held())

    result = client.run("run", "--on", "pod", "--name", "beside", "pwd")
    result.refused(0, "A stop of pod wipes the results", 'root = "/workspace/.offsite"')
    client.configure('[targets.pod]\nroot = "/workspace/mine"')
    assert client.run("run", "--on", "pod", "--name", "new", "pwd").check().stdout.startswith("/workspace/mine/")

    assert states(client) == [("old", "running", True), ("beside", "succeeded", True), ("new", "succeeded", True)]
    lab.open_gate()
    client.run("wait", "old").check()


def test_vast_s_habits_and_a_local_run_on_the_rental_change_nothing(lab, client):
    marks = {"RUNPOD_POD_ID": None, "VAST_CONTAINERLABEL": "C.1"}
    login = f'export CONTAINER_API_KEY={API_KEY}\n[ -n "$PS1" ] && [ -n "$SSH_CONNECTION" ] && exec echo tmux'
    pod = rent(lab, variables=marks, bashrc=login, image_files={"/venv/main/bin/python": "#!/bin/sh\necho venv\n"})

    result = client.run("run", "--on", "pod", "--name", "r", *bash("python; echo $CONTAINER_API_KEY")).check()
    assert result.stdout == "venv\n\n"
    shell = client.spawn("shell", "r", terminal=True)
    shell.type("python; exit\n")
    assert "venv" in shell.wait().check().stdout
    pod.inside("/root/.offsite/projects/other/runs/local").mkdir(parents=True)
    assert states(client) == [("r", "succeeded", True)]


def test_a_lab_s_own_container_is_not_taken_for_a_rental(lab, client):
    tools = {"/opt/conda/bin/sbatch": "#!/bin/sh\n"}
    rent(lab, "login", variables={"RUNPOD_POD_ID": None}, image_files=tools, used=False)
    client.configure('[targets.login]\nkind = "ssh"\n[targets.own]\nhost = "login"\nkind = "ssh"\nroot = "/root/runs"')

    assert client.run("run", "--on", "login", "pwd").check().stdout.startswith("/root/.offsite/")
    assert "warning" not in client.run("run", "--on", "own", "true").check().stderr
    # A job in an `image` has this variable, and may use offsite itself.
    client.run("run", "--on", "local", "true", env={"OFFSITE_CONTAINER": "offsite-1"}).check()


def test_runpod_s_proxy_is_named_with_its_cure(lab, client):
    """The lab's own host of that name answers as the proxy is reported to."""
    proxy = lab.add_host("ssh.runpod.io", sshd_config='ForceCommand echo "Error: Your SSH client does not support PTY"')
    client.write("~/.ssh/extra", f"Host proxy\nHostName {proxy}\nHostKeyAlias {proxy}\nPort {proxy.port}\nUser alice")

    client.run("run", "--on", "proxy", "true").refused(125, "RunPod's ssh proxy", "TCP port 22")
