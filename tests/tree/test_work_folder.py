"""Code, data, results and the archive, as the agent handles them on a host."""

import os
import shutil
import time

import pytest
from tree.helpers import contents, write

from offsite.agent.results import listing
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.inputs.data import send_data
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.tree.data import VersionReceiver, collect_data, link_data
from offsite.shared.tree.disk import Folder
from offsite.shared.tree.source import source_of


def test_results_are_what_the_job_made_or_changed_without_by_products(run):
    job = run().start({"train.py": "code", "table.csv": "a", "same.txt": "same", "rust/Cargo.toml": ""})
    made = ["outputs/.cache/kept", "outputs/a.pt", "runs/build/model", "table.csv", "target/notes.txt"]
    not_results = ["__pycache__/a.pyc", "build/a.o", "env/pyvenv.cfg", "env/bin/python", "rust/target/CACHEDIR.TAG"]
    write(job.work, {**dict.fromkeys(made + not_results, "b"), "same.txt": "same"})
    assert job.results() == made
    job.spec["job"]["results"] = ["{{output}}/*.pt", "rust/target/*.TAG"]
    assert job.results() == ["outputs/a.pt", "rust/target/CACHEDIR.TAG"]


def test_new_code_replaces_old_and_sets_results_aside(run):
    job = run().start({"train.py": "one", "old/a.py": "old", "table.csv": "a", "kind": "file"})
    write(job.work, {"table.csv": "a,b", "plot.py": "made", "lib": "a file", "ckpt": "7", "old/__pycache__/a.pyc": ""})
    before, bytecode_second = contents(job.work), int((job.work / "train.py").stat().st_mtime)
    assert contents(job.start().work) == before and not job.notices

    new = {"train.py": b"two", "table.csv": b"a", "plot.py": b"code", "lib/x.py": b"", "kind/now.py": b""}
    job.start(new)
    [aside] = (job.work / "offsite-set-aside").iterdir()
    assert contents(aside) == {"table.csv": b"a,b", "plot.py": b"made", "lib": b"a file"}
    assert len(job.notices) == 3 and len(job.results()) == 4
    assert int((job.work / "train.py").stat().st_mtime) != bytecode_second
    shutil.rmtree(aside)
    assert contents(job.work) == {**new, "ckpt": b"7"} and not (job.work / "old").exists()


@pytest.mark.parametrize("survived", range(3))
def test_a_killed_lay_out_is_finished_by_the_next(run, monkeypatch, survived):
    job = run().start({"a": "1", "b": "1", "c": "1"})
    put, count = Folder.put, iter(range(9))

    def dying(*args):
        if next(count) == survived:
            raise KeyboardInterrupt
        put(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "put", dying)
        job.start({"a": "2", "b": "2", "d": "2"})
    assert job.results() == []
    job.start({"a": "3", "e": "3"})
    assert {path: data for path, data in contents(job.work).items() if "/" not in path} == {"a": b"3", "e": b"3"}
    assert not job.notices and job.results() == []


def test_data_that_changes_while_it_is_sent_is_refused(tmp_path):
    write(tmp_path, {"data/train/a": "old"})
    source, receiver = source_of(str(tmp_path / "data")), VersionReceiver(str(tmp_path / "versions/1"))
    wants = receiver.plan(source.listing())
    write(tmp_path, {"data/train/a": "newer"})
    assert receiver.receive(source.read(wants)).problems == {"train/a": "it changed while the data was sent"}


def test_in_place_and_fixed_output(run, tmp_path):
    write(tmp_path / "mine", {"old.py": "", "data/a": ""})
    time.sleep(0.02)  # file times are as coarse as the kernel's tick
    job = run(in_place=str(tmp_path / "mine"), output=str(tmp_path / "shared/{{name}}"), data=["data"])
    time.sleep(0.02)
    write(tmp_path, {"mine/new.txt": "", "mine/data/b": "", "shared/otter/e3.pt": "w"})
    (tmp_path / "shared/otter/last.pt").symlink_to(tmp_path / "shared/otter/e3.pt")
    source = listing.list_results(job.spec, job.state)
    assert sorted(source.entries) == ["new.txt", "outputs/e3.pt", "outputs/last.pt"]
    assert source.locate("outputs/e3.pt") == str(tmp_path / "shared/otter/e3.pt")
    assert source.entries["outputs/last.pt"].content == "e3.pt"


def test_the_archive_outlives_a_purge_and_another_run_of_the_name(run, tmp_path):
    job = run(archive=str(tmp_path / "archive")).start({"train.py": "code", "table.csv": "a"})
    write(job.work, {"outputs/1.pt": "1", "table.csv": "a,b"})
    assert listing.archive(job.spec, job.state).files == 2
    (job.start().work / "outputs/1.pt").rename(job.work / "outputs/2.pt")
    assert listing.archive(job.spec, job.state).files == 1
    before = contents(job.work)
    assert contents(job.start().work) == before and not job.notices

    shutil.rmtree(job.work)
    assert sorted(listing.results_or_archive(job.spec, job.state).entries) == ["outputs/2.pt", "table.csv"]
    assert listing.archive(job.spec, job.state) is None
    assert contents(job.start().work) == before and "Restored 2" in job.notices[0]

    other = run("r2", archive=str(tmp_path / "archive")).start({"train.py": "code"})
    write(other.work, {"outputs/2.pt": "other"})
    listing.archive(other.spec, other.state)
    assert sorted(file.read_text() for file in tmp_path.glob("archive/otter*/outputs/2.pt")) == ["1", "other"]


class Counting(Reporter):
    total = 0

    def transfer(self, label, total_bytes):
        self.total += total_bytes
        return super().transfer(label, total_bytes)


def test_data_is_sent_once_and_does_not_change_under_a_run(run, tmp_path, channel):
    project, store = Project("p", tmp_path / "laptop", ""), str(tmp_path / "store")
    write(tmp_path, {"laptop/sets/a/1": "one", "laptop/sets/a/2": "two", "laptop/x.bin": "x", "nas/3": "three"})
    (project.root / "sets/a/more").symlink_to(tmp_path / "nas")

    def send(*data):
        reporter = Counting()
        return send_data(channel, Job(data=list(data)), project, store, reporter), reporter.total

    first = run().start({"train.py": ""})
    first.spec["data"], size = send("sets/a/", "*.bin", "sets/a/1")
    link_data(first.spec, first.notices.append)
    assert size == 12 and send("sets/a", "x.bin") == (first.spec["data"], 0)
    assert (first.work / "sets/a/more/3").read_text() == "three" and (first.work / "x.bin").read_text() == "x"
    assert not (first.work / "sets/a/1").stat().st_mode & 0o222 and first.results() == []

    write(project.root, {"sets/a/1": "edit"})
    (project.root / "sets/a/2").unlink()
    second, size = send("sets/a")
    assert size == 4 and contents(tmp_path / second["sets/a"]) == {"1": b"edit", "more/3": b"three"}
    assert contents(first.work / "sets/a") == {"1": b"one", "2": b"two", "more/3": b"three"}

    os.unlink(second["sets/a"] + "/1")
    assert send("sets/a") == (second, 4)
    for file in (first.spec["data"]["sets/a"] + ending for ending in ("", ".json")):
        os.utime(file, (5, 5))
    assert collect_data(store, first.spec["data"].values()) == 0
    assert collect_data(store, [], dry_run=True) == 6
    assert collect_data(store, []) == 6
    with pytest.raises(OffsiteError, match="no longer on this host"):
        link_data(first.spec, print)
    for bad in ("../nas", "/etc", "typo", "."):
        with pytest.raises(UsageError):
            send(bad)
