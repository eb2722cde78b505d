"""`stop`, `rm` and `clean`."""

import click

from offsite.cli.common import command, completer, json_option, on_option, workspace
from offsite.cli.console import Console, print_json, say, warn
from offsite.shared.text import plain


@command("stop")
@click.argument("names", nargs=-1, metavar="RUN...", shell_complete=completer("runs"))
@click.option("--all", "everything", is_flag=True, help="Every live run of this project.")
@click.option("--force", is_flag=True, help="Record it as lost if its host is gone, or no longer the same machine.")
@on_option
@json_option
def stop(names: tuple[str, ...], everything: bool, force: bool, on: str | None, as_json: bool) -> int:
    """End runs or sweeps, and return once they are gone. The job gets SIGTERM, and SIGKILL after its grace."""
    from offsite.cli import summary
    from offsite.operations.runs import control, find

    if bool(names) == everything:
        raise click.UsageError("Name a run, or pass --all.")
    listed, unreachable = find.list_runs(workspace(), on) if everything else ([], {})
    live = [run for run in listed if run.status["ended"] is False]
    runs = [run for run in live if run.endpoint not in unreachable]
    runs += [run for name in names for run in find.select(workspace(), name, on, exact=True)]
    had_ended = {run.name for run in runs if run.status["ended"]}
    runs = control.stop(runs, Console(), force=force)
    for endpoint, error in unreachable.items():
        warn(f"Nothing could be stopped on {find.describe_problem(endpoint, error)}")
    if as_json:
        print_json(summary.as_value(runs, names[0]) if len(names) == 1 else [run.public() for run in runs])
    ended = [run for run in runs if run.name not in had_ended]
    for run in ended[:20]:
        say(f"{run.name} {plain(run.status['state'])}")
        if run.status.get("_unarchived"):
            warn(plain(run.status["message"]))
    if not runs or len(ended) > 20:
        say(f"{len(ended)} runs have ended." if runs else "No run is live.")
    if len(runs) == 1 and had_ended:
        say(f"{runs[0].name} {plain(runs[0].status['state'])} earlier.")
    elif had_ended:
        say(f"{len(had_ended)} had ended earlier.")
    return 125 if any(run.endpoint in unreachable for run in live) else 0


@command("rm")
@click.argument("names", nargs=-1, required=True, metavar="RUN...", shell_complete=completer("runs"))
@click.option("-f", "--force", is_flag=True, help="Stop a live run first, and forget one whose host is gone.")
@on_option
@json_option
def rm(names: tuple[str, ...], force: bool, on: str | None, as_json: bool) -> None:
    """Delete runs from their hosts: records, logs and work folders, with any results that were not pulled.

    Pulled results, an archive, a fixed output folder and an in-place folder stay. So does a run that another
    is waiting for.
    """
    from offsite.operations.runs import control, find
    from offsite.operations.runs.dependants import refuse_if_needed

    runs = [run for name in names for run in find.select(workspace(), name, on, exact=True)]
    refuse_if_needed(runs, force)
    if force:
        control.remove_by_force(runs, Console())
    else:
        control.remove(runs, Console())
    if as_json:
        print_json([run.public() for run in runs])
    say(f"Removed {plain(', '.join(names))}.")


@command("clean")
@on_option
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
def clean(on: str | None, dry_run: bool, as_json: bool) -> int:
    """Collect leftovers: what lost runs left running, unused code and environments, and forgotten cloud machines."""
    from offsite.operations.runs import control

    hosts = control.clean(workspace(), on, dry_run, Console())
    if as_json:
        print_json(hosts)
    for host in [] if as_json else hosts:
        for line in host["removed"]:
            click.echo(plain(f"{host['host']}: {'(dry run) ' * dry_run}{line}"))
        if host["error"]:
            warn(f"{host['host']}: {host['error']}")
    if not any(host["removed"] or host["error"] for host in hosts):
        say("There is nothing to collect.")
    return 125 if any(host["error"] for host in hosts) else 0
