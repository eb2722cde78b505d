"""`top`."""

import sys

from offsite.cli.common import client, command, on_option, workspace
from offsite.shared.errors import UsageError


@command("top")
@on_option
def top(on: str | None) -> int:
    """Watch every target's GPUs, this project's runs, and the chosen run's log, GPU use and metric.

    Arrow keys choose a run. s stops it, p pulls its results, o opens a shell in it, l enlarges the log, q quits.
    """
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        hint = "In a script, use `offsite ps` and `offsite gpus`."
        raise UsageError("`top` needs a terminal.", "", hint, "no_terminal")
    from offsite.cli.top.app import Top  # shell completion loads this module, and Textual is slow to import

    workspace().providers(on)  # a wrong name is an error, not an empty screen
    client().options.may_prompt = False  # ssh's questions would be drawn over
    app = Top(workspace(), on)
    app.run()
    return app.return_code or 0
