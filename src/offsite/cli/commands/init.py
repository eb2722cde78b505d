"""`init` and `schema`."""

import json

import click

from offsite.cli.common import command, workspace
from offsite.cli.console import plain, say
from offsite.shared.errors import UsageError


@command("init")
@click.option("--dry-run", is_flag=True, help="Print the file, and write nothing.")
def init(dry_run: bool) -> None:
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
    click.echo(plain(text), nl=False)
    if not dry_run:
        job = text.partition("\n[jobs.")[2].partition("]")[0]
        target = text.partition("\n[targets.")[2].partition("]")[0]
        on = f" --on {target}" if target else ""
        say(plain(f"\nWrote {path}. `offsite doctor` checks its targets.\nNext: offsite run {job}{on} --dry-run"))


@command("schema")
def schema() -> None:
    """Print the JSON Schema of offsite.toml, for an editor to check and complete it."""
    from offsite.config.reference.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
