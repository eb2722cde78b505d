"""`skill`."""

import click

from offsite.cli.common import command, json_flag, workspace
from offsite.cli.console import print_json, say
from offsite.shared.text import plain


@command("skill")
@click.option("--install", is_flag=True, help="Write it to .agents/skills and .claude/skills in the project.")
@click.option("--force", is_flag=True, help="With --install: replace a copy that has been edited.")
@json_flag
def skill(install: bool, force: bool, as_json: bool) -> None:
    """Print the SKILL.md that teaches a coding agent to use offsite, or install it where such agents look for it."""
    from offsite.operations import skill

    if force and not install:
        raise click.UsageError("--force goes with --install.")
    if not install:
        if as_json:
            print_json({"text": skill.text()})
        else:
            click.echo(skill.text(), nl=False)
        return
    copies = skill.install(workspace().project.root, force)
    if as_json:
        print_json([{"path": str(path), "changed": changed} for path, changed in copies.items()])
    for path, changed in copies.items():
        say(plain(f"Wrote {path}." if changed else f"{path} is up to date."))
