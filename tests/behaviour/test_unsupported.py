"""What a target cannot do is refused or named."""

import msgspec
import pytest

from offsite.config.backends import FEATURES, built_in
from offsite.config.files import UNWRITTEN
from offsite.config.keys import EnvironmentTable, Job, Target
from offsite.config.targets import with_keys
from offsite.operations.planning.features import keys_without_effect, refuse_unsupported
from offsite.shared.errors import UsageError

# A new key goes here only if every kind of target acts on it. Otherwise it belongs to a feature or to a back end.
EVERYWHERE = {
    *EnvironmentTable.__struct_fields__,
    *("environments", "command", "on", "name", "cwd", "vars", "env", "secrets", "env_file", "config"),
    *("ref", "in_place", "snapshot_limit", "data", "bwlimit", "gpus", "launcher", "scale_with_gpus"),
    *("time", "grace", "warn_signal", "attempts", "checkpoint", "resume_args"),
    *("output", "results", "pull", "metric", "hints", "notify", "sweep", "grid", "parallel"),
    *("stall", "retry_on", "search", "trials", "seed", "mean_over"),
    *("idle", "early_stop", "early_stop_after", "early_stop_factor"),
    *("needs", "inputs", "metrics_file", "tags", "note"),
    *("kind", "hosts", "root", "scratch", "archive", "s3_endpoint", "timeout"),
}
FEATURE_OF = {key: name for name, feature in FEATURES.items() for key in (*feature.keys, *feature.refused)}
BACKEND_KEYS = {key for backend in built_in().values() for key in backend.keys}


def outcome(key, backend, value="given"):
    """The check compares a value only with the key's default, so any other will do."""
    job, target = Job(), Target(name="there", kind=backend.kind)
    if key in Job.__struct_fields__:
        job = msgspec.structs.replace(job, **{key: value})
    else:
        target = with_keys(target, {key: value})
    try:
        refuse_unsupported(job, target, backend)
    except UsageError as error:
        assert key in error.fact and error.hint
        return "refused"
    notices = list(keys_without_effect(job, target, backend))
    assert all(notice.startswith(f"`{key}` has no effect on there, ") for notice in notices)
    return "named" if notices else "takes effect"


def test_every_key_works_everywhere_or_belongs_to_a_feature_or_a_back_end():
    tables = [Job, *(backend.target for backend in built_in().values())]
    keys = [key for key in {key for table in tables for key in table.__struct_fields__} if key not in UNWRITTEN]
    assert sorted([*EVERYWHERE, *FEATURE_OF, *BACKEND_KEYS]) == sorted([*keys, "name"])  # the job's, and no target's


@pytest.mark.parametrize("backend", built_in().values(), ids=built_in())
def test_on_every_kind_each_key_takes_effect_or_is_named_or_refused(backend):
    expected = dict.fromkeys(BACKEND_KEYS, "named") | dict.fromkeys([*EVERYWHERE, *backend.keys], "takes effect")
    expected["s3_endpoint"] = "named"  # without an archive in S3
    for key, name in FEATURE_OF.items():
        lacking = "refused" if key in FEATURES[name].refused else "named"
        expected[key] = "takes effect" if name in backend.supports else lacking
    if backend.runs_images:  # the target makes the container
        expected |= dict.fromkeys(("container_tool", "build_args", "mounts", "container_args"), "named")
        expected["dockerfile"] = "refused"
    assert {key: outcome(key, backend) for key in expected} == expected
    bucket = "takes effect" if "bucket_archive" in backend.supports else "refused"
    assert outcome("archive", backend, "gs://b/x") == bucket
    assert outcome("archive", backend, "s3://b/x") == "takes effect"


@pytest.mark.parametrize("archive", ["az://b/x", "gs://b/x"])
def test_a_bucket_as_archive_is_refused_off_the_cloud(client, archive):
    client.run("run", "-o", f"archive={archive}", "true").refused(2, "must be a folder", archive)
    client.configure(f'[targets.local]\narchive = "{archive}"')
    client.run("run", "-o", "archive=", "true").check()


def test_options_for_other_kinds_of_target_are_named(client):
    options = ["--spot", "--keep", "-o", "max_cost=1", "--partition", "gpu", "--memory", "1GB"]
    for mode in ([], ["--dry-run"]):
        said = client.run("run", *mode, *options, "true").check().stderr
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


def test_with_tmux_a_cluster_is_passed_over_for_the_next_target(client, slurm, host):
    assert client.json("run", "--on", f"hpc,{host.name}", "--tmux", "--dry-run", "true")["host"] == host.name
