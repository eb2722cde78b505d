"""Puts the trials of a sweep that asks for shares into jobs with one GPU each, since a scheduler gives whole GPUs."""

import contextlib
from typing import List, Sequence, Set

from offsite.agent.runs.spec import starts_own_tasks
from offsite.shared import shares
from offsite.shared.errors import OffsiteError
from offsite.shared.records import run_folder
from offsite.shared.schema import JobKeys, Spec

from .job_evidence import QueuedJob


def pack_size(specs: Sequence[Spec]) -> int:
    """How many runs each job has."""
    spec = specs[0]
    if _why_apart(spec):
        return 1
    return min(shares.how_many(shares.fraction_of(spec["gpus"])), len(specs), spec["job"]["parallel"] or len(specs))


def job_spec(specs: Sequence[Spec]) -> Spec:
    """What one job asks for. `cpus` and `memory` are a trial's, and `parallel` counts trials."""
    job, size = specs[0]["job"], pack_size(specs)
    whole: JobKeys = {
        **job,
        "cpus": job["cpus"] and job["cpus"] * size,
        "memory": job["memory"] and job["memory"] * size,
        "parallel": job["parallel"] // size if job["parallel"] and job["parallel"] < len(specs) else None,
    }
    return {**specs[0], "job": whole}


def notices(specs: Sequence[Spec]) -> List[str]:
    job, fraction, size = specs[0]["job"], shares.fraction_of(specs[0]["gpus"]), pack_size(specs)
    if not fraction:
        return []
    if size == 1:
        who = "this run" if len(specs) == 1 else "each trial"
        why = _why_apart(specs[0]) if len(specs) > 1 else ""
        return [
            f"A cluster gives out whole GPUs, so {who} gets one to itself{why}. "
            f"Its memory limits are still those of --gpus {fraction}, and --gpus 1 lifts them."
        ]
    said = [f"Each job has one GPU, and runs up to {size} trials on it at once."]
    unset = [f"--{key}" for key in ("cpus", "memory") if not job.get(key)]
    if unset:
        said.append(f"Without {' and '.join(unset)} for each trial, they share what the cluster gives one job.")
    if job["parallel"] and job["parallel"] < len(specs) and job["parallel"] % size:
        said.append(f"With --parallel {job['parallel']}, only {job['parallel'] // size * size} run at once.")
    return [" ".join(said)]


def is_needed_by_others(job: QueuedJob, leaving: Set[str]) -> bool:
    """Whether the job's chain has a live trial whose name is not among those that are `leaving`."""
    spec = job.attempt.spec
    for name in set(job.handle.get("pack", ())) - leaving:
        with contextlib.suppress(OffsiteError):  # it has been removed
            latest = run_folder.run_named(spec["root"], spec["project"], name).latest()
            if latest.spec["launch"] == spec["launch"] and not latest.end():
                return True
    return False


def _why_apart(spec: Spec) -> str:
    """Steps wait for one another's resources, and a scheduler signals all the steps of a job together."""
    if starts_own_tasks(spec):
        return ", because a batch script or srun needs a job of its own"
    return ", because a run on several nodes needs a job of its own" if spec["job"]["nodes"] > 1 else ""
