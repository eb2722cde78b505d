"""An ended run keeps no copy of the code that it did not change, and loses nothing by that."""

import os
import shutil

import pytest
from lab import bash, held, wait_until
from tree.helpers import contents, write

from offsite.agent.results import listing
from offsite.agent.results.code_removal import remove_code
from offsite.shared import files
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.tree.layout import LayoutRecord

CODE = {"train.py": "code", "lib/a.py": "a", "lib/deep/b.py": "b", "table.csv": "1", "conf/run.yaml": "lr"}


def end(job, number=1, saw_it=True):
    attempt = Attempt(RunFolder(job.state), number, dict(job.spec, gang={}))
    os.makedirs(attempt.path, exist_ok=True)
    attempt.claim_start({"keeper": {}})
    if saw_it:
        files.replace_json(attempt.file("outcome.json"), {})
    return remove_code(attempt)


def left(job):
    return sorted(path.relative_to(job.work).as_posix() for path in job.work.rglob("*"))


def test_what_the_job_changed_stays_so(run):
    job = run().start({**CODE, "emptied": "x", "tool": "x"})
    write(job.work, {"table.csv": "2", "emptied": "", "lib/made": "", "lib/deep/__pycache__/b.pyc": ""})
    (job.work / "tool").chmod(0o755)
    made, time = job.results(), (job.work / "train.py").stat().st_mtime_ns
    before = {path: data for path, data in contents(job.work).items() if "pyc" not in path}
    for number in (1, 2):
        assert end(job, number) == 4
        assert left(job) == ["emptied", "lib", "lib/made", "table.csv", "tool"] and job.results() == made
        assert contents(job.start().work) == before
        assert (job.work / "train.py").stat().st_mtime_ns == time and os.access(job.work / "tool", os.X_OK)


def test_unchanged_code_in_a_folder_keeps_its_time_beside_new_code(run):
    job = run().start({"src/a.c": "same", "train.py": "old"})
    time = (job.work / "src/a.c").stat().st_mtime_ns
    write(job.work, {"a.o": "built"})
    end(job, 1)
    assert (job.start({"src/a.c": "same", "train.py": "new"}).work / "src/a.c").stat().st_mtime_ns == time


def test_the_folder_that_patterns_count_from_stays(run):
    job = run(cwd="lib/deep").start(CODE)
    end(job)
    assert left(job) == ["lib", "lib/deep"]


def test_a_power_cut_or_a_purge_is_not_the_jobs_doing(run):
    job = run().start(CODE)
    before = contents(job.work)
    write(job.work, {"train.py": ""})
    (job.work / "table.csv").unlink()
    end(job, saw_it=False)
    assert contents(job.start().work) == before

    shutil.rmtree(job.work)
    write(job.work, {"model.pt": ""})
    end(job, 2)
    assert contents(job.start().work) == {**before, "model.pt": b""}


def test_links_are_not_broken_or_followed(run, tmp_path):
    job = run().start(CODE)
    (job.work / "lib").rename(tmp_path / "mine")
    (job.work / "lib").symlink_to(tmp_path / "mine")
    write(tmp_path, {"mine/__pycache__/a.pyc": ""})
    mine = contents(tmp_path / "mine")
    (job.work / "outputs").mkdir()
    (job.work / "outputs/train.py").symlink_to(job.work / "train.py")
    (job.work / "outputs/conf").symlink_to("../conf")
    assert end(job) == 1
    assert (job.work / "outputs/train.py").read_text() == "code" and (job.work / "outputs/conf/run.yaml").exists()
    assert contents(tmp_path / "mine") == mine


def test_nothing_goes_without_its_stored_copy_or_from_a_folder_used_in_place(run):
    job = run().start(CODE)
    job.spec["in_place"] = True
    assert end(job) == 0
    job.spec["in_place"] = False
    shutil.rmtree(job.spec["store"] + "/packs")
    assert end(job) == 0 and len(contents(job.work)) == len(CODE)


