"""The runs of a launch: new ones, and those that carry on earlier runs."""

from collections import defaultdict, deque
from collections.abc import Sequence

import msgspec

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.planning.resolved_job import ResolvedJob
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.shared.errors import UsageError
from offsite.shared.schema import PlannedRun, RunStatus


def new_runs(name: str, resolved: ResolvedJob, project: Project, notices: list[str]) -> list[PlannedRun]:
    """Warnings about a sweep are added to `notices`."""
    job = msgspec.structs.replace(resolved.job, command=resolved.command)  # with the arguments that follow a job's name
    if not job.sweep and not job.grid:
        return [{"name": name, "id": names.new_id(), "after": 0}]
    from offsite.operations.planning.trials import trials_for

    return [
        {
            "name": f"{name}/{trial.suffix}",
            "id": names.new_id(),
            "after": 0,
            "label": trial.label or None,
            "settings": trial.vars,
            "vars": {**job.vars, **trial.vars},
            "words": trial.words,
            "config_text": None if job.config else trial.config_text,
        }
        for trial in trials_for(job, project, notices)
    ]


def resumed_runs(runs: Sequence[LocatedRun], job: Job) -> list[PlannedRun]:
    planned = {run.name: PlannedRun(name=run.name, id=run.status["id"], after=run.status["attempt"]) for run in runs}
    for trials in by_endpoint([run for run in runs if "/" in run.name]):
        stored = list(trials[0].channel.stream(requests.status.trial_fields(refs=[run.ref for run in trials])))
        for run, (fields, _) in zip(trials, stored, strict=True):
            planned[run.name] = {**planned[run.name], **fields, "vars": {**job.vars, **(fields["settings"] or {})}}
    return list(planned.values())


def carry_on(
    name: str, existing: list[LocatedRun], planned: list[PlannedRun], dry_run: bool, reporter: Reporter
) -> list[LocatedRun]:
    """Makes `planned` the next attempts of the ended runs that have their names, and returns those runs."""
    earlier = _grow_sweep(name, {run.name: run for run in existing}, planned, reporter)
    by_name = {each["name"]: each for each in planned}
    for position, run in enumerate(earlier):
        successor = by_name.get(run.name)
        if successor is None or successor.get("settings") != run.status.get("settings"):
            hint = "Choose another name, or pass --fresh to set the earlier one aside."
            raise UsageError(f"The earlier {name} had other trials.", f"{run.name} differs", hint, "name_taken")
        if run.status.get("_moved") and not dry_run:
            from offsite.operations.results.move import finish_move

            earlier[position] = run = finish_move(run, reporter)
        successor.update({"id": run.status["id"], "after": run.status["attempt"]})
    return earlier


def _grow_sweep(
    name: str, earlier: dict[str, LocatedRun], planned: list[PlannedRun], reporter: Reporter
) -> list[LocatedRun]:
    """If `planned` holds every earlier trial and more: leaves in it only the new and the unfinished.

    Earlier trials keep their names, wherever the new values were put. Returns those that are to run again.
    """
    if not earlier or len(planned) <= len(earlier) or not all("/" in each for each in earlier):
        return list(earlier.values())
    unmatched: defaultdict[object, deque[LocatedRun]] = defaultdict(deque)
    for run in earlier.values():
        unmatched[_settings(run.status)].append(run)
    matches = [same.popleft() if (same := unmatched[_settings(trial)]) else None for trial in planned]
    if any(unmatched.values()):
        return list(earlier.values())
    number = max(int(each.partition("/")[2]) for each in earlier)
    width = min(len(each.partition("/")[2]) for each in earlier)
    for trial, match in zip(planned, matches, strict=True):
        number += match is None
        trial["name"] = match.name if match else f"{name}/{number:0{width}}"
    kept = {each for each, run in earlier.items() if run.status["state"] == "succeeded"}
    new = len(planned) - len(earlier)
    planned[:] = sorted((t for t in planned if t["name"] not in kept), key=lambda t: int(t["name"].partition("/")[2]))
    reporter.note(
        f"{name} gets {new} new trial{'s' * (new != 1)}. Of the earlier ones, {len(earlier) - len(kept)} run again, "
        f"and the {len(kept)} that succeeded stay as they are, even if the code or the command has changed since. "
        "--fresh starts over."
    )
    return [run for run in earlier.values() if run.name not in kept]


def _settings(trial: PlannedRun | RunStatus) -> object:
    return frozenset((trial.get("settings") or {}).items())
