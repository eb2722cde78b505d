"""The runs of a launch, and what becomes of earlier runs that have their name."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.planning.resolved_job import Draft
from offsite.operations.runs import names
from offsite.operations.runs.find import Found, by_place
from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.wire import Json

from .sweep_growth import keep_succeeded

if TYPE_CHECKING:
    from .launch import Manner


def new_entries(name: str, draft: Draft, project: Project, notices: list[str]) -> list[Json]:
    """Each run's own fields of the spec. Warnings about a sweep are added to `notices`."""
    job = msgspec.structs.replace(draft.job, command=draft.command)  # with the arguments that follow a job's name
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


def resumed_entries(runs: Sequence[Found], job: Job) -> list[Json]:
    entries = {
        found.name: {"name": found.name, "id": found.view["id"], "after": found.view["attempt"]} for found in runs
    }
    for trials in by_place([found for found in runs if "/" in found.name]):
        stored = list(trials[0].channel.stream("status.trial_fields", refs=[found.ref for found in trials]))
        for found, (fields, _) in zip(trials, stored, strict=True):
            entries[found.name].update(fields, vars={**job.vars, **(fields["settings"] or {})})
    return list(entries.values())


def clear_name(
    name: str, holders: list[Found], entries: list[Json], manner: "Manner", reporter: Reporter
) -> list[Found]:
    """Stops or sets aside the holders as far as `manner` allows. Returns those that `entries` now carry on."""
    from offsite.operations.runs.control import stop

    for found in holders:
        if not manner.fresh or found.view["reason"] == "newer_format":
            found.require_readable()
        if not found.view["reachable"] and not (manner.fresh and found.view["ended"]):
            fact = f"{found.name} is on {found.view['host']}, which does not answer."
            raise UnreachableError(
                fact, found.view["message"] or "", "Try again later, or choose another name.", "name_taken"
            )
    live = [found for found in holders if found.view["ended"] is False]
    if live and not manner.replace:
        fact = f"The name {name} is taken by a live run, which is {live[0].view['state']} on {live[0].view['host']}."
        raise UsageError(fact, "", "Choose another name, or pass --replace to stop that run first.", "name_taken")
    if live and not manner.dry_run:
        reporter.note(f"Stopping the live {name}.")
        stopped = {found.name: found for found in stop(live, reporter, settle=False)}
        holders = [stopped.get(found.name, found) for found in holders]
    if manner.fresh:
        suffix = time.strftime("%Y%m%d-%H%M%S-") + names.new_id()[:4]
        for runs in by_place([found for found in holders if found.view["reachable"] and not manner.dry_run]):
            runs[0].channel.call("launch.set_aside", refs=[found.ref for found in runs], suffix=suffix)
            runs[0].workspace.index.note(runs[0].place, [], gone=[found.view["id"] for found in runs])
            reporter.note(f"The earlier {name} on {runs[0].place.host} is now {name}~{suffix}.")
        return []
    holders = keep_succeeded(name, holders, entries, reporter)
    return _carry_on(name, holders, entries, manner.dry_run, reporter)


def _carry_on(name: str, holders: list[Found], entries: list[Json], dry_run: bool, reporter: Reporter) -> list[Found]:
    by_name = {entry["name"]: entry for entry in entries}
    carried = []
    for found in {found.name: found for found in holders}.values():
        entry = by_name.get(found.name)
        if entry is None or entry.get("settings") != found.view.get("settings"):
            hint = "Choose another name, or pass --fresh to set the earlier one aside."
            raise UsageError(f"The earlier {name} had other trials.", f"{found.name} differs", hint, "name_taken")
        if found.view.get("_moved") and not dry_run:
            from offsite.operations.results.move import finish_move

            found = finish_move(found, reporter)
        entry.update(id=found.view["id"], after=found.view["attempt"])
        carried.append(found)
    return carried
