import json
import subprocess

import pytest

from offsite.config.flags import parse_overrides
from offsite.config.keys import GpuRequest
from offsite.config.load import load
from offsite.config.ssh_hosts import known_aliases, mentions
from offsite.shared.errors import UsageError

CLEAN = """
[jobs.train]
command = "python train.py --note é"
vars = { lr = "1e-4", python = "3.10", seed = "007", shuffle = "True", "optim.beta" = "0.90" }
gpus = "a100:2"
time = "36h"
grace = "90m"
memory = "32GB"
attempts = 3
tmux = true
secrets = ["TOKEN"]
modules = ["Python/3.12"]
gpu_ids = [0, 1]
warn_signal = "SIGUSR1"
launcher = "torchrun"
scheduler_args = ["--comment", "a b"]
"""
UNTIDY = """
[Jobs.train]
Command = "python train.py --note é"
vars = { lr = 1e-4, python = 3.10, seed = 007, shuffle = True, optim.beta = 0.90 }
gpus = "A100:2"
time = 36:00:00  # no TOML time is this late
grace = 1 Hour 30 min
memory = 32gb
attempts = "3"
tmux = "Yes"
secret = "TOKEN"
modules = "Python/3.12"
gpu-ids = "0, 1"
warn_signal = "usr1"
launcher = "TorchRun"
scheduler_args = "--comment 'a b'"
"""
LAB = '[targets.lab]\nhosts = ["lab_a100_*", "lab_*"]\nroot = "/data/me"\ngpus = 1\n'


def built(config, job="train", on=None, flags=()):
    return config.build(config.find_targets(on)[0], config.job_table(job), parse_overrides(flags))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_untidy_file_means_the_same_as_a_clean_one(configure, encoding, newline):
    clean, _ = built(configure(CLEAN))
    assert (clean.time, clean.memory, clean.gpus) == (36 * 3600, 32 * 2**30, GpuRequest(2, "a100"))
    assert built(configure(UNTIDY.replace("\n", newline).encode(encoding)))[0] == clean


def test_later_layers_win_and_tables_merge_by_key(configure):
    config = configure(
        """
        [jobs.base]
        env = { B = "job", C = "job", D = "job" }
        time = 12:00:00
        cpus = 4
        environments = ["image", "venv"]
        per_target.hpc = { env = { C = "there" }, attempts = 5, archive = "$DATA" }
        per_target.login = { qos = "host" }
        [jobs.train]
        extends = "base"
        per_target.hpc.nodes = 2
        [environments.venv]
        venv = "~/v"
        [environments.image]
        image = "cuda"
        [targets.hpc]
        modules = "GCC"
        """,
        user='[targets.hpc]\nkind = "slurm"\nhost = "login"\ntime = "1h"\nenv = { A = "target", B = "target" }',
    )
    job, target = built(config, on="hpc", flags=["env.D=[1]", "cpus=", "scratch=/s", 'results=["a b", "c"]'])
    assert job.env == {"A": "target", "B": "job", "C": "there", "D": "[1]"}
    assert (job.time, job.cpus, job.attempts, job.nodes, job.qos) == (43200, None, 5, 2, "host")
    assert (job.modules, job.results) == (["GCC"], ["a b", "c"])
    assert (target.kind, target.hosts, target.archive, target.scratch) == ("slurm", ["login"], "$DATA", "/s")
    assert [(name, each.image) for name, each in job.environments.items()] == [("image", "cuda"), ("venv", None)]
    assert list(built(config, flags=["environments=venv"])[0].environments) == ["venv"]
    assert built(config)[0].attempts == 1
    assert built(config, flags=["grid.a=[1e-4, 2]", "grid.b=3,4"])[0].grid == {"a": ["1e-4", "2"], "b": ["3", "4"]}
    assert built(config, on="gpu-1", flags=["kind=ssh"])[1].configured
    stored = json.loads(json.dumps(config.job_table("train")))
    assert configure().build(target, stored, {})[0].environments == job.environments


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[jobs.train]\ngpuz = 1", r"offsite.toml \[jobs.train\]: unknown key `gpuz`.\nDid you mean `gpus`"),
        ("[jobs.train]\nwalltime = '1h'", "Did you mean `time`"),
        ("[job.train]", "Did you mean `jobs`"),
        ("gpus = 1", "outside any table"),
        ("[jobs.train]\nper_target.hpc.tim = 1", "per_target.hpc: unknown key `tim`"),
        ("[jobs.train]\ntime = 90", "`time`: The time 90 has no unit"),
        ("[jobs.train]\ntime = 01:30", "hours or minutes"),
        ("[jobs.train]\nmemory = 32", "has no unit"),
        ("[jobs.train]\nattempts = 0", "1 or more"),
        ("[jobs.train]\nenv = { 'A B' = 1 }", "not a variable's name"),
        ("[jobs.train]\nsecret = 'KEY=hunter2'", r"not KEY=\.\.\.\n"),
        ("[jobs.train]\nwarn_signal = 'KILL'", "not a signal"),
        ("[jobs.train]\nhints = { '(' = 'x' }", "not a regular expression"),
        ("[jobs.train]\nname = ['a']", "one value, not a list"),
        ("[jobs.train]\nhost = 'a'", "belongs to a target"),
        ("[jobs.train]\nextends = 'train'", "circle"),
        ("[jobs.train]\nextends = 'trian'", "no job named `trian`"),
        ("[jobs.train]\nenvironments = 'a'", r"no \[environments.a\]"),
        ("[jobs.train]\ncommand = python train.py", "not valid TOML.\n.*line 2"),
        ("[targets.a]\nkind = 'slrum'", "Did you mean `slurm`"),
        ("[targets.a]\nhost = '-oProxyCommand=x'", "not the name of a target or a host"),
        ("[targets.a]\nhost = 'a'\nhosts = ['b']", "given twice"),
        (b"# caf\xe9", "line 1, is neither UTF-8"),
        pytest.param("a = " + "[" * 100_000, "limit of 32 levels", id="deep list"),
        pytest.param("a" + ".a" * 100_000 + " = 1", "limit of 32 levels", id="deep key"),
        pytest.param("#" * 2**21, "over the limit of 1 MB", id="large"),
    ],
)
def test_a_mistake_is_named(configure, text, message):
    with pytest.raises(UsageError, match=message):
        built(configure(text))


