"""Hosts as they really are: noisy, old, hidden, guarded, and sometimes gone."""

import signal
import subprocess

import pytest
from lab import PASSWORD, SHORT_LIMIT, bash, gate, held, python36, wait_until

from offsite.agent import boot
from offsite.channel import requests
from offsite.channel.bundle import Bundle
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.transports.ssh import CHANGED_KEY, Ssh
from offsite.shared.errors import OffsiteError

COPY = bash("cp input $OFFSITE_OUTPUT_DIR/copy", "hostname")
BINARY = bytes(range(256)) * 1000


def round_trip(client, host, *options, **spawn_options):
    client.write("input", BINARY)
    result = client.run("run", "--on", host.name, "--name", "trip", *options, *COPY, **spawn_options).check()
    assert result.stdout == f"{host.name}\n"
    assert (client.project / "offsite-results/trip/outputs/copy").read_bytes() == BINARY
    return result


def test_a_chatty_shell_behind_a_jump_host_with_one_login(lab, client):
    jump = lab.add_host("jump", python=None)
    host = lab.add_host("inner", gpus=1, behind=jump, bashrc="echo hello; printf 'no newline \\0\\377'; echo oops >&2")

    round_trip(client, host)

    assert client.json("gpus", "--on", "inner")[0]["gpus"][0]["free"]
    assert (jump.logins(), host.logins()) == (1, 1)


def test_python_36_with_no_locale(lab, client):
    host = lab.add_host("old", gpus=2, python="3.6", env={"LANG": "C", "LC_ALL": "C"})
    client.write("é.txt", "accent")
    round_trip(client, host)
    job = bash("python3 -V; cat é.txt > outputs/ü.pt", 'test "$0" = again || ' + gate("never"))

    options = [*SHORT_LIMIT, "--attempts", "2", "--checkpoint", "outputs/*.pt", "--resume-args", "again"]
    result = client.run("run", "--on", "old", "--name", "old", "--gpus", "2", *options, *job).check()

    assert result.stdout.count("Python 3.6") == 2
    assert client.result("old", "outputs/ü.pt") == "accent"
    client.detach("--on", "old", "--name", "old", *held())
    assert [gpu["free"] for gpu in client.json("gpus", "--on", "old")[0]["gpus"]] == [False, True]
    client.run("stop", "old").check()
    client.run("rm", "old").check()
    client.run("clean", "--on", "old").check()
    assert [run["name"] for run in client.json("ps", "--all")] == ["trip"]


@pytest.mark.parametrize("login", ["key+code", "password"])
def test_a_guarded_host_asks_once_on_a_terminal_and_never_without_one(lab, client, login):
    host = lab.add_host("guarded", gpus=1, login=login)
    client.run("run", "--on", "guarded", "true").refused(125, "guarded", "terminal")

    launch = client.spawn("run", "--on", "guarded", "echo", "trained-{{attempt}}", terminal=True).wait_for("assword:")
    launch.type(PASSWORD + "\n")

    assert "trained-1" in launch.wait().check().stdout
    assert launch.stdout.count("assword:") == 1
    round_trip(client, host)
    assert host.logins() == 1


def test_a_long_runtime_folder_still_shares_one_login(client, host):
    folder = client.home / ("0123456789-" * 9)
    folder.mkdir(mode=0o700)

    for _ in range(2):
        round_trip(client, host, env={"XDG_RUNTIME_DIR": folder})

    assert host.logins() == 1


@pytest.mark.without_spares
def test_following_survives_dropped_connections_without_a_gap_or_a_repeat(lab, client, host):
    job = bash("seq 1 30000", gate("a"), "seq 30001 60000", gate("b"), "seq 60001 90000")
    follower = client.spawn("run", "--on", "gpu-1", *job).wait_for("\n30000\n")

    host.drop_connections()
    lab.open_gate("a")
    follower.wait_for("\n60000\n")
    host.stop_sshd()
    lab.open_gate("b")
    client.drop_connections()
    wait_until(lambda: not host.strays(), "the job's end")
    host.start_sshd()

    assert follower.wait().check().stdout.split() == [str(number) for number in range(1, 90001)]


