"""`env build` and `env export`."""

from pathlib import Path
from typing import Any

import click

from offsite.cli import summary
from offsite.cli.common import command, completer, json_option, workspace
from offsite.cli.console import Console, print_error, print_json, say
from offsite.cli.options import flags_from, job_options
from offsite.operations.inputs.requirements import plan_export
from offsite.operations.launching.follow_launch import follow_launch
from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.launching.prebuild import build_requests, job_or_first
from offsite.operations.runs.control import remove
from offsite.operations.runs.follow import exit_status
from offsite.shared.errors import OffsiteError

job_argument = click.argument("job", required=False, metavar="[JOB]", shell_complete=completer("jobs"))


@command("build")
@job_argument
@job_options(new_run=False)
@click.option("--fresh", is_flag=True, help="Build again, even if it is cached.")
@json_option
def build(job: str | None, fresh: bool, as_json: bool, **options: Any) -> int:
    """Build a job's environment now, on each host of its target, or in a job on a cluster.

    JOB defaults to the first in offsite.toml.
    """
    console, status, started, ended = Console(stdout_is_taken=True), 0, [], []
    for request in build_requests(workspace(), job_or_first(workspace(), job), flags_from(options), fresh):
        try:
            launch = Launch(workspace(), request, LaunchOptions(), console).plan()
            say(f"Preparing on {launch.start()[0].status['host']}, as run {launch.name}.")
            started.append(launch)
        except OffsiteError as error:
            status = print_error(error)
    for launch in started:
        (run,) = follow_launch(launch, console)
        ended.append(run)
        if run.status["state"] == "succeeded":
            remove([run], console)
            say(f"{run.status['host']} is ready.")
            if not launch.submission.environment:
                say("No packages were installed, since jobs use it as it is. Set `requirements` to build from a file.")
        else:
            summary.print_ends([run])
    if as_json:
        print_json([run.public() for run in ended])
    return status or exit_status(ended)


@command("export")
@job_argument
@click.option("--on", metavar="TARGET", shell_complete=completer("targets"), help="Whose modules count.")
@click.option("--to", metavar="FILE", help="Default: the job's `requirements`, or else standard output.")
@click.option("--provided", metavar="NAMES", multiple=True, help="More packages to leave out.")
@click.option("--check", is_flag=True, help="Write nothing, and exit 1 if the file is out of date.")
@click.option("-o", metavar="KEY=VALUE", multiple=True, help="Override a key, such as modules_file or extras.")
def export(job: str | None, to: str | None, provided: tuple[str, ...], check: bool, **options: Any) -> int:
    """Write the dependencies in pyproject.toml as a requirements file, less those that the modules provide."""
    job = job_or_first(workspace(), job)
    plan = plan_export(workspace(), job, flags_from(options), Path(to) if to else None, provided)
    if check:
        changes = plan.changes()
        stale = f"{changes}\n{plan.path} is out of date. Run this without --check."
        say(stale if changes else f"{plan.path} is current.")
        return int(bool(changes))
    if plan.path is None:
        click.echo(plan.text, nl=False)
    else:
        plan.write(forced=bool(to))
        say(f"Wrote {plan.path}.")
    return 0


env = click.Group("env", [build, export], help="Build or export the job's environment.")
