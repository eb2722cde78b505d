"""Ways in which a result could be lost, or wrongly reported as safe."""

import os
import shutil
import time

import pytest
from lab import bash, held
from tree.helpers import contents, write

from offsite.agent.results import listing
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.inputs.data import send_data
from offsite.shared.errors import OffsiteError
from offsite.shared.tree.data import as_sent, is_ready, link_data
from offsite.shared.tree.source import LEADS_OUT


def pullable(job):
    return listing.results_or_archive(job.spec, job.state)


def test_the_archive_remembers_what_a_partial_purge_took(run, tmp_path):
    job = run(archive=str(tmp_path / "archive")).start({"train.py": "code"})
    write(job.work, dict.fromkeys(["old.pt", "queued.pt", "rotated.pt", "last.pt"], "w"))
    os.utime(job.work / "old.pt", (time.time() - 40 * 86400,) * 2)
    listing.archive(job.spec, job.state)
    (job.work / "queued.pt").unlink()
    listing.archive(job.spec, job.state)  # an attempt that ended before its job began
    assert "queued.pt" in pullable(job).entries

    job.start()
    for name in ("old.pt", "rotated.pt"):
        (job.work / name).unlink()
    listing.archive(job.spec, job.state)
    assert sorted(pullable(job).entries) == job.start().results() == ["last.pt", "old.pt", "queued.pt"]


def test_runs_of_one_name_each_keep_their_own_archive(run, tmp_path):
    jobs = [run(name, archive=str(tmp_path / "archive")) for name in ("first", "other", "fresh", "trial")]
    jobs[1].spec["project"] = "another"
    jobs[3].spec |= {"name": "otter/00", "archive": str(tmp_path / "archive/otter/00")}
    for job in jobs:
        write(job.start({"train.py": "code"}).work, {"model.pt": job.spec["id"]})
        listing.archive(job.spec, job.state)
    assert [bool(job.notices) for job in jobs] == [False, True, False, True]
    for job in jobs:
        shutil.rmtree(job.work)
        assert (job.start().work / "model.pt").read_text() == job.spec["id"]
        listing.archive(job.spec, job.state)
    held_by = {file.parent.name: file.read_text() for file in tmp_path.glob("archive/**/model.pt")}
    assert held_by == {"otter": "fresh", "otter.first": "first", "otter.other": "other", "otter+00.trial": "trial"}


def test_a_link_counts_as_unsaved_if_it_leads_to_something_new(run, tmp_path, monkeypatch):
    write(tmp_path, {"far/set/input": "old"})
    time.sleep(0.02)  # file times are as coarse as the kernel's tick
    job = run(archive=str(tmp_path / "archive")).start({"train.py": "code"})
    time.sleep(0.02)
    write(tmp_path, {"far/runs/1/model.pt": "new", "far/.cache/weights": "new", "far/core.log": "new"})
    targets = {"set": "set", "runs": "runs", "cached": ".cache/weights", "debug-core.log": "core.log", "none": "none"}
    for name, target in targets.items():
        (job.work / name).symlink_to(tmp_path / "far" / target)
    assert pullable(job).problems == {"runs": f"{LEADS_OUT}{tmp_path}/far/runs"}
    with pytest.raises(OffsiteError, match="archive lacks"):
        listing.archive(job.spec, job.state)
    monkeypatch.setattr(listing, "MOST_LOOKS", 0)
    assert sorted(pullable(job).problems) == ["runs", "set"]


def test_an_output_folder_that_is_a_link_is_followed(run, tmp_path):
    job = run(archive=str(tmp_path / "archive")).start({"train.py": "code"})
    (job.work / "outputs").symlink_to(tmp_path / "far")
    write(tmp_path, {"far/model.pt": "w", "far/.offsite-lock": "", "far/.offsite-lock-12ab": ""})
    assert job.results() == ["outputs/model.pt"] and not pullable(job).problems
    listing.archive(job.spec, job.state)
    shutil.rmtree(tmp_path / "far")
    assert contents(job.start().work / "outputs") == {"model.pt": b"w"}


