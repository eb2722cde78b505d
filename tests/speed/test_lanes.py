"""The further connections of a large transfer."""

import hashlib
import os

import pytest
from lab import PASSWORD, Lab, wait_until
from lab.altered import alter_agent
from lab.host import QUICK_KEY_EXCHANGE

pytestmark = pytest.mark.without_spares

SIZE = 6 * 2**20
# Every host is far away. A transfer begins once its lanes are there, and tells how many they are.
EAGER = "LANES_FROM_BYTES, LANES_FROM_SECONDS = 2**20, 0"
COUNTING = """
    import sys

    SAMPLE_BYTES, SAMPLE_ROUND_TRIPS = 0, float("inf")
    _close, _in_background = Lanes.close, in_background

    def in_background(task):
        thread = _in_background(task)
        if task.__name__ == "_open":
            thread.join()

    def close(self):
        print("lanes", len(self._joined), file=sys.stderr)
        _close(self)

    Lanes.close = close
"""


@pytest.fixture
def client(lab):
    client = lab.client()
    alter_agent(client, "channel/transfer", EAGER)
    alter_agent(client, "channel/lanes", COUNTING)
    client.write("data/weights", os.urandom(SIZE))
    return client


def push(client, host, prefix=""):
    """Returns the number of lanes."""
    host.sh("rm -rf ~/copy", user="alice")
    wait_until(lambda: not host.strays(), "earlier sessions to end")
    result = client.sh(f"{prefix} offsite push data --on {host.name} --to '~/copy'").check()
    assert host.path("~/copy/weights").read_bytes() == (client.project / "data/weights").read_bytes()
    return int(result.stderr.split("lanes ")[1].split()[0])


def test_a_key_file_gets_further_logins_one_at_a_time(lab, client):
    host = lab.add_host("gpu-1", sshd_config=f"{QUICK_KEY_EXCHANGE}\nMaxStartups 1")
    assert (push(client, host), host.logins(), host.connections()) == (4, 5, 5)
    assert (push(client, host, "OFFSITE_MORE_LOGINS=0"), host.logins()) == (2, 5)


@pytest.mark.parametrize(("allowed", "lanes"), [(10, 2), (3, 1), (2, 0), (1, 0)])
def test_a_second_factor_gets_sessions_and_one_is_left_free(lab, client, allowed, lanes):
    host = lab.add_host("gpu-1", login="key+code", sshd_config=f"{QUICK_KEY_EXCHANGE}\nMaxSessions {allowed}")
    first = client.spawn("gpus", "--on", host.name, terminal=True).wait_for("assword:")
    first.type(PASSWORD + "\n")
    first.wait().check()
    connections = host.connections()

    assert push(client, host, "OFFSITE_MORE_LOGINS=1") == lanes
    assert host.connections() == connections


@pytest.mark.parametrize("doubt", ["agent", "jump host", "certificate"])
def test_a_login_that_might_ask_or_fail_is_not_repeated_unless_the_user_says_so(lab, client, doubt):
    jump = lab.add_host("jump") if doubt == "jump host" else None
    host, prefix = lab.add_host("gpu-1", behind=jump), ""
    if doubt == "agent":
        prefix = 'eval "$(ssh-agent)"; trap "ssh-agent -k" EXIT; ssh-add ~/.ssh/id_ed25519;'
    if doubt == "certificate":
        sign = "cd ~/.ssh; ssh-keygen -yf id_ed25519 > id_ed25519.pub; ssh-keygen -s id_ed25519 -I me id_ed25519.pub"
        client.sh(sign).check()

    assert (push(client, host, prefix), host.logins()) == (2, 1)
    assert (push(client, host, f"{prefix} OFFSITE_MORE_LOGINS=1"), host.logins()) == (4, 5)


def test_a_slow_link_gets_none(client, host):
    alter_agent(client, "channel/lanes", "SAMPLE_BYTES, SAMPLE_ROUND_TRIPS = 2**21, 1")
    result = client.run("push", "data", "--on", host.name, "--bwlimit", "2MB").check()
    assert "lanes 0" in result.stderr and host.sessions() == 1


def test_a_key_that_is_withdrawn_is_tried_once(client, host):
    client.run("gpus", "--on", host.name).check()
    host.authorize("alice", [])

    assert [push(client, host), push(client, host), host.connections()] == [2, 2, 2]


def test_lanes_that_reach_another_login_node_are_done_without(lab, client, host):
    other = lab.add_host("gpu-2")
    client.run("gpus", "--on", host.name).check()
    elsewhere = f'"HostName={other.address}", "HostKeyAlias=gpu-2"'
    alter_agent(
        client,
        "channel/transports/ssh",
        f'Ssh.new_login = lambda self: self._with_sharing({elsewhere}, "ControlPath=none")',
    )

    assert (push(client, host), other.logins()) == (2, 1)


@pytest.mark.parametrize("way", ["push", "pull"])
def test_over_a_far_link_a_lost_lane_ends_the_transfer_and_a_repeat_carries_on(way):
    def lanes():
        return [each.pid for each in client.machine.processes() if "ControlPath=none" in each.command]

    def has_arrived():
        return sum(file.stat().st_size for file in (there / ".offsite-partial").glob("*"))

    with Lab(rtt_ms=30) as lab:
        host, client = lab.add_host("gpu-1"), lab.client()
        alter_agent(client, "channel/lanes", 'SAMPLE_BYTES, SAMPLE_ROUND_TRIPS = 0, float("inf")')
        content = os.urandom(2**20) * 96
        client.write("weights", content) if way == "push" else host.write("~/weights", content)
        there = host.path("~/copy") if way == "push" else client.project / "copy"
        words = ["push", "weights", "--on", "gpu-1", "--to", "~/copy/"]
        words = words if way == "push" else ["pull", "gpu-1:weights", "--to", "copy"]

        slowed = client.spawn(*words, "--bwlimit", "1MB")
        wait_until(lambda: len(lanes()) > 1 and has_arrived(), "a second lane, by when the first has joined")
        client.machine.signal([min(lanes())])
        slowed.wait().refused(125, "gpu-1")
        assert not (there / "weights").exists() and has_arrived()

        client.run(*words).check()
        assert hashlib.sha256((there / "weights").read_bytes()).digest() == hashlib.sha256(content).digest()
        assert not lab.strays()
