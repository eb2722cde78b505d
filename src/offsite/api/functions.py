"""Launches and finds runs."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.planning.resolved_job import is_bayes, new_request
from offsite.operations.reports.gpus import survey
from offsite.operations.runs import find
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError

from .arguments import Word, flags_of, words_of
from .run_object import Run
from .session import Collector, client, warn_of


def run(
    command: str | os.PathLike[str] | Sequence[Word] | None = None,
    *,
    job: str | None = None,
    fresh: bool = False,
    replace: bool = False,
    queue: bool = True,
    **keys: Any,
) -> Run:
    """Launches a command (a string for bash, or exact words) or a named job, with any keys of offsite.toml.

    Returns once it has started or is queued. For a sweep that is the first trial; `runs(name)` has them all.
    A sweep with `method: bayes` needs its client, so the call returns only once the last trial has been launched.
    """
    workspace = Workspace(client)
    words = command if command is None or isinstance(command, str) else words_of(command)
    request = new_request(workspace, job, flags_of({**keys, "command": words}), [])
    name = request.flags.get("name") or request.table.get("name")
    options, reporter, bayes = LaunchOptions(fresh, replace, queue), Collector(), None
    if is_bayes(request.sweep, workspace.project):
        from offsite.operations.launching.bayes_launch import BayesLaunch

        bayes = BayesLaunch(workspace, request, options, reporter)
    launch = bayes or Launch(workspace, request, options, reporter)
    with client.lock("name", str(name) if name else object()), client.task("transfer", launches=True):
        if launch.plan().resolved.job.is_sweep:  # which of its earlier trials run again, and which do not
            launch.submission.notices += reporter.said
        launch.start()
    warn_of(launch)
    if bayes:
        with client.task("wait", launches=True):
            bayes.follow(to_the_end=False)
        if bayes.failure:
            raise bayes.failure
    first, *others = launch.runs
    if others:
        warnings.warn(
            f"{launch.name} is a sweep of {len(others) + 1} trials, and offsite.run returns only the first, "
            f"{first.name}. Its wait() and pull() cover that trial alone. offsite.runs({launch.name!r}) returns all.",
            stacklevel=2,
        )
    return Run(first)


def get(name: str | None = None, *, on: str | None = None) -> Run:
    """By name, id, unique prefix or W&B run name. By default, the project's latest."""
    with client.task("ask"):
        first, *others = find.select(Workspace(client), name, on)
    if others:
        hint = f"offsite.runs({first.group!r}) returns all of them, and offsite.get({first.name!r}) returns one."
        raise UsageError(f"{first.group} is a sweep of {len(others) + 1} trials.", "", hint, "ambiguous")
    return Run(first.require_readable())


def runs(name: str | None = None, *, on: str | None = None, all: bool = False) -> list[Run]:
    """The project's live and recent runs, oldest first, or the trials of the sweep `name`."""
    workspace = Workspace(client)
    with client.task("ask"):
        return list(map(Run, find.select(workspace, name, on) if name else find.list_runs(workspace, on, all).runs))


def gpus(on: str | None = None) -> list[dict[str, Any]]:
    """As `offsite gpus --json`."""
    with client.task("ask"):
        return [dict(host) for host in survey(Workspace(client), on)]
