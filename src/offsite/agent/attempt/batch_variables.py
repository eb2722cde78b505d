"""Gives a batch script the variables that its scheduler would, on any target."""

import os
import re
from typing import Dict, Mapping

from offsite.agent.schedulers import scheduler_of
from offsite.shared import host
from offsite.shared.commands.scheduler_options import directives_in, long_names, marker_of_script
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec

from .local_srun import is_under_slurm, shared_folder

FOLDER_VARIABLES = {"#SBATCH": "SLURM_SUBMIT_DIR", "#PBS": "PBS_O_WORKDIR", "#$": "SGE_O_WORKDIR"}
OTHER_FOLDER_VARIABLES = ("SGE_CWD_PATH", "LS_SUBCWD")  # Grid Engine's and LSF's
# What a run in a hold would take for its own GPUs and folder.
OF_WHOLE_ALLOCATION = re.compile(r"(SLURM|PBS|SGE)_\w*(GPU|HGR_|SUBMIT_DIR|O_WORKDIR|CWD_PATH)|GPU_DEVICE_ORDINAL$")


def variables(attempt: Attempt, gpu_count: int) -> Dict[str, str]:
    """A scheduler's own values stand, and are repeated here so that they reach a container."""
    spec = attempt.spec
    folder = os.path.join(spec["work"], spec["subfolder"]) if "cwd" in spec["from_script"] else spec["cwd"]
    folders = {name: os.path.normpath(folder) for name in (*FOLDER_VARIABLES.values(), *OTHER_FOLDER_VARIABLES)}
    if not spec["script"]:
        # Without it, `cd $SLURM_SUBMIT_DIR` goes home, and runs whatever lies there.
        text = str([spec["command"], spec["excerpts"]])
        return {name: value for name, value in folders.items() if name in text}
    text = spec["script_text"] or ""
    marker = marker_of_script(text)
    made = {"#SBATCH": _slurm, "#PBS": _pbs, "#$": _grid_engine}[marker](spec, attempt.number, gpu_count)
    real = {name: os.environ[name] for name in made if name in os.environ and scheduler_of(spec).queues_attempts}
    values = real if marker == scheduler_of(spec).native_marker else {**made, **real}
    if "SLURM_ARRAY_TASK_ID" in spec["job"]["env"]:
        values["SLURM_ARRAY_JOB_ID"] = real.get("SLURM_ARRAY_JOB_ID") or _number(spec["launch"], 0)
    if marker == "#$":  # outside an array; an index is among the job's own variables
        values.update(_prefixed("SGE_TASK_", {"ID FIRST LAST STEPSIZE": "undefined"}))
    used = {name: path for name, path in folders.items() if name in text or name == FOLDER_VARIABLES[marker]}
    return {**values, **used}


