"""`ps`."""

from collections import Counter
from typing import TYPE_CHECKING

import click

from offsite.cli import console
from offsite.cli.common import command, json_option, on_option, run_argument, workspace
from offsite.cli.console import Cell, print_json, print_table, say, warn

if TYPE_CHECKING:
    from offsite.operations.runs.find import LocatedRun

TRIALS_LISTED = 12


@command("ps")
@run_argument()
@on_option
@click.option("-a", "--all", "everything", is_flag=True, help="Every run, not only the live and the 20 last to end.")
@json_option
def ps(name: str | None, on: str | None, everything: bool, as_json: bool) -> None:
    """List this project's live and recent runs, or one sweep's trials. A ? marks a state that could not be checked."""
    from offsite.operations.runs.find import describe_problem, list_runs, select

    listed, unreachable = (select(workspace(), name, on), {}) if name else list_runs(workspace(), on, everything)
    for endpoint, error in unreachable.items():
        warn(describe_problem(endpoint, error))
    if as_json:
        print_json([run.public() for run in listed])
        return
    if not listed:
        say(f"Project {workspace().project.name} has no runs. Start one with `offsite run COMMAND`.")
        return
    groups: dict[str, list[LocatedRun]] = {}
    for run in listed:
        groups.setdefault(run.group, []).append(run)
    rows = []
    for group, runs in groups.items():
        folded = len(runs) > TRIALS_LISTED and not name and not everything
        rows += [_sweep_row(group, runs)] if folded else _rows(runs)
    print_table(["NAME", "STATE", "HOST", "GPUS", "TRY", "TIME", "COMMAND", "NOTE"], rows)


def _rows(runs: list["LocatedRun"]) -> list[list[Cell]]:
    """One run, or the trials of one sweep."""
    if len(runs) == 1:
        return [_row(runs[0], set(runs[0].status.get("settings") or ()))]
    from offsite.operations.runs.names import varying_keys

    varying = set(varying_keys([run.status.get("settings") or {} for run in runs]))
    return [_row(run, varying) for run in runs]


def _row(run: "LocatedRun", varying: set[str]) -> list[Cell]:
    status = run.status
    settings = " ".join(f"{key}={value}" for key, value in (status.get("settings") or {}).items() if key in varying)
    attempt, note = str(status["attempt"] or "-"), console.note_cell(status) or settings[:200]
    return [*console.run_cells(run), attempt, console.time_cell(status), status["command_name"] or "-", note]


def _sweep_row(name: str, trials: list["LocatedRun"]) -> list[Cell]:
    counts = Counter(run.status["state"] for run in trials)
    shown = next((run for run in trials if not run.status["ended"]), None)
    shown = shown or next((run for run in trials if run.status["state"] != "succeeded"), trials[0])
    hosts = ",".join(dict.fromkeys(run.endpoint.host for run in trials))
    note = ", ".join(f"{count} {state}" for state, count in counts.items())
    state, program = console.state_cell(shown.status), shown.status["command_name"] or "-"
    return [f"{name}/*", state, hosts, "-", "-", "-", program, note]