@pytest.mark.parametrize(
    "shared",
    [
        "[targets.lab]\nhost = 'elsewhere'",
        "[targets.lab]\nkind = 'slurm'",
        "[targets.lab]\nroot = '/tmp'",
        "[targets.local]\nkind = 'ssh'\nhost = 'elsewhere'",
        "[jobs.train]\ngcp_project = 'theirs'",
        "[jobs.train]\nper_target.lab.cluster_command = 'true'",
    ],
)
def test_a_project_cannot_redirect_the_users_target(configure, shared):
    with pytest.raises(UsageError, match="one of your own targets"):
        built(configure(shared, user=LAB), on="lab")


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        (None, [("local", "local", [], True)]),
        ("lab", [("lab", "ssh", ["lab_a100_130", "lab_4090_228", "lab_4090_230"], False)]),
        ("230", [("lab", "ssh", ["lab_4090_230"], False)]),
        ("lab_4090_*", [("lab", "ssh", ["lab_4090_228", "lab_4090_230"], False)]),
        ("gpu-*", [("gpu-*", "ssh", ["gpu-1", "gpu-11"], False)]),
        ("1, me@new.org", [("gpu-1", "ssh", ["gpu-1"], False), ("me@new.org", "ssh", ["me@new.org"], False)]),
        ("gce", [("gce", "gce", [], True)]),
    ],
)
def test_names_find_targets(configure, on, expected):
    found = configure(user=LAB).find_targets(on)
    assert [(each.name, each.kind, each.hosts, each.configured) for each in found] == expected
    assert all(each.root == "/data/me" and each.defaults == {"gpus": 1} for each in found if each.name == "lab")


@pytest.mark.parametrize(
    ("on", "message"),
    [
        ("30", "Several hosts end in 30"),
        ("999", "No host .* ends in 999"),
        ("none-*", "No host .* matches"),
        ("theirs", "No host .* matches"),
        *((name, "not the name") for name in ["-oProxyCommand=x", "a b", "a\x1b[0m", "a;b", "me@-x", "$(id)"]),
    ],
)
def test_unusable_names_are_refused(configure, on, message):
    config = configure("[targets.theirs]\nkind = 'slurm'\nhosts = 'other-*'")
    assert config.targets == {}
    with pytest.raises(UsageError, match=message):
        config.find_targets(on)


def test_ssh_config_is_read_through_includes(configure):
    assert known_aliases() == ["lab_4090_228", "lab_4090_230", "lab_a100_130", "login", "gpu-1", "gpu-11"]
    assert mentions("controlpath")
    assert not mentions("proxyjump")
    assert configure(user=LAB).near_target("lba") == "lab"


@pytest.mark.parametrize(
    "remote", ["git@host:team/Net.git", "https://me:token@host/team/Net/", "ssh://host:22/Net.git"]
)
def test_a_project_is_named_by_its_remote_in_every_worktree(project, remote):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=project, check=True)

    git("init", "-q")
    (project / "a/b").mkdir(parents=True)
    assert load(project / "a/b").project.name == "proj"
    git("remote", "add", "fork", "git@host:me/other.git")
    git("remote", "add", "origin", remote)
    git("commit", "-q", "--allow-empty", "-m", "first")
    git("worktree", "add", "-q", "../second")
    inside = load(project / "a/b").project
    assert (inside.name, inside.root, inside.subfolder) == ("Net", project, "a/b")
    assert load(project.parent / "second").project.name == "Net"
    (project / "a/offsite.toml").write_text('project = "../my work"')
    inside = load(project / "a/b").project
    assert (inside.name, inside.root, inside.subfolder) == ("my-work", project / "a", "b")


def test_an_empty_value_in_a_job_clears_the_targets(configure):
    config = configure(
        """
        [targets.lab]
        kind = "ssh"
        archive = "/archive"
        scratch = "/scratch"
        time = "1h"
        [jobs.train]
        archive = ""
        time = ""
        """
    )
    job, target = config.build(config.targets["lab"], config.job_table("train"), {"cpus": 2})
    assert (job.time, target.archive, target.scratch) == (None, None, "/scratch")
