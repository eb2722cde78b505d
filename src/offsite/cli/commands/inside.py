"""`exec`, `shell` and `attach`; and `forward`, `tensorboard` and `jupyter`, which print a URL and run until Ctrl-C."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from offsite.cli.common import Function, command, completer, json_flag, on_option, run_argument, workspace
from offsite.cli.console import Console, print_json
from offsite.cli.options import flags_from, job_options
from offsite.shared.errors import UsageError
from offsite.shared.text import format_size

if TYPE_CHECKING:
    from offsite.operations.access.commands import WorkerHandle

PORT = click.IntRange(1, 65535)
port_option = click.option("--port", "local_port", type=PORT, metavar="N", help="The port here. Default: a free one.")
worker_option = click.option("--worker", metavar="N", help="Which node, from 0. Default: 0.")
vm_option = click.option("--vm", metavar="NAME", help="A kept cloud machine, in place of a run.")


def run_or_allocation(function: Function) -> Function:
    """The argument and the options that `_worker` takes."""
    no_queue = click.option("--no-queue", is_flag=True, help="Fail if a new allocation cannot start now.")
    name = click.option("--name", "own_name", metavar="NAME", help="A name for the new allocation.")
    subject = click.argument("name", required=False, metavar="[RUN | JOB]", shell_complete=completer("runs"))
    return subject(worker_option(name(job_options(new_run=False)(no_queue(function)))))


def enter(
    name: str | None, vm: str | None, on: str | None, worker: str | None, words: Sequence[str], as_json: bool = False
) -> int:
    """Runs `words` in a run or on a machine, or without any a shell."""
    from offsite.operations.access.commands import execute, find_workers

    workers = find_workers(workspace(), name, vm, on, worker, several=bool(words), or_ended=True)
    if not as_json:
        return execute(workers, words, Console())
    from offsite.cli.streams import tail_of

    with tail_of(1) as stdout, tail_of(2) as stderr:
        status = execute(workers, words, Console())
    tails, more = {"stdout": stdout, "stderr": stderr}, "Leave out --json for all of it."
    cut = [
        f"`{key}` is the end of {format_size(own.size)}. {more}"
        for key, own in tails.items()
        if own.size > len(own.data)
    ]
    texts = {key: own.data.decode("utf-8", "replace") for key, own in tails.items()}
    print_json({"exit_code": status, **texts, **({"cut": cut} if cut else {})})
    return status


@contextlib.contextmanager
def _worker(purpose: str, name: str | None, worker: str | None, options: dict[str, Any]) -> Iterator["WorkerHandle"]:
    """Of a run, or else of a new allocation for the named job or for none."""
    from offsite.operations.access.commands import find_workers
    from offsite.operations.runs.find import last_seen_at, runs_named

    may_queue, own_name = not options.pop("no_queue"), options.pop("own_name")
    flags = flags_from({**options, "name": own_name})
    resources = sorted(set(flags) - {"on", "vm"})
    is_job = name in workspace().config.job_names
    if name and is_job and not flags:  # a live run of the same name comes first
        runs = runs_named(workspace(), name, last_seen_at(workspace(), name)).runs
        is_job = not any(run.status["ended"] is False for run in runs)
    if name and not is_job and resources:
        fact = f"{name} is not a job, and `{resources[0]}` is for a new allocation."
        raise UsageError(fact, "", f"Name a job of offsite.toml, or enter a run with `offsite {purpose} {name}`.")
    is_machine = not name and not resources and "vm" in flags and purpose == "shell"
    if is_machine or (name and not is_job):
        yield find_workers(workspace(), name, flags.get("vm"), flags.get("on"), worker, or_ended=purpose == "shell")[0]
    elif worker not in (None, "0"):
        hint = "From another terminal, `offsite shell RUN --worker N` enters its other nodes."
        raise UsageError("A new allocation opens on its first node.", "", hint, "no_worker")
    else:
        from offsite.cli.summary import print_launched
        from offsite.operations.access.allocation import allocation

        with allocation(workspace(), name, flags, purpose, may_queue, Console(True), print_launched) as handle:
            yield handle


class RunThenCommand(click.Command):
    """Options may stand on either side of the run's name, and end at the command's first word."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        if not ctx.resilient_parsing:
            given = self.make_parser(ctx).parse_args(list(args))[0]
            words = given.get("words")
            count = len(words) if isinstance(words, tuple | list) else 0
            before, after = args[: len(args) - count], args[len(args) - count :]
            if after and before[-1:] != ["--"] and not isinstance(given.get("vm"), str):
                args = [*before, f"--run={after[0]}", *after[1:]]
        return super().parse_args(ctx, args)


