"""The table of a sweep's trials."""

import csv
import re
import sys
from collections.abc import Sequence
from typing import TypedDict

from offsite.config.units import format_duration
from offsite.operations.reports.ranking import Ranking, TrialResult, rank_trials
from offsite.operations.runs.find import LocatedRun, last_seen_at, runs_named
from offsite.operations.runs.names import varying_keys

from .console import Cell, plain, print_json, print_table, state_cell, warn


class RankFields(TypedDict):
    """What --json adds to a trial's status."""

    rank: int | None
    metric: str | None
    value: float | None
    seconds: float | None


def print_ranking(runs: Sequence[LocatedRun], as_json: bool, as_csv: bool, metric: str | None = None) -> None:
    ranking = rank_trials(runs, metric)
    for error in ranking.errors:
        warn(f"{error.fact} Its trials are not ranked.")
    if as_json:
        print_json([{**each.run.public(), **_result(ranking, each)} for each in ranking.trials])
    elif as_csv:
        _print_csv(ranking)
    else:
        _print_table(ranking)
    succeeded = [each for each in ranking.trials if each.run.status["state"] == "succeeded"]
    if ranking.metric and succeeded and not ranking.errors and not any(map(_reading, succeeded)):
        warn(f"No trial's log has a number after `{ranking.metric}`, as in {ranking.metric}=0.25.")


def with_earlier_trials(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """A launch may run only some of a sweep's trials. The others are taken into its ranking."""
    workspace, name = runs[0].workspace, runs[0].name.partition("/")[0]
    own, endpoints = {run.name for run in runs}, last_seen_at(workspace, name)
    seen = {status["name"] for endpoint in endpoints for status in workspace.index.statuses(endpoint)}
    if not any(each.startswith(name + "/") for each in seen - own):
        return list(runs)
    others = [run for run in runs_named(workspace, name, endpoints).runs if run.name not in own]
    return sorted([*runs, *others], key=lambda run: run.name)


def _result(ranking: Ranking, each: TrialResult) -> RankFields:
    return {"rank": each.rank, "metric": ranking.metric, "value": each.value, "seconds": each.seconds}


def _reading(each: TrialResult) -> str:
    return each.not_finite or ("" if each.value is None else f"{each.value:.8g}")


def _settings(each: TrialResult) -> dict[str, str]:
    return each.run.status.get("settings") or {}


def _print_table(ranking: Ranking) -> None:
    """Only the settings that differ, and no column that is empty."""
    settings = [_settings(each) for each in ranking.trials]
    keys = varying_keys(settings) if len(settings) > 1 else list(settings[0])
    header = ["RANK", "TRIAL", "LABEL", "STATE", ranking.metric or "", "TIME", *keys]
    rows: list[list[Cell]] = [
        [
            str(each.rank or ""),
            each.run.name,
            each.run.status.get("label") or "",
            state_cell(each.run.status),
            _reading(each),
            format_duration(each.seconds) if each.seconds else "",
            *(_settings(each).get(key, "") for key in keys),
        ]
        for each in ranking.trials
    ]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    print_table([header[column] for column in used], [[row[column] or "-" for column in used] for row in rows])


def _print_csv(ranking: Ranking) -> None:
    keys = list(dict.fromkeys(key for each in ranking.trials for key in _settings(each)))
    rows: list[list[object]] = [["rank", "trial", "label", "state", ranking.metric or "metric", "seconds", *keys]]
    for each in ranking.trials:
        status, seconds = each.run.status, each.seconds and round(each.seconds, 1)
        settings = [_settings(each).get(key) for key in keys]
        value = each.not_finite or each.value
        rows.append([each.rank, status["name"], status.get("label"), status["state"], value, seconds, *settings])
    csv.writer(sys.stdout, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = "" if cell is None else plain(cell)
    is_number = re.fullmatch(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-inf", text)
    return f"'{text}" if re.match(r"\s*[=+@-]|\t", text) and not is_number else text