@pytest.mark.without_spares
def test_silence_changes_no_state_and_a_reboot_or_a_logout_loses_the_run(lab, client, host):
    client.configure('[targets.box]\nkind = "ssh"\nhosts = ["gpu-1"]\ntimeout = "3s"')
    client.detach("--on", "box", "--name", "r", *held())
    client.wait_for_state("r", "running")

    host.partition()
    assert [(run["state"], run["reachable"]) for run in client.json("ps")] == [("running", False)]
    host.reboot()
    client.drop_connections()
    assert client.wait_for_state("r", "lost")["reachable"]
    client.run("wait", "r").check(125)

    for attempt, number in enumerate([signal.SIGTERM, signal.SIGKILL], start=2):
        client.run("resume", "r", "-d").check()
        client.wait_for_log("r", "ready")
        pids = [each.pid for each in host.strays()]
        for step in (signal.SIGSTOP, number, signal.SIGCONT):  # A logout signals them all at once.
            host.signal(pids, step)
        run = client.wait_for_state("r", "lost")
        assert run["attempt"] == attempt and "logout" in run["message"]
        wait_until(lambda: not host.strays(), "the last process")
    assert all(gpu["free"] for gpu in client.json("gpus", "--on", "box")[0]["gpus"])


@pytest.mark.without_spares
def test_killing_the_supervisor_leaves_no_worker_and_no_claim(client, host):
    client.detach("--on", "gpu-1", "--name", "r", "-o", "grace=1s", *bash("setsid -f sleep 7002", "exec sleep 7003"))
    job = wait_until(lambda: [each for each in host.processes() if each.command == "sleep 7003"], "the job")[0]

    host.signal([job.parent])

    wait_until(lambda: not host.strays(), lambda: f"nothing left: {host.strays()}")
    assert client.show("r")["state"] == "lost"
    assert all(gpu["free"] for gpu in client.json("gpus", "--on", "gpu-1")[0]["gpus"])


def test_a_home_that_refuses_locks_and_owners(client, host):
    host.refuse_locks()
    assert "not implemented" in client.run("run", "--on", "gpu-1", "flock", "lock", "true").stdout

    for _ in range(2):
        round_trip(client, host, "-o", "output=~/fixed/{{name}}", "-o", "archive=~/archive")

    assert host.path("~/archive/trip").is_dir()


def test_a_disk_on_which_the_agents_install_outlasts_the_timeout(lab, client):
    host = lab.add_host("slow", disk="100m")
    slowly = "import os, sys, time; os.fsync = lambda _: time.sleep(0.05); exec(sys.argv[-1])"
    host.install("python3", f'#!/bin/sh\nexec /usr/bin/python3 -IS -c "{slowly}" "$@"')
    client.configure('[targets.slow]\ntimeout = "6s"')
    assert len(Bundle().sources) * 0.05 > 6

    round_trip(client, host)


def test_every_agent_module_imports_alone_under_python_36(tmp_path):
    sources = Bundle().sources
    boot.install(str(tmp_path / "agent"), {name: source.decode() for name, source in sources.items()})
    modules = [name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in sources]
    script = "import sys\nfor name in sys.argv[1:]: print(__import__(name))"
    words = [python36(), "-BS", "-c", script, *modules]
    result = subprocess.run(words, cwd=tmp_path / "agent", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == len(sources) > 100


def failure_of(words):
    """With `words` in place of ssh."""

    class StandIn(Ssh):
        def command(self, *_, **__):
            return words

    client = Client()
    client.options.may_prompt = False
    with pytest.raises(OffsiteError) as raised:
        client.channel(Endpoint("t", "ssh", "h", "~", None, StandIn(), 30)).call(requests.status.hello())
    return raised.value


@pytest.mark.parametrize(
    ("said", "code"),
    [(CHANGED_KEY, "host_key_changed"), ("Host key verification failed", "host_key_unknown"), ("", "agent_failed")],
)
def test_the_traceback_of_a_proxy_does_not_hide_a_problem_with_the_host_key(said, code):
    assert failure_of(["sh", "-c", f"echo '{said} Traceback (most recent call last)' >&2"]).code == code


def test_a_missing_ssh_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    error = failure_of(["ssh"])
    assert (error.code, error.hint) == ("no_ssh", "Install the OpenSSH client.")
