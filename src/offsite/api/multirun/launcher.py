"""Launches each batch of a multirun as one sweep of calls, and gives Hydra their values and their folders."""

import concurrent.futures
import contextlib
import copy
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hydra.version
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from msgspec.structs import replace
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from hydra_plugins.offsite_launcher import _job
from offsite.api.futures import Future, poller
from offsite.api.run_object import Run
from offsite.api.session import client
from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.config.flags import merge
from offsite.config.keys import Job
from offsite.config.targets import target_record
from offsite.operations.calls.launching import planned_calls, request_for, resolved_jobs
from offsite.operations.calls.pickling import Call
from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.launching.summary import notices_of
from offsite.operations.planning.resolved_job import JobRequest, job_record
from offsite.operations.runs import names
from offsite.operations.runs.pulled import RESULTS
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.text import some_of
from offsite.shared.tree.entries import Tree

from . import checks, folders
from .keys import LauncherKeys, read_keys
from .program import overrides_for, program_of

log = logging.getLogger("offsite")
CLUSTER_KEYS = ("partition", "account", "qos", "scheduler_args")
# They put files into the run's own folder, or look for them there.
KEYS_OF_THE_COPY = (
    *("cwd", "ref", "in_place", "inputs", "prepare", "image", "dockerfile"),
    *("output", "results", "checkpoint", "metrics_file", "stall"),
)


class Planned(NamedTuple):
    job: _job.Job
    config: DictConfig
    overrides: Sequence[str]

    @property
    def folder(self) -> Path:
        return Path(os.path.normpath(os.path.join(self.job.sweep_dir, self.job.subdir)))


