"""--needs: a run waits for others, on every kind of target, and without the laptop where it can."""

import re

import pytest
from lab import BOARD, SHORT_LIMIT, bash, gate, held, wait_until
from lab.containers import IMAGE, add_podman, stop_podman
from lab.sites import EXTRA_KINDS

from offsite.shared.records.needs import judge

CAN_WAIT = ["local", "ssh", "slurm", "pbs", "openpbs", "spool"]


def journal(lab):
    return (lab.board / "journal").read_text().split() if (lab.board / "journal").exists() else []


def noting(word, *before):
    return bash(*before, f"echo {word} >> {BOARD}/journal")


@pytest.fixture(params=CAN_WAIT)
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


def test_a_waiting_run_holds_no_gpu_and_starts_once_with_the_newest_result(lab, site):
    client = site.client
    save = "echo old > outputs/a.pt; touch -d 2020-01-01 outputs/a.pt; echo new > outputs/b.pt"
    site.detach("--name", "pre", "--gpus", "1", *noting("pre", "echo ready", gate(), save))
    tune = noting("fine", "cat start/init.pt > outputs/seen", "(echo spoilt > start/init.pt) 2>/dev/null")
    fine = site.detach("--name", "fine", "--gpus", "1", "--input", "start/init.pt=pre:*.pt", *tune)
    site.detach("--name", "last", "--gpus", "1", "--needs", "fine", *noting("last"))
    client.wait_for_log("pre", "ready")
    assert (fine["state"], fine["reason"], fine["gpu_ids"]) == ("queued", "waiting_for_runs", None)
    assert "Waiting for pre (running on " in client.run("show", "fine").check().stdout
    assert sum(not gpu["free"] for gpu in client.json("gpus", "--on", site.target)[0]["gpus"]) <= 1
    client.run("rm", "--force", "pre").refused(2, "fine is waiting for pre")
    client.run("clean").check()

    lab.open_gate()
    wait_until(lambda: "last" in journal(lab), lambda: client.run("ps").output)  # no client has had a part in this
    client.run("wait", "last").check()
    assert journal(lab) == ["pre", "fine", "last"]
    client.run("pull", "fine").check()
    client.run("pull", "pre").check()
    assert client.result("fine", "outputs/seen") == client.result("pre", "outputs/b.pt") == "new\n"
    assert not (client.project / "offsite-results/fine/start").exists()
    checksum = client.sh("sha256sum offsite-results/pre/outputs/b.pt").stdout.split()[0]
    source = {"run": "pre", "id": client.show("pre")["id"], "pattern": "*.pt", "match": "outputs/b.pt"}
    assert client.show("fine")["inputs"] == {"start/init.pt": {**source, "checksum": checksum, "size": 4}}


def test_a_failure_stops_the_chain_and_resume_queues_it_again(lab, site):
    client = site.client
    site.detach("--name", "pre", *bash(gate(), "echo $OFFSITE_ATTEMPT > outputs/w", f"test -e {BOARD}/mended"))
    site.detach("--name", "fine", "--input", "w=pre:w", *noting("fine$(cat w)"))
    site.detach("--name", "last", "--needs", "fine", *noting("last"))
    lab.open_gate()
    assert "It needs fine, and fine ended as stopped" in client.run("wait", "last").check(125).stderr
    ends = [(run["state"], run["reason"]) for run in client.json("ps")]
    assert ends == [("failed", "exited"), ("stopped", "needs_failed"), ("stopped", "needs_failed")]
    client.run("resume", "fine").check(125)

    (lab.board / "go").unlink()
    (lab.board / "mended").touch()
    for name in ("pre", "fine", "last"):
        assert not client.json("resume", name, "-d")["ended"]
    lab.open_gate()
    client.run("wait", "last").check()
    assert journal(lab) == ["fine2", "last"]


