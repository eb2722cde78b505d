"""`ps`."""

import click

from offsite.cli.common import command, json_option, on_option, run_argument, seconds, workspace
from offsite.cli.console import print_json, say, warn
from offsite.config.text import nearest
from offsite.shared.text import plain


@command("ps")
@run_argument()
@on_option
@click.option("-a", "--all", "everything", is_flag=True, help="Every run, not only the live and the 20 last to end.")
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only runs that have this tag.")
@click.option(
    "--state", "states", metavar="STATE", multiple=True, help="Only runs in this state: failed, or failed,lost."
)
@click.option("--since", metavar="TIME", callback=seconds, help="Only runs that were live in this last period: 2w.")
@click.option(
    "--grep",
    "texts",
    metavar="TEXT",
    multiple=True,
    help="Only runs with this in their name, command, settings, tags or note.",
)
@json_option
def ps(
    name: str | None,
    on: str | None,
    everything: bool,
    tags: tuple[str, ...],
    states: tuple[str, ...],
    since: float | None,
    texts: tuple[str, ...],
    as_json: bool,
) -> None:
    """List this project's live and recent runs, or one sweep's trials. A ? marks a state that could not be checked.

    Filters search all of the project's runs, and a run must pass each of them.
    """
    from offsite.operations.runs.find import describe_problem, list_runs, select

    wanted = None
    if tags or states or texts or since is not None:
        from offsite.operations.reports.filters import RunFilter, read_states
        from offsite.shared.records.labels import check_labels

        check_labels(tags, None)
        wanted = RunFilter(tags, read_states(states), since, texts)
    everything = everything or wanted is not None
    found, unreachable = (select(workspace(), name, on), {}) if name else list_runs(workspace(), on, everything)
    for endpoint, error in unreachable.items():
        warn(describe_problem(endpoint, error))
    listed = [run for run in found if not wanted or wanted.accepts(run.status)]
    if as_json:
        print_json([run.public() for run in listed], lambda run: (bool(run["ended"]), -(run["launched_at"] or 0)))
    elif listed:
        from offsite.cli.run_table import print_runs

        print_runs(listed, found, fold_sweeps=not name)
    elif found:
        known = {tag for run in found for tag in run.status["tags"]}
        near = next(filter(None, (nearest(tag, known) for tag in tags if tag not in known)), None)
        say(f"No run matches, of {len(found):,}." + (f" Did you mean the tag {plain(near)}?" if near else ""))
    elif unreachable or on:
        say(f"No run of project {workspace().project.name} was found on {plain(on or 'the hosts that answered')}.")
    else:
        say(f"Project {workspace().project.name} has no runs. Start one with `offsite run COMMAND`.")
