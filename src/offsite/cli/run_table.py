"""The table of `ps`: a row for each run or sweep, with what tells it from the others."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from offsite.config.units import format_age
from offsite.operations.metrics.numbers import number_text
from offsite.operations.metrics.settings import settings_in
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.names import varying_keys
from offsite.shared.calls import is_call
from offsite.shared.records.endings import outcome_of
from offsite.shared.records.needs import failures
from offsite.shared.schema import RunStatus

from .console import Cell, note_cell, print_table, run_cells, state_cell, time_cell

HEADER = ("NAME", "STATE", "HOST", "GPUS", "TRY", "AGE", "TIME", "METRIC", "COMMAND", "NOTE")
SAYS_NOTHING = {"GPUS": "-", "TRY": "1", "METRIC": "-", "NOTE": ""}  # a column with only this is left out
ELASTIC = ("HOST", "COMMAND", "NOTE")
FIRST_TO_GO = ("TRY", "GPUS", "TIME")  # on a narrow terminal
LONGEST_VALUE = 60


def print_runs(runs: Sequence[LocatedRun], before_filter: Sequence[LocatedRun], fold_sweeps: bool) -> None:
    groups: dict[object, list[LocatedRun]] = {}
    for number, run in enumerate(runs):
        groups.setdefault(run.group if fold_sweeps and "/" in run.name else number, []).append(run)
    sizes = Counter(run.group for run in before_filter if "/" in run.name)
    commands = iter(_commands([group[0].status for group in groups.values() if len(group) == 1], before_filter))
    metrics = {metric[0] for run in runs if (metric := run.status.get("_metric"))}
    rows = [
        _run_row(group[0], next(commands), len(metrics) > 1)
        if len(group) == 1
        else _sweep_row(group, sizes[group[0].group], len(metrics) > 1)
        for group in groups.values()
    ]
    used = [at for at, title in enumerate(HEADER) if any(row[at] not in ("-", SAYS_NOTHING.get(title)) for row in rows)]
    titles = [HEADER[at] for at in used]
    elastic, optional = ([titles.index(each) for each in some if each in titles] for some in (ELASTIC, FIRST_TO_GO))
    header = [min(metrics) if title == "METRIC" and len(metrics) == 1 else title for title in titles]
    print_table(header, [[row[at] for at in used] for row in rows], elastic, optional)


def _run_row(run: LocatedRun, command: str, names_metric: bool) -> list[Cell]:
    status = run.status
    times = [_age([status]), time_cell(status)]
    note = _note([status], note_cell(status))
    return [*run_cells(run), str(status["attempt"] or "-"), *times, _metric([status], names_metric), command, note]


def _sweep_row(trials: list[LocatedRun], size: int, names_metric: bool) -> list[Cell]:
    """`size` also counts the trials that a filter has left out."""
    statuses = [run.status for run in trials]
    shown = min(failures(statuses) or statuses, key=_urgency)
    counts = Counter(map(outcome_of, statuses))
    states = ", ".join(f"{count} {state}" for state, count in counts.most_common())
    hosts = ",".join(dict.fromkeys(each["host"] or "-" for each in statuses))
    settings = [each.get("settings") or {} for each in statuses]
    values = {
        key: list(dict.fromkeys(_short(each[key]) for each in settings if key in each))
        for key in varying_keys(settings)
    }
    varied = [f"{key}={','.join(taken[:4])}{',...' * (len(taken) > 4)}" for key, taken in values.items()]
    command = " ".join([shown["command_name"] or "-", *varied])
    note = "; ".join(filter(None, [states + (f", of {size}" if size > len(trials) else ""), _note(statuses, "")]))
    cells: list[Cell] = [f"{trials[0].group}/*", state_cell(shown), hosts, "-", "-", _age(statuses), "-"]
    return [*cells, _metric(statuses, names_metric), command, note]


def _urgency(trial: RunStatus) -> tuple[bool, bool, bool]:
    return trial["state"] != "running", bool(trial["ended"]), trial["reason"] == "pruned"


def _commands(statuses: list[RunStatus], before_filter: Sequence[LocatedRun]) -> list[str]:
    """Each one's program, and the arguments in which the runs of that program differ.

    A run that is listed alone is told from those that a filter has left out, and a trial by its settings.
    """
    settings = [_settings(status) for status in statuses]
    by_program: dict[str, list[dict[str, str]]] = {}
    for status, own in zip(statuses, settings, strict=True):
        by_program.setdefault(status["command_name"], []).append(own)
    lone = {program for program, group in by_program.items() if len(group) == 1}
    for other in (run.status for run in before_filter if run.status["command_name"] in lone):
        by_program[other["command_name"]].append(_settings(other))
    varying = {program: set(varying_keys(group)) for program, group in by_program.items()}
    commands = []
    for status, own in zip(statuses, settings, strict=True):
        program = status["command_name"]
        keys = varying[program] or status.get("settings") or ()
        shown = [_short(key[1:]) if key[0] == " " else f"{key}={_short(own[key])}" for key in own if key in keys]
        commands.append(" ".join([program or "-", *shown]))
    return commands


def _settings(status: RunStatus) -> dict[str, str]:
    """Each word that belongs to no option is a key of its own, with a space before it."""
    command = status.get("_words") or []
    found = {} if is_call(command) else settings_in(command)
    words = {" " + word: "" for word in found.pop("command", "").split()}
    return {**words, **found, **(status.get("settings") or {})}


def _short(value: str) -> str:
    """Paths and scripts often differ only at their end."""
    half = LONGEST_VALUE // 2
    return value if len(value) <= LONGEST_VALUE else f"{value[:half]}...{value[-half:]}"


def _age(statuses: list[RunStatus]) -> str:
    launched = max(each["launched_at"] or each["created_at"] or 0 for each in statuses)
    return format_age(time.time() - launched) if launched else "-"


def _metric(statuses: list[RunStatus], with_name: bool) -> str:
    """Of several, the best. As in a ranking, one that succeeded comes first."""

    def badness(each: tuple[RunStatus, list[str]]) -> tuple[bool, bool, float]:
        status, (_, reading, best) = each
        value = float(reading)
        return not math.isfinite(value), status["state"] != "succeeded", -value if best == "max" else value

    readings = [(status, metric) for status in statuses if (metric := status.get("_metric"))]
    if not readings:
        return "-"
    name, reading, _ = min(readings, key=badness)[1]
    return f"{name}=" * with_name + number_text(float(reading))


def _note(statuses: list[RunStatus], message: str) -> str:
    """The tags and the note that they all have, and then what offsite has to say."""
    first = statuses[0]
    tags = [tag for tag in first["tags"] if all(tag in each["tags"] for each in statuses)]
    note = first["note"] if all(each["note"] == first["note"] for each in statuses) else None
    own = " ".join(filter(None, [f"[{', '.join(tags)}]" if tags else "", note]))
    return ("; " if note else " ").join(filter(None, [own, message]))
