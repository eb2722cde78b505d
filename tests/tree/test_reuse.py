"""The results folder in git, and a name that has already succeeded."""

from lab import bash
from tree.helpers import contents


def saving(text):
    return bash(f"echo {text} > outputs/score", "echo . >> outputs/count", "head -c 2000000 /dev/urandom > model")


def test_the_results_folder_ignores_itself_and_no_other_folder(client):
    client.git("init")
    client.run("run", "--name", "none", "true").check()
    assert client.git("status", "--porcelain") == ""
    client.run("run", "--name", "s", "--grid", "x=a,b", "touch", "{{x}}").check()
    assert client.git("status", "--porcelain") == ""

    ignore = client.project / "offsite-results/.gitignore"
    ignore.unlink()  # as an earlier release left it
    client.run("pull", "s", "--dry-run").check()
    client.run("pull", "s/00", "--to", "mine").check()
    assert (client.project / "mine/a").exists() and not list(client.project.rglob(".gitignore"))
    client.run("pull", "s").check()
    assert client.git("status", "--porcelain") == "?? mine/"
    ignore.write_text("")
    client.run("pull", "s").check()
    assert ignore.read_text() == ""


def test_a_succeeded_name_says_what_it_overwrites_and_keeps_the_pulled_copy(client, host):
    results, launch = client.project / "offsite-results", ["run", "--on", "gpu-1", "--name", "a"]
    assert "overwrite" not in client.run(*launch, *saving("first")).check().stderr
    first, work = contents(results / "a"), client.show("a")["work_folder"]

    for words in ([*launch, "--dry-run", *saving("second")], ["resume", "a", "--dry-run"]):
        told = client.run(*words).check().stderr
        assert f"overwrite its results in gpu-1:{work}" in told and "--fresh" in told
    assert not (results / "a.1").exists()

    told = client.run(*launch, *saving("second")).check().stderr
    assert "--fresh" in told and f"kept in {results}/a.1" in told
    second = contents(results / "a")
    assert (second["outputs/score"], second["outputs/count"]) == (b"second\n", b".\n.\n")
    assert "--fresh" in client.run("resume", "a").check().stderr
    assert (contents(results / "a.1"), contents(results / "a.2")) == (first, second)


def test_a_sweep_names_its_succeeded_trials_and_a_failed_run_has_nothing_to_warn_of(client):
    sweep = ["run", "--name", "s", "--grid", "x=0,1", *bash("touch out; exit {{x}}")]
    client.run(*sweep).check(1)
    assert "overwrite" not in client.run("resume", "s").check(1).stderr
    assert not (client.project / "offsite-results/s.1").exists()
    assert "overwrite their results: s/00." in client.run(*sweep).check(1).stderr
    assert (client.project / "offsite-results/s.1/00/out").exists()