@pytest.mark.parametrize("site", ["ssh", "slurm", *EXTRA_KINDS], indirect=True)
def test_it_waits_for_every_attempt_and_every_trial(lab, site):
    twice = noting("pre$OFFSITE_ATTEMPT", "touch outputs/last.pt")
    twice[-1] += '\n[ "$OFFSITE_ATTEMPT" = 2 ] || sleep 1000'
    site.detach("--name", "pre", *SHORT_LIMIT, "--attempts", "3", "--checkpoint", "outputs/last.pt", *twice)
    trial = noting("trial", "[ {{n}} = 1 ] || " + gate(), "echo {{n}} > outputs/n")
    site.detach("--name", "sw", "--gpus", "1", "--grid", "n=1,2", *trial)
    after = noting("after{{k}}", "cat all/*/outputs/n")
    site.detach("--name", "after", "--gpus", "1", "--needs", "pre", "--input", "all=sw:.", "--grid", "k=1,2", *after)
    site.client.run("wait", "pre").check()
    assert "Waiting for sw (1 of 2 trials to go)" in site.client.show("after/01")["message"]
    lab.open_gate()
    site.client.run("wait", "after").check()
    assert sorted(journal(lab)[:4]) == ["pre1", "pre2", "trial", "trial"]
    assert sorted(journal(lab)[4:]) == ["after1", "after2"]
    assert site.client.run("logs", "after/01").stdout == "1\n2\n"


@pytest.mark.parametrize("site", ["ssh", "slurm"], indirect=True)
def test_a_pattern_that_matches_nothing_fails_before_the_command(lab, site):
    site.detach("--name", "pre", *bash(gate(), "touch outputs/model.bin"))
    site.detach("--name", "fine", "--input", "init.pt=pre:*.pt", *noting("fine"))
    lab.open_gate()
    said = site.client.run("wait", "fine").check(125).stderr
    assert "No result of pre matches *.pt" in said and "outputs/model.bin" in said
    assert site.client.show("fine")["reason"] == "no_match"
    site.run("--input", "init.pt=pre:*.pt", *noting("late")).refused(125, "No result of pre matches")
    assert journal(lab) == [] and len(site.client.json("ps")) == 2


def test_a_pool_waits_on_the_host_that_has_the_run(lab, client, pool):
    client.configure('[targets.lab]\nhosts = ["gpu-*"]')
    client.detach("--on", "gpu-3", "--name", "pre", "--gpus", "2", *held())
    launched = client.run("run", "-d", "--json", "--on", "lab", "--needs", "pre", *noting("fine")).check()
    assert launched.json()["host"] == "gpu-3" and "needs this machine" not in launched.stderr
    client.drop_connections()
    client.machine.partition()
    lab.open_gate()
    wait_until(lambda: journal(lab) == ["fine"], "the second run")
    client.machine.heal()


def test_hosts_that_share_a_disk_need_no_client(lab, client):
    for name in ("east", "west"):
        lab.add_host(name, gpus=1, shared_home="nas")
    client.detach("--on", "east", "--name", "pre", *bash(gate(), "echo rows > outputs/set"))
    launched = client.run("run", "-d", "--on", "west", "--input", "set=pre:set", *noting("$(cat set)")).check()
    assert "needs this machine" not in launched.stderr
    lab.open_gate()
    wait_until(lambda: journal(lab) == ["rows"], lambda: client.run("ps").output)
    late = client.run("run", "--on", "west", "--input", "all=pre:.", "cat", "all/outputs/set").check()
    assert late.stdout == "rows\n" and "Copying" not in late.stderr


def test_every_node_gets_the_input(lab, slurm_site, pool):
    slurm_site.detach("--name", "pre", *bash(gate(), "echo rows > outputs/set"))
    words = ["--nodes", "2", "--input", "set=pre:set", *noting("$(cat set)$OFFSITE_NODE_RANK")]
    slurm_site.detach("--name", "fine", *words)
    lab.open_gate()
    slurm_site.client.run("wait", "fine").check()
    slurm_site.client.run("run", "--on", "gpu-*", *words).check()
    assert sorted(journal(lab)) == ["rows0", "rows0", "rows1", "rows1"]


def test_a_needed_run_that_dies_without_a_record_ends_the_wait(lab, slurm_site, slurm):
    slurm_site.detach("--name", "pre", *held())
    slurm_site.detach("--name", "fine", "--needs", "pre", *noting("fine"))
    slurm_site.client.wait_for_log("pre", "ready")
    slurm.lose(next(node for node in slurm.nodes if node.name in slurm_site.client.show("pre")["hosts"]))
    wait_until(lambda: not slurm.jobs(), slurm.jobs)
    fine = slurm_site.client.show("fine")
    assert (fine["reason"], journal(lab)) == ("needs_failed", []) and "pre ended as lost" in fine["message"]


