"""`show`, `logs` and `wait`."""

import click

from offsite.channel import requests
from offsite.cli.common import command, json_option, on_option, run_argument, seconds, workspace
from offsite.cli.console import Console, print_json, say, styled
from offsite.shared.errors import UsageError
from offsite.shared.text import plain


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
    from offsite.cli.ranking import print_ranking
    from offsite.cli.report import print_report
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
        if status.get("_waits"):
            say(f"{run.name}: {plain(status['message'])}")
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
    """Block until a run's last attempt, or a sweep's last trial, has ended, and exit as it did.

    A run that waits for a run on another target starts only while this, or the command that launched it, is running.
    """
    from offsite.cli import summary
    from offsite.operations.launching.carry_over import wait_for
    from offsite.operations.runs import follow
    from offsite.operations.runs.find import select

    runs = [run.require_readable() for run in select(workspace(), name, on)]
    runs = wait_for(runs, Console(has_one_run=len(runs) == 1), timeout)
    if all(run.status["ended"] for run in runs):
        summary.print_ends(runs)
    else:
        live = next(run for run in runs if not run.status["ended"])
        say(f"The time is up, and {live.name} is still {plain(live.status['state'])}.")
    if as_json:
        print_json(summary.as_value(runs, name))
    return follow.exit_status(runs)
