"""The ranking of a sweep, which `show` prints and a launch ends with."""

import sys
from collections.abc import Sequence

from offsite.config.units import format_duration
from offsite.operations.metrics.ranking import Ranking, rank_trials
from offsite.operations.metrics.spreadsheet import csv_text
from offsite.operations.runs.find import LocatedRun, last_seen_at, runs_named
from offsite.operations.runs.names import varying_keys
from offsite.shared.text import some_of

from .console import Cell, print_json, print_table, state_cell, warn


def print_ranking(runs: Sequence[LocatedRun], as_json: bool, as_csv: bool, metric: str | None = None) -> None:
    ranking = rank_trials(runs, metric)
    for error in ranking.errors:
        warn(f"{error.fact} Its trials are not ranked." if error.code != "unread" else error.fact)
    if ranking.read_as:
        warn(f"Where a log has no plain `{ranking.metric}`, the ranking uses {some_of(ranking.read_as, 3)}.")
    if as_json:
        public = {run.name: run.public() for run in runs}
        print_json([{**public[each.status["name"]], **each.fields(ranking.metric)} for each in ranking.trials])
    elif as_csv:
        sys.stdout.write(csv_text(ranking.rows()))
    else:
        _print_ranking_table(ranking)
    succeeded = [each for each in ranking.trials if each.status["state"] == "succeeded"]
    if ranking.metric and succeeded and not ranking.errors and not any(each.reading for each in succeeded):
        fact = f"No trial's log has a number after `{ranking.metric}`, as in {ranking.metric}=0.25."
        warn(f"{fact} `offsite plot {runs[0].group}` lists the metrics that can be found.")


def with_earlier_trials(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """A launch may run only some of a sweep's trials. The others are taken into its ranking."""
    workspace, name = runs[0].workspace, runs[0].group
    own, endpoints = {run.name for run in runs}, last_seen_at(workspace, name)
    seen = {status["name"] for endpoint in endpoints for status in workspace.index.statuses(endpoint)}
    if not any(each.startswith(name + "/") for each in seen - own):
        return list(runs)
    others = [run for run in runs_named(workspace, name, endpoints).runs if run.name not in own]
    return sorted([*runs, *others], key=lambda run: run.name)


def _print_ranking_table(ranking: Ranking) -> None:
    """Only the settings that differ, and no column that is empty."""
    settings = [each.settings for each in ranking.trials]
    keys = varying_keys(settings) if len(settings) > 1 else list(settings[0])
    header = ["RANK", "TRIAL", "LABEL", "STATE", ranking.metric or "", "TIME", *keys]
    rows: list[list[Cell]] = [
        [
            str(each.rank or ""),
            each.status["name"],
            each.status.get("label") or "",
            state_cell(each.status),
            each.reading,
            format_duration(each.seconds) if each.seconds else "",
            *(each.settings.get(key, "") for key in keys),
        ]
        for each in ranking.trials
    ]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    print_table([header[column] for column in used], [[row[column] or "-" for column in used] for row in rows])
