"""`hold`."""

from typing import Any

import click

from offsite.cli.common import command, workspace
from offsite.cli.options import flags_from, job_options

from .launch import LaunchFlow, launch_options

FLAGS = ("--name", "--gpus", "--cpus", "--memory", "--partition", "--time", "--tag", "--note", "-o")


@command("hold")
@job_options(only=FLAGS)
@click.option("--idle", metavar="DURATION", help="Give it back after this long with no live run. Default: 30m.")
@click.option("--replace", is_flag=True, help="With a live name: stop that hold first.")
@launch_options
def hold(replace: bool, **options: Any) -> int:
    """Keep one allocation on a cluster, so that `run --on NAME` starts in it at once.

    \b
      offsite hold --on hpc --name dev --gpus 4 --time 4h -d
      offsite run --on dev --gpus 1 python train.py

    It ends at --time, after --idle with no live run, or with `offsite stop NAME`.
    """
    from offsite.operations.launching.hold import plan_hold
    from offsite.operations.launching.launch import LaunchOptions

    flow = LaunchFlow(options)
    settings = LaunchOptions(replace=replace, queue=flow.may_queue, dry_run=flow.dry_run)
    return flow.execute(plan_hold(workspace(), flags_from(options), settings, flow.console))
