"""`ps`, `logs` and `wait`."""

import time
from collections import Counter
from typing import TYPE_CHECKING

import click

from offsite.channel import requests
from offsite.cli.common import command, json_option, on_option, run_argument, seconds, workspace
from offsite.cli.console import (
    Cell,
    Console,
    gpus_cell,
    note_cell,
    plain,
    print_json,
    print_table,
    say,
    state_cell,
    styled,
)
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
    from offsite.operations.runs.find import Listing, list_runs, select

    listing = Listing(select(workspace(), name, on), {}) if name else list_runs(workspace(), on, everything)
    for endpoint, error in listing.silent.items():
        from offsite.operations.launching.placement import describe_skip

        say(styled(describe_skip(endpoint, error), "yellow"))
    if as_json:
        print_json([found.public() for found in listing.runs])
        return
    if not listing.runs:
        say(f"Project {workspace().project.name} has no runs. Start one with `offsite run COMMAND`.")
        return
    groups: dict[str, list[LocatedRun]] = {}
    for found in listing.runs:
        groups.setdefault(found.name.partition("/")[0], []).append(found)
    rows = []
    for group, runs in groups.items():
        folded = len(runs) > TRIALS_LISTED and not name and not everything
        rows += [_sweep_row(group, runs)] if folded else _rows(runs)
    print_table(["NAME", "STATE", "HOST", "GPUS", "TRY", "TIME", "COMMAND", "NOTE"], rows)


@command("logs")
@run_argument()
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt. Default: the latest.")
@click.option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@on_option
def logs(name: str | None, follow: bool, attempt: int | None, tail: int | None, on: str | None) -> None:
    """Print a run's output. For a sweep, each trial's in turn."""
    from offsite.operations.runs.find import select
    from offsite.operations.runs.follow import Follower

    runs = select(workspace(), name, on)
    for found in runs:
        status = found.require_readable().status
        if attempt and attempt > status["attempt"]:
            raise UsageError(
                f"{found.name} has no attempt {attempt}.",
                f"its latest is {status['attempt']}",
                "Ask for an earlier one.",
            )
        if len(runs) > 1:
            click.echo(styled(f"==> {found.name} <==", bold=True))
        # Between attempts, the one that has just ended has the last words.
        shown = attempt or status["attempt"] - (status["state"] == "queued" and status["attempt"] > 1 and not follow)
        offset = (
            0 if tail is None else found.channel.call(requests.status.tail(ref=found.ref, attempt=shown, lines=tail))
        )
        follower = Follower(found, Console(), shown, offset)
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

    runs = [found.require_readable() for found in select(workspace(), name, on)]
    console = Console()
    console.has_one_run = len(runs) == 1
    runs = follow.wait(runs, console, timeout)
    if all(found.status["ended"] for found in runs):
        summary.print_ends(runs)
    else:
        live = next(found for found in runs if not found.status["ended"])
        say(f"The time is up, and {live.name} is still {plain(live.status['state'])}.")
    if as_json:
        print_json(summary.as_value(runs, name))
    return follow.exit_status(runs)


def _rows(runs: list["LocatedRun"]) -> list[list[Cell]]:
    """One run, or the trials of one sweep."""
    if len(runs) == 1:
        return [_row(runs[0], set(runs[0].status.get("settings") or ()))]
    from offsite.operations.planning.trials import varying_keys

    varying = set(varying_keys([found.status.get("settings") or {} for found in runs]))
    return [_row(found, varying) for found in runs]


def _row(found: "LocatedRun", varying: set[str]) -> list[Cell]:
    from offsite.config.units import format_duration

    status = found.status
    since = status["started_at"] or (None if status["ended"] else status["created_at"])
    settings = " ".join(f"{key}={value}" for key, value in (status.get("settings") or {}).items() if key in varying)
    return [
        found.name,
        state_cell(status),
        ",".join(status["hosts"] or [found.endpoint.host]),
        gpus_cell(status),
        str(status["attempt"] or "-"),
        format_duration((status["ended_at"] or time.time()) - since) if since else "-",
        status["command_name"] or "-",
        note_cell(status) or status["wandb_run_name"] or status.get("label") or settings[:200],
    ]


def _sweep_row(name: str, trials: list["LocatedRun"]) -> list[Cell]:
    counts = Counter(found.status["state"] for found in trials)
    shown = next((found for found in trials if not found.status["ended"]), None)
    shown = shown or next((found for found in trials if found.status["state"] != "succeeded"), trials[0])
    hosts = ",".join(dict.fromkeys(found.endpoint.host for found in trials))
    note = ", ".join(f"{count} {state}" for state, count in counts.items())
    return [f"{name}/*", state_cell(shown.status), hosts, "-", "-", "-", shown.status["command_name"] or "-", note]
