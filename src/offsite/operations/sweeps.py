"""The trials of a sweep, and the forms in which their settings reach the command."""

import re
from typing import NamedTuple

from offsite.agent.errors import UsageError
from offsite.config.documents import flatten
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.units import format_size

MAX_SETTINGS_BYTES = 32 * 2**20
_BUILT_IN = ("name", "id", "attempt", "output", "gpus", "checkpoint", "config", "flags", "overrides")


class Trial(NamedTuple):
    suffix: str  # "00"
    label: str  # the entry's `_name`, or ""
    vars: dict[str, str]  # nested tables have dotted keys
    words: dict[str, list[str]]  # placeholders that stand for several words
    config_text: str  # the file behind {{config}}, unless the job has a `config` of its own


def trials_for(job: Job, project: Project) -> list[Trial]:
    """Empty when the job is no sweep. Every trial is checked before any is returned."""
    if not job.sweep and not job.grid:
        return []
    from offsite.config.sweeps import as_json, as_text, read_sweep

    settings, texts, size = [], [], 0
    for each in read_sweep(project.find(job.sweep) if job.sweep else None, job.grid):
        settings.append(each)
        texts.append(as_json(each.values) + "\n")
        size += len(texts[-1])
        if size > MAX_SETTINGS_BYTES:
            fact = f"The settings of all trials together are over the limit of {format_size(MAX_SETTINGS_BYTES)}."
            raise UsageError(fact, hint="Move what they share into a file that the trainer reads.")
    width = max(2, len(str(len(settings) - 1)))
    trials = []
    for index, (each, text) in enumerate(zip(settings, texts, strict=True)):
        values = {key: as_text(value) for key, value in flatten(each.values).items()}
        words = {
            "flags": [f"--{key}={value}" for key, value in values.items()],
            "overrides": [f"{key}={_hydra(value)}" for key, value in values.items()],
        }
        trials.append(Trial(f"{index:0{width}}", each.label, values, words, text))
    _check_placeholders(job, trials, [each.where for each in settings])
    return trials


def varying_keys(settings: list[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def _hydra(value: str) -> str:
    """Hydra reads a bare comma as a sweep of its own, and refuses a bare = or bracket."""
    if re.fullmatch(r"[\w./:+@%*?|-]+|\[.*\]|\{\}|'.*'|\".*\"|\$\{.*\}", value):
        return value
    return "'" + re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value) + "'"


def _check_placeholders(job: Job, trials: list[Trial], places: list[str]) -> None:
    used = str([job.command, job.resume_args, job.env])
    for key in varying_keys([trial.vars for trial in trials]):
        if "{{" + key + "}}" not in used:
            continue
        if key in _BUILT_IN:
            raise UsageError(f"The sweep sets `{key}`, but offsite fills {{{{{key}}}}} itself.", hint="Rename the key.")
        for trial, where in zip(trials, places, strict=True):
            if key not in trial.vars and key not in job.vars:
                hint = f"Add it to the entry, or give a default with --set {key}=VALUE."
                raise UsageError(f"{where} has no `{key}`, which the command uses.", hint=hint)
