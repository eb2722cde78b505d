"""Grid Engine."""

from offsite.config.backends import Backend
from offsite.config.keys import Target


class SgeTarget(Target, kw_only=True):
    cluster_command: str | None = None
    parallel_environment: str | None = None
    gpu_resource: str | None = None
    memory_resource: str | None = None


SGE = Backend(
    "sge",
    supports=frozenset({"scheduler", "limits", "several_nodes"}),
    target=SgeTarget,
    descriptions={
        "cluster_command": "A shell line that selects `{{cluster}}`, or makes the scheduler's commands available.",
        "parallel_environment": "The name for `qsub -pe`, which gives a job its CPUs and nodes. Default: detected.",
        "gpu_resource": "The resource that counts GPUs, or a pattern with `{count}` and `{type}`. Default: detected.",
        "memory_resource": "The resource by which `memory` is asked for, such as `mem_free`. Default: detected.",
    },
    directive="#$",
    pinned=("cluster_command",),
)
