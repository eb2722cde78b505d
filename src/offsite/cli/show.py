"""`show`."""

from typing import TYPE_CHECKING

from .common import command, json_option, on_option, run_argument, workspace
from .console import print_fields, print_json

if TYPE_CHECKING:
    from ..runs.find import Found


@command("show")
@run_argument()
@on_option
@json_option
def show(name: str | None, on: str | None, as_json: bool) -> None:
    """Explain a run: its settings, and why it waits or failed."""
    from ..runs.find import select
    from .summary import as_value

    runs = select(workspace(), name, on)
    if as_json:
        print_json(as_value(runs))
    for found in [] if as_json else runs:
        print_fields(list(found.public().items()))


def print_cause(found: "Found") -> None:
    """After a run has failed: its cause and the cure, on stderr."""
