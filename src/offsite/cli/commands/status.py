"""`show`, `logs` and `wait`."""

from typing import TYPE_CHECKING

import click

from offsite.channel import requests
from offsite.cli.common import command, json_option, on_option, run_argument, seconds, workspace
from offsite.cli.console import Console, print_json, say, styled
from offsite.shared.errors import UsageError
from offsite.shared.text import plain

if TYPE_CHECKING:
    from offsite.operations.runs.find import LocatedRun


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
@json_option
def logs(name: str | None, follow: bool, attempt: int | None, tail: int | None, on: str | None, as_json: bool) -> None:
    """Print a run's output. For a sweep, each trial's in turn. With --json, only its end."""
    from offsite.operations.runs.find import select
    from offsite.operations.runs.follow import OutputFollower

    if follow and as_json:
        raise click.UsageError("--json prints one value, so it cannot follow. Use `offsite wait` first.")
    runs = select(workspace(), name, on)
    if silent := next((run for run in runs if run.copy and (run.status["ended"] or not follow)), None):
        say(f"{plain(silent.endpoint.host)} does not answer, so this is the log as its bucket has it.")
        runs = [run.copy or run for run in runs]
    if as_json:
        from offsite.cli.log_excerpts import print_excerpts

        print_excerpts(runs, name, tail, lambda run: _attempt_to_show(run, attempt, False))
        return
    for run in runs:
        status, shown = run.status, _attempt_to_show(run, attempt, follow)
        if len(runs) > 1:
            click.echo(styled(f"==> {run.name} <==", bold=True))
        if status.get("_waits"):
            say(f"{run.name}: {plain(status['message'])}")
        offset = 0 if tail is None else run.channel.call(requests.status.tail(ref=run.ref, attempt=shown, lines=tail))
        follower = OutputFollower(run, Console(), shown, offset)
        if follow:
            follower.follow(last=attempt)
        else:
            follower.read(last=attempt)


def _attempt_to_show(run: "LocatedRun", attempt: int | None, follow: bool) -> int:
    status = run.require_readable().status
    if attempt and attempt > status["attempt"]:
        evidence = f"its latest is {status['attempt']}"
        raise UsageError(f"{run.name} has no attempt {attempt}.", evidence, "Ask for an earlier one.")
    # Between attempts, the one that has just ended has the last words.
    return attempt or status["attempt"] - (status["state"] == "queued" and status["attempt"] > 1 and not follow)


@command("wait")
@run_argument()
@click.option(
    "--until",
    metavar="CONDITION",
    multiple=True,
    help="Return once a metric gets there, as in 'val_loss<0.5'. The exit status is 125 if the run ends without it.",
)
@click.option("--timeout", metavar="DURATION", callback=seconds, help="Give up after this long, with exit status 75.")
@on_option
@json_option
def wait(name: str | None, until: tuple[str, ...], timeout: float | None, on: str | None, as_json: bool) -> int:
    """Block until a run's last attempt, or a sweep's last trial, has ended, and exit as it did.

    With --until the run is left going, and in a sweep any one trial will do.

    A run that waits for a run on another target starts only while this, or the command that launched it, is running.
    """
    if until:
        return _wait_until(name, until, timeout, on, as_json)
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
        print_json(summary.as_value(runs, name), summary.failures_first)
    return follow.exit_status(runs)


def _wait_until(name: str | None, until: tuple[str, ...], timeout: float | None, on: str | None, as_json: bool) -> int:
    from offsite.cli import summary
    from offsite.operations.launching.wait_until import wait_until
    from offsite.operations.metrics.condition import parse_condition
    from offsite.operations.runs.find import select

    if len(until) > 1:
        raise click.UsageError("Give --until once. For several conditions, wait for one after the other.")
    condition = parse_condition(until[0])
    runs = [run.require_readable() for run in select(workspace(), name, on)]
    outcome = wait_until(runs, condition, Console(has_one_run=len(runs) == 1), timeout)
    if outcome.exit_status == 125:
        summary.print_ends([each.run for each in outcome.runs])
    say(plain(outcome.message))
    if as_json:
        found = outcome.found and outcome.found[:40]
        values = [{**each.run.public(), "until": {**each.as_json(), "metrics_found": found}} for each in outcome.runs]
        print_json(values if summary.is_sweep(runs, name) else values[0], lambda run: not run["until"]["reached"])
    return outcome.exit_status
