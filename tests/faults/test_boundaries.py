"""What a faulty host can do to the client, and what another user of a host can do to a run."""

import struct

import pytest
from lab import held, need_root

GREETING = """#!/usr/bin/python3
import json, os, struct, sys
source, sink = sys.stdin.buffer, sys.stdout.buffer
source.readline()
def frame():
    return json.loads(source.read(struct.unpack("!II", source.read(8))[0]))
def send(message):
    text = json.dumps(message).encode()
    sink.write(struct.pack("!II", len(text), 0) + text); sink.flush()
marker = frame()["marker"]
"""
READY = 'sink.write(marker.encode() + b" ready\\n")\n'
ENDLESS = 'while True: sink.write(b"x" * 65536)\n'


@pytest.mark.parametrize(
    ("behaviour", "words"),
    [
        (ENDLESS, "without end"),
        (f"{READY}sink.write({struct.pack('!II', 2**32 - 1, 0)!r})\n{ENDLESS}", "limit"),
        (f'{READY}sink.write({struct.pack("!II", 10**5, 0)!r} + b"[" * 10**5)\n{ENDLESS}', "protocol"),
    ],
    ids=["banner", "frame", "nesting"],
)
def test_endless_or_garbled_output_is_refused(client, host, behaviour, words):
    host.install("python3", GREETING + behaviour)
    client.run("run", "--on", "gpu-1", "true").refused(125, words)


def test_a_run_name_from_a_host_never_becomes_a_path(client, host):
    views = [{"name": name, "id": name, "ended": True, "state": "succeeded"} for name in ("../../x", "/tmp/x", "ok")]
    host.install("python3", f'{GREETING}{READY}frame()\nsend({{"item": {{"views": {views}}}}})\nsend({{"ok": None}})')
    assert [run["name"] for run in client.json("ps", "--on", "gpu-1")] == ["ok"]


def test_another_user_can_neither_read_a_secret_nor_plant_code(lab, client):
    need_root("two users on one host")
    host = lab.add_host("gpu-1", gpus=1, bashrc="umask 000")
    host.sh("chmod 755 /home/alice && mkdir -m 1777 /tmp/scratch").check()
    client.configure('[targets.gpu-1]\nscratch = "/tmp/scratch/alice"')
    client.write("train.py", "")
    client.detach("--on", "gpu-1", "--name", "mine", "--secret", "TOKEN", *held(), env={"TOKEN": "s3cr3t-value"})
    client.wait_for_state("mine", "running")
    places = "/home/alice/.offsite /tmp/scratch/alice"
    assert host.sh(f"grep -rls 's3cr3t-[v]alue' {places} /proc/[0-9]*/{{cmdline,environ}}", user="bob").stdout == ""
    assert host.sh(f"find {places} -writable", user="bob").stdout == ""
    client.run("stop", "mine").check()

    # A root or a scratch folder that someone else made first is theirs to fill.
    host.sh("mkdir -m 777 /tmp/scratch/taken", user="bob").check()
    for key in ("root", "scratch"):
        client.run("run", "--on", "gpu-1", "-o", f"{key}=/tmp/scratch/taken", "true").refused(125, "/tmp/scratch/taken")
    assert host.sh("ls -A /tmp/scratch/taken").stdout == ""