@pytest.mark.parametrize("site", ["slurm", "pbs", "openpbs"], indirect=True)
def test_a_job_is_held_for_a_run_that_its_scheduler_does_not_know(lab, site):
    """The same root, as for a short step on the login node."""
    login = "pbs" if site.kind == "openpbs" else "hpc"
    site.client.configure(f'[targets.login]\nkind = "ssh"\nhost = "{login}"')
    site.client.detach("--on", "login", "--name", "pre", *bash(gate(), "echo rows > outputs/set"))
    launched = site.run("-d", "--name", "fine", "--input", "set=pre:set", *noting("$(cat set)")).check()
    assert "needs this machine" not in launched.stderr
    lab.open_gate()
    wait_until(lambda: journal(lab) == ["rows"], lambda: site.client.run("ps").output)
    site.client.run("wait", "fine").check()


@pytest.mark.parametrize("site", ["ssh", "slurm", "openpbs"], indirect=True)
def test_between_targets_a_client_carries_the_chain_over(lab, site):
    client, far = site.client, lab.add_host("far", gpus=1)
    save = "mkdir -p outputs/step-5/sub; head -c 3000000 /dev/urandom > outputs/step-5/sub/w"
    client.detach("--on", "far", "--name", "pre", *bash(gate(), save, "md5sum < outputs/step-5/sub/w"))
    launched = site.run("-d", "--name", "fine", "--input", "model=pre:step-*", *bash("md5sum < model/sub/w")).check()
    assert "`offsite wait fine` carries it over" in launched.stderr
    site.detach("--name", "last", "--needs", "fine", "true")
    lab.open_gate()
    client.run("wait", "pre").check()
    assert "`offsite wait fine` carries it over" in client.show("fine")["message"]
    other = lab.client()
    other.write("~/.config/offsite/config.toml", client.sh("cat ~/.config/offsite/config.toml").stdout)
    other.run("ps", "--on", site.target).check()
    other.run("rm", "--on", "far", "pre").refused(2, "fine is waiting for pre")

    assert "Copying outputs/step-5 of pre" in client.run("wait", "last").check().stderr
    expected = client.run("logs", "pre").stdout
    assert client.run("logs", "fine").stdout == expected
    again = site.run("--input", "other=pre:step-*", *bash("md5sum < other/sub/w")).check()
    assert again.stdout == expected and "Copying" not in again.stderr

    client.run("rm", "pre").check()
    far.power_off()
    client.run("clean", "--on", site.target).check()
    assert client.run("resume", "fine").check().stdout == expected


def test_a_failure_on_another_target_reaches_the_waiting_run(lab, client, pool):
    client.detach("--on", "gpu-1", "--name", "pre", *bash(gate(), "exit 3"))
    follower = client.spawn("run", "--on", "gpu-2", "--name", "fine", "--needs", "pre", *noting("fine"))
    follower.wait_for("needs this machine")
    lab.open_gate()
    assert "pre ended as failed" in follower.wait().check(125).stderr
    late = client.run("run", "-d", "--json", "--on", "gpu-2", "--needs", "pre", *noting("late")).check(125).json()
    assert (late["state"], late["reason"], journal(lab)) == ("stopped", "needs_failed", [])


def test_slurm_waits_by_itself_and_drops_a_job_that_can_never_run(lab, slurm_site, slurm):
    slurm_site.detach("--name", "pre", "--attempts", "2", "--time", "5m", *bash(gate(), "exit 1"))
    pre = slurm_site.client.show("pre")
    script = slurm_site.run("--dry-run", "--needs", "pre", "true").check().stdout
    assert f"--dependency=afterany:{pre['job_id']}:{int(pre['job_id']) + 1}\n" in script
    slurm_site.detach("--name", "fine", "--needs", "pre", "--gpus", "4", "--nodes", "2", "true")
    blocker = slurm.sh("sbatch --parsable --gres=gpu:1 --wrap 'sleep 1000'").check().stdout.strip()
    wait_until(lambda: slurm.jobs()[blocker] == "RUNNING" and not slurm.login.strays(), slurm.login.strays)
    lab.open_gate()
    wait_until(lambda: list(slurm.jobs()) == [blocker], slurm.jobs)
    slurm.sh(f"scancel {blocker}").check()
    assert slurm_site.client.show("fine")["reason"] == "needs_failed"


