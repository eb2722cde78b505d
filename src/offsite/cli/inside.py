"""`attach`, `exec` and `shell`."""

from .common import command, on_option, run_argument, workspace


@command("attach")
@run_argument()
@on_option
def attach(name: str | None, on: str | None) -> int:
    """Attach to the terminal of a run started with --tmux. Ctrl-B then D detaches; Ctrl-C reaches the job."""
    from ..runs import inside_terminal
    from ..runs.find import select_one

    return inside_terminal.attach(select_one(workspace(), name, on))