def test_data_survives_what_jobs_write_beside_it_and_is_not_used_in_part(run, tmp_path, channel):
    project = Project("p", tmp_path / "laptop", "")
    write(project.root, {"db/data.mdb": "one", "db/lock.mdb": "", "db/more/a": "a"})

    def send():
        return send_data(channel, Job(data=["db"]), project, str(tmp_path / "store"), Reporter())

    job = run().start({"train.py": ""})
    job.spec["data"] = send()
    link_data(job.spec, print)
    version = tmp_path / job.spec["data"]["db"]
    write(job.work, {"db/lock.mdb": "readers", "db/index.cache": ""})
    write(project.root, {"db/lock.mdb": "read here"})
    assert is_ready(str(version)) and "index.cache" not in as_sent(str(version)).entries
    assert send() == job.spec["data"] and (version / "lock.mdb").read_text() == "readers"

    (version / "more/a").unlink()
    with pytest.raises(OffsiteError, match="Part of the data db") as caught:
        link_data(job.spec, print)
    assert "more/a" in caught.value.evidence
    assert send() == job.spec["data"] and (version / "lock.mdb").read_text() == "readers"
    link_data(job.spec, print)

    write(project.root, {"db/data.mdb": "two!"})
    assert not (tmp_path / send()["db"] / "lock.mdb").samefile(version / "lock.mdb")


def test_a_pull_says_what_it_cannot_bring_and_keeps_runs_apart(client, host):
    on = ("run", "--on", host.name, "--name", "r")
    launched = client.run(*on, *bash("echo w > ~/far.pt; ln -s ~/far.pt best.pt; touch -d '1 min ago' old")).check()
    assert "best.pt: it leads outside the folder, to /home/alice/far.pt" in launched.stderr
    pulled = client.json("pull", "r")
    assert (pulled["complete"], pulled["problems"], list(pulled["links"])) == (False, {}, ["best.pt"])

    shutil.rmtree(client.home / ".local/state/offsite/pulls")
    client.write("train.py", "")
    client.run(*on, "--fresh", "touch", "new").check()
    assert sorted(contents(client.project / "offsite-results")) == [".gitignore", "r.1/old", "r/new"]

    host.sh("find /home/alice/.offsite/projects/*/work -type f -delete").check()
    client.run("pull", "r").refused(125, "no longer on", "archive")
    assert "had gone" in client.run("resume", "r").check().stderr


def test_a_result_that_cannot_be_read_fails_the_run_and_the_apis_pull(client, host):
    job = bash("echo w | tee readable > locked; chmod 0 locked")
    assert "did not come home" in client.run("run", "--on", host.name, "--name", "r", *job).check(125).stderr
    assert client.result("r", "readable") == "w\n"
    assert "Not all of the results" in client.python("import offsite; offsite.get('r').pull()").check(1).stderr


def test_a_move_respects_a_fixed_output_folder_that_another_run_uses(lab, client):
    _, other = lab.add_host("a"), lab.add_host("b")
    fixed = ("--gpus", "0", "-o", "output=~/out", "-o", "pull=false")
    client.run("run", "--on", "b", "--name", "r", *fixed, *bash("echo r >> ~/out/model")).check()
    client.run("resume", "r", "--on", "a").check()
    client.detach("--on", "b", "--name", "holder", *fixed, *held())
    other.write("/home/alice/out/model", "holder")

    client.run("resume", "r", "--on", "b").refused(75, "in use", "holder")
    assert other.path("~/out/model").read_text() == "holder"
    client.run("stop", "holder").check()
    client.run("resume", "r", "--on", "b").check()
    assert other.path("~/out/model").read_text() == "r\n" * 3
    assert [file.read_text() for file in other.path("~/out").glob("offsite-set-aside/*/model")] == ["holder"]
