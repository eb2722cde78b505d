"""Runs one job of a multirun, on the host, without offsite and on Python 3.8 or later.

Hydra does not import a plugin's module whose name begins with an underscore.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from typing import Any, NamedTuple

from hydra._internal.hydra import Hydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, run_job, setup_globals
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

WORK = "{{work}}"  # in a path, the job's copy of the project


class Job(NamedTuple):
    number: int
    id: str
    overrides: list[str]
    variables: dict[str, str]  # those of hydra.job.env_copy
    resolved: dict[str, dict[Any, Any]]  # the resolvers' cache, by which ${now:} is the same in all jobs
    sweep_dir: str  # on the launching machine
    sweep_dir_in_copy: str
    subdir: str
    original_cwd: str | None  # if the job is to work there, and not in its copy


class Program:
    """Starts the user's program from the job's copy, and runs the job where that would begin its multirun."""

    def __init__(self, kind: str, start: str, arguments: list[str], task_name: str) -> None:
        self.kind, self.start, self.arguments, self.task_name = kind, start, arguments, task_name
        self.__name__ = os.path.splitext(os.path.basename(start))[0] if kind == "script" else start

    def __call__(self, job: Job) -> object:
        ended: list[JobReturn | Exception] = []
        main = sys.modules["__main__"]

        def multirun(
            hydra: Hydra, config_name: str, task_function: TaskFunction, overrides: list[str], **_: Any
        ) -> None:
            nonlocal main
            if name_of_task(task_function) != self.task_name:
                return  # an earlier multirun of the same program, which the launching machine has seen to
            main = sys.modules["__main__"]
            try:
                ended.append(_compose_and_run(hydra, config_name, task_function, overrides, job))
            except Exception as error:  # Hydra would print it and exit
                ended.append(error)
            sys.exit()  # what follows the multirun is for the launching machine too

        os.environ.update(job.variables)
        Hydra.multirun = multirun  # type: ignore[method-assign, assignment]
        try:
            self._run()
        except SystemExit:
            if not ended:
                raise
        sys.modules["__main__"] = main  # where pickle looks for the script's classes
        if not ended:
            raise RuntimeError(f"{self.__name__} has ended without starting the multirun of {self.task_name}.")
        if isinstance(ended[0], Exception):
            raise ended[0]
        return ended[0].return_value

    def _run(self) -> None:
        sys.argv = [_in_copy(word) for word in (self.start, *self.arguments)]
        if self.kind == "script":
            runpy.run_path(sys.argv[0], run_name="__main__")
        elif self.kind == "module":
            runpy.run_module(self.start, run_name="__main__", alter_sys=True)
        else:
            getattr(importlib.import_module(self.start), self.task_name)()


class PickledTask:
    """For a task that no program of the project starts. Each job brings the config that was composed for it."""

    def __init__(self, task: TaskFunction, context: HydraContext) -> None:
        self.task, self.context, self.singletons = task, context, Singleton.get_state()
        self.__name__ = name_of_task(task)

    def __call__(self, job: Job, config: DictConfig) -> object:
        Singleton.set_state(self.singletons)
        setup_globals()
        _place(config, job)
        return _run_job(self.context, self.task, config).return_value


def name_of_task(task: object) -> str:
    return str(getattr(task, "__name__", type(task).__name__))


def _in_copy(word: str) -> str:
    return word.replace(WORK, os.environ["OFFSITE_WORK_DIR"])


def _compose_and_run(hydra: Hydra, config_name: str, task: TaskFunction, typed: list[str], job: Job) -> JobReturn:
    from hydra._internal.callbacks import Callbacks

    overrides = [_in_copy(each) if each.startswith("hydra.searchpath=") else each for each in job.overrides]
    config = hydra.config_loader.load_configuration(config_name, overrides, RunMode.RUN)
    _place(config, job)
    # Lightning starts its further ranks from sys.argv, with hydra.run.dir. Each is to be a single run of this job.
    config.hydra.run.dir = os.path.abspath(os.path.join(config.hydra.sweep.dir, job.subdir))
    own = [each for each in overrides if not each.startswith("hydra.mode=")]
    single = [*own, "hydra.mode=RUN", f"hydra.job.num={job.number}", f"hydra.job.id='{job.id}'"]
    sys.argv[1:] = [*(word for word in sys.argv[1:] if word not in ("-m", "--multirun", *typed)), *single]
    copy = [folder for folder in sys.path if folder.startswith(os.environ["OFFSITE_WORK_DIR"])]
    plugins = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*copy, os.environ.get("PYTHONPATH"), plugins]))

    context = HydraContext(hydra.config_loader, Callbacks(config))
    if hasattr(context, "execution_whitelist"):  # from Hydra 1.4
        policy = importlib.import_module("hydra._internal.execution_policy")
        context.execution_whitelist = policy._get_active_execution_whitelist()
    return _run_job(context, task, config)


def _place(config: DictConfig, job: Job) -> None:
    """A compute node may not see the original folder, and a run may have been moved since its launch."""
    is_at_home = job.original_cwd and os.path.isdir(job.original_cwd) and os.path.isdir(job.sweep_dir)
    if job.original_cwd and is_at_home:
        os.chdir(job.original_cwd)
        os.environ["PWD"] = job.original_cwd
    OmegaConf.get_cache(config).update(job.resolved)
    with open_dict(config.hydra):
        config.hydra.job.num, config.hydra.job.id = job.number, job.id
        config.hydra.runtime.cwd = os.getcwd()
        config.hydra.sweep.dir = job.sweep_dir if is_at_home else _in_copy(job.sweep_dir_in_copy)
        config.hydra.sweep.subdir = job.subdir


def _run_job(context: HydraContext, task: TaskFunction, config: DictConfig) -> JobReturn:
    return run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
