"""`compare` and `plot`."""

import sys
from pathlib import Path

import click

from offsite.cli.common import command, completer, json_option, on_option, workspace
from offsite.cli.console import Console, print_json, say, warn
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.text import plain


def _check_metrics(_: click.Context, parameter: click.Parameter, metrics: tuple[str, ...]) -> tuple[str, ...]:
    from offsite.operations.metrics.comparison import fault_in

    if fault := fault_in(metrics):
        raise click.BadParameter(fault, param=parameter)
    return metrics


_runs_argument = click.argument("names", nargs=-1, required=True, metavar="RUN...", shell_complete=completer("runs"))
_metric_option = click.option(
    "--metric",
    "metrics",
    metavar="NAME",
    multiple=True,
    callback=_check_metrics,
    help="A number that the runs report: val_loss, max:accuracy. Repeatable.",
)


@command("compare")
@_runs_argument
@_metric_option
@click.option(
    "--mean-over",
    metavar="SETTING",
    multiple=True,
    help="Make one row of the runs that differ only in this setting, such as seed. Repeatable.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print the table as CSV.")
@json_option
@click.option(
    "--html",
    "page",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one page with the table and the curves.",
)
@on_option
def compare(
    names: tuple[str, ...],
    metrics: tuple[str, ...],
    mean_over: tuple[str, ...],
    as_csv: bool,
    as_json: bool,
    page: Path | None,
    on: str | None,
) -> int:
    """Put runs in one table: the settings that differ, and their metrics.

    Each RUN is a run, a sweep or a pulled folder. Without --metric, the metrics that can be found are listed.
    """
    from offsite.cli.comparison import print_comparison
    from offsite.operations.metrics import comparison
    from offsite.operations.metrics.spreadsheet import csv_text
    from offsite.operations.metrics.table import table_of_means, table_of_runs
    from offsite.operations.runs.pulled import select_any

    if as_csv + as_json + bool(page) > 1:
        raise click.UsageError("Choose one of --csv, --json and --html.")
    if page and not page.parent.is_dir():
        raise UsageError(f"There is no folder {page.parent}.", "", "Make it, or give --html another file.")
    runs = select_any(workspace(), names, on, Console())
    # The page stays quick to open, however many curves it has.
    points = max(30, 200_000 // (len(runs) * (len(metrics) or comparison.MOST_UNASKED))) if page else 0
    compared = comparison.compare(workspace().project, runs, metrics, points, Console()).require_readable()
    table = table_of_means(compared, mean_over) if mean_over else table_of_runs(compared)
    notices = [*(error.fact for error in compared.errors), *compared.notices, *table.notices]
    if page:
        from offsite.operations.metrics.page import page_of

        page.write_text(page_of(compared, table, notices), "utf-8")
        say(f"Wrote {plain(page)}.")
    elif as_json:
        print_json(table.as_json())
    elif as_csv:
        sys.stdout.write(csv_text(table.as_cells()))
    else:
        print_comparison(table, is_brief=not metrics and not mean_over)
    for notice in notices:
        warn(notice)
    return OffsiteError.exit_status if compared.errors else 0


@command("plot")
@_runs_argument
@_metric_option
@on_option
def plot(names: tuple[str, ...], metrics: tuple[str, ...], on: str | None) -> int:
    """Draw the curves of a metric in the terminal.

    Each RUN is a run, a sweep or a pulled folder. Without --metric, the metrics that can be found are listed.
    """
    from offsite.operations.metrics import comparison
    from offsite.operations.runs.pulled import select_any

    runs = select_any(workspace(), names, on, Console())
    if not metrics:
        found, errors = comparison.find_metrics(runs, Console())
        for name in found:
            click.echo(plain(name))
        notices = ["Draw one with --metric." if found else comparison.describe_found([])] if found or not errors else []
    else:
        from offsite.cli.curves import POINTS, print_curves

        compared = comparison.compare(workspace().project, runs, metrics, POINTS, Console()).require_readable()
        errors, notices = compared.errors, compared.notices
        drawn = [metric for metric in compared.metrics if any(compared.curves(metric)[1])]
        if not drawn and not errors:
            raise UsageError("There is nothing to draw.", "\n".join(notices), "Check the metric's name.", "no_metric")
        for metric in drawn:
            print_curves(compared, metric)
    for notice in [*(error.fact for error in errors), *notices]:
        warn(notice)
    return OffsiteError.exit_status if errors else 0
