"""What most commands share: the workspace, and a few options."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from offsite.shared.errors import OffsiteError

from .invocation import Invocation, set_debug

if TYPE_CHECKING:
    from offsite.channel.client import Client
    from offsite.operations.runs.workspace import Workspace

Function = TypeVar("Function", bound=Callable[..., Any])


def workspace() -> "Workspace":
    """The running command's."""
    return _invocation().workspace


def client() -> "Client":
    return _invocation().client


def _invocation() -> Invocation:
    return click.get_current_context().find_root().ensure_object(Invocation)


def completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes "runs", "targets" or "jobs" from local files."""

    def complete(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
        from .commands.completion import candidates

        return [] if kind == "jobs" and ctx.params.get("words") else candidates(kind, start)

    return complete


def seconds(_: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """A callback for an option that takes a duration."""
    from offsite.config.units import parse_duration

    try:
        return None if text is None else parse_duration(text)
    except OffsiteError as error:
        raise click.BadParameter(f"{error.fact} {error.hint}", param=parameter) from None


def command(name: str, **settings: Any) -> Callable[[Callable[..., Any]], click.Command]:
    """`click.command`, with --debug."""
    debug = click.option("--debug", is_flag=True, expose_value=False, callback=set_debug, hidden=True)
    return lambda function: click.command(name, **settings)(debug(function))


def run_argument(required: bool = False) -> Callable[[Function], Function]:
    metavar = "RUN" if required else "[RUN]"
    return click.argument("name", required=required, metavar=metavar, shell_complete=completer("runs"))


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
on_option = click.option(
    "--on", metavar="TARGET", shell_complete=completer("targets"), help="Ask only this target or host."
)
