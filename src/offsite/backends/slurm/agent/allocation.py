"""What a Slurm job has been given."""

import os
from typing import List, Optional, Sequence

from offsite.shared.commands.srun import one_task_on
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tools import run_tool

from .common import CommonHandle, SlurmOrPbsAllocation
from .grace import Listener, grace_seconds
from .replies import expand_hosts


class SlurmAllocation(SlurmOrPbsAllocation):
    job_id: str

    def __init__(self, attempt: Attempt, handle: Optional[CommonHandle], warning: Optional[str] = None) -> None:
        env = os.environ
        job_id = env.get("SLURM_JOB_ID", "")
        if "SLURM_ARRAY_TASK_ID" in env:
            job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        hosts = expand_hosts(env.get("SLURM_JOB_NODELIST", ""))
        if "SLURM_STEP_ID" not in env:
            hosts.sort(key=lambda name: name != env.get("SLURMD_NODENAME"))
        super().__init__(attempt, job_id, hosts, env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", ""))
        if env.get("SLURM_JOB_END_TIME", "").isdigit():
            self.deadline = float(env["SLURM_JOB_END_TIME"])
        self.timeout = self.spec["target"]["timeout"]
        self.may_be_preempted = handle and handle.get("preempts")
        self.listener: Optional[Listener] = None
        if (self.may_be_preempted or warning) and self.spec["rank"] == 0:  # the other ranks are steps themselves
            self.listener = Listener(hosts[0], warning)

    def preemption_descriptor(self) -> Optional[int]:
        return self.listener.descriptor if self.listener else None

    def preemption(self) -> Optional[float]:
        if self.listener:
            self.listener.hear()
            return grace_seconds(self.job_id, self.timeout, self.listener.was_signalled)
        return grace_seconds(self.job_id, self.timeout) if self.may_be_preempted else None

    def take_warning(self) -> bool:
        if not self.listener:
            return False
        was_warned, self.listener.was_warned = self.listener.was_warned, False
        return was_warned

    def signal_steps(self, number: int) -> bool:
        try:
            return run_tool(["scancel", f"--signal={number:d}", self.job_id], self.timeout).status == 0
        except OffsiteError:
            return False

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        # Slurm 22.05 and 23.02 do not hand --cpus-per-task down to steps.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        return [*one_task_on(self.hosts[rank], self.spec), *(["--cpus-per-task=" + cpus] if cpus else []), *words]
