"""What `hydra.launcher` takes, and what the plugin costs a program that does not use it."""

import dataclasses
import subprocess
import sys

import pytest
from hydra.core.config_store import ConfigStore
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
from lab import REPO

from hydra_plugins import offsite_launcher
from offsite.api.multirun.keys import read_keys
from offsite.config.keys import Job
from offsite.operations.calls.launching import NOT_FOR_CALLS
from offsite.shared.errors import UsageError

SUBMITIT = {field.name for field in dataclasses.fields(SlurmQueueConf)} - {"_target_"}


def test_every_key_of_a_job_and_of_submitit_needs_no_plus():
    listed = set(ConfigStore.instance().load("hydra/launcher/offsite.yaml").node)
    of_jobs = set(Job.__struct_fields__) - {*NOT_FOR_CALLS, "idle"}
    assert listed == of_jobs | SUBMITIT | {"_target_", "job", "detach", "srun_args"}


def test_the_page_names_each_of_submitits_keys():
    page = (REPO / "docs/how-to/hydra.md").read_text()
    assert [key for key in SUBMITIT if f"`{key}`" not in page] == []


def test_a_copy_of_submitits_whole_default_config_is_understood():
    keys = read_keys(dataclasses.asdict(SlurmQueueConf(name="app")))
    assert keys.flags == {"name": "app", "nodes": 1, "time": "60m", "grace": "120s", "attempts": 1, "parallel": 256}
    assert [notice.split()[0] for notice in keys.notices] == ["`submitit_folder`", "`stderr_to_stdout`"]


@pytest.mark.parametrize(
    "block, flags",
    [
        ({True: "lab"}, {"on": "lab"}),
        ({True: "lab", "on": "other"}, {"on": "other"}),
        ({"mem_gb": 16, "gpus_per_node": 0}, {"memory": "16GB", "gpus": 0}),
        ({"mem_gb": 0}, {"scheduler_args": ["--mem=0"]}),
        ({"gres": "gpu"}, {"gpus": 1}),
        ({"gres": "gpu:2080ti:2,tmp:9G"}, {"gpus": "2080ti:2", "scheduler_args": ["--gres=tmp:9G"]}),
        (
            {"tasks_per_node": 4, "gpus_per_task": 1, "cpus_per_task": 3},
            {"gpus": 4, "cpus": 12, "launcher": "torchrun"},
        ),
        (
            {"comment": "it's $HOME", "mem_per_gpu": "8G", "scheduler_args": "--nice '5'"},
            {"scheduler_args": ["--comment=it's $HOME", "--mem-per-gpu=8G", "--nice", "5"]},
        ),
        ({"additional_parameters": {"exclusive": True, "x_y": 0}}, {"scheduler_args": ["--exclusive", "--x-y=0"]}),
    ],
)
def test_keys_are_translated(block, flags):
    assert read_keys(block).flags == flags


def test_offsites_own_key_wins_with_a_notice():
    keys = read_keys({"timeout_min": 5, "time": "2h"})
    assert (keys.flags, keys.notices) == ({"time": "2h"}, ["`timeout_min` has no effect, because `time` is given too."])


@pytest.mark.parametrize(
    "block, words",
    [
        ({"tasks_per_node": 4, "gpus_per_node": 2}, "one for each GPU"),
        ({"additional_parameters": {"ntasks_per_node": 2}}, "would not be started"),
        ({"srun_args": ["-v"]}, "srun does not start"),
        ({"timeout_min": "1h"}, "whole number"),
        ({"detach": "no"}, "true or false"),
        ({"setup": ["a"], "activate": ["b"]}, "two names"),
        ({"gres": "gpu:1", "gpus_per_node": 2}, "both ask for GPUs"),
    ],
)
def test_keys_that_cannot_be_done_are_refused(block, words):
    with pytest.raises(UsageError, match=words):
        read_keys(block)


def test_another_hydra_program_imports_one_more_module():
    code = """
import sys, hydra.core.plugins, hydra_plugins
before = set(sys.modules)
import hydra_plugins.offsite_launcher
print(*set(sys.modules) - before)
hydra.core.plugins.Plugins.instance()
print(*(name for name in sys.modules if "offsite" in name))
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [offsite_launcher.__name__] * 2
