"""`exec` and `shell RUN`: into a live run, on each kind of target."""

import hashlib
import os

import pytest
from lab import bash, gate, wait_until
from lab.containers import IMAGE, add_podman, containers_on, stop_podman

SECRET = "hush 'hush' $HOME"
FACTS = 'echo "$PWD|$CUDA_VISIBLE_DEVICES|$MODE|$TOKEN|$MASTER_PORT|$OFFSITE_ATTEMPT_ID|$SCRATCH|$PATH|$(uname -n)"'
WHO = 'echo "rank $OFFSITE_NODE_RANK on $(uname -n)"'


def sleepers(*machines):
    return [
        each for machine in machines for each in machine.processes() if each.name == "sleep" and "777" in each.command
    ]


@pytest.mark.parametrize("kind", ["local", "ssh", "slurm", "openpbs"])
def test_exec_sees_what_the_job_sees_and_ends_with_it(request, lab, kind):
    site = request.getfixturevalue(f"{kind}_site")
    client = site.client
    if kind == "openpbs":
        let_in(lab, request.getfixturevalue("pbs"))
    options = ["--name", "job", "--gpus", "2", "--env", "MODE=of {{name}}", "--secret", "TOKEN"]
    site.detach(*options, *bash(f"{FACTS} > facts", "echo ready", gate()), env={"TOKEN": SECRET})
    client.wait_for_log("job", "ready")

    seen = client.run("exec", "job", *bash(FACTS, "cat facts", "echo apart >&2", "exit 7")).check(7)
    ours, the_jobs = seen.stdout.splitlines()
    assert ours == the_jobs and f"|of job|{SECRET}|" in ours and seen.stderr == "apart\n"
    assert len(ours.split("|")[1].split(",")) == 2

    client.write("noise", noise := os.urandom(3 * 2**20))
    echoed = client.sh("set -o pipefail; offsite exec job -- cat < noise | sha256sum").check()
    assert echoed.stdout.split()[0] == hashlib.sha256(noise).hexdigest()

    visitor = client.spawn("exec", "job", "--", *bash("echo inside", "sleep 777")).wait_for("inside")
    assert not [each for host in lab.hosts.values() for each in host.processes() if "hush" in each.command]
    lab.open_gate("go")
    visitor.wait().refused(125, "job has ended")


def let_in(lab, pbs):
    """As at PBS sites, the user may ssh from the login node to a job's nodes."""
    entries = "".join(
        f"Host {n.name}\n HostName {n.address}\n Port {n.port}\n HostKeyAlias {n.name}\n" for n in pbs.nodes
    )
    pbs.login.write("~/.ssh/config", entries)
    pbs.login.write("~/.ssh/known_hosts", "".join(f"{node.name} {node.host_key}\n" for node in pbs.nodes))
    pbs.login.write("~/.ssh/id_ed25519", lab.key.read_text())
    pbs.sh("chmod 600 ~/.ssh/*").check()


def test_words_signals_and_mistakes(lab, client):
    host = lab.add_host("old", python="3.6", bashrc="echo Welcome")
    client.detach("--on", "old", "--name", "job", *bash(gate()))
    client.wait_for_state("job", "running")

    words = ["a b", "$HOME", "'\"`;\n", "--worker", "", "é"]
    assert client.run("exec", "job", "--worker", "0", "printf", "%s|", *words).check().stdout == "|".join([*words, ""])
    assert client.sh("offsite exec job yes | head -1; exit ${PIPESTATUS[0]}").check(141).stdout == "y\n"
    client.run("exec", "job", "nope").refused(127, "nope: command not found")
    client.run("exec", "job").refused(2, "a run and a command")
    client.run("exec", "jo", "true").refused(2, "did you mean job")
    client.run("exec", "job", "--worker", "1", "true").refused(2, "--worker 1", "choose 0")
    client.run("shell", "job", "--gpus", "1").refused(2, "job is not a job")
    client.run("attach", "job").refused(2, "--tmux", "offsite shell job")

    polite = client.spawn("exec", "job", *bash("trap 'echo saved; exit 9' INT", "echo in", "sleep 777")).wait_for("in")
    wait_until(lambda: sleepers(host))
    polite.interrupt()
    assert polite.wait().check(9).stdout == "in\nsaved\n"

    killed = client.spawn("exec", "job", *bash("(trap '' TERM; setsid sleep 777) &", "wait"))
    wait_until(lambda: sleepers(host))
    killed.kill()
    wait_until(lambda: not sleepers(host), "the command to go with its client")

    client.run("exec", "job", *bash("sleep 777 &")).check()
    wait_until(lambda: sleepers(host), "the command's child to outlive it")
    assert client.show("job")["state"] == "running" and sleepers(host)
    client.run("stop", "job").check()
    assert not sleepers(host)
    client.run("forward", "job", "8000").refused(2, "job has ended")


