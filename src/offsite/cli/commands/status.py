"""`ps`, `show`, `logs` and `wait`."""

from collections import Counter
from typing import TYPE_CHECKING

import click

from offsite.channel import requests
from offsite.cli import console
from offsite.cli.common import command, json_option, on_option, run_argument, seconds, workspace
from offsite.cli.console import Cell, Console, plain, print_json, print_table, say, styled, warn
from offsite.shared.errors import UsageError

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


@command("show")
@run_argument()
@on_option
@click.option("--metric", metavar="NAME", help="Show this number from the log, and rank by it: loss, max:accuracy.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a sweep's ranking as CSV.")
@json_option
def show(name: str | None, on: str | None, metric: str | None, as_csv: bool, as_json: bool) -> None:
    """Explain a run: why it failed or waits, how it is doing, and what it ran. For a sweep, rank its trials.

    RUN is a name, a unique prefix or a W&B run name. By default it is the project's latest run.
    """
    from offsite.cli.report import print_ranking, print_report
    from offsite.operations.runs.find import select

    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    runs = select(workspace(), name, on)
    if len(runs) > 1 or as_csv or metric:
        print_ranking(runs, as_json, as_csv, metric)
    else:
        print_report(runs[0], as_json)


@command("logs")
@run_argument()
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt. Default: the latest.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@on_option
def logs(name: str | None, follow: bool, attempt: int | None, tail: int | None, on: str | None) -> None:
    """Print a run's output. For a sweep, each trial's in turn."""
    from offsite.operations.runs.find import select
    from offsite.operations.runs.follow import OutputFollower

    runs = select(workspace(), name, on)
    for run in runs:
        status = run.require_readable().status
        if attempt and attempt > status["attempt"]:
            evidence = f"its latest is {status['attempt']}"
            raise UsageError(f"{run.name} has no attempt {attempt}.", evidence, "Ask for an earlier one.")
        if len(runs) > 1:
            click.echo(styled(f"==> {run.name} <==", bold=True))
        # Between attempts, the one that has just ended has the last words.
        shown = attempt or status["attempt"] - (status["state"] == "queued" and status["attempt"] > 1 and not follow)
        offset = 0 if tail is None else run.channel.call(requests.status.tail(ref=run.ref, attempt=shown, lines=tail))
        follower = OutputFollower(run, Console(), shown, offset)
        if follow:
            follower.follow(last=attempt)
        else:
            follower.read(last=attempt)


@command("wait")
@run_argument()
@click.option("--timeout", metavar="DURATION", callback=seconds, help="Give up after this long, with exit status 75.")
@on_option
@json_option
def wait(name: str | None, timeout: float | None, on: str | None, as_json: bool) -> int:
    """Block until a run's last attempt, or a sweep's last trial, has ended, and exit as it did."""
    from offsite.cli import summary
    from offsite.operations.runs import follow
    from offsite.operations.runs.find import select

    runs = [run.require_readable() for run in select(workspace(), name, on)]
    runs = follow.wait(runs, Console(has_one_run=len(runs) == 1), timeout)
    if all(run.status["ended"] for run in runs):
        summary.print_ends(runs)
    else:
        live = next(run for run in runs if not run.status["ended"])
        say(f"The time is up, and {live.name} is still {plain(live.status['state'])}.")
    if as_json:
        print_json(summary.as_value(runs, name))
    return follow.exit_status(runs)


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