def test_the_users_own_dependency_is_kept(lab, slurm_site, slurm):
    own = slurm.sh("sbatch --parsable --hold --wrap true").check().stdout.strip()
    slurm_site.detach("--name", "pre", *held())
    script = slurm_site.run("--dry-run", "--needs", "pre", "-o", f"scheduler_args=--dependency=afterok:{own}", "true")
    assert f"--dependency=afterok:{own}" in script.check().stdout and "--hold" in script.stdout
    slurm.sh(f"scancel {own}").check()
    slurm_site.client.run("stop", "pre").check()


def test_mistakes_are_refused_at_launch(lab, client, host):
    def launch(*words):
        return client.run("run", "-d", "--on", host.name, *words, *noting("ran"))

    client.detach("--on", host.name, "--name", "pre", "--gpus", "0", *held())
    client.detach("--on", host.name, "--name", "sw", "--gpus", "0", "--grid", "n=1,2", "echo", "{{n}}")
    client.detach("--on", host.name, "--name", "b", "--needs", "pre", "true")
    client.detach("--on", host.name, "--name", "c", "--needs", "b", "true")
    launch("--needs", "prw").refused(2, "no run called prw", "Did you mean pre")
    launch("--needs", "").refused(2, "empty name")
    launch("--name", "new", "--needs", "new").refused(2, "circle")
    launch("--name", "pre", "--replace", "--needs", "c").refused(2, "circle", "pre needs c needs b needs pre")
    launch("--needs", "pre", "--no-queue").refused(75, "pre has not succeeded")
    launch("--input", "x=sw:*.pt").refused(2, "is a sweep", "sw/00")
    launch("--input", "x=pre:{{n}}.pt", "--grid", "n=1,2", "--env", "N={{n}}").refused(2, "cannot use {{n}}")
    launch("--input", "x=pre").refused(2, "PATH=RUN:GLOB")
    launch("--input", "pre:x").refused(2, "--input")
    launch("--input", "../x=pre:x").refused(2, "not inside the work folder")
    launch("--input", "outputs=pre:x").refused(2, "output folder")
    launch("--input", "a=pre:x", "--input", "a/b=pre:y").refused(2, "overlaps")
    launch("--input", "a=pre:x", "--input", "a=pre:y").refused(2, "twice")
    launch("--input", "a=pre:x", "--in-place", "~").refused(2, "--in-place")
    lab.add_host("gpu-2", gpus=1)
    client.run("run", "--on", "gpu-*", "--nodes", "2", "--needs", "pre", "true").refused(2, "cannot wait for pre")
    assert client.show("pre")["state"] == "running" and journal(lab) == []

    client.run("stop", "pre").check()
    assert [client.show(name)["reason"] for name in "bc"] == ["needs_failed"] * 2
    client.run("rm", "pre").check()


def test_an_input_outlasts_its_source_and_moves_with_its_run(lab, client, pool):
    client.write("init.pt", "a stale copy")
    client.run("run", "--on", "gpu-1", "--name", "pre", *bash("echo one > outputs/w.pt; exit 1")).check(1)
    words = ["--name", "fine", "--checkpoint", "*.pt", "--resume-args", "again", "--input", "init.pt=pre:w.pt"]
    first = client.run("run", "--on", "gpu-1", *words, "cat", "init.pt").check()
    assert first.stdout == "one\n" and "pre (failed), which did not succeed" in first.stderr
    client.run("run", "--name", "pre", *bash("echo two > outputs/w.pt")).check()
    assert client.run("resume", "fine", "--sync", "--on", "gpu-2").check().stdout == "one\n"
    assert client.run("rerun", "fine", "--on", "gpu-3").check().stdout == "one\n"

    pool[1].sh("rm -r /home/alice/.offsite/projects/project/data").check()
    purged = client.run("resume", "fine").check()
    assert purged.stdout == "two\n" and "its checksum differs" in purged.stderr