@pytest.mark.parametrize("new_code", [None, {"train.py": "new", "lib/a.py": "a"}])
def test_a_killed_removal_loses_nothing(run, monkeypatch, new_code):
    job = run().start(CODE)
    unlink, count = os.unlink, iter(range(99))

    def dying(path):
        if str(job.work) in path and next(count) == 2:
            raise KeyboardInterrupt
        unlink(path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "unlink", dying)
        end(job)
    assert job.results() == []
    end(job)
    assert contents(job.start(new_code).work) == {path: text.encode() for path, text in (new_code or CODE).items()}
    assert not job.notices


def test_a_pull_that_races_with_the_removal_lists_only_results(run, monkeypatch):
    job = run().start(CODE)
    write(job.work, {"model.pt": "w"})
    is_code = LayoutRecord.is_code

    def after_the_removal(*args):
        monkeypatch.undo()
        end(job)
        return is_code(*args)

    monkeypatch.setattr(LayoutRecord, "is_code", after_the_removal)
    assert job.results() == ["model.pt"] == left(job)


def test_an_empty_folder_is_a_loss_only_if_it_had_results(run):
    job = run().start(CODE)
    end(job)
    assert not listing.results_or_archive(job.spec, job.state).problems
    write(job.start().work, {"model.pt": "w"})
    end(job, 2)
    (job.work / "model.pt").unlink()
    assert list(listing.results_or_archive(job.spec, job.state).problems) == ["the work folder"]


def code_on(machine):
    return sorted(file.name for file in machine.path("~/.offsite").glob("projects/*/work/**/*.py"))


def test_trials_on_slurm_leave_a_few_files_each(client, slurm):
    for number in range(100):
        client.write(f"code/{number % 10}/{number}.py", str(number))
    client.sh("git init -q && git add -A && git commit -qm first").check()
    client.run("run", "--on", "hpc", "--name", "s", "--grid", "n=1,2", *bash("cp code/1/1.py outputs/{{n}}")).check()
    work = list(slurm.login.path("~/.offsite").glob("projects/*/work/*"))
    assert [len(list(folder.rglob("*"))) for folder in work] == [3, 3]  # with offsite-trial.json
    assert client.result("s", "01/outputs/2") == "1"


def test_the_code_comes_back_after_a_move_and_when_it_is_sent_again(client, pool):
    for name in ("kept.py", "deleted.py", "changed.py"):
        client.write(name, name + "\n")
    command = bash("cat *.py", "if [ $OFFSITE_ATTEMPT = 1 ]; then rm deleted.py; echo more >> changed.py; fi")
    client.run("run", "--on", "gpu-1", "--name", "a", *command).check()
    assert code_on(pool[0]) == ["changed.py"]
    moved = client.run("resume", "a", "--on", "gpu-2").check()
    assert moved.stdout.split() == ["changed.py", "more", "deleted.py", "kept.py"]
    assert code_on(pool[1]) == ["changed.py"]
    assert client.run("resume", "a", "--sync").check().stdout.split() == ["changed.py", "more", "deleted.py", "kept.py"]


def test_every_node_and_a_lost_run_give_up_their_code(client, pool):
    client.write("train.py", "code\n")
    client.run("run", "--on", "gpu-*", "--nodes", "2", "--name", "both", "cat", "train.py").check()
    wait_until(lambda: not any(map(code_on, pool)), "each rank to end")
    assert client.run("resume", "both").check().stdout.count("code") == 2

    client.detach("--on", "gpu-3", "--name", "cut", *held())
    client.wait_for_log("cut", "ready")
    pool[2].reboot()
    client.drop_connections()
    client.wait_for_state("cut", "lost")
    assert not code_on(pool[2])


def test_clean_takes_the_code_that_an_ended_run_still_has(client, host):
    client.write("train.py", "code\n")
    client.run("run", "--on", host.name, "--name", "a", "touch", "made").check()
    host.sh("cd /home/alice/.offsite/projects/*/work/* && echo code > train.py").check()
    assert "1 files of unchanged code" in client.run("clean", "--on", host.name, "--dry-run").check().output
    assert code_on(host) == ["train.py"]
    client.run("clean", "--on", host.name).check()
    assert not code_on(host)
