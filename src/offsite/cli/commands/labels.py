"""`tag` and `note`."""

from typing import TYPE_CHECKING

import click

from offsite.cli import summary
from offsite.cli.common import command, json_option, on_option, run_argument, workspace
from offsite.cli.console import Console, print_json, say, warn
from offsite.config.text import nearest
from offsite.shared.text import plain

if TYPE_CHECKING:
    from offsite.operations.runs.find import LocatedRun


@command("tag")
@run_argument(required=True)
@click.argument("tags", nargs=-1, required=True, metavar="TAG...")
@click.option("--remove", is_flag=True, help="Take these tags off.")
@on_option
@json_option
def tag(name: str, tags: tuple[str, ...], remove: bool, on: str | None, as_json: bool) -> None:
    """Add tags to a live or ended run, or to each trial of a sweep. `offsite ps --tag TAG` then finds it."""
    from offsite.operations.runs.find import select
    from offsite.operations.runs.labels import change_labels

    runs = select(workspace(), name, on, exact=True)
    had = {each for run in runs for each in run.status["tags"]}
    runs = change_labels(runs, {"remove": list(tags)} if remove else {"add": list(tags)}, Console())
    for missing in (each for each in tags if remove and each not in had):
        near = nearest(missing, had - set(tags))
        warn(f"{_subject(runs)} had no tag {missing[:100]}." + (f" Did you mean {near}?" if near else ""))
    shared = [each for each in runs[0].status["tags"] if all(each in run.status["tags"] for run in runs)]
    say(plain(f"Tags of {_subject(runs)}: {', '.join(shared) or 'none'}"))
    if as_json:
        print_json(summary.as_value(runs, name))


@command("note")
@run_argument(required=True)
@click.argument("text")
@on_option
@json_option
def note(name: str, text: str, on: str | None, as_json: bool) -> None:
    """Write a remark on a live or ended run, or on each trial of a sweep.

    It replaces the run's earlier note. An empty TEXT removes it.
    """
    from offsite.operations.runs.find import select
    from offsite.operations.runs.labels import change_labels

    runs = select(workspace(), name, on, exact=True)
    earlier = {run.status["note"] for run in runs} - {None, text}
    runs = change_labels(runs, {"note": text or None}, Console())
    say(f"The note of {_subject(runs)} is {'saved' if text else 'removed'}.")
    for each in sorted(map(str, earlier)):
        say(f"  It was: {plain(each)}")
    if as_json:
        print_json(summary.as_value(runs, name))


def _subject(runs: list["LocatedRun"]) -> str:
    return runs[0].name if len(runs) == 1 else f"{runs[0].group} ({len(runs)} trials)"
