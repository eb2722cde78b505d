"""`usage`."""

from typing import Literal

import click

from offsite.cli.common import command, json_option, workspace
from offsite.cli.console import print_fields, print_json, print_table, warn
from offsite.operations.budgets import usage as operation
from offsite.operations.budgets.spending import amount
from offsite.shared.text import format_duration, plain


@command("usage")
@json_option
def usage(as_json: bool) -> None:
    """Show the GPU-hours and the cloud cost that the project has spent, and what its budget leaves.

    The period is the budget's, or else a week. What live runs and machines may still take is reserved.
    """
    report = operation.usage(workspace())
    for notice in report["notices"]:
        warn(notice)
    if as_json:
        print_json(report)
        return
    click.echo(f"{plain(report['project'])}, in the last {format_duration(report['per'])}")
    hours, cost = _cell(report, "gpu_hours"), _cell(report, "cost")
    print_fields([("GPU-hours", hours), ("cloud cost", cost), ("live runs", report["live_runs"])])
    if report["budget"]:
        click.echo()
        print_table(["BUDGET", "LIMIT", "LEFT", "SET IN"], list(map(_budget_row, report["budget"])), elastic=[3])
    if report["largest"]:
        click.echo()
        has_cost = any(each["cost"] or each["reserved"]["cost"] for each in report["largest"])
        rows = [
            [each["name"], _cell(each, "gpu_hours"), *[_cell(each, "cost")] * has_cost] for each in report["largest"]
        ]
        print_table(["LARGEST", "GPU-HOURS", *["COST"] * has_cost], rows)


def _cell(of: operation.Usage | operation.Spender, measure: Literal["gpu_hours", "cost"]) -> str:
    reserved = of["reserved"][measure]
    return amount(measure, of[measure]) + f" spent, {amount(measure, reserved)} reserved" * bool(reserved)


def _budget_row(limit: operation.BudgetLimit) -> list[str]:
    key, per = limit["key"], f" in {format_duration(limit['per'])}" if limit["per"] else ""
    most, left = (amount(key, value, limit["limit"] / 10) for value in (limit["limit"], limit["left"]))
    return [key, most + per, left, limit["file"]]
