"""What a Slurm job has been given, and what Slurm tells only its steps: a preemption, or that the limit is near.

With `GraceTime`, Slurm first sends SIGTERM to the job's steps, and the batch script hears nothing until the grace is
over. A `--signal` without `B:` goes the same way. So the job keeps one idle step, which spares the controller from
being polled by every job.
"""

import os
import re
import subprocess
from typing import List, Optional, Sequence

from offsite.shared.commands.scheduler_options import one_task_on
from offsite.shared.records.run_folder import Attempt
from offsite.shared.tools import try_tool

from .common import CommonHandle, SlurmOrPbsAllocation
from .replies import expand_hosts

# It leaves at SIGTERM, or it would hold up the job's end.
_LISTEN = """
trap "" HUP INT USR1 USR2
[ -z "$1" ] || trap "echo warned; again=1" "$1"
trap 'echo signalled; case $1 in TERM | 15) echo warned; esac; exit' TERM
echo listening
again=1
while [ "$again" ]; do again=; read nothing; done
"""
_IDLE_STEP = (
    *("--overlap", "--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--mem=0", "--gres=none"),
    *("--mpi=none", "--quiet", "--unbuffered", "--job-name=offsite-listener"),
)
# srun would take these for the step's own request.
_REQUEST = re.compile(r"SRUN_|SLURM_(?!JOB_ID$|CONF|CLUSTERS$|JWT$)")


class SlurmAllocation(SlurmOrPbsAllocation):
    job_id: str

    def __init__(self, attempt: Attempt, handle: Optional[CommonHandle], warning: Optional[str] = None) -> None:
        """`warning` is the signal that the steps get before the limit, as `trap` names it."""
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
        self._was_signalled = self._was_warned = False
        self._listener: "Optional[subprocess.Popen[bytes]]" = None
        self._descriptor: Optional[int] = None
        if (self.may_be_preempted or warning) and self.spec["rank"] == 0:  # the other ranks are steps themselves
            self._listen(warning)

    def preemption_descriptor(self) -> Optional[int]:
        return self._descriptor

    def preemption(self) -> Optional[float]:
        if not self._listener and not self.may_be_preempted:
            return None
        self._read_listener()
        env = dict(os.environ, SLURM_TIME_FORMAT="%s")
        job = try_tool(["scontrol", "show", "job", self.job_id], self.timeout, env).stdout
        began, ends = (re.search(rf"\b{name}=(\d+)(?!\S)", job) for name in ("PreemptTime", "EndTime"))
        if began and ends:
            return float(ends.group(1)) - float(began.group(1))
        # Without an answer, the signal is the best evidence there is.
        return 0.0 if self._was_signalled and not job else None

    def take_warning(self) -> bool:
        was_warned, self._was_warned = self._was_warned, False
        return was_warned

    def signal_steps(self, number: int) -> bool:
        if self.is_packed:
            return False  # it would reach the other trials' steps too
        return try_tool(["scancel", f"--signal={number:d}", self.job_id], self.timeout).status == 0

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        # Slurm 22.05 and 23.02 do not hand --cpus-per-task down to steps.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        return [*one_task_on(self.hosts[rank], self.spec), *(["--cpus-per-task=" + cpus] if cpus else []), *words]

    def _listen(self, warning: Optional[str]) -> None:
        step = [*_IDLE_STEP, "--nodelist=" + self.hosts[0], "sh", "-c", _LISTEN, "sh", warning or ""]
        self._listener = subprocess.Popen(
            ["env", "srun", *step],  # on a node without srun, the job only does without the listener
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not _REQUEST.match(name)},
        )
        assert self._listener.stdout
        self._descriptor = self._listener.stdout.fileno()
        os.set_blocking(self._descriptor, False)

    def _read_listener(self) -> None:
        try:
            said = b"" if self._descriptor is None else os.read(self._descriptor, 4096)
        except BlockingIOError:
            return
        self._was_signalled = self._was_signalled or b"signalled" in said
        self._was_warned = self._was_warned or b"warned" in said
        if not said:
            self._descriptor = None
