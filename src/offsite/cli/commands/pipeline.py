"""`pipeline`."""

import contextlib
import shlex

import click

from offsite.cli.common import command, completer, json_option, workspace
from offsite.cli.console import Console, print_json, print_table
from offsite.cli.options import flags_from
from offsite.cli.streams import redirected
from offsite.config.values import split_choices


@command("pipeline")
@click.argument("name", shell_complete=completer("pipelines"))
@click.option("--skip", multiple=True, metavar="NAME,...", help="Leave out a step, an item or STEP/ITEM.")
@click.option("--only", multiple=True, metavar="NAME,...", help="Run only these steps, items or STEP/ITEM.")
@click.option("--set", "pairs", multiple=True, metavar="K=V", help="Fill {{K}} in every step.")
@click.option("--fresh", is_flag=True, help="Start from the first step, though the last try did not finish.")
@click.option("-d", "--detach", is_flag=True, help="Queue the job steps at once, up to one that needs this machine.")
@click.option("--dry-run", is_flag=True, help="Print each step's command, and change nothing.")
@json_option
def pipeline(
    name: str,
    skip: tuple[str, ...],
    only: tuple[str, ...],
    pairs: tuple[str, ...],
    fresh: bool,
    detach: bool,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Run the steps of [pipelines.NAME] in order, and stop at the first that fails.

    The same command then continues at that step, and rejoins its job if that is still live.
    """
    from offsite.operations.pipelines.run import PipelineRun

    values = flags_from({"set": pairs}).get("vars", {})
    run = PipelineRun(workspace(), name, split_choices(",".join(skip)), split_choices(",".join(only)), values, fresh)
    if not dry_run:
        with redirected(1, to=2) if as_json else contextlib.nullcontext():
            status = run.queue(Console()) if detach else run.execute(Console())
        if as_json:
            begun = run.begun.items()
            print_json([{"step": task, "run": each["made"].get(".run"), "done": each["done"]} for task, each in begun])
        return status
    if as_json:
        print_json([{"step": task, "command": words or None, "done": not words} for task, words in run.preview()])
        return 0
    rows = [[task, shlex.join(words) if words else "(done)"] for task, words in run.preview()]
    print_table(["STEP", "COMMAND"], rows)
    return 0
