"""Hears what Slurm tells only a job's steps: that a preemption has begun, or that the limit is near.

With `GraceTime`, Slurm first sends SIGTERM to the job's steps, and the batch script hears nothing until the grace is
over. A `--signal` without `B:` goes the same way. So the job keeps one idle step, which spares the controller from
being polled by every job.
"""

import glob
import os
import re
import subprocess
from typing import Optional

from offsite.shared.errors import OffsiteError
from offsite.shared.tools import run_tool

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


def may_preempt(configuration: Optional[str]) -> bool:
    """False only if slurm.conf, with the files that it includes, can be read and turns no preemption on."""
    paths = [configuration or ""]
    for path in paths:
        try:
            with open(path, encoding="utf-8", errors="replace") as file:
                text = re.sub("#.*", "", file.read())
        except OSError:
            return True
        if re.search(r'(?i)\bPreemptType\s*=\s*"?(?!"|preempt/none|none)\S', text):
            return True
        for name in re.findall(r"(?im)^\s*include\s+(\S+)", text):
            pattern = os.path.join(os.path.dirname(paths[0]), name)
            paths += [each for each in glob.glob(pattern) or [pattern] if each not in paths]
    return False


def grace_seconds(job_id: str, timeout: float, was_signalled: bool = False) -> Optional[float]:
    """The length of the grace, or None if the job is not being preempted."""
    try:
        job = run_tool(["scontrol", "show", "job", job_id], timeout, dict(os.environ, SLURM_TIME_FORMAT="%s")).stdout
    except OffsiteError:
        job = ""
    began, ends = (re.search(rf"\b{name}=(\d+)(?!\S)", job) for name in ("PreemptTime", "EndTime"))
    if began and ends:
        return float(ends.group(1)) - float(began.group(1))
    # Without an answer, the signal is the best evidence there is.
    return 0.0 if was_signalled and not job else None


class Listener:
    def __init__(self, node: str, warning: Optional[str]) -> None:
        """`warning` is the signal that the steps get before the limit, as `trap` names it."""
        self.was_signalled = self.was_warned = False
        step = [*_IDLE_STEP, "--nodelist=" + node, "sh", "-c", _LISTEN, "sh", warning or ""]
        self._step = subprocess.Popen(
            ["env", "srun", *step],  # a node without srun only leaves the job deaf
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if not _REQUEST.match(name)},
        )
        assert self._step.stdout
        self.descriptor: Optional[int] = self._step.stdout.fileno()
        os.set_blocking(self.descriptor, False)

    def hear(self) -> None:
        try:
            said = b"" if self.descriptor is None else os.read(self.descriptor, 4096)
        except BlockingIOError:
            return
        self.was_signalled = self.was_signalled or b"signalled" in said
        self.was_warned = self.was_warned or b"warned" in said
        if not said:
            self.descriptor = None
