"""How a job gets to the task and its config, from its copy of the project."""

import inspect
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.types import TaskFunction
from omegaconf import DictConfig, OmegaConf

from hydra_plugins.offsite_launcher._job import WORK, Program, name_of_task

from .folders import in_project


def program_of(task: TaskFunction, root: Path) -> tuple[Program, str] | tuple[None, None]:
    """And its file. There is none unless code of the project has called a function with @hydra.main."""
    if not any(frame.function == "decorated_main" for frame in inspect.stack(0)):
        return None, None
    main, module, name = sys.modules["__main__"], sys.modules.get(task.__module__), name_of_task(task)
    arguments = [_portable(word, root) for word in sys.argv[1:]]
    if file := _own_file(main, root):
        if main.__spec__ and main.__spec__.name != "__main__":
            return Program("module", main.__spec__.name, arguments, name), file
        return Program("script", f"{WORK}/{file}", arguments, name), file
    # As when pip has made the script, from an entry point.
    if module is not main and hasattr(getattr(module, name, None), "__wrapped__") and (file := _own_file(module, root)):
        return Program("function", task.__module__, arguments, name), file
    return None, None


def _own_file(module: object, root: Path) -> str | None:
    file = getattr(module, "__file__", None) or ""
    is_installed = Path(file).is_relative_to(sys.prefix) and not root.is_relative_to(sys.prefix)
    return in_project(file, root) if os.path.isfile(file) and not is_installed else None


def _portable(word: str, root: Path) -> str:
    return re.sub(rf"(^|=|file://){re.escape(str(root))}(?=/|$)", rf"\1{WORK}", word)


def overrides_for(config: DictConfig, own: Sequence[str], root: Path) -> list[str]:
    """All that the job composes its config from. A search path in the project leads to the job's copy."""
    overrides = [*map(str, OmegaConf.to_container(config.hydra.overrides.hydra) or []), *own]
    paths = list(config.hydra.searchpath)
    if (portable := [_portable(path, root) for path in paths]) == paths:
        return overrides
    listed = ",".join('"' + path.replace('"', '\\"') + '"' for path in portable)
    return [*(each for each in overrides if not each.startswith("hydra.searchpath=")), f"hydra.searchpath=[{listed}]"]
