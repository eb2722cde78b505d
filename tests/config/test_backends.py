"""Back ends' own keys, and back ends from other packages."""

import subprocess
import sys

import pytest

from offsite.backends.provider import provider_for
from offsite.config.backends import built_in, installed
from offsite.config.flags import parse_overrides
from offsite.config.keys import Target
from offsite.config.reference.schema import json_schema
from offsite.config.targets import keys_of
from offsite.shared.errors import UsageError

PACKAGE = """
from offsite.config.backends import Backend
from offsite.config.keys import Target

class Rented(Target, kw_only=True):
    tenant: str | None = None
    network: str | None = "shared"
    {more}

BACKEND = Backend("rented", frozenset(), Rented, pinned=("tenant", "network"), account_key="tenant")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(more=""):
        (tmp_path / "site/rented-1.dist-info").mkdir(parents=True)
        (tmp_path / "site/rented-1.dist-info/METADATA").write_text("Name: rented\nVersion: 1\n")
        (tmp_path / "site/rented-1.dist-info/entry_points.txt").write_text("[offsite.backends]\nr = rented:BACKEND\n")
        (tmp_path / "site/rented.py").write_text(PACKAGE.format(more=more))
        monkeypatch.syspath_prepend(tmp_path / "site")
        installed.cache_clear()

    yield install
    installed.cache_clear()
    sys.modules.pop("rented", None)


def built(config, on, *flags):
    table = config.job_table("train") if config.job_names else {}
    return config.build(config.find_targets(on)[0], table, parse_overrides(flags))[1]


def test_other_packages_are_not_looked_for_while_every_kind_and_key_is_built_in(configure, project):
    configure(
        """
        [jobs.train]
        Max-Cost = 5
        per_target.hpc = { gpu_flag = "gpus" }
        [jobs.small]
        extends = "train"
        [targets.hpc]
        kind = "PBS"
        host = "login"
        [pipelines.all]
        steps = [{ job = "train", options = { disk = "1TB" } }]
        """,
        user='[targets.vm]\nkind = "gce"\nzones = "a,b"\ngpus = 1',
    )
    code = """if True:
        import sys
        from offsite.config.load import load
        from offsite.config.pipelines import read_pipeline
        from offsite.config.targets import target_record
        config = load()
        read_pipeline(config.pipelines["all"], "all")
        for target in config.find_targets("hpc,vm,tpu,local,gpu-1,new.example.org"):
            target_record(config.build(target, config.job_table("small"), {"iap": "true"})[1])
        assert "importlib.metadata" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True)


def test_a_back_ends_keys_are_layered_like_any_other(configure):
    config = configure("[jobs.train]\nlabels.b = 2\ndisk = '1GB'\n[targets.vm]\nkind = 'gce'\nlabels.a = 1\niap = true")
    target = built(config, "vm", "disk=", "zones=x,y")
    assert target.backend_keys == {"labels": {"a": "1", "b": "2"}, "iap": True, "disk": None, "zones": ["x", "y"]}
    assert keys_of(target)["queued"] is False


def test_another_packages_kind_and_keys_are_read(configure, install):
    install()
    config = configure("[targets.a]\nkind = 'rented'\ntenant = 'lab'")
    keys = keys_of(built(config, "a", "time=1h"))
    assert (keys["kind"], keys["tenant"], keys["network"]) == ("rented", "lab", "shared")
    assert keys_of(built(config, "a", "tenant=mine"))["tenant"] == "mine"
    assert "tenant" in json_schema()["properties"]["targets"]["additionalProperties"]["properties"]
    with pytest.raises(UsageError, match="Did you mean `tenant`"):
        configure("[jobs.train]\ntenent = 'lab'")


@pytest.mark.parametrize("key", ["tenant", "network"])
@pytest.mark.parametrize("section", ["jobs.train", "targets.a"])
def test_a_project_cannot_change_its_pinned_keys(configure, install, section, key):
    install()
    with pytest.raises(UsageError, match="one of your own targets"):
        built(configure(f"[{section}]\n{key} = 'theirs'", user="[targets.a]\nkind = 'rented'"), "a")


@pytest.mark.parametrize(
    ("more", "evidence"),
    [("import no_such_module", "no_such_module"), ("disk: str = ''", "`disk`"), ("time: str = ''", "`time`")],
)
def test_a_faulty_package_is_named_and_hinders_only_what_needs_it(configure, install, more, evidence):
    install(more)
    assert built(configure("[targets.a]\nkind = 'gce'"), "a").kind == "gce"
    with pytest.raises(UsageError, match=rf"(?s)back end r \(rented:BACKEND\) cannot be loaded.*{evidence}"):
        configure("[targets.a]\nkind = 'rented'")


def test_a_provider_that_cannot_be_imported_is_named(monkeypatch):
    monkeypatch.setitem(built_in(), "ssh", built_in()["ssh"]._replace(provider="no_such_module:Provider"))
    with pytest.raises(UsageError, match=r"back end ssh \(no_such_module:Provider\) cannot be loaded"):
        provider_for(Target(name="lab", kind="ssh"), "project", None)
