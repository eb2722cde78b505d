"""The trials of a sweep, and the forms in which their settings reach the command."""

import json
import re
from typing import NamedTuple

from offsite.config.documents import flatten
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.config.sweeps.files import MAX_SETTINGS_BYTES, too_large
from offsite.config.sweeps.trials import as_json, as_text, read_sweep

from . import sweep_checks


class Trial(NamedTuple):
    suffix: str  # "00"
    label: str  # the entry's `_name`, or ""
    vars: dict[str, str]  # nested tables have dotted keys
    words: dict[str, list[str]]  # placeholders that stand for several words
    config_text: str  # the file behind {{config}}, unless the job has a `config` of its own


def trials_for(job: Job, project: Project, warnings: list[str] | None = None) -> list[Trial]:
    """Empty when the job is no sweep. Every trial is checked before any is returned, and `warnings` is added to."""
    if not job.sweep and not job.grid:
        return []
    used = sweep_checks.placeholders_of(job)
    sweep = read_sweep(project.find(job.sweep) if job.sweep else None, job.grid, used)
    width = max(2, len(str(len(sweep.trials) - 1)))
    trials, size = [], len(json.dumps(job.vars)) * len(sweep.trials)
    for index, each in enumerate(sweep.trials):
        values = {key: as_text(value) for key, value in flatten(each.values).items()}
        words = {
            "flags": [f"--{key}={value}" for key, value in values.items()],
            "overrides": [f"{key}={_hydra(value)}" for key, value in values.items()],
        }
        trials.append(Trial(f"{index:0{width}}", each.label, values, words, as_json(each.values) + "\n"))
        # As a launch sends it: the values go twice, as `settings` and among `vars`.
        size += len(json.dumps([trials[-1], values], separators=(",", ":")))
        if size > MAX_SETTINGS_BYTES:
            raise too_large()
    settings = [trial.vars for trial in trials]
    sweep_checks.check_placeholders(job, used, settings, [each.where for each in sweep.trials])
    if warnings is not None:
        warnings += sweep_checks.warnings_for(job, used, settings, sweep)
    return trials


def _hydra(value: str) -> str:
    """Hydra reads a bare comma as a sweep of its own, and refuses a bare = or bracket."""
    if re.fullmatch(r"[\w./:+@%*?|-]+|\[.*\]|\{\}|'.*'|\".*\"|\$\{.*\}", value):
        return value
    return "'" + re.sub(r"(?<!\\)(\\*+)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value) + "'"