def _slurm(spec: Spec, number: int, gpu_count: int) -> Dict[str, str]:
    """As sbatch sets them. Lightning takes SLURM_NTASKS for a sign that srun starts its workers."""
    job, node = spec["job"], host.hostname()
    asked = dict(long_names(directives_in(spec["script_text"], "#SBATCH")))
    nodes = int(re.split(r"\D", asked.get("--nodes") or "1")[0] or 1)
    tasks = int(asked.get("--ntasks-per-node") or -(-int(asked.get("--ntasks") or 1) // nodes))
    total = tasks * job["nodes"] if asked.get("--ntasks") or asked.get("--ntasks-per-node") else None
    values: Dict[str, object] = {
        "JOB_ID JOBID": _number(spec["id"], number),
        "ARRAY_JOB_ID": os.environ.get("SLURM_ARRAY_JOB_ID") if is_under_slurm(spec) else None,
        "JOB_NAME": asked.get("--job-name") or spec["name"].partition("/")[0],
        "JOB_NODELIST NODELIST SUBMIT_HOST": node,
        "JOB_NUM_NODES NNODES": job["nodes"],
        "NODEID": spec["rank"],
        "PROCID": spec["rank"] * tasks,
        "LOCALID": 0,
        "NTASKS NPROCS": total,
        "NTASKS_PER_NODE": asked.get("--ntasks-per-node"),
        "TASKS_PER_NODE": tasks,
        "CPUS_PER_TASK": job["cpus"] and max(1, job["cpus"] // tasks),
        "CPUS_ON_NODE JOB_CPUS_PER_NODE": job["cpus"] or 1,
        "MEM_PER_NODE": job["memory"] and job["memory"] // 2**20,
        "GPUS_ON_NODE": gpu_count or None,
        "GPUS_PER_NODE": gpu_count if "--gpus-per-node" in asked else None,
        "GPUS": gpu_count * job["nodes"] if "--gpus" in asked else None,
        "GPUS_PER_TASK": asked.get("--gpus-per-task") if gpu_count >= tasks else None,
        "JOB_PARTITION": job["partition"],
        "JOB_ACCOUNT": job["account"],
    }
    return {**_prefixed("SLURM_", values), "SLURMD_NODENAME": node}


def _pbs(spec: Spec, number: int, gpu_count: int) -> Dict[str, str]:
    job, text = spec["job"], spec["script_text"] or ""
    name = dict(directives_in(text, "#PBS")).get("-N")
    cpus = job["cpus"] or 1
    # Torque lists a node once for each core, and PBS Pro once for each MPI process.
    written = re.search(r"(?m)^#PBS.*\b(?:(ppn)=|mpiprocs=(\d+))", text)
    slots = (cpus if written.group(1) else int(written.group(2))) if written else 1
    values: Dict[str, object] = {
        "JOBID": _number(spec["id"], number) + ".offsite",
        "JOBNAME": name or spec["name"].partition("/")[0],
        "NODEFILE": _node_file(spec, (host.hostname() + "\n") * slots) if "PBS_NODEFILE" in text else None,
        "NUM_NODES": job["nodes"],
        "NUM_PPN": cpus,
        "NP": cpus * job["nodes"],
        "NODENUM": spec["rank"],
        "NGPUS": gpu_count or None,
        "QUEUE O_QUEUE": job["partition"],
        "O_HOME": os.path.expanduser("~"),
        "O_HOST": host.hostname(),
        "ENVIRONMENT": "PBS_BATCH",
    }
    return {**_prefixed("PBS_", values), "NCPUS": str(cpus)}


def _grid_engine(spec: Spec, number: int, gpu_count: int) -> Dict[str, str]:
    job, text, node = spec["job"], spec["script_text"] or "", host.hostname()
    asked, slots = dict(directives_in(text, "#$")), job["cpus"] or 1
    queue = job["partition"] or "offsite"
    values: Dict[str, object] = {
        # The elements of an array share their id.
        "JOB_ID": _number(spec["launch"], 0) if "SGE_TASK_ID" in job["env"] else _number(spec["id"], number),
        "JOB_NAME REQUEST": asked.get("-N") or spec["name"].partition("/")[0],
        "NSLOTS": slots * job["nodes"],
        "NHOSTS NQUEUES": job["nodes"],
        "PE": (asked.get("-pe") or "").partition(" ")[0] or None,
        "PE_HOSTFILE": _node_file(spec, f"{node} {slots} {queue}@{node} UNDEFINED\n")
        if "PE_HOSTFILE" in text
        else None,
        "QUEUE": queue,
        "HOSTNAME SGE_O_HOST": node,
        "SGE_O_HOME": os.path.expanduser("~"),
        "ENVIRONMENT": "BATCH",
        "RESTARTED": 0,
    }
    return _prefixed("", values)


def _prefixed(prefix: str, table: Mapping[str, object]) -> Dict[str, str]:
    return {prefix + name: str(value) for names, value in table.items() for name in names.split() if value is not None}


def _number(word: str, offset: int) -> str:
    """Above Slurm's highest id, so that a script's `scancel $SLURM_JOB_ID` can never hit a real job."""
    return str(10**8 + int(word[:7], 16) + offset)


def _node_file(spec: Spec, text: str) -> str:
    return os.path.join(shared_folder(spec, {"nodes": text}), "nodes")
