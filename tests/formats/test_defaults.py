"""A spec that an older release wrote lacks the keys that were added since. The loader gives each a default."""

import json
import tarfile

import msgspec
import pytest
from formats.releases import recordings

from offsite.config.keys import Job, Target
from offsite.config.targets import target_record
from offsite.shared import schema
from offsite.shared.records import defaults


def keys_of(record_type):
    return {key for base in record_type.__mro__ for key in getattr(base, "__annotations__", {})}


def specs_of(version):
    for path in recordings(version).glob("*.tar.gz"):
        with tarfile.open(path) as archive:
            yield from (json.load(archive.extractfile(each)) for each in archive if each.name.endswith("/spec.json"))


def test_every_key_that_a_release_did_not_write_has_a_default(version):
    specs = [defaults.load_spec(stored) for stored in specs_of(version)]

    assert specs
    for spec in specs:
        assert keys_of(schema.Spec) - spec.keys() == set()
        assert keys_of(schema.JobKeys) - spec["job"].keys() == set()
        assert keys_of(schema.TargetKeys) - spec["target"].keys() == set()


@pytest.mark.parametrize(
    ("table", "record_type"),
    [(defaults.SPEC, schema.Spec), (defaults.JOB, schema.JobKeys), (defaults.TARGET, schema.TargetKeys)],
    ids=["spec", "job", "target"],
)
def test_no_default_is_misspelt(table, record_type):
    assert table.keys() - keys_of(record_type) == set()


def test_the_defaults_are_the_clients_own():
    job, target = msgspec.to_builtins(Job()), target_record(Target(name="t", kind="local"))

    assert keys_of(schema.JobKeys) - job.keys() == set()
    assert {key: job[key] for key in keys_of(schema.JobKeys)} == defaults.JOB
    assert {key: target.get(key) for key in defaults.TARGET} == defaults.TARGET


def test_a_run_whose_spec_lacks_a_key_is_listed_and_pulled(client, host):
    client.run("run", "--on", "gpu-1", "--name", "old", "-o", "pull=false", "touch", "outputs/result").check()
    folder = host.path("~/.offsite/projects/project/runs/old")
    spec = json.loads((folder / "attempts/1/spec.json").read_text())
    del spec["job"]["tmux"]
    (folder / "attempts/1/spec.json").write_text(json.dumps(spec))
    (folder / "summary.json").unlink(missing_ok=True)

    assert [(run["state"], run["tmux_name"]) for run in client.json("ps")] == [("succeeded", None)]
    client.run("pull", "old").check()
    assert client.result("old", "outputs/result") == ""
