"""What a target cannot do is refused or named."""

import pytest


@pytest.mark.parametrize("archive", ["s3://b/x", "gs://b/x"])
def test_a_bucket_as_archive_is_refused_off_the_cloud(client, archive):
    client.run("run", "-o", f"archive={archive}", "true").refused(2, "must be a folder", archive)
    client.configure(f'[targets.local]\narchive = "{archive}"')
    client.run("run", "-o", "archive=", "true").check()


def test_options_for_other_kinds_of_target_are_named(client):
    options = ["--spot", "--keep", "-o", "max_cost=1", "--partition", "gpu", "--memory", "1GB"]
    for manner in ([], ["--dry-run"]):
        said = client.run("run", *manner, *options, "true").check().stderr
        assert "`spot`, `keep`, `max_cost` have no effect on local" in said
        assert "`partition` has no effect" in said and "`memory` has no effect" in said
    assert "no effect" not in client.run("run", "true").check().stderr


def test_a_cluster_refuses_tmux_and_names_the_choice_of_cards(client, slurm):
    client.run("run", "--on", "hpc", "--tmux", "echo", "ran").refused(2, "--tmux", "offsite shell")
    assert slurm.calls("sbatch") == []
    said = client.run("run", "--on", "hpc", "--dry-run", "--gpu-ids", "1", "--partition", "gpu", "true").check().stderr
    assert "`gpu_ids` has no effect on hpc" in said and "`partition`" not in said


def test_a_reference_to_a_variable_is_named_and_no_secret_is_shown(client):
    client.write("vars.env", "CACHE=$HOME/hunter2\nDATA=\"${SCRATCH}/d\"\nHERE=~/x\nPRICE='$HOME'\nPLAIN=a$\n")
    result = client.run("run", "--env-file", "vars.env", "--env", "OUT=$SCRATCH/o", "printenv", "CACHE").check()
    assert result.stdout == "$HOME/hunter2\n" and "hunter2" not in result.stderr
    assert "values of OUT, CACHE, DATA, HERE reach the job as they are written" in result.stderr