class _Notices(Reporter):
    """Not through Hydra's logging, which a config may turn off. Batches would repeat them."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            print(f"offsite: {text}", file=sys.stderr, flush=True)


class Multirun:
    def __init__(self, context: HydraContext, task: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = context, task, config
        self._notices = _Notices()
        with _as_hydra_error(), client.task("ask"):
            self._keys = _keys_of(config)
            workspace = Workspace(client, Path.cwd())
            self._request = _request(workspace, self._keys)
            choices = resolved_jobs(workspace, self._request)
        self._root, self._name = workspace.project.root, choices[0].job.name or names.new_name()
        self._is_in_place = any(each.job.in_place for each in choices)
        self._code: Tree = {}  # of the last batch
        # On this machine and its cluster the jobs see the user's folder, and work there as under any other launcher.
        self._is_at_home = not any(
            not each.provider.is_here or each.target.archive or any(getattr(each.job, key) for key in KEYS_OF_THE_COPY)
            for each in choices
        )

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        if not job_overrides:
            return []
        with _as_hydra_error(), client.task("transfer", launches=True):
            workspace = Workspace(client, Path.cwd())
            name = _free_name(workspace, self._name)
            planned = [self._plan(own, name, first_number, index) for index, own in enumerate(job_overrides)]
            launch = self._start(workspace, name, planned)
        futures = [Future[Any](Run(run)) for run in launch.runs]
        waiting = dict(zip(futures, planned, strict=True))
        try:
            self._announce(launch, planned)
            if self._keys.detach:
                self._leave(name, "have only been launched", waiting)
                return [_returned(each, None, None) for each in planned]
            poller.follow(launch, futures, launch.resolved.job.pull)
            returns = {future: self._finish(future, waiting) for future in concurrent.futures.as_completed(futures)}
        except KeyboardInterrupt:
            self._leave(name, "carry on", waiting)
            raise SystemExit(130) from None
        if self._is_at_home or launch.resolved.job.pull:
            log.info(f"The jobs of {name} have ended. Their folders are in {_shown(planned[0].job.sweep_dir)}")
        else:
            self._leave(name, "have ended", dict(zip(futures, planned, strict=True)))
        return [returns[future] for future in futures]

    def _plan(self, overrides: Sequence[str], name: str, first_number: int, index: int) -> Planned:
        # Reading it also fixes ${now:} for all the jobs.
        folders.make_sweep_folder(Path(self._config.hydra.sweep.dir), self._root)
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config.hydra.job):
            config.hydra.job.num, config.hydra.job.id = first_number + index, f"{name}_{index}"
        with _as_current(config):
            sweep_dir, subdir = os.path.abspath(str(config.hydra.sweep.dir)), str(config.hydra.sweep.subdir)
        if os.path.isabs(subdir) or os.path.normpath(subdir).startswith(".."):
            sweep_dir, subdir = os.path.split(os.path.normpath(os.path.join(sweep_dir, subdir)))
        folders.make_sweep_folder(Path(sweep_dir), self._root)
        if "mode" in config.hydra.sweep:
            os.chmod(sweep_dir, int(str(config.hydra.sweep.mode), 8))
        job = _job.Job(
            number=config.hydra.job.num,
            id=config.hydra.job.id,
            overrides=overrides_for(self._config, overrides, self._root),
            variables={key: os.environ[key] for key in config.hydra.job.env_copy},
            resolved={
                resolver: {key: value for key, value in values.items() if type(value) in (str, int, float, bool)}
                for resolver, values in OmegaConf.get_cache(config).items()
            },
            sweep_dir=sweep_dir,
            sweep_dir_in_copy=f"{_job.WORK}/{folders.in_project(sweep_dir, self._root) or 'multirun'}",
            subdir=subdir,
            original_cwd=os.getcwd() if self._is_at_home else None,
        )
        planned = Planned(job, config, filter_overrides(overrides))
        folders.remove_link(planned.folder)
        return planned

    def _start(self, workspace: Workspace, name: str, planned: list[Planned]) -> Launch:
        program, file = program_of(self._task, self._root)
        configs = [each.config for each in planned]
        calls = [Call([each.job] if program else [each.job, each.config], {}, _settings(each)) for each in planned]
        with planned_calls(
            workspace,
            self._request._replace(flags={**self._request.flags, "name": name}),
            program or _job.PickledTask(self._task, self._context),
            calls,
            is_sweep=True,
            options=LaunchOptions(),
            reporter=self._notices,
            package=sys.modules[_job.__package__],
            leave_out=folders.earlier_outputs(self._config, self._root, file),
        ) as launch:
            if file:
                checks.require_config_files(launch, configs, file)
            launch.start()
        return launch

    def _announce(self, launch: Launch, planned: list[Planned]) -> None:
        configs = [each.config for each in planned]
        files = () if self._is_at_home else checks.unsent_files(launch, configs)
        for notice in (*self._keys.notices, *notices_of(launch), *files, *checks.unsent_variables(launch, configs)):
            self._notices.note(notice)
        if snapshot := launch.submission.snapshot(launch.resolved):
            before, self._code = self._code, snapshot.entries
            if edited := [path for path, entry in before.items() if self._code.get(path) != entry]:
                self._notices.note(f"{launch.name} has newer files than the batch before it: {some_of(edited, 5)}.")
        count = f"{len(planned)} job{'s' * (len(planned) != 1)}"
        log.info(f"offsite has launched {count} on {launch.resolved.target.name}, as {launch.name}")
        for each, run in zip(planned, launch.runs, strict=True):
            log.info(f"  #{each.job.number} {run.name} : {' '.join(each.overrides)}".removesuffix(" : "))

    def _finish(self, future: concurrent.futures.Future[Any], waiting: dict[Future[Any], Planned]) -> JobReturn:
        assert isinstance(future, Future)
        planned, name = waiting[future], future.run.name
        if (pulled := self._pulled(name, planned.job)).is_dir():
            # In place, these may be the very files that other jobs are still writing.
            folders.link_files(pulled, Path(planned.job.sweep_dir), keep_newer=self._is_in_place)
        del waiting[future]
        if future.run._run.status["reason"] == "pruned" and not _needs_values(self._config):
            return _returned(planned, None, None)
        error = OffsiteError(f"{name} was stopped before it started.") if future.cancelled() else future.exception()
        if error is not None:
            self._notices.note(f"{name} has no result. `offsite show {name}` tells why.")
        return _returned(planned, future.result() if error is None else None, error)

    def _leave(self, name: str, state: str, jobs: dict[Future[Any], Planned]) -> None:
        commands = {"wait": "waits for them", "stop": "ends them"} if state != "have ended" else {}
        if not self._is_at_home:
            commands["pull"] = f"brings their files to {_shown(self._config.hydra.sweep.dir)}"
            for future, each in jobs.items():
                folders.link_ahead(each.folder, self._pulled(future.run.name, each.job) / each.job.subdir)
        lines = (f"  offsite {command} {name}    {effect}" for command, effect in commands.items())
        self._notices.note("\n".join([f"The jobs of {name} {state}.", *lines]))

    def _pulled(self, run_name: str, job: _job.Job) -> Path:
        """Where a pull puts the job's own `hydra.sweep.dir`."""
        return Path(job.sweep_dir_in_copy.replace(_job.WORK, str(self._root / RESULTS / run_name)))


@contextlib.contextmanager
def _as_hydra_error() -> Iterator[None]:
    """Which Hydra prints without a traceback."""
    try:
        yield
    except OffsiteError as error:
        raise CompactHydraException(f"offsite: {error}") from None
    except KeyboardInterrupt:
        print("offsite: The launch was interrupted. `offsite ps` shows any jobs that it has left.", file=sys.stderr)
        raise SystemExit(130) from None


