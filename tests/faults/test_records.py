"""Damaged and unwritable records, newer formats and wrong clocks."""

import fcntl
import json
import os
import signal

import pytest
from lab import BOARD, bash, gate, held, wait_until

RUNS = "~/.offsite/projects/project/runs"
JOB = bash(f"echo $OFFSITE_ATTEMPT >>{BOARD}/starts", "echo kept >$OFFSITE_OUTPUT_DIR/result", "exit 3")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_truncated_record_never_gives_a_false_state_or_hides_other_runs(lab, client, host):
    client.run("run", "--on", "gpu-1", "--name", "whole", "true").check()
    client.run("run", "--on", "gpu-1", "--name", "cut", "-o", "pull=false", *JOB).check(3)
    folder = host.path(f"{RUNS}/cut")
    for record in sorted(folder.rglob("*.json")):
        original = record.read_bytes()
        (folder / "summary.json").write_text("")
        record.write_bytes(original[: len(original) // 2])
        listed = {run["name"]: run for run in client.json("ps")}
        assert listed["whole"]["state"] == "succeeded"
        is_essential = record.name in ("run.json", "spec.json")
        expected = (None, "damaged_record") if is_essential else ("failed", "exited")
        assert (listed["cut"]["state"], listed["cut"]["reason"]) == expected, record
        if is_essential:
            client.run("resume", "cut").refused(125, "damaged", record.name)
        record.write_bytes(original)
    client.run("pull", "cut").check()
    assert client.result("cut", "outputs/result") == "kept\n"
    assert (lab.board / "starts").read_text() == "1\n"

    (folder / "run.json").write_text("{")
    (folder / "summary.json").write_text("")
    client.run("run", "--on", "gpu-1", "--name", "cut", "--fresh", "true").check()
    assert any(name.startswith("cut~") for name in os.listdir(host.path(RUNS)))


def test_bytecode_that_a_full_disk_cut_short_is_made_again(client, host):
    run = ["run", "--on", "gpu-1", "echo", "it ran"]
    client.run(*run).check()
    compiled = {path: path.read_bytes() for path in host.path("~/.offsite/agent").rglob("*.pyc")}
    for path, whole in compiled.items():
        path.unlink()  # other hosts have links to the same file
        path.write_bytes(whole[: len(whole) // 2])

    assert client.run(*run).check().stdout == "it ran\n"
    client.run(*run).check()

    for module in ("__pycache__/__init__", "requests/__pycache__/server", "attempt/__pycache__/dispatcher"):
        repaired = next(path for path in compiled if path.match(f"offsite/agent/{module}.*"))
        assert repaired.stat().st_size > len(compiled[repaired]) // 2


def test_a_job_outlives_a_disk_that_is_full_as_it_starts(lab, client):
    host = lab.add_host("small", disk="8m")
    host.install("train", f"#!/bin/bash\ntouch {BOARD}/began\n{gate()}\n")
    # A lease holds up the job's exec, the last step before it counts as running.
    with host.path("/usr/local/bin/train").open() as leased:
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)  # the usual notice, SIGIO, would end this process
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        launch = client.spawn("run", "--on", "small", "--name", "r", "train")
        wait_until(host.path(f"{RUNS}/r/attempts/1/given.json").exists)
        host.fill_disk()
    wait_until(lambda: (lab.board / "began").exists() or not launch.running)
    assert client.show("r")["ended"] is False

    host.free_disk()
    client.wait_for_state("r", "running")
    lab.open_gate()
    launch.wait().check()


def test_a_damaged_or_missing_index_loses_nothing(client, host):
    client.configure("[targets.gpu-1]")
    client.run("run", "--on", "gpu-1", "--name", "one", "true").check()
    for record in (client.home / ".local/state/offsite/index").rglob("*.json"):
        record.write_text(record.read_text()[:20])
    assert client.show("one")["state"] == "succeeded"


@pytest.mark.parametrize(
    ("record", "keys"), [("attempts/1/spec.json", ["job", "agent"]), ("attempts/1/end.json", ["next"])]
)
def test_a_run_whose_record_lacks_keys_can_be_removed_and_does_not_stop_clean(client, host, record, keys):
    client.run("run", "--on", "gpu-1", "--name", "r", "true").check()
    folder = host.path(f"{RUNS}/r")
    stored = json.loads((folder / record).read_text())
    (folder / record).write_text(json.dumps({key: value for key, value in stored.items() if key not in keys}))
    (folder / "summary.json").write_text("")

    assert not client.json("clean")[0]["error"]
    client.run("rm", "r").check()
    assert not folder.exists()


def test_a_newer_format_is_refused_and_left_untouched(client, host):
    client.run("run", "--on", "gpu-1", "--name", "future", "true").check()
    folder = host.path(f"{RUNS}/future")
    index = client.home / ".local/state/offsite/index"
    for record in (folder / "run.json", folder / "summary.json", *index.rglob("*.runs.json")):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    before = contents(folder) | {path: path.read_bytes() for path in index.rglob("*.runs.json")}
    for words in (["resume"], ["stop"], ["rm"], ["logs"], ["pull"], ["wait"]):
        client.run(*words, "future").refused(125, "newer offsite", "format 2")
    client.run("run", "--on", "gpu-1", "--name", "future", "--fresh", "true").refused(125, "newer offsite")
    client.run("clean").check()
    assert client.json("ps")[0]["reason"] == "newer_format"
    assert contents(folder) | {path: path.read_bytes() for path in index.rglob("*.runs.json")} == before


@pytest.mark.parametrize("days", [-400, 400])
def test_a_wall_clock_that_jumps_changes_no_limit_and_no_state(lab, client, host, days):
    """The agent's clock is off by whatever the board says, from one moment to the next."""
    skewed = f"""
import sys, time
real = time.time
time.time = lambda: real() + float(open("{BOARD}/skew").read() or 0)
words = sys.argv[3:]
sys.executable = "/usr/local/bin/python3"
source = words[1] if words[0] == "-c" else open(words[0]).read()
sys.argv = words
exec(source, {{"__name__": "__main__", "__file__": words[0]}})
"""
    host.install("python3", f"#!/usr/bin/python3 -IS\n{skewed}")
    (lab.board / "skew").write_text("0")
    client.detach("--on", "gpu-1", "--name", "long", "--time", "1h", *held())
    client.wait_for_state("long", "running")
    (lab.board / "skew").write_text(str(days * 86400))
    client.run("run", "--on", "gpu-1", "--time", "1s", "sleep", "100").check(124)
    assert client.show("long")["state"] == "running"
    lab.open_gate("go")
    client.run("wait", "long").check()
    client.run("resume", "long").check()
    assert [run["state"] for run in client.json("ps") if run["name"] == "long"] == ["succeeded"]
