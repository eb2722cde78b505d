"""Starts runs, sweeps and holds."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from offsite.channel.client import Client
from offsite.config.flags import merge
from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.launching.summary import Plan, plan_of
from offsite.operations.planning.resolved_job import JobRequest, is_bayes, new_request
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

from .arguments import Place, Word, flags_of, words_of
from .run_object import Run
from .session import Collector, Notices, client, start, turn_to_launch, warn, warn_of
from .sweep_object import Sweep

Command = Place | Sequence[Word]


def run(
    command: Command | None = None,
    *,
    job: str | None = None,
    arguments: Sequence[Word] = (),
    fresh: bool = False,
    replace: bool = False,
    queue: bool = True,
    **keys: Any,
) -> Run:
    """Launches a command, or a job of offsite.toml with more `arguments`. Returns once it has started or is queued.

        offsite.run(["python", "train.py", "--lr", 0.1], on="lab", gpus=2, time="4h", name="baseline")

    A string goes to bash, and a list is exact words. `keys` are any keys of a job: `offsite help keys` lists them.
    `fresh` sets aside an ended run of that name, `replace` stops a live one, and queue=False fails if it must wait.
    """
    workspace = Workspace(client)
    launch = _launch(
        workspace, _request(workspace, command, job, arguments, keys), LaunchOptions(fresh, replace, queue)
    )
    first = Run._from_launch(launch)
    if first.name != launch.name:
        warn(
            f"{launch.name} is a sweep of {len(launch.runs)} trial{'s' * (len(launch.runs) > 1)}, and offsite.run "
            f"returns only the first, {first.name}. Launch it with offsite.sweep to get them all, or call "
            f"offsite.get_sweep({launch.name!r}) now."
        )
    return first


def sweep(
    command: Command | None = None,
    *,
    grid: Mapping[str, Iterable[object]] | None = None,
    search: Mapping[str, str] | None = None,
    sweep: Place | None = None,
    job: str | None = None,
    arguments: Sequence[Word] = (),
    fresh: bool = False,
    replace: bool = False,
    queue: bool = True,
    **keys: Any,
) -> Sweep:
    """Launches a trial for each combination in `grid`, each sample of `search`, or each entry of the file `sweep`.

        offsite.sweep("python train.py --lr {{lr}}", grid={"lr": [0.1, 0.01]}, metric="val_loss", on="lab")
        offsite.sweep("python train.py --lr {{lr}}", search={"lr": "loguniform:1e-5,1e-2"}, trials=20)

    The rest is as for `run`. With `method: bayes` this call chooses the trials, so it returns once it has launched all.
    """
    workspace = Workspace(client)
    request = _request(workspace, command, job, arguments, {**keys, "grid": grid, "search": search, "sweep": sweep})
    tables = [merge(request.table, request.flags), *request.table.get("per_target", {}).values()]
    if not request.script and not any(table.get(key) for table in tables for key in ("grid", "search", "sweep")):
        raise _no_trials()
    return Sweep._from_launch(_launch(workspace, request, LaunchOptions(fresh, replace, queue), needs_trials=True))


def plan(
    command: Command | None = None,
    *,
    job: str | None = None,
    arguments: Sequence[Word] = (),
    fresh: bool = False,
    replace: bool = False,
    queue: bool = True,
    **keys: Any,
) -> Plan:
    """What `run` or `sweep` would do with these arguments, as `run --dry-run --json` has it. Changes nothing."""
    with Notices() as notices, contextlib.closing(Client()) as own:  # a dry run is an option of the whole client
        own.options.dry_run = True
        workspace, options = Workspace(own), LaunchOptions(fresh, replace, queue, dry_run=True)
        launch = _new_launch(workspace, _request(workspace, command, job, arguments, keys), options, notices).plan()
        if not launch.planned:
            raise UsageError(f"No trial of {launch.name} would start now.", code="nothing_to_start")
        planned = plan_of(launch)
        warn_of(launch)
    return planned


def hold(*, replace: bool = False, queue: bool = True, **keys: Any) -> Run:
    """Keeps one allocation on a cluster, in which runs start at once. Its stop() gives it back.

    dev = offsite.hold(on="hpc", gpus=4, time="4h", idle="20m")
    offsite.run("python train.py", on=dev, gpus=1)
    """
    from offsite.operations.launching.hold import plan_hold

    flags, options, reporter = flags_of(keys), LaunchOptions(replace=replace, queue=queue), Collector()
    with turn_to_launch(flags.get("name")):
        launch = plan_hold(Workspace(client), flags, options, reporter)
        start(launch, reporter)
    warn_of(launch)
    return Run._from_launch(launch)


def _request(
    workspace: Workspace, command: Command | None, job: str | None, arguments: Sequence[Word], keys: Table
) -> JobRequest:
    if "dry_run" in keys:
        raise UsageError("There is no key `dry_run`.", "", "offsite.plan takes the same arguments, and starts nothing.")
    words = command if command is None or isinstance(command, str) else words_of(command)
    more = words_of([arguments] if isinstance(arguments, str) else arguments)
    return new_request(workspace, job, flags_of({**keys, "command": words}), more)


def _new_launch(workspace: Workspace, request: JobRequest, options: LaunchOptions, reporter: Collector) -> Launch:
    if not is_bayes(request.sweep, workspace.project):
        return Launch(workspace, request, options, reporter)
    from offsite.operations.launching.bayes_launch import BayesLaunch

    return BayesLaunch(workspace, request, options, reporter)


def _launch(workspace: Workspace, request: JobRequest, options: LaunchOptions, needs_trials: bool = False) -> Launch:
    name, reporter = request.flags.get("name") or request.table.get("name"), Collector()
    launch = _new_launch(workspace, request, options, reporter)
    with turn_to_launch(name):
        if not launch.plan().resolved.job.is_sweep and needs_trials:  # a batch script without an array
            raise _no_trials()
        start(launch, reporter)
    warn_of(launch)
    if type(launch) is not Launch:
        _add_trials(launch)
    return launch


def _add_trials(launch: Launch) -> None:
    from offsite.operations.launching.bayes_launch import BayesLaunch

    assert isinstance(launch, BayesLaunch)
    try:
        with client.task("wait", launches=True):
            launch.follow(to_the_end=False)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"No more trials are added. To carry on, make the same call with name={launch.name!r}.")
        raise
    if launch.failure:
        raise launch.failure


def _no_trials() -> UsageError:
    return UsageError(
        "This sweep has no trials.", "", "Give `grid`, `search` or `sweep`, or use offsite.run.", "no_trials"
    )
