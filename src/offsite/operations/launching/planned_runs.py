"""Each run's own part of a launch: its name and id, and what sets a trial apart."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from offsite.channel import requests
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.planning.resolved_job import ResolvedJob
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.shared.errors import UsageError
from offsite.shared.schema import PlannedRun, TrialFields

if TYPE_CHECKING:
    from offsite.operations.planning.trials import Trial


def new_runs(name: str, resolved: ResolvedJob, project: Project, notices: list[str]) -> list[PlannedRun]:
    """Warnings about a sweep are added to `notices`."""
    job = job_with_command(resolved)
    if calls := resolved.request.calls:
        return _planned_calls(name, job, calls.settings)
    if not job.is_sweep and not job.trials and job.seed is None:
        return [{"name": name, "id": names.new_id(), "after": 0}]
    from offsite.operations.planning.trials import trials_for

    if job.sweep and job.sweep != resolved.request.sweep:
        from offsite.config.sweeps.wandb_files import wandb_file

        if wandb_file(project.find(job.sweep)):  # which has to be known before the target is
            fact = f"{job.sweep} is a W&B sweep file, which a target or `per_target` cannot name."
            raise UsageError(fact, "", "Pass it with --sweep, or set `sweep` in the job itself.")
    return [planned_trial(name, job, trial) for trial in trials_for(job, project, notices)]


def _planned_calls(name: str, job: Job, settings: list[dict[str, str]]) -> list[PlannedRun]:
    width, planned = max(2, len(str(len(settings) - 1))), []
    for number, own in enumerate(settings):
        fields: TrialFields = {"settings": own, "vars": {**job.vars, **own}, "words": {"call": [str(number)]}}
        planned.append(planned_run(f"{name}/{number:0{width}}" if job.is_sweep else name, names.new_id(), 0, fields))
    return planned


def job_with_command(resolved: ResolvedJob) -> Job:
    """With the arguments that follow a job's name."""
    return replace(resolved.job, command=resolved.command)


def planned_trial(sweep: str, job: Job, trial: "Trial") -> PlannedRun:
    return {
        "name": f"{sweep}/{trial.suffix}",
        "id": names.new_id(),
        "after": 0,
        "label": trial.label or None,
        "settings": trial.vars,
        "vars": {**job.vars, **trial.vars},
        "words": trial.words,
        "config_text": None if job.config else trial.config_text,
    }


def planned_run(name: str, run_id: str, after: int, fields: TrialFields) -> PlannedRun:
    return cast(PlannedRun, {**fields, "name": name, "id": run_id, "after": after})


def trial_fields_of(runs: Sequence[LocatedRun], job_vars: dict[str, str]) -> list[TrialFields]:
    """For each run, what its sweep gave it. That is nothing, unless it is a trial or the rerun of one."""
    found: dict[str, TrialFields] = {}
    for trials in by_endpoint([run for run in runs if "/" in run.name or run.status.get("settings") is not None]):
        stored = list(trials[0].channel.stream(requests.status.trial_fields(refs=[run.ref for run in trials])))
        for run, (fields, _) in zip(trials, stored, strict=True):
            found[run.name] = {**fields, "vars": {**job_vars, **(fields["settings"] or {})}}
    return [found.get(run.name, {}) for run in runs]
