"""Finds runs and GPUs, and waits for several runs."""

from typing import TYPE_CHECKING, Any

from offsite.operations.runs import find
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError
from offsite.shared.records.labels import check_labels

from .arguments import Duration, Texts, seconds_of, texts_of
from .launched import Subjects, each_of
from .run_object import Run
from .session import client, warn
from .sweep_object import Sweep
from .waiting import wait_for

if TYPE_CHECKING:
    from offsite.operations.budgets.usage import Usage


def get(name: str | None = None, *, on: str | None = None) -> Run:
    """One run, by its name, id, unique prefix or W&B run name. By default, the project's latest."""
    with client.task("ask"):
        first, *others = find.select(Workspace(client), name, on)
    if others:
        hint = f"offsite.get_sweep({first.group!r}) returns all of them, and offsite.get({first.name!r}) returns one."
        raise UsageError(f"{first.group} is a sweep of {len(others) + 1} trials.", "", hint, "ambiguous")
    return Run(first.require_readable())


def get_sweep(name: str, *, on: str | None = None) -> Sweep:
    """The sweep of exactly this name, wherever it was launched from."""
    with client.task("ask"):
        found = find.select(Workspace(client), name, on, exact=True)
    if found[0].group != name or found[0].name == name:
        raise UsageError(f"{name} is one run, and no sweep.", "", f"offsite.get({name!r}) returns it.", "no_sweep")
    return Sweep(found, on)


def runs(
    name: str | None = None,
    *,
    on: str | None = None,
    all: bool = False,
    tag: Texts | None = None,
    state: Texts | None = None,
    since: Duration | None = None,
    grep: Texts | None = None,
) -> list[Run]:
    """The project's live and recent runs, oldest first, or the trials of the sweep `name`.

    Filters search all its runs. A run must have each `tag`, be in one `state`, have been live `since` ("2w"), and have
    each text of `grep` in its name, command, settings, tags or note.
    """
    from offsite.operations.reports.filters import RunFilter, read_states

    seconds = None if since is None else seconds_of(since, "since")
    wanted = RunFilter(texts_of(tag, "tag"), read_states(texts_of(state, "state")), seconds, texts_of(grep, "grep"))
    check_labels(wanted.tags, None)
    is_filtered, workspace = any(wanted) or seconds is not None, Workspace(client)
    with client.task("ask"):
        if name:
            listing = find.RunListing(find.select(workspace, name, on), {})
        else:
            listing = find.list_runs(workspace, on, all or is_filtered)
    warn(*(find.describe_problem(*each) for each in listing.unreachable.items()))
    return [Run(run) for run in listing.runs if not is_filtered or wanted.accepts(run.status)]


def wait(*runs: Subjects, timeout: Duration | None = None, first: bool = False) -> list[Run]:
    """Waits until all these runs have ended, or with `first` until any has. Returns those that have, in their order.

    Each argument is a run, a sweep, a name, or a list of those. Raises BusyError after `timeout` seconds.
    """
    awaited: list[Run] = []
    with client.task("ask"):
        for each in each_of(runs):
            if isinstance(each, Run):
                awaited.append(each)
            elif isinstance(each, Sweep):
                each._current()
                awaited += each
            else:
                awaited += map(Run, find.select(Workspace(client), str(each)))
    wait_for(awaited, timeout, first)
    return [run for run in dict.fromkeys(awaited) if run._run.status["ended"]]


def gpus(on: str | None = None) -> list[dict[str, Any]]:
    """Who has which GPU, host by host, as `offsite gpus --json` has it."""
    from offsite.operations.reports.gpus import survey

    with client.task("ask"):
        return [dict(host) for host in survey(Workspace(client), on)]


def usage() -> "Usage":
    """What the project has spent, and what is left of its budget, as `offsite usage --json` has it."""
    from offsite.operations.budgets.usage import usage

    with client.task("ask"):
        return usage(Workspace(client))
