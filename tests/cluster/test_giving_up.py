"""Attempts that are found gone, or are wrongly thought to be."""

import contextlib
import os
import time

import pytest
from lab import wait_until

from offsite.agent.lifecycle.ending import turn_to_save
from offsite.agent.schedulers.batch import job_evidence
from offsite.agent.schedulers.batch.listing import ENDED, ListedJob
from offsite.shared import files, processes
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder


@pytest.fixture
def attempt(tmp_path):
    (tmp_path / "attempts/1").mkdir(parents=True)
    return Attempt(RunFolder(str(tmp_path)), 1, {"first_attempt": 1})


def age(path):
    os.utime(path, (time.time() - 600,) * 2)


def test_a_job_on_a_failed_node_is_gone_only_when_its_pulse_is(attempt):
    job = ListedJob("1", ENDED, cause="node_lost", ended=time.time() - 600)
    files.touch(attempt.file("pulse"))
    assert not job_evidence.has_settled(attempt, job)
    age(attempt.file("pulse"))
    assert job_evidence.has_settled(attempt, job)


def test_one_process_saves_at_a_time_and_a_dead_or_silent_one_is_replaced(attempt):
    files.create_json(attempt.file("saving-1"), processes.identify() | {"born": "earlier"})
    files.create_json(attempt.file("saving-2"), processes.identify() | {"machine": "other", "boot": "other"})
    with turn_to_save(attempt) as beside_a_live_one:
        assert not beside_a_live_one
    age(attempt.file("saving-2"))
    with turn_to_save(attempt) as first, turn_to_save(attempt) as second:
        assert (first, second) == (True, False)
    with turn_to_save(attempt) as afterwards:
        assert afterwards


def test_a_stop_is_seen_through_a_cache_that_only_a_listing_clears(attempt, monkeypatch):
    listed, exists, listdir = [], os.path.exists, os.listdir
    attempt.request_stop()
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    monkeypatch.setattr(os.path, "exists", lambda path: os.path.dirname(path) in listed and exists(path))
    assert attempt.stop_requested()["state"] == "stopped"


def test_a_job_is_killed_once_its_end_is_on_record_and_no_end_is_written_during_a_copy(client, host):
    def start(name):
        command = "trap '' TERM; echo 1 >outputs/result; echo started; sleep 600"
        client.detach("--on", "gpu-1", "--name", name, "-o", "archive=~/archive", "bash", "-c", command)
        client.wait_for_log(name, "started")
        return next(host.path("~/.offsite").glob(f"projects/*/runs/{name}/attempts/1"))

    def job_processes():
        return [each.pid for each in host.processes() if "entry.py" in each.command or each.name == "sleep"]

    end = make_end("node_lost") | {"next": False, "at": 0}
    (start("given-up") / "end.json").write_bytes(files.json_bytes(end))
    wait_until(lambda: not job_processes(), host.processes)

    folder = start("copied")
    (folder / "saving-1").write_bytes(files.json_bytes({"machine": "other"}))
    for number in (19, 9):
        host.signal(job_processes(), number)
    wait_until(lambda: not job_processes(), host.processes)
    assert not client.show("copied")["ended"]
    age(folder / "saving-1")
    assert client.show("copied")["state"] == "lost"
    assert host.path("~/archive/copied/outputs/result").read_text() == "1\n"


def test_a_run_that_is_gone_is_not_called_running_while_another_process_removes_its_code(client, host):
    client.write("train.sh", "echo started; sleep 600")
    client.detach("--on", "gpu-1", "--name", "fit", "bash", "train.sh")
    client.wait_for_log("fit", "started")
    host.power_off()
    host.power_on()
    # As a pipe, the other's claim lasts until it has been seen once.
    claim = next(host.path("~/.offsite").glob("projects/*/runs/fit/attempts/1")) / "saving-1"
    os.mkfifo(claim)

    def opened_by_the_reader():
        with contextlib.suppress(OSError):
            return os.open(claim, os.O_WRONLY | os.O_NONBLOCK)

    showing = client.spawn("show", "fit", "--json")
    with open(wait_until(opened_by_the_reader, "a look at the claim"), "wb") as pipe:
        pipe.write(files.json_bytes({"machine": "other"}))
        claim.unlink()

    shown = showing.wait().check().json()
    assert (shown["state"], shown["reason"]) == ("lost", "rebooted")
