"""What Slurm shares with PBS. Some sites put Torque's commands in front of Slurm, so a job can meet both."""

import re
from typing import Dict, Optional

from offsite.agent.runs.spec import starts_own_tasks
from offsite.agent.schedulers.batch.allocation import BatchAllocation
from offsite.agent.schedulers.batch.interface import Slot
from offsite.agent.schedulers.batch.job_evidence import BatchHandle
from offsite.agent.schedulers.batch.scheduler import BatchScheduler
from offsite.agent.schedulers.commands import Commands
from offsite.shared.commands.placeholders import fill_shell
from offsite.shared.compat import NotRequired
from offsite.shared.errors import BusyError, UsageError
from offsite.shared.schema import TargetKeys

# Sends Slurm's commands to another cluster, all but sacct.
CLUSTERS_VARIABLE = "SLURM_CLUSTERS"
# Frameworks that see these expect to be one of srun's tasks, and start no workers of their own.
_TASK_VARIABLES = re.compile(
    r"SLURM_(N?TASKS\w*|NPROCS|PROCID|LOCALID|NODEID|GTIDS|STEP\w*|TASK_PID|SRUN_\w+|LAUNCH_\w+|CPU_BIND\w*)$|PMIX?_"
)
# A trial's index in offsite's own array. A script would take it for an index of its own.
_ARRAY_VARIABLES = re.compile(r"SLURM_ARRAY_TASK_|PBS_ARRAY(ID|_INDEX)$")
_REFUSALS = (
    (
        r"MaxSubmit|[Mm]aximum number of jobs|would exceed .*limit|temporarily",
        BusyError,
        "Wait for some of your jobs to end, or queue fewer: each attempt of each run is a job.",
    ),
    (r"(?i)account|\bqos\b(?!.*polic)", UsageError, "Check `account` and `qos`, and the limits that come with them."),
    (r"(?i)time limit|walltime", UsageError, "Ask for less --time, and add --attempts to carry on from a checkpoint."),
    (r"(?i)partition|unknown queue", UsageError, "Choose another --partition."),
    (r"(?i)gres|gpu", UsageError, "Check --gpus, or set the target's `gpu_flag` to the site's way of asking."),
    (r"(?i)cluster|database", UsageError, "Check `cluster`, or set the target's `cluster_command`."),
    (
        r"(?i)configuration|memory|resource|node|cpu",
        UsageError,
        "Ask for fewer --gpus, --cpus or --nodes, or less --memory.",
    ),
)


class SlurmKeys(TargetKeys):
    cluster_command: Optional[str]
    gpu_flag: Optional[str]


class CommonHandle(BatchHandle):
    steering: NotRequired[str]  # what CLUSTERS_VARIABLE was at the submission; empty if it was not set
    preempts: NotRequired[bool]


class SlurmCommands(Commands):
    harmful = (
        rf"{Commands.harmful}|(SQUEUE|SACCT|SINFO|SCANCEL)_.*|SBATCH_(WAIT|ARRAY_INX|ERROR|EXPORT)"
        r"|SLURM_(?!CONF|CLUSTERS$|JWT$).*|PBS_(O_|JOB|ARRAY|NODE|GPUFILE|DPREFIX).*"
    )
    kept_in_job = rf"{Commands.kept_in_job}|SLURM_CONF(_SERVER)?|{CLUSTERS_VARIABLE}|PBS_CONF_FILE"
    query_variables = {"SLURM_TIME_FORMAT": "%s"}  # noqa: RUF012
    if_missing = "Check the target's `kind` and `host`, or set `cluster_command` to what makes it available."


class SlurmOrPbs(BatchScheduler):
    target: SlurmKeys
    handle: Optional[CommonHandle]
    array_index = "${SLURM_ARRAY_TASK_ID:-${PBS_ARRAY_INDEX:-$PBS_ARRAYID}}"
    refusals = _REFUSALS
    array_refusal = r"(?i)invalid job array|array.*(exceed|too large|limit)|illegal -J|job array"

    def commands_for_cluster(self, login: bool, selection: str = "", as_at_login: bool = False) -> Commands:
        """`selection` is the shell text that chooses the cluster, unless the target has its own."""
        selection = self.target["cluster_command"] or selection
        if "{{" in selection:
            selection = fill_shell(selection, {"cluster": self.cluster}, {}) if self.cluster else ""
        commands = SlurmCommands(self.submit_tool, self.timeout, login, selection, as_at_login)
        if self.handle and "steering" in self.handle:
            commands.env.pop(CLUSTERS_VARIABLE, None)
            if self.handle["steering"]:
                commands.env[CLUSTERS_VARIABLE] = self.handle["steering"]
        return commands

    def element(self, job_id: str, index: int) -> str:
        return job_id.replace("[]", f"[{index}]") if "[]" in job_id else f"{job_id}_{index}"

    def default_partition(self) -> str:
        return self.commands.env.get("SBATCH_PARTITION", "")

    def complaint(self, said: str) -> str:
        """Slurm's qsub repeats its whole command, and PBS adds its usage."""
        return re.sub(r"(?s)^There was an error running.*?the output was:\s*'(.*)'$|\nusage: .*", r"\1", said)


class SlurmOrPbsAllocation(BatchAllocation):
    empty_mask = "NoDevFiles"

    def gpus_asked_for(self) -> int:
        """`scheduler_args` wins, as it does in the request."""
        pattern = r"(?:[:=]n?gpus=|\bngpus=|\bgpu:(?:[\w.-]+:)?)(\d+)\b"
        counts = re.findall(pattern, " ".join(self.spec["job"]["scheduler_args"]))
        return int(counts[-1]) if counts else super().gpus_asked_for()

    def adjust(self, env: Dict[str, str]) -> None:
        super().adjust(env)
        # Scripts go to the folder that they were submitted from.
        env.update({name: self.spec["cwd"] for name in ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR") if name in env})
        if "SLURM_JOB_ID" in env:
            env["SLURM_EXPORT_ENV"] = "ALL"
        hidden = [_ARRAY_VARIABLES] if starts_own_tasks(self.spec) else [_ARRAY_VARIABLES, _TASK_VARIABLES]
        for name in [name for name in env if any(pattern.match(name) for pattern in hidden)]:
            del env[name]


def array_range(slot: Slot) -> str:
    return f"{slot.indices[0]}-{slot.indices[-1]}" + (f"%{slot.throttle}" if slot.throttle else "")