@command("exec", cls=RunThenCommand)
@click.argument("words", nargs=-1, metavar="RUN [--] COMMAND...", shell_complete=completer("runs"))
@click.option("--run", "name", hidden=True)
@click.option("--worker", metavar="N|all", help="Which node, from 0, or every one. Default: 0.")
@vm_option
@on_option
@json_flag
def exec_command(
    words: tuple[str, ...], name: str | None, worker: str | None, vm: str | None, on: str | None, as_json: bool
) -> int:
    """Run a command in a live run's folder, with its variables, its environment or container and its GPUs.

    The streams and the exit status are the command's. It ends with the run, or when you leave.

    Of an ended run you get the folder, the code and the environment, but no GPUs. On a cluster that is the login node.
    """
    if not words or not (name or vm):
        raise UsageError("`exec` needs a run and a command.", "", "For example: offsite exec RUN -- nvidia-smi")
    return enter(name, vm, on, worker, words, as_json)


@command("shell")
@run_or_allocation
def shell(name: str | None, worker: str | None, **options: Any) -> int:
    """Open a shell in a live run, in an ended run's folder, or in a new allocation with a job's code and environment.

    \b
      offsite shell RUN [--worker N]
      offsite shell --on hpc [JOB] --gpus 1 --time 1h
      offsite shell --vm NAME

    A new allocation is released when you leave, and also when the connection is lost.
    """
    from offsite.operations.access.commands import execute

    with _worker("shell", name, worker, options) as handle:
        return execute([handle], [], Console())


@command("attach")
@run_argument()
@on_option
def attach(name: str | None, on: str | None) -> int:
    """Attach to the terminal of a run started with --tmux. Ctrl-B then D detaches; Ctrl-C reaches the job."""
    from offsite.operations.access import commands
    from offsite.operations.runs.find import select_one

    return commands.attach(select_one(workspace(), name, on))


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
    from offsite.channel.tunnel import listen
    from offsite.operations.access import commands, services

    if len(names) > 1 or not (names or vm):
        raise UsageError("`forward` needs one run and one port.", "", "For example: offsite forward RUN 8000")
    (handle,) = commands.find_workers(workspace(), names[0] if names else None, vm, on, worker)
    with listen(local_port, port) as listener:
        services.forward(handle, port, listener, Console())


@command("tensorboard")
@click.argument("names", nargs=-1, metavar="[RUN]...", shell_complete=completer("runs"))
@port_option
@on_option
def tensorboard(names: tuple[str, ...], local_port: int | None, on: str | None) -> None:
    """Open TensorBoard on live or ended runs and sweeps, from any targets. Default: the latest run.

    It runs on this machine, on copies of the event files that are kept up to date.
    """
    from offsite.operations.access.tensorboard import serve
    from offsite.operations.runs.find import distinct, select

    runs = distinct([run.require_readable() for name in names or [None] for run in select(workspace(), name, on)])
    serve(runs, local_port, Console())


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
    from offsite.channel.tunnel import listen
    from offsite.operations.access import services

    if install_kernel:
        with _worker("jupyter", name, worker, options) as handle:
            return services.install_kernel(handle, Console())
    with listen(local_port, services.JUPYTER_PORT) as listener, _worker("jupyter", name, worker, options) as handle:
        services.jupyter(handle, listener, Console())
    return 0
