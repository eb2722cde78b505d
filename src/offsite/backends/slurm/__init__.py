"""Slurm."""

from offsite.config.backends import Backend
from offsite.config.keys import Target


class SlurmTarget(Target, kw_only=True):
    cluster_command: str | None = None
    gpu_flag: str | None = None


SLURM = Backend(
    "slurm",
    supports=frozenset({"scheduler", "limits", "several_nodes"}),
    target=SlurmTarget,
    descriptions={
        "cluster_command": "A shell line that selects `{{cluster}}`, or makes the scheduler's commands available.",
        "gpu_flag": "How GPUs are asked for. Slurm: `gres`, `gpus-per-node` or `gpus`. PBS: a resource or pattern.",
    },
    directive="#SBATCH",
    pinned=("cluster_command",),
)
