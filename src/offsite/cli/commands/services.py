"""`forward`, `tensorboard` and `jupyter`. Each prints its URL on stdout, and runs until Ctrl-C."""

from typing import Any

import click

from offsite.channel.tunnel import listen
from offsite.cli.common import command, completer, on_option, workspace
from offsite.cli.console import Console, say
from offsite.operations.access import services
from offsite.operations.access.tensorboard import serve
from offsite.operations.runs.find import distinct, select
from offsite.shared.errors import UsageError

from .inside import find_workers, open_worker, run_or_allocation, vm_option, worker_option

PORT = click.IntRange(1, 65535)
port_option = click.option("--port", "local_port", type=PORT, metavar="N", help="The port here. Default: a free one.")


def _show(url: str) -> None:
    click.echo(url)
    say("Open it in a browser on this machine. Ctrl-C closes it.")


@command("forward")
@click.argument("names", nargs=-1, metavar="RUN", shell_complete=completer("runs"))
@click.argument("port", type=PORT, metavar="PORT")
@port_option
@worker_option
@vm_option
@on_option
def forward(
    names: tuple[str, ...], port: int, local_port: int | None, worker: str | None, vm: str | None, on: str | None
) -> None:
    """Make a port of a live run's node reachable from this machine, and from nowhere else."""
    if len(names) > 1 or not (names or vm):
        raise UsageError("`forward` needs one run and one port.", "", "For example: offsite forward RUN 8000")
    (handle,) = find_workers(names[0] if names else None, vm, on, worker)
    with listen(local_port, port) as listener:
        services.forward(handle, port, listener, Console(), _show)


@command("tensorboard")
@click.argument("names", nargs=-1, metavar="[RUN]...", shell_complete=completer("runs"))
@port_option
@on_option
def tensorboard(names: tuple[str, ...], local_port: int | None, on: str | None) -> None:
    """Open TensorBoard on live or ended runs and sweeps, from any targets. Default: the latest run.

    It runs on this machine, on copies of the event files that are kept up to date.
    """
    runs = distinct([run.require_readable() for name in names or [None] for run in select(workspace(), name, on)])
    serve(runs, local_port, Console(), _show)


@command("jupyter")
@run_or_allocation
@port_option
@click.option("--install-kernel", is_flag=True, help="Only register the environment as a kernel, for a site's portal.")
def jupyter(name: str | None, worker: str | None, local_port: int | None, install_kernel: bool, **options: Any) -> int:
    """Open JupyterLab in a live run, or in a new allocation. The job's environment must have jupyterlab.

    \b
      offsite jupyter RUN
      offsite jupyter --on hpc [JOB] --gpus 1 --time 4h
    """
    if install_kernel:
        with open_worker("jupyter", name, worker, options) as handle:
            return services.install_kernel(handle, Console())
    with listen(local_port, services.JUPYTER_PORT) as listener, open_worker("jupyter", name, worker, options) as handle:
        services.jupyter(handle, listener, Console(), _show)
    return 0
