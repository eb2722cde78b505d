"""`exec` and `shell` on an ended run."""

import pytest
from lab import bash, gate, wait_until
from lab.containers import IMAGE, add_podman, containers_on, stop_podman

FACTS = 'echo "$PWD|${CUDA_VISIBLE_DEVICES-unset}|$MODE|$TOKEN|$(uname -n)"'


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def work_of(client, host, name):
    return host.path(client.show(name)["work_folder"])


@pytest.mark.parametrize("kind", ["local", "ssh", "slurm"])
def test_a_look_has_the_code_and_the_results_and_changes_nothing(request, kind):
    site = request.getfixturevalue(f"{kind}_site")
    client = site.client
    client.write("src/model.py", "code\n")
    client.sh("git init -q && git add . && git commit -qm first").check()
    options = ["--name", "r", "--gpus", "1", "--env", "MODE=of {{name}}", "--secret", "TOKEN", "-o", "pull=false"]
    site.run(*options, *bash("echo weights > outputs/w", "exit 3"), env={"TOKEN": "hush"}).check(3)
    before = client.show("r")

    script = bash(FACTS, "cat src/model.py outputs/w", "git log --format=%s", "echo $SCRATCH", "sleep 777 & exit 7")
    seen = client.run("exec", "r", *script).check(7)

    facts, *rest = seen.stdout.splitlines()
    assert facts.startswith(f"{before['work_folder']}||of r||") and rest[:3] == ["code", "weights", "first"]
    assert "r has ended" in seen.stderr and "no GPUs visible" in seen.stderr and "not set: TOKEN" in seen.stderr
    if kind == "slurm":
        assert "login node hpc" in seen.stderr and facts.endswith("|hpc") and rest[3]
    assert client.show("r") == before
    shell = client.spawn("shell", "r", terminal=True).wait_for("(r) ")
    assert "no GPUs visible" in shell.output
    client.run("pull", "r").check()
    shell.type("exit\r")
    shell.wait().check()
    assert [path for path in files_in(client.project / "offsite-results/r") if path[0] != "."][-1:] == ["outputs/w"]
    assert not (client.project / "offsite-results/r/src").exists()


def test_visitors_clean_resume_and_rm_keep_out_of_each_others_way(lab, client, host):
    client.write("job.sh", f"echo ready; [ $OFFSITE_ATTEMPT = 1 ] || {{ {gate('second')}; }}; cat code.txt")
    client.write("code.txt", "code\n")
    client.run("run", "--on", host.name, "--name", "r", "bash", "job.sh").check()
    work = work_of(client, host, "r")

    first = client.spawn("exec", "r", *bash("echo in", gate("leave"), "cat code.txt")).wait_for("in\n")
    client.run("exec", "r", "true").check()
    client.run("clean").check()
    lab.open_gate("leave")
    assert first.wait().check().stdout == "in\ncode\n"
    assert files_in(work) == []

    killed = client.spawn("exec", "r", *bash("echo in", "sleep 777")).wait_for("in\n")
    killed.kill()
    wait_until(lambda: not files_in(work), "the code to go with its visitor")

    visitor = client.spawn("exec", "r", *bash("echo in", "sleep 777")).wait_for("in\n")
    resumed = client.spawn("resume", "r").wait_for("ready")
    visitor.wait().refused(75, "resumed")
    lab.open_gate("second")
    assert resumed.wait().check().stdout == "ready\ncode\n"

    visitor = client.spawn("exec", "r", *bash("echo in", "sleep 777")).wait_for("in\n")
    client.run("rm", "r").check()
    visitor.wait().refused(75, "removed")
    assert not work.exists()


def test_a_result_in_the_place_of_a_folder_of_the_code_stays_there(client, host):
    client.write("logs/README", "")
    client.run("run", "--on", host.name, "--name", "r", *bash("rm -r logs", "echo result >logs")).check()

    seen = client.run("exec", "r", "cat", "logs").check()

    assert seen.stdout == "result\n" and "logs is in the way" in seen.stderr
    assert files_in(work_of(client, host, "r")) == ["logs"]


def test_what_is_gone_is_named(client, host):
    host.sh("python3 -m venv --without-pip env", user="alice").check()
    client.write("code.txt", "code\n")
    client.run("run", "--on", host.name, "--name", "r", "-o", "venv=~/env", "touch", "result").check()
    assert client.run("exec", "r", *bash("command -v python")).check().stdout == "/home/alice/env/bin/python\n"

    host.sh("rm -r env", user="alice").check()
    client.run("exec", "r", "nope").refused(127, "command not found", "the host's own", "no virtual environment at")

    host.sh("rm -r .offsite/projects/project/code", user="alice").check()
    bare = client.run("exec", "r", "ls").check()
    assert bare.stdout.split() == ["outputs", "result"] and "code could not be put back" in bare.stderr

    host.sh(f"rm -r {client.show('r')['work_folder']}", user="alice").check()
    client.run("shell", "r").refused(125, "work folder of r is no longer on gpu-1")


def test_each_node_of_plain_hosts_has_its_folder_and_a_queued_run_none(client, pool):
    client.write("code.txt", "code\n")
    client.run("run", "--on", "gpu-*", "--name", "r", "--nodes", "2", *bash("echo $OFFSITE_NODE_RANK > rank")).check()
    every = client.run("exec", "r", "--worker", "all", *bash("echo $(cat code.txt rank)")).check()
    assert sorted(every.stdout.splitlines()) == ["[0] code 0", "[1] code 1"]

    pool[0].gpus.occupy(0, 1)
    client.detach("--on", "gpu-1", "--name", "never", "true")
    client.run("stop", "never").check()
    client.run("exec", "never", "ls").refused(125, "before it had a work folder")


def test_a_container_is_started_anew_and_leaves_nothing(lab, client):
    host = lab.add_host("boxed", gpus=2, hide=["docker"])
    add_podman(host)
    client.write("code.txt", "code\n")
    client.run("run", "--on", "boxed", "--name", "r", "--gpus", "0", "--image", IMAGE, "true").check()

    visitor = client.spawn("exec", "r", *bash('echo "$IN_IMAGE $(cat code.txt)"', "sleep 777")).wait_for("yes code")
    visitor.kill()

    wait_until(lambda: not files_in(work_of(client, host, "r")), "the visit to end")
    assert containers_on(host) == []
    stop_podman(host)
