"""The table of a sweep's trials."""

import re
import sys
from collections.abc import Sequence

from offsite.config.units import format_duration
from offsite.operations.planning.trials import varying_keys
from offsite.operations.reports.ranking import Ranking, Standing, rank_trials
from offsite.operations.runs.find import LocatedRun, last_seen_at, runs_named

from .console import Cell, plain, print_json, print_table, say, state_cell, styled


def print_ranking(found: Sequence[LocatedRun], as_json: bool, as_csv: bool, metric: str | None = None) -> None:
    ranking = rank_trials(found, metric)
    for error in ranking.errors:
        say(styled(f"{error.fact} Its trials are not ranked.", "yellow"))
    if as_json:
        print_json([{**each.found.public(), **_result(ranking, each)} for each in ranking.standings])
    elif as_csv:
        _print_csv(ranking)
    else:
        _print_table(ranking)
    succeeded = [each for each in ranking.standings if each.found.status["state"] == "succeeded"]
    if ranking.metric and succeeded and not ranking.errors and not any(map(_reading, succeeded)):
        say(styled(f"No trial's log has a number after `{ranking.metric}`, as in {ranking.metric}=0.25.", "yellow"))


def with_earlier_trials(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    """A launch may run only some of a sweep's trials. The others are taken into its ranking."""
    workspace, name = runs[0].workspace, runs[0].name.partition("/")[0]
    own = {found.name for found in runs}
    seen = (
        status["name"] for endpoint in last_seen_at(workspace, name) for status in workspace.index.statuses(endpoint)
    )
    if not any(each.startswith(name + "/") and each not in own for each in seen):
        return list(runs)
    others = runs_named(workspace, name, last_seen_at(workspace, name)).runs
    return sorted([*runs, *(found for found in others if found.name not in own)], key=lambda found: found.name)


def _result(ranking: Ranking, each: Standing) -> dict[str, object]:
    return {"rank": each.rank, "metric": ranking.metric, "value": each.value, "seconds": each.seconds}


def _reading(each: Standing) -> str:
    return each.not_finite or ("" if each.value is None else f"{each.value:.8g}")


def _settings(each: Standing) -> dict[str, str]:
    return each.found.status.get("settings") or {}


def _print_table(ranking: Ranking) -> None:
    """Only the settings that differ, and no column that is empty."""
    settings = [_settings(each) for each in ranking.standings]
    keys = varying_keys(settings) if len(settings) > 1 else list(settings[0])
    header = ["RANK", "TRIAL", "LABEL", "STATE", ranking.metric or "", "TIME", *keys]
    rows: list[list[Cell]] = [
        [
            str(each.rank or ""),
            each.found.name,
            each.found.status.get("label") or "",
            state_cell(each.found.status),
            _reading(each),
            format_duration(each.seconds) if each.seconds else "",
            *(_settings(each).get(key, "") for key in keys),
        ]
        for each in ranking.standings
    ]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    print_table([header[column] for column in used], [[row[column] or "-" for column in used] for row in rows])


def _print_csv(ranking: Ranking) -> None:
    import csv

    keys = list(dict.fromkeys(key for each in ranking.standings for key in _settings(each)))
    rows: list[list[object]] = [["rank", "trial", "label", "state", ranking.metric or "metric", "seconds", *keys]]
    for each in ranking.standings:
        status, seconds = each.found.status, each.seconds and round(each.seconds, 1)
        settings = [_settings(each).get(key) for key in keys]
        value = each.not_finite or each.value
        rows.append([each.rank, status["name"], status.get("label"), status["state"], value, seconds, *settings])
    csv.writer(sys.stdout, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = "" if cell is None else plain(cell)
    is_number = re.fullmatch(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-inf", text)
    return f"'{text}" if re.match(r"\s*[=+@-]|\t", text) and not is_number else text
