"""Tells whether this host is a cluster's login node, and of which scheduler."""

import contextlib
import functools
import glob
import os
import re
import time
from typing import Mapping, NamedTuple, Optional

from offsite.shared import files, host
from offsite.shared.errors import UsageError
from offsite.shared.schema import TargetKeys
from offsite.shared.tools import find_tool, try_tool

from .commands import login_variables

# The first word that `qstat` prints for an option that it does not know.
GRID_ENGINE_VERSION = r"(?m)^([SUA]?GE|OGS/GE|[OG]CS) \d"
_IN_A_JOB = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID", "_CONDOR_JOB_AD", "_CONDOR_SCRATCH_DIR")
_PROFILES = ("/etc/profile", "/etc/profile.d/*", "~/.bash_profile", "~/.bash_login", "~/.profile", "~/.bashrc")


class Cluster(NamedTuple):
    name: str
    command: str  # the evidence: the path of what submits its jobs
    kind: Optional[str] = None  # None if offsite cannot submit to it


@functools.lru_cache(maxsize=None)
def cluster_here(timeout: float) -> Optional[Cluster]:
    """By the commands that the host has, perhaps only in a login shell."""
    sbatch = find_tool("sbatch")
    if sbatch and slurm_is_set_up():
        return Cluster("Slurm", sbatch, "slurm")
    path = os.environ.get("PATH", os.defpath) + os.pathsep + _login_path()
    sbatch, qsub, bsub, condor = (find_tool(tool, path) for tool in ("sbatch", "qsub", "bsub", "condor_submit"))
    if sbatch and "configuration source" not in _ask_beside(sbatch, "sbatch", "--version", timeout):
        return Cluster("Slurm", sbatch, "slurm")
    if qsub and not _beside(qsub, "pbsnodes") and _is_grid_engine(qsub, timeout):
        return Cluster("Grid Engine", qsub, "sge")
    # Slurm's packages can be installed where there is no cluster, and its imitations of qsub and bsub with them.
    qsub, bsub = (None if tool and _beside(tool, "sbatch") else tool for tool in (qsub, bsub))
    if qsub and (_beside(qsub, "pbsnodes") or not (bsub or condor)):
        return Cluster("PBS", qsub, "pbs")
    if bsub:
        return Cluster("LSF", bsub)
    # A desktop that only lends its time to a pool has the commands too, but no queue.
    if condor and "find address" not in _ask_beside(condor, "condor_q", "-totals", timeout):
        return Cluster("HTCondor", condor)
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


def slurm_is_set_up() -> bool:
    """Whether Slurm's commands find their configuration without a profile's help."""
    return "SLURM_CONF_SERVER" in os.environ or slurm_configuration(os.environ) is not None


def slurm_configuration(env: Mapping[str, str]) -> Optional[str]:
    usual = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
    return env.get("SLURM_CONF") or next(filter(os.path.exists, usual), None)


def _is_grid_engine(qsub: str, timeout: float) -> bool:
    if _beside(qsub, "qconf") or _beside(qsub, "qhost") or "SGE_ROOT" in login_variables():
        return True
    return bool(re.search(GRID_ENGINE_VERSION, _ask_beside(qsub, "qstat", "--version", timeout)))


def _beside(path: str, other: str) -> bool:
    return bool(find_tool(other, os.path.dirname(path)))


def _ask_beside(path: str, tool: str, option: str, timeout: float) -> str:
    return try_tool([os.path.join(os.path.dirname(path), tool), option], timeout, login_variables()).words


def _login_path() -> str:
    """A login shell can take seconds, so its PATH is kept for the day, or until a profile changes."""
    if not __spec__.cached:  # the agent runs from memory, as in a dry run, which writes nothing
        return login_variables().get("PATH", "")
    profiles = sorted(path for pattern in _PROFILES for path in glob.glob(os.path.expanduser(pattern)))
    stamp = [time.strftime("%F"), *([path, os.stat(path).st_mtime] for path in profiles if os.path.exists(path))]
    record = os.path.join(os.path.dirname(__spec__.cached), f"login-path-{host.hostname()}.json")
    known = files.read_cache(record)
    if known and known["stamp"] == stamp:
        return str(known["path"])
    path = login_variables().get("PATH", "")
    with contextlib.suppress(OSError):
        files.replace_json(record, {"stamp": stamp, "path": path}, sync=False)
    return path
