"""`completion`."""

import os

import click
from click.shell_completion import get_completion_class

from offsite.cli.common import command

SHELLS = ("bash", "zsh", "fish")


@command("completion")
@click.argument("shell", required=False, type=click.Choice(SHELLS))
def completion(shell: str | None) -> None:
    """Print the script that completes commands, options, jobs, targets and runs. The default shell is $SHELL.

    \b
      bash   in ~/.bashrc:   eval "$(offsite completion bash)"
      zsh    in ~/.zshrc:    eval "$(offsite completion zsh)"     (after compinit)
      fish   offsite completion fish > ~/.config/fish/completions/offsite.fish
    """
    kind = get_completion_class(shell or os.path.basename(os.environ.get("SHELL", "")))
    if kind is None:
        raise click.UsageError(f"Name the shell: {', '.join(SHELLS)}.")
    script = kind(click.get_current_context().find_root().command, {}, "offsite", "_OFFSITE_COMPLETE").source()
    # The words of a job's command are mostly files, which bash offers only if told to.
    click.echo(script.replace("complete -o nosort", "complete -o default -o nosort"))
