"""`completion`, and the names that it offers. Only local files are read, so a dead host never stalls a Tab."""

import os
import re

import click

from offsite.cli.common import command
from offsite.shared.errors import OffsiteError

SHELLS = ("bash", "zsh", "fish")
# A name lands on the user's command line unquoted, and may come from a host or from somebody else's project.
HARMLESS = re.compile(r"\w[\w@./+-]*")


@command("completion")
@click.argument("shell", required=False, type=click.Choice(SHELLS))
def completion(shell: str | None) -> None:
    """Print the script that completes commands, options, jobs, targets and runs. The default shell is $SHELL.

    \b
      bash   in ~/.bashrc:   eval "$(offsite completion bash)"
      zsh    in ~/.zshrc:    eval "$(offsite completion zsh)"     (after compinit)
      fish   offsite completion fish > ~/.config/fish/completions/offsite.fish
    """
    from click.shell_completion import get_completion_class

    from offsite.cli import offsite

    kind = get_completion_class(shell or os.path.basename(os.environ.get("SHELL", "")))
    if kind is None:
        raise click.UsageError(f"Name the shell: {', '.join(SHELLS)}.")
    script = kind(offsite, {}, "offsite", "_OFFSITE_COMPLETE").source()
    # The words of a job's command are mostly files, which bash offers only if told to.
    click.echo(script.replace("complete -o nosort", "complete -o default -o nosort"))


def candidates(kind: str, start: str) -> list[str]:
    """`kind` is "runs", "targets", "jobs" or "pipelines". A broken config offers nothing."""
    try:
        names = _names(kind)
    except (OffsiteError, OSError):
        return []
    before, comma, last = start.rpartition(",")
    return [
        before + comma + name for name in dict.fromkeys(names) if name.startswith(last) and HARMLESS.fullmatch(name)
    ]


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
        return [*config.targets, "local", *hosts, *known_aliases()]
    return list(config.pipelines) if kind == "pipelines" else config.job_names
