"""`init`, `doctor`, `schema` and `completion`."""

import json
import os

import click
from click.shell_completion import get_completion_class

from offsite.cli.common import command, json_flag, json_option, on_option, workspace
from offsite.cli.console import print_json, say, styled
from offsite.shared.errors import UsageError
from offsite.shared.replies import HostFindings
from offsite.shared.text import plain

COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}
INDENT = "\n" + " " * 23
SHELLS = ("bash", "zsh", "fish")


@command("init")
@click.option("--dry-run", is_flag=True, help="Print the file, and write nothing.")
@json_flag
def init(dry_run: bool, as_json: bool) -> None:
    """Write a first offsite.toml from the project's files, its batch scripts and ~/.ssh/config."""
    from offsite.config.project import PROJECT_FILE
    from offsite.operations.inputs.project_files import list_project
    from offsite.operations.starter_config import draft_config

    config = workspace().config
    path = config.project.root / PROJECT_FILE
    if path.exists() and not dry_run:
        raise UsageError(f"{path} already exists.", hint="Edit it, or see what `offsite init --dry-run` would write.")
    listing = list_project(config.project.root, [])
    text = draft_config(config, listing.modes, listing.skipped)
    if not dry_run:
        with path.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
    if as_json:
        print_json({"path": str(path), "text": text})
    else:
        click.echo(plain(text), nl=False)
    if not dry_run:
        job = text.partition("\n[jobs.")[2].partition("]")[0]
        target = text.partition("\n[targets.")[2].partition("]")[0]
        on = f" --on {target}" if target else ""
        say(plain(f"\nWrote {path}. `offsite doctor` checks its targets.\nNext: offsite run {job}{on} --dry-run"))


@command("doctor")
@on_option
@json_option
def doctor(on: str | None, as_json: bool) -> int:
    """Check login, Python, scheduler, GPUs, container tools, disk space, quota, and whether a logout kills jobs.

    By default every configured target is checked, or this machine if there is none. Any fault gives exit status 125.
    """
    from offsite.operations.reports.doctor import check_targets

    hosts = []
    for host in check_targets(workspace(), on):
        hosts.append(host)
        if not as_json:
            _print_host(host)
    faulty = [host["host"] or host["target"] for host in hosts if not host["ok"]]
    if as_json:
        print_json(hosts)
    else:
        say(plain(f"There are faults on {', '.join(faulty)}.") if faulty else "No faults.")
    if not on and not workspace().config.target_names:
        say("No target is configured. Check a host with `offsite doctor --on HOST`, or run `offsite init`.")
    return 125 if faulty else 0


def _print_host(host: HostFindings) -> None:
    name = host["host"] or host["target"]
    click.echo(styled(name, bold=True) + ("" if name == host["target"] else plain(f" (target {host['target']})")))
    for check in host["checks"]:
        text = plain(check["detail"] + (f"\nCure: {check['cure']}" if check["cure"] else "")).replace("\n", INDENT)
        status = styled(check["status"].ljust(9), COLOURS.get(check["status"]))
        click.echo(f"  {status}{plain(check['check']):12}{text}")


@command("schema")
def schema() -> None:
    """Print the JSON Schema of offsite.toml, for an editor to check and complete it."""
    from offsite.config.reference.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))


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