def test_what_a_moved_run_has_left_behind_is_not_taken_for_its_results(client, pool):
    client.run("run", "--on", "gpu-1", "--name", "pre", *bash("echo $OFFSITE_ATTEMPT > outputs/w")).check()
    client.run("resume", "pre", "--on", "gpu-2").check()
    assert client.run("run", "--on", "gpu-1", "--input", "w=pre:w", "cat", "w").check().stdout == "2\n"


def test_what_a_job_writes_in_an_inputs_folder_is_its_own(client, host):
    def run(name, *words):
        return client.run("run", "--on", host.name, "--name", name, *words)

    run("pre", *bash("mkdir -p outputs/m/sub tok; echo base > outputs/m/sub/w; ln -s ../../tok outputs/m/tok")).check()
    tune = bash("cat m/sub/w; echo tuned > m/adapter; echo tuned > m/tmp; mv -f m/tmp m/sub/w")
    first = run("a", "--input", "m=pre:m", *tune).check()
    assert first.stdout == "base\n" and "outputs/m/tok: it leads to ../../tok" in first.stderr
    assert client.result("a", "m/adapter") == client.result("a", "m/sub/w") == "tuned\n"
    assert run("b", "--input", "m=pre:m", "grep", "-Rh", ".", "m").check().stdout == "base\n"
    assert client.run("resume", "a").check().stdout == "tuned\n"

    run("pre", "--fresh", *bash("mkdir outputs/m; echo other > outputs/m/v")).check()
    assert run("b", "--input", "m=pre:m", "ls", "m").check().stdout == "v\n"
    assert "m was in the way" in client.run("resume", "a", "--input", "m=pre:m").check(1).stderr


def test_a_copy_that_a_job_has_changed_is_refused_and_taken_again(client, host):
    client.run("run", "--on", host.name, "--name", "pre", *bash("echo base > outputs/w")).check()
    spoil = bash("cat w; [ {{n}} = 2 ] || { chmod u+w w; echo spoilt > w; }")
    words = ["--name", "sw", "--grid", "n=1,2", "--parallel", "1", "--input", "w=pre:w"]
    client.run("run", "--on", host.name, *words, *spoil).check(125)
    assert client.show("sw/01")["reason"] == "input_missing"
    assert client.run("resume", "sw/01").check().stdout == "base\n"


@pytest.mark.parametrize("verb", ["resume", "rerun"])
def test_needs_and_inputs_that_are_typed_again_are_looked_up_again(lab, client, host, verb):
    client.run("run", "--on", host.name, "--name", "pre", *bash("echo old > outputs/w")).check()
    client.run("run", "--on", host.name, "--name", "fine", "--needs", "pre", "--input", "w=pre:w", "cat", "w").check()
    client.detach("--on", host.name, "--name", "pre", "--fresh", *bash(gate(), "echo new > outputs/w"))
    assert client.run(verb, "fine").check().stdout == "old\n"
    follower = client.spawn(verb, "fine", "--needs", "pre", "--input", "w=pre:w").wait_for("waits for")
    lab.open_gate()
    assert follower.wait().check().stdout == "new\n"


def test_a_queued_job_gets_its_input_before_the_source_runs_again(lab, slurm_site):
    client, again = slurm_site.client, ["--name", "pre", *bash("echo second > outputs/w")]
    slurm_site.detach("--name", "pre", *bash(gate(), "echo first > outputs/w"))
    slurm_site.detach("--name", "block", "--gpus", "4", *held("free"))
    slurm_site.detach("--name", "fine", "--gpus", "4", "--nodes", "2", "--input", "w=pre:w", "cat", "w")
    slurm_site.detach("--name", "both", "--needs", "block", "--input", "w=pre:w", "true")
    lab.open_gate()
    client.run("wait", "pre").check()
    slurm_site.run(*again).refused(2, "both has yet to take its input w from pre")
    client.run("stop", "both").check()
    slurm_site.run(*again).check()
    lab.open_gate("free")
    client.run("wait", "fine").check()
    assert client.run("logs", "fine").stdout.count("first") == 2


