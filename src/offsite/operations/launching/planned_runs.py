"""The runs of a launch, and what becomes of earlier runs that have their name."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.planning.resolved_job import ResolvedJob
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, by_endpoint
from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.wire import Json

from .sweep_growth import keep_succeeded

if TYPE_CHECKING:
    from .launch import LaunchOptions


def new_runs(name: str, resolved: ResolvedJob, project: Project, notices: list[str]) -> list[Json]:
    """Each run's own fields of the spec. Warnings about a sweep are added to `notices`."""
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


def resumed_runs(runs: Sequence[LocatedRun], job: Job) -> list[Json]:
    entries = {
        found.name: {"name": found.name, "id": found.status["id"], "after": found.status["attempt"]} for found in runs
    }
    for trials in by_endpoint([found for found in runs if "/" in found.name]):
        stored = list(trials[0].channel.stream(requests.status.trial_fields(refs=[found.ref for found in trials])))
        for found, (fields, _) in zip(trials, stored, strict=True):
            entries[found.name].update(fields, vars={**job.vars, **(fields["settings"] or {})})
    return list(entries.values())


def clear_name(
    name: str, holders: list[LocatedRun], entries: list[Json], options: "LaunchOptions", reporter: Reporter
) -> list[LocatedRun]:
    """Stops or sets aside the holders as far as `manner` allows. Returns those that `entries` now carry on."""
    from offsite.operations.runs.control import stop

    for found in holders:
        if not options.fresh or found.status["reason"] == "newer_format":
            found.require_readable()
        if not found.status["reachable"] and not (options.fresh and found.status["ended"]):
            fact = f"{found.name} is on {found.status['host']}, which does not answer."
            raise UnreachableError(
                fact, found.status["message"] or "", "Try again later, or choose another name.", "name_taken"
            )
    live = [found for found in holders if found.status["ended"] is False]
    if live and not options.replace:
        fact = (
            f"The name {name} is taken by a live run, which is {live[0].status['state']} on {live[0].status['host']}."
        )
        raise UsageError(fact, "", "Choose another name, or pass --replace to stop that run first.", "name_taken")
    if live and not options.dry_run:
        reporter.note(f"Stopping the live {name}.")
        stopped = {found.name: found for found in stop(live, reporter, settle=False)}
        holders = [stopped.get(found.name, found) for found in holders]
    if options.fresh:
        suffix = time.strftime("%Y%m%d-%H%M%S-") + names.new_id()[:4]
        for runs in by_endpoint([found for found in holders if found.status["reachable"] and not options.dry_run]):
            runs[0].channel.call(requests.launch.set_aside(refs=[found.ref for found in runs], suffix=suffix))
            runs[0].workspace.index.note(runs[0].endpoint, [], gone=[found.status["id"] for found in runs])
            reporter.note(f"The earlier {name} on {runs[0].endpoint.host} is now {name}~{suffix}.")
        return []
    holders = keep_succeeded(name, holders, entries, reporter)
    return _carry_on(name, holders, entries, options.dry_run, reporter)


def _carry_on(
    name: str, holders: list[LocatedRun], entries: list[Json], dry_run: bool, reporter: Reporter
) -> list[LocatedRun]:
    by_name = {entry["name"]: entry for entry in entries}
    carried = []
    for found in {found.name: found for found in holders}.values():
        entry = by_name.get(found.name)
        if entry is None or entry.get("settings") != found.status.get("settings"):
            hint = "Choose another name, or pass --fresh to set the earlier one aside."
            raise UsageError(f"The earlier {name} had other trials.", f"{found.name} differs", hint, "name_taken")
        if found.status.get("_moved") and not dry_run:
            from offsite.operations.results.move import finish_move

            found = finish_move(found, reporter)
        entry.update(id=found.status["id"], after=found.status["attempt"])
        carried.append(found)
    return carried
