"""What most commands share: the workspace, a few options, completion and the layout of --help."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from offsite.config.units import parse_duration, parse_size
from offsite.shared.errors import OffsiteError

from .invocation import Invocation, set_debug

if TYPE_CHECKING:
    from offsite.channel.client import Client
    from offsite.operations.runs.workspace import Workspace

Function = TypeVar("Function", bound=Callable[..., Any])

# The headings of --help, for a command with more than FEW_OPTIONS.
OPTION_GROUPS = {
    "Common options": "--on --gpus --time --idle --name --sync --worker --port --install-kernel --detach --dry-run -o",
    "Resources": "--gpu-memory --gpu-ids --force --nodes --cpus --memory --partition",
    "Code and environment": "--ref --in-place --image --env --secret --env-file --set --config --data",
    "Runs that build on runs": "--needs --input",
    "The record": "--tag --note --metric",
    "Checkpoints and long jobs": "--attempts --stall --checkpoint --resume-args",
    "Sweeps": "--sweep --grid --search --trials --seed --parallel --early-stop --mean-over",
    "Cloud machines": "--tpu --spot --keep --vm",
    "How it starts": "--fresh --replace --no-queue --confirm --tmux",
    "Output": "--json --limit --help",
}
FEW_OPTIONS = 15


def workspace() -> "Workspace":
    """The running command's."""
    return click.get_current_context().find_root().ensure_object(Invocation).workspace


def client() -> "Client":
    return click.get_current_context().find_root().ensure_object(Invocation).client


def completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes "runs", "targets", "jobs" or "pipelines" from local files, so a dead host never stalls a Tab."""

    def complete(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
        try:
            names = [] if kind == "jobs" and ctx.params.get("words") else dict.fromkeys(_names(kind))
        except (OffsiteError, OSError):
            return []
        before, comma, last = start.rpartition(",")
        # A name lands on the user's command line unquoted, and may come from a host or from somebody else's project.
        return [
            before + comma + name for name in names if name.startswith(last) and re.fullmatch(r"\w[\w@./+-]*", name)
        ]

    return complete


def _names(kind: str) -> list[str]:
    from offsite.config.load import load
    from offsite.config.ssh_hosts import known_aliases
    from offsite.operations.runs.index import Index

    config = load()
    if kind == "runs":
        statuses = sorted(Index(config.project.name).all_statuses(), key=lambda status: -(status["created_at"] or 0))
        return [name for status in statuses for name in (status["name"].partition("/")[0], status["name"])]
    if kind == "targets":
        hosts = [host for target in config.targets.values() for host in target.hosts]
        statuses = Index(config.project.name).all_statuses()
        holds = [status["name"] for status in statuses if status.get("_takes_runs")]
        return [*config.targets, *holds, "local", *hosts, *known_aliases()]
    return list(config.pipelines) if kind == "pipelines" else config.job_names


def read_by(parse: Callable[[str], float]) -> Callable[[click.Context, click.Parameter, str | None], float | None]:
    """A callback for an option that takes a duration or a size."""

    def read(_: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
        try:
            return None if text is None else parse(text)
        except OffsiteError as error:
            raise click.BadParameter(f"{error.fact} {error.hint}", param=parameter) from None

    return read


class _GroupedHelp(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        rows = {max(each.opts, key=len): row for each in options if (row := each.get_help_record(ctx))}
        if len(rows) <= FEW_OPTIONS:
            return super().format_options(ctx, formatter)
        width = max(len(usage) for usage, _ in rows.values())
        for heading, flags in (*OPTION_GROUPS.items(), ("Other options", " ".join(rows))):
            if group := [rows.pop(flag) for flag in flags.split() if flag in rows]:
                with formatter.section(heading):
                    formatter.write_dl([(usage.ljust(width), text) for usage, text in group])
        return None


def command(
    name: str, cls: type[click.Command] = click.Command, **settings: Any
) -> Callable[[Callable[..., Any]], click.Command]:
    """`click.command`, with --debug and with headings in a long --help."""
    debug = click.option("--debug", is_flag=True, expose_value=False, callback=set_debug, hidden=True)
    grouped: type[click.Command] = type(cls.__name__, (_GroupedHelp, cls), {})
    return lambda function: click.command(name, grouped, **settings)(debug(function))


def run_argument(required: bool = False) -> Callable[[Function], Function]:
    metavar = "RUN" if required else "[RUN]"
    return click.argument("name", required=required, metavar=metavar, shell_complete=completer("runs"))


def json_option(function: Function) -> Function:
    """--json, with the --limit that `print_json` keeps to."""

    def note(ctx: click.Context, _: click.Parameter, limit: int | None) -> None:
        if limit and not ctx.params.get("as_json"):
            raise click.UsageError("--limit shortens the output of --json, so it needs that too.", ctx)
        ctx.meta["limit"] = limit

    text = "With --json: at most N entries, and long fields cut short."
    limit = click.option("--limit", type=click.IntRange(1), metavar="N", expose_value=False, callback=note, help=text)
    return json_flag(limit(function))


seconds, size = read_by(parse_duration), read_by(parse_size)
json_flag = click.option("--json", "as_json", is_flag=True, is_eager=True, help="Print one JSON value.")
on_option = click.option(
    "--on", metavar="TARGET", shell_complete=completer("targets"), help="Ask only this target or host."
)