def test_workers_of_a_cluster_and_of_plain_hosts(client, slurm_site, pool):
    for name, on, hosts in (("batch", "cluster", ["node1", "node2"]), ("plain", "gpu-*", ["gpu-1", "gpu-2"])):
        client.detach(
            "--on", on, "--name", name, "--nodes", "2", "--gpus", "1", *bash('echo "up $OFFSITE_NODE_RANK"', gate())
        )
        for rank in (0, 1):
            client.wait_for_log(name, f"up {rank}")
        every = client.run("exec", name, "--worker", "all", *bash(WHO, "exit $((OFFSITE_NODE_RANK * 3))")).check(3)
        assert sorted(every.stdout.splitlines()) == [f"[{n}] rank {n} on {host}" for n, host in enumerate(hosts)]
        assert client.run("shell", name, "--worker", "1", input=WHO).check().stdout == f"rank 1 on {hosts[1]}\n"
    client.run("stop", "--all").check()


def test_a_shell_opens_in_a_new_container_and_exec_joins_that_one(lab, client):
    host = lab.add_host("boxed", gpus=2, hide=["docker"])
    add_podman(host)
    options = ["--name", "box", "--image", IMAGE, "--secret", "TOKEN", "--env", "OFFSITE_HOLD_SECONDS=10"]
    shell = client.spawn("shell", "--on", "boxed", *options, terminal=True, env={"TOKEN": SECRET}).wait_for("(box) ")
    shell.type('echo "$IN_IMAGE $TOKEN" > /tmp/note; cat /tmp/note\r')
    shell.wait_for(f"yes {SECRET}")

    visitor = client.spawn("exec", "box", *bash("cat /tmp/note", "sleep 777")).wait_for(f"yes {SECRET}")
    wait_until(lambda: sleepers(host))
    visitor.kill()
    wait_until(lambda: not sleepers(host), "the command in the container to go with its client")
    client.run("jupyter", "box", "--install-kernel").refused(1, "runs in a container")

    shell.type("exit\r")
    shell.wait().check()
    assert containers_on(host) == []
    stop_podman(host)


def test_a_kept_pod_is_entered_between_runs_and_in_a_new_allocation(client, cloud):
    client.run("vm", "create", "pod", "--tpu", "v4-16", "--time", "1h").check()
    bare = client.run("exec", "--vm", "pod", "--worker", "all", "uname", "-n").check().stdout.splitlines()
    hosts = [line.partition(" ")[2] for line in sorted(bare)]
    assert hosts == [guest.host.name for guest in cloud.guests["pod"]]

    shell = client.spawn("shell", "--vm", "pod", "--name", "held", terminal=True).wait_for("(held) ")
    assert client.run("exec", "held", "--worker", "1", *bash(WHO)).check().stdout == f"rank 1 on {hosts[1]}\n"
    shell.type("exit\r")
    shell.wait().check()
    assert client.run("shell", "--vm", "pod", input="echo $PWD$OFFSITE_RUN").check().stdout.startswith("/home/")
    client.run("vm", "delete", "pod").check()