@pytest.mark.parametrize("site", ["slurm", "openpbs"], indirect=True)
def test_a_trial_that_is_resumed_meanwhile_is_waited_for_too(lab, site):
    trial = noting("trial{{n}}", "[ {{n}}$OFFSITE_ATTEMPT != 01 ] || exit 1", gate("go{{n}}"))
    site.detach("--name", "sw", "--gpus", "1", "--grid", "n=0,1", *trial)
    site.detach("--name", "after", "--needs", "sw", *noting("after"))
    site.client.wait_for_state("sw/00", "failed")
    site.client.json("resume", "sw/00", "-d")
    lab.open_gate("go1")
    site.client.run("wait", "sw/01").check()
    queue = site.client.sh("ssh pbs 'bash -lc \"qstat -f 1\"'" if site.kind == "openpbs" else "ssh hpc squeue").stdout
    assert re.search("Hold_Types = s?u|JobHeldUser", queue)
    lab.open_gate("go0")
    wait_until(lambda: "after" in journal(lab), lambda: site.client.run("ps").output)
    assert journal(lab) == ["trial1", "trial0", "after"]
    site.client.run("wait", "after").check()


def test_a_needed_run_is_kept_after_it_has_moved(lab, client, pool):
    twice = bash(gate(), "echo $OFFSITE_ATTEMPT > outputs/w; [ $OFFSITE_ATTEMPT = 2 ]")
    client.detach("--on", "gpu-1", "--name", "pre", *twice)
    client.detach("--on", "gpu-2", "--name", "fine", "--input", "w=pre:w", "cat", "w")
    lab.open_gate()
    client.run("wait", "pre").check(1)
    client.run("resume", "pre", "--on", "gpu-3").check()
    client.run("rm", "pre").refused(2, "fine is waiting for pre")
    assert "`offsite wait fine` carries it over" in client.run("logs", "fine").check().stderr
    client.run("wait", "fine").check()
    assert client.run("logs", "fine").stdout == "2\n"


def test_an_input_reaches_a_container(lab, client):
    host = lab.add_host("boxed", hide=["docker"])
    add_podman(host)
    client.detach("--on", "boxed", "--name", "pre", *bash(gate(), "mkdir outputs/m; echo base > outputs/m/w"))
    client.detach("--on", "boxed", "--name", "fine", "--image", IMAGE, "--input", "m=pre:m", "cat", "m/w")
    lab.open_gate()
    waited = client.run("wait", "fine")
    stop_podman(host)
    assert waited.check() and client.run("logs", "fine").stdout == "base\n"


def test_clean_collects_an_input_only_when_no_run_has_it(lab, client, host):
    client.detach("--on", host.name, "--name", "pre", *bash(gate(), "echo weights > outputs/w"))
    client.detach("--on", host.name, "--name", "fine", "--input", "w=pre:w", "true")
    lab.open_gate()
    client.run("wait", "fine").check()
    store = "/home/alice/.offsite/projects/project/data/offsite-data"
    host.sh(f"touch -d 2020-01-01 {store}/*/*").check()
    client.run("clean").check()
    assert host.sh(f"cat {store}/*/*/w").stdout == "weights\n"
    client.run("rm", "fine").check()
    client.run("clean").check()
    assert host.sh(f"find {store} -type f").stdout == ""


def test_python_waits_and_carries_over(lab, client, pool):
    program = f"""
        import offsite, warnings
        warnings.simplefilter("ignore")
        pre = offsite.run("{gate()}; echo 7 > outputs/n", on="gpu-1", name="pre")
        fine = offsite.run("cat n", on="gpu-2", needs=pre, inputs={{"n": "pre:outputs/n"}})
        assert fine.state == "queued"
        open("{BOARD}/go", "w").close()
        print(fine.wait().state, fine.logs())
    """
    assert client.python(program).check().stdout.split() == ["succeeded", "7"]


def test_a_run_that_was_lost_with_attempts_left_is_still_waited_for():
    lost = {"name": "pre", "state": "lost", "ended": True, "reason": "rebooted", "attempt": 1, "last_attempt": 2}
    assert "`offsite resume pre`" in judge({"pre": [lost]}).wait
    assert judge({"pre": [{**lost, "attempt": 2}]}).end["reason"] == "needs_failed"