@contextlib.contextmanager
def _as_current(config: DictConfig) -> Iterator[Any]:
    """For ${hydra:...}. Yields Hydra's part of the config."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield HydraConfig.instance().cfg
    finally:
        HydraConfig.instance().cfg = before
        OmegaConf.set_readonly(config.hydra, False)


def _needs_values(config: DictConfig) -> bool:
    return not config.hydra.sweeper._target_.endswith(".BasicSweeper")


def _keys_of(config: DictConfig) -> LauncherKeys:
    block = OmegaConf.to_container(config.hydra.launcher, resolve=True)
    assert isinstance(block, dict)
    keys, sweeper = read_keys(block), config.hydra.sweeper
    if keys.detach and _needs_values(config):
        fact = f"With `detach` no values come back, and {sweeper._target_.rpartition('.')[2]} needs them."
        raise UsageError(fact, "", "Leave out `hydra.launcher.detach`, and keep this program running.")
    if keys.detach and sweeper.max_batch_size:
        fact = "With `detach`, no batch of `max_batch_size` would wait for the one before it."
        raise UsageError(fact, "", "Use `hydra.launcher.parallel` to limit the jobs that run at once.")
    return keys


def _request(workspace: Workspace, keys: LauncherKeys) -> JobRequest:
    flags, table = dict(keys.flags), workspace.config.job_table(keys.job) if keys.job else {}
    if not merge(table, flags).get("on"):
        if cluster := _cluster_here(workspace):
            flags["on"] = cluster
        elif any(key in flags for key in CLUSTER_KEYS):
            hint = "Name the cluster with hydra.launcher.on=NAME. To run here, write hydra.launcher.on=local."
            raise UsageError("The launcher's keys are for a cluster, and this machine is not part of one.", "", hint)
    request = request_for(workspace, keys.job, flags)
    # Added last, because submitit's `setup` does not choose the Python, and `activate` does.
    return request._replace(flags=merge({"activate": keys.setup}, request.flags))


def _cluster_here(workspace: Workspace) -> str | None:
    """The kind of its scheduler. The agent looks for one on any host that has no kind."""
    (local,) = workspace.find_targets("local")
    (endpoint,) = workspace.provider(local).endpoints()
    bare, project = target_record(replace(local, kind="ssh", configured=False)), workspace.project.name
    probe = workspace.channel(endpoint).call(
        requests.launch.probe(project=project, name="-", job=job_record(Job()), target=bare, gpus=None, compare=False)
    )
    return probe["scheduler"] if probe["is_cluster"] else None


def _free_name(workspace: Workspace, name: str) -> str:
    """A config gives every multirun the same name, and a sweeper launches several batches."""
    index = workspace.index
    used = {status["name"].partition("/")[0] for endpoint in index.endpoints() for status in index.statuses(endpoint)}
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(
        each for each in candidates if each not in used and not (workspace.project.root / RESULTS / each).exists()
    )


def _settings(planned: Planned) -> dict[str, str]:
    return {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in planned.overrides)}


def _shown(folder: object) -> str:
    return folders.in_project(str(folder), Path.cwd()) or str(folder)


def _returned(planned: Planned, value: object, error: BaseException | None) -> JobReturn:
    """As Hydra's `run_job` would have made it here. The job's own holds the host's paths and its version of Hydra."""
    config, task_config = planned.config, copy.deepcopy(planned.config)
    with read_write(task_config), open_dict(task_config):
        del task_config["hydra"]
    config.hydra.runtime.output_dir = str(planned.folder)
    with _as_current(config) as current:
        hydra_config = copy.deepcopy(current)
    chdir = config.hydra.job.chdir
    if chdir is None and hydra.__version__.startswith("1.3."):
        chdir = not hydra.version.base_at_least("1.2")
    returned = JobReturn(
        overrides=list(map(str, OmegaConf.to_container(config.hydra.overrides.task) or [])),
        cfg=task_config,
        hydra_cfg=hydra_config,
        working_dir=str(planned.folder) if chdir else os.getcwd(),
        task_name=config.hydra.job.name,
        status=JobStatus.COMPLETED if error is None else JobStatus.FAILED,
        _return_value=value if error is None else error,
    )
    if error is not None and hasattr(returned, "_remote_traceback"):  # Hydra 1.4 makes a traceback of these frames
        last = str(error.__cause__).rpartition("Traceback (most recent call last):")[2]
        frames = re.findall(r'(?m)^  File "(.*)", line (\d+), in (.*)', last)
        returned._remote_traceback = [(file, function, int(line)) for file, line, function in frames] or None
    return returned
