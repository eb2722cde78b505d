"""Tells whether this host is a cluster's login node, and of which scheduler."""

import functools
import os
import re
from typing import NamedTuple, Optional

from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.schema import TargetKeys
from offsite.shared.tools import find_tool, run_tool

from .base import scheduler_class
from .login_shell import find_command, login_variables

# The first word that `qstat` prints for an option that it does not know.
GRID_ENGINE_VERSION = r"(?m)^([SUA]?GE|OGS/GE|[OG]CS) \d"
_IN_A_JOB = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID", "_CONDOR_JOB_AD", "_CONDOR_SCRATCH_DIR")


class Cluster(NamedTuple):
    name: str
    command: str  # the evidence: what submits its jobs
    kind: Optional[str] = None  # None if offsite cannot submit to it


# In the order of asking. A back end's scheduler is loaded only where its command is, which spares plain hosts.
CLUSTERS = (
    Cluster("Slurm", "sbatch", "slurm"),
    Cluster("Grid Engine", "qsub"),
    Cluster("PBS", "qsub", "pbs"),
    Cluster("LSF", "bsub"),
    Cluster("HTCondor", "condor_submit"),
)


@functools.lru_cache(maxsize=None)
def cluster_here(timeout: float) -> Optional[Cluster]:
    for cluster in CLUSTERS:
        path = find_command(cluster.command)
        scheduler = scheduler_class(cluster.kind) if path and cluster.kind else None
        if path and (scheduler.detect(path, timeout) if scheduler else _is_unsupported(cluster, path, timeout)):
            return cluster._replace(command=path)
    return None


def login_node(timeout: float) -> Optional[Cluster]:
    """None also inside a job, where the node is the user's to train on."""
    in_a_job = any(name in os.environ for name in _IN_A_JOB) or {"JOB_ID", "SGE_ROOT"}.issubset(os.environ)
    return None if in_a_job else cluster_here(timeout)


def refusal_of(target: TargetKeys) -> Optional[UsageError]:
    """If this is the login node of a scheduler that offsite cannot submit to, and the user has not insisted."""
    cluster = None if target["configured"] else login_node(target["timeout"])
    if not cluster or cluster.kind:
        return None
    fact = f"This looks like a login node of {cluster.name}, which is no place to train."
    instead = f"offsite cannot submit to {cluster.name}: start a job there, and run offsite inside it."
    insist = "add --on local" if target["kind"] == "local" else 'add -o kind=ssh, or give its target kind = "ssh"'
    hint = f"{instead} To run on this very machine, {insist}."
    return UsageError(fact, "It has " + cluster.command, hint, "login_node")


def beside(path: str, other: str) -> bool:
    return bool(find_tool(other, os.path.dirname(path)))


def ask_beside(path: str, tool: str, option: str, timeout: float) -> str:
    try:
        return run_tool([os.path.join(os.path.dirname(path), tool), option], timeout, login_variables()).words
    except UnreachableError:
        return ""


def is_imitation(path: str) -> bool:
    """Slurm's packages can be installed where there is no cluster, and its imitations of qsub and bsub with them."""
    return beside(path, "sbatch")


def _is_unsupported(cluster: Cluster, path: str, timeout: float) -> bool:
    if cluster.name == "LSF":
        return not is_imitation(path)
    if cluster.name == "HTCondor":
        # A desktop that only lends its time to a pool has the commands too, but no queue.
        return "find address" not in ask_beside(path, "condor_q", "-totals", timeout)
    if beside(path, "pbsnodes"):
        return False
    if beside(path, "qconf") or beside(path, "qhost") or "SGE_ROOT" in login_variables():
        return True
    return bool(re.search(GRID_ENGINE_VERSION, ask_beside(path, "qstat", "--version", timeout)))
