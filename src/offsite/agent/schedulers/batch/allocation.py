"""What a batch job has been given, read from its variables on a compute node."""

import os
import re
import shlex
import threading
from typing import Dict, List, Optional, Sequence

from offsite.agent.runs.spec import starts_own_tasks
from offsite.agent.schedulers.base import Allocation
from offsite.agent.schedulers.direct import Claimed
from offsite.backends.slurm.agent.grace import Listener, grace_seconds
from offsite.backends.slurm.agent.replies import expand_hosts
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec
from offsite.shared.tools import find_tool, run_tool

from .job_script import START_VARIABLE, in_login_shell
from .unnamed_gpus import claim_cards

# Frameworks that see these expect to be one of srun's tasks, and start no workers of their own.
_TASK_VARIABLES = re.compile(
    r"SLURM_(N?TASKS\w*|NPROCS|PROCID|LOCALID|NODEID|GTIDS|STEP\w*|TASK_PID|SRUN_\w+|LAUNCH_\w+|CPU_BIND\w*)$|PMIX?_"
)
# A sweep's place in offsite's own array. A script would take it for an index of its own.
_ARRAY_VARIABLES = re.compile(r"SLURM_ARRAY_TASK_|PBS_ARRAY(ID|_INDEX)$")


class BatchAllocation(Allocation):
    def __init__(self, attempt: Attempt, job_id: str, hosts: List[str], cards: str) -> None:
        """`cards` are the GPUs as the host numbers them, if the scheduler tells that apart from the job's own mask."""
        super().__init__()
        self.spec: Spec = attempt.spec
        self.job_id, self.hosts, self.starts_ranks = job_id, hosts, True
        self.released = threading.Event()
        self.claimed: Optional[Claimed] = None
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        asked = (self.spec["gpus"] or {}).get("count")
        self.mask = "" if asked == 0 else (cards or None) if mask is None else mask.replace("NoDevFiles", "")
        entries = [entry for entry in ((self.mask and (cards or self.mask)) or "").split(",") if entry]
        self.gpu_count = len(entries) if self.mask is not None else asked or 0
        self.gpu_ids = [int(entry) for entry in entries] if entries and all(map(str.isdigit, entries)) else None
        if entries and self.gpu_ids is None:
            self.gpu_uuids = entries
        elif not self.gpu_count:
            self.gpu_uuids = []
        elif self.gpu_ids:
            self.gpu_uuids = _uuids_of(self.gpu_ids, self.spec["target"]["timeout"])

    def claim_unnamed_gpus(self, attempt: Attempt, leader: Attempt) -> None:
        self.claimed = claim_cards(attempt, leader) if self.mask is None else None
        if self.claimed:
            self.gpu_count, self.descriptors = self.claimed.gpu_count, self.claimed.descriptors
            self.gpu_ids, self.gpu_uuids = self.claimed.gpu_ids, self.claimed.gpu_uuids

    def adjust(self, env: Dict[str, str]) -> None:
        if self.claimed:
            self.claimed.adjust(env)
        env.pop(START_VARIABLE, None)
        if self.mask is not None:
            env["CUDA_VISIBLE_DEVICES"] = self.mask
        # Scripts go to the folder that they were submitted from.
        env.update({name: self.spec["cwd"] for name in ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR") if name in env})
        if "SLURM_JOB_ID" in env:
            env["SLURM_EXPORT_ENV"] = "ALL"
        hidden = [_ARRAY_VARIABLES] if starts_own_tasks(self.spec) else [_ARRAY_VARIABLES, _TASK_VARIABLES]
        for name in [name for name in env if any(pattern.match(name) for pattern in hidden)]:
            del env[name]

    def release(self) -> None:
        self.released.set()
        if self.claimed:
            self.claimed.release()


class SlurmAllocation(BatchAllocation):
    def __init__(self, attempt: Attempt, may_be_preempted: bool, warning: Optional[str] = None) -> None:
        env = os.environ
        job_id = env.get("SLURM_JOB_ID", "")
        if "SLURM_ARRAY_TASK_ID" in env:
            job_id = "{}_{}".format(env["SLURM_ARRAY_JOB_ID"], env["SLURM_ARRAY_TASK_ID"])
        hosts = expand_hosts(env.get("SLURM_JOB_NODELIST", ""))
        if "SLURM_STEP_ID" not in env:
            hosts.sort(key=lambda name: name != env.get("SLURMD_NODENAME"))
        super().__init__(attempt, job_id, hosts, env.get("SLURM_STEP_GPUS") or env.get("SLURM_JOB_GPUS", ""))
        if env.get("SLURM_JOB_END_TIME", "").isdigit():
            self.deadline = float(env["SLURM_JOB_END_TIME"])
        self.may_be_preempted = may_be_preempted
        self.listener: Optional[Listener] = None
        if (may_be_preempted or warning) and self.spec["rank"] == 0:  # the other ranks are steps themselves
            self.listener = Listener(job_id, hosts[0], self.spec["target"]["timeout"], warning)

    def preemption_descriptor(self) -> Optional[int]:
        return self.listener.descriptor if self.listener else None

    def preemption(self) -> Optional[float]:
        if self.listener:
            return self.listener.seconds_left()
        return grace_seconds(self.job_id or "", self.spec["target"]["timeout"]) if self.may_be_preempted else None

    def take_warning(self) -> bool:
        if not self.listener:
            return False
        was_warned, self.listener.was_warned = self.listener.was_warned, False
        return was_warned

    def signal_steps(self, number: int) -> bool:
        words = ["scancel", f"--signal={number:d}", self.job_id or ""]
        try:
            return run_tool(words, self.spec["target"]["timeout"]).status == 0
        except OffsiteError:
            return False

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        # Slurm 22.05 and 23.02 do not hand --cpus-per-task down to steps.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK")
        return [*one_task_on(self.hosts[rank], self.spec), *(["--cpus-per-task=" + cpus] if cpus else []), *words]


class PbsAllocation(BatchAllocation):
    def __init__(self, attempt: Attempt, by_name: bool) -> None:
        """Torque's pbsdsh takes a host's name, and PBS Pro's a line of the node file."""
        from .suspension import follow_session

        follow_session(attempt)  # first, so that its processes inherit no claim and no thread
        self.by_name = by_name
        self.slots = _lines_of(os.environ.get("PBS_NODEFILE"))
        here = os.uname().nodename.partition(".")[0]
        cards = (line.rpartition("-gpu") for line in _lines_of(os.environ.get("PBS_GPUFILE")))
        own = ",".join(sorted((n for name, _, n in cards if name.partition(".")[0] == here), key=int))
        hosts = sorted(set(self.slots), key=self.slots.index)
        super().__init__(attempt, os.environ.get("PBS_JOBID", ""), hosts, own)

    def rank_command(self, rank: int, words: Sequence[str]) -> List[str]:
        host, pbsdsh = self.hosts[rank], find_tool("pbsdsh")
        words = ["/usr/bin/env", *in_login_shell(words, "")]
        if not pbsdsh:
            return over_ssh(host, words, terminal=False)
        return (
            [pbsdsh, "-h", host, *words] if self.by_name else [pbsdsh, "-n", str(self.slots.index(host)), "--", *words]
        )


def one_task_on(host: str, spec: Spec, srun: str = "srun") -> List[str]:
    one = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--nodelist=" + host]
    count = (spec["gpus"] or {}).get("count")
    if count and (spec["target"]["gpu_flag"] or "").lstrip("-") == "gpus":
        # Or else the step asks this one node for the whole job's GPUs.
        one.append(f"--gpus={count}")
    return [srun, "--overlap", "--export=ALL", "--mpi=none", "--quiet", *one]


def over_ssh(host: str, words: Sequence[str], terminal: bool) -> List[str]:
    mode = ["-tt"] if terminal else ["-T", "-o", "BatchMode=yes"]
    return ["ssh", *mode, "--", host, " ".join(map(shlex.quote, words))]


def _lines_of(path: Optional[str]) -> List[str]:
    try:
        with open(path or "", encoding="utf-8") as file:
            return file.read().split()
    except OSError:
        return []


def _uuids_of(ids: List[int], timeout: float) -> List[str]:
    """A container daemon is outside the job, where the job's GPU 0 may be another card."""
    try:
        listing = run_tool(["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader,nounits"], timeout).stdout
    except OffsiteError:
        listing = ""
    visible = dict(re.findall(r"(?m)^(\d+), (\S+)$", listing))
    # A job that is confined to its cards sees only those, numbered from 0.
    return list(visible.values()) if len(visible) == len(ids) else [visible.get(str(n), str(n)) for n in ids]
