"""The ranking of a sweep, which `show` prints and a launch ends with."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from offsite.config.units import format_duration
from offsite.operations.metrics.numbers import number_text
from offsite.operations.metrics.ranking import RankedGroup, Ranking, rank_trials
from offsite.operations.metrics.spreadsheet import csv_text
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.names import varying_keys
from offsite.shared.records.endings import outcome_of
from offsite.shared.schema import RunStatus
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
        print_json([{**public[name], **fields} for name, fields in ranking.fields().items()])
    elif as_csv:
        sys.stdout.write(csv_text(ranking.rows()))
    else:
        _print_ranking_table(ranking)
    succeeded = [each for each in ranking.trials if each.status["state"] == "succeeded"]
    if ranking.metric and succeeded and not ranking.errors and all(each.last is None for each in succeeded):
        fact = f"No trial's log has a number after `{ranking.metric}`, as in {ranking.metric}=0.25."
        warn(f"{fact} `offsite plot {runs[0].group}` lists the metrics that can be found.")
    for notice in _early_stopping_notices(ranking) if len(runs) > 1 else ():
        warn(notice)


def _print_ranking_table(ranking: Ranking) -> None:
    """Only the settings that differ, and no column that is empty."""
    settings = [each.settings for each in ranking.trials]
    keys = varying_keys(settings) if len(settings) > 1 else list(settings[0])
    keys = [key for key in keys if key not in ranking.mean_over]
    figures = {"mean": ranking.metric or ""}
    if ranking.mean_over and ranking.metric:
        figures = {"mean": f"mean {ranking.metric}", "std": "STD", "n": "N"}
    header = ["RANK", "TRIALS" if ranking.mean_over else "TRIAL", "LABEL", "STATE", *figures.values(), "TIME", *keys]
    rows = [_row(group, list(figures), keys) for group in ranking.groups]
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    print_table([header[column] for column in used], [[row[column] or "-" for column in used] for row in rows])


def _row(group: RankedGroup, figures: list[str], keys: list[str]) -> list[Cell]:
    statuses = [each.status for each in group.trials]
    names = [statuses[0]["name"], *(status["name"].partition("/")[2] for status in statuses[1:])]
    seconds = sum(each.seconds or 0 for each in group.trials)
    return [
        str(group.rank or ""),
        some_of(names, 5).replace(", ", ","),
        some_of(list(dict.fromkeys(filter(None, (status.get("label") for status in statuses)))), 3),
        _state_cell(statuses),
        *(number_text(group.figures[kind], 3 if kind == "std" else 8) for kind in figures),
        format_duration(seconds) if seconds else "",
        *(group.trials[0].settings.get(key, "") for key in keys),
    ]


def _state_cell(statuses: list[RunStatus]) -> Cell:
    counts = Counter(map(outcome_of, statuses))
    if len(counts) > 1:
        return ", ".join(f"{count} {state}" for state, count in counts.items())
    return "pruned" if "pruned" in counts else state_cell(statuses[0])


def _early_stopping_notices(ranking: Ranking) -> Iterator[str]:
    outcomes = Counter(outcome_of(each.status) for each in ranking.trials)
    if outcomes.keys() == {"pruned"}:
        yield "Every trial was pruned, so there is no winner."
    elif outcomes["pruned"]:
        yield "Pruned trials have no rank, because their values are from the point at which they were stopped."
    elif ranking.judged_after and outcomes.keys() == {"succeeded"} and len(ranking.groups) > 1:
        yield f"--early-stop pruned no trial. It first compares them at report {ranking.judged_after} of their metric."
