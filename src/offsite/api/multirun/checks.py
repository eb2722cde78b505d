"""What the configs use on this machine, and the jobs would have to do without."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from offsite.operations.inputs.data import data_paths
from offsite.operations.launching.launch import Launch
from offsite.shared.errors import UsageError
from offsite.shared.text import some_of
from offsite.shared.tree.entries import folders_above, parents

from .folders import in_project


def require_config_files(launch: Launch, configs: Sequence[DictConfig], program_file: str) -> None:
    """Without an optional file, such as an ignored local.yaml, a job would run with other settings."""
    used = {file for config in configs for file in _config_files(config)}
    if lacking := _not_sent(launch, [launch.workspace.project.root / program_file, *filter(os.path.isfile, used)]):
        fact = f"The jobs need {some_of(lacking, 5)}, which is ignored and so would not be sent."
        hint = "Take it out of .gitignore or .offsiteignore, or name it in `hydra.launcher.data`."
        raise UsageError(fact, "", hint, "no_file")


def unsent_files(launch: Launch, configs: Sequence[DictConfig]) -> Iterator[str]:
    paths = (text for text in _texts(configs) if not os.path.isabs(text) and os.path.exists(text))
    if lacking := _not_sent(launch, paths):
        yield (
            f"The config names {some_of(lacking, 5)}, which is not sent with the code. "
            f"If the jobs read it, add hydra.launcher.data={lacking[0]}"
        )


def unsent_variables(launch: Launch, configs: Sequence[DictConfig]) -> Iterator[str]:
    """With a default, as in ${oc.env:DATA,data}, a job would not even fail."""
    read = {name for text in _texts(configs) for name in re.findall(r"\$\{oc\.env: *(\w+)", text)}
    given = {"HOME", "USER", "PWD", *launch.resolved.job.env, *launch.submission.secrets(launch.resolved)}
    given.update(configs[0].hydra.job.env_copy)
    if launch.resolved.target.kind != "local" and (names := sorted(read.intersection(os.environ) - given)):
        yield (
            f"The config reads {', '.join(names)} from the environment, and jobs do not get this shell's variables. "
            f"Unless the program sets it, add hydra.launcher.secrets={names[0]}"
        )


def _not_sent(launch: Launch, paths: Iterable[str | Path]) -> list[str]:
    """Of those in the project."""
    job, root = launch.resolved.job, launch.workspace.project.root
    snapshot = launch.submission.snapshot(launch.resolved)
    own = {inner for path in paths if (inner := in_project(path, root))} - {"."}
    if not snapshot or job.ref or not own:
        return []
    sent = {*snapshot.entries, *data_paths(job, root), *job.inputs}
    folders = folders_above(sent)
    return sorted(path for path in own - folders if sent.isdisjoint([path, *parents(path)]))


def _config_files(config: DictConfig) -> Iterator[str]:
    runtime = config.hydra.runtime
    chosen = [f"{group.partition('@')[0]}/{name}" for group, name in runtime.choices.items()]
    for source in runtime.config_sources:
        for name in filter(None, [config.hydra.job.config_name, *chosen] if source.schema == "file" else ()):
            yield os.path.join(source.path, name.removesuffix(".yaml") + ".yaml")


def _texts(configs: Sequence[DictConfig]) -> set[str]:
    """The tasks' own values, unresolved."""
    texts, pending = set(), list[object]()
    for config in configs:
        pending.append(OmegaConf.to_container(OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"])))
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            texts.add(value)
        elif isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
    return texts
