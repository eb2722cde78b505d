"""`hydra/launcher=offsite`. Every Hydra program imports this file, so offsite itself is imported only at a launch.

It also travels to the hosts, whose Python may be 3.8, because a job composes a config that names this launcher.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hydra.core.config_store import ConfigStore
from hydra.plugins.launcher import Launcher

if TYPE_CHECKING:
    from hydra.core.utils import JobReturn
    from hydra.types import HydraContext, TaskFunction
    from omegaconf import DictConfig

# They are listed only so that they need no + on the command line. offsite checks their values.
JOB_KEYS = """
on name cwd secrets env_file config ref in_place tmux snapshot_limit data needs bwlimit gpus gpu_memory gpu_ids force
nodes cpus memory launcher scale_with_gpus time grace warn_signal attempts stall retry_on checkpoint output results pull
metric metrics_file tags note notify parallel mean_over early_stop early_stop_after early_stop_factor python venv conda
modules modules_file activate requirements extras pip_args prepare image dockerfile mounts container_args container_tool
numa_node environments partition account qos cluster scheduler_args tpu spot keep vm
"""
JOB_TABLES = "vars env inputs hints build_args"
SUBMITIT_KEYS = """
submitit_folder timeout_min cpus_per_task gpus_per_node tasks_per_node mem_gb stderr_to_stdout comment constraint
exclude gres cpus_per_gpu gpus_per_task mem_per_gpu mem_per_cpu signal_delay_s max_num_timeout array_parallelism setup
srun_args
"""


# YAML reads the key `on` as True. Hydra passes the keys to the class, and a constructor that is written in Python
# fails on a keyword that is no string. IOBase's ignores its arguments.
class OffsiteLauncher(Launcher, io.IOBase):
    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from offsite.api.multirun.launcher import Multirun

        self._multirun = Multirun(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="offsite",
    provider="offsite",
    node={
        "_target_": f"{__name__}.OffsiteLauncher",
        "detach": False,
        **dict.fromkeys(["job", *JOB_KEYS.split(), *SUBMITIT_KEYS.split()]),
        **{key: {} for key in [*JOB_TABLES.split(), "additional_parameters"]},
    },
)
