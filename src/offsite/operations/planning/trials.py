"""The trials of a sweep, how their settings reach the command, and mistakes that would spoil the experiment."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from offsite.config.documents import Table
from offsite.config.keys import EnvironmentTable, Job
from offsite.config.project import Project
from offsite.config.sweeps.distributions import random_samples
from offsite.config.sweeps.files import MAX_SETTINGS_BYTES, too_large
from offsite.config.sweeps.trials import Sweep, combine, read_sweep, refuse_stray_keys, trials_per_sample
from offsite.config.sweeps.value_text import as_json, as_text, as_texts
from offsite.config.sweeps.wandb_jobs import MACROS, fills_wandb_config, macro_words, wandb_config, wandb_notices
from offsite.operations.runs.names import varying_keys
from offsite.shared.commands.placeholders import PLACEHOLDER
from offsite.shared.errors import UsageError
from offsite.shared.text import some_of

KEYS_NAMED = 8
BAYES_AT_ONCE = 4  # with more, each choice would rest on fewer results
_BUILT_IN = {"name", "id", "attempt", "output", "gpus", "checkpoint", "config", "flags", "overrides"}
_FILLED_KEYS = ("env", "output", "in_place", "environments", *EnvironmentTable.__struct_fields__)
_NUMBER = r"[-+]?(?:\d++(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++)?"
_SAMPLER = (
    r"a?range|(?:lin|log|geom)space|interval|choices?|rand(?:int|n|om)?|sample|seq|grid_search|suggest_\w+"
    r"|(?:q_?|inv_|int_?)?(?:log[_-]?)?(?:uniform|normal|randint)(?:_values)?"
)
_RANGE = re.compile(
    rf"(?:.*[^\w/])?(?:{_SAMPLER}) ?[(\[].*[)\]].*"  # range(1,4), np.logspace(-5,-2), tag(log,interval(1,9))
    rf"|(?:{_SAMPLER}|int):{_NUMBER}.*|\$\(seq .*"
    rf"|[\[{{(]?{_NUMBER} *(?:\.\.\.?|…|to)[=<]? *{_NUMBER}(?:(?:\.\.|:){_NUMBER})?[\]}})]?|\.\.\.?\.|…",
    re.IGNORECASE,
)
# These could also be a time, a ratio or a shape, so they count only as the one value of a key of the grid.
_SEVERAL = re.compile(rf"\d{{1,3}}-\d{{1,3}}|\[?{_NUMBER}(?::{_NUMBER}){{1,2}}\]?|{_NUMBER}(?:[ ;|\n,]+{_NUMBER})+")


class Trial(NamedTuple):
    suffix: str  # "00"
    label: str  # the entry's `_name`, or ""
    vars: dict[str, str]  # nested tables have dotted keys
    words: dict[str, list[str]]  # placeholders that stand for several words
    config_text: str  # the file behind {{config}}, unless the job has a `config` of its own


def trials_for(job: Job, project: Project, warnings: list[str] | None = None) -> list[Trial]:
    """Empty when the job is no sweep. Every trial is checked before any is returned, and `warnings` is added to.

    Of a Bayesian search, these are the first few, which are drawn at random.
    """
    if not job.is_sweep:
        refuse_stray_keys(job)
        return []
    sweep = sweep_of(job, project)
    each = trials_per_sample(sweep)
    wanted = min(sweep.samples, max(1, (job.parallel or BAYES_AT_ONCE) // each)) if sweep.is_bayes else sweep.samples
    samples = list(itertools.islice(random_samples(sweep.space, sweep.seed), wanted))
    trials = trials_of(job, sweep, samples)
    if warnings is not None:
        warnings += sweep.notices
        warnings += _warnings_for(job, [trial.vars for trial in trials], sweep)
        if len(samples) < wanted:
            warnings.append(f"The search has only {len(samples):,} different samples, not {wanted:,}. Each runs once.")
        if sweep.cap and sweep.cap < math.prod(map(len, sweep.axes.values())):
            warnings.append(f"Only the first {sweep.cap:,} combinations of the grid run. --trials changes that.")
        if sweep.wandb:
            warnings += wandb_notices(job, sweep.wandb)
    return trials


def sweep_of(job: Job, project: Project) -> Sweep:
    return read_sweep(project.find(job.sweep) if job.sweep else None, job, _placeholders_of(job))


def trials_of(job: Job, sweep: Sweep, samples: list[Table], first: int = 0) -> list[Trial]:
    """Numbered from `first`."""
    used, combined = _placeholders_of(job), combine(sweep, samples)
    width = max(2, len(str(trials_per_sample(sweep) * (sweep.samples if sweep.is_bayes else len(samples)) - 1)))
    trials, size = [], len(json.dumps(job.vars)) * len(combined)
    for index, each in enumerate(combined, first):
        values = as_texts(each.values)
        words = {
            "flags": [f"--{key}={value}" for key, value in values.items()],
            "overrides": [f"{key}={_hydra(value)}" for key, value in values.items()],
            **macro_words(each.values, used),
        }
        config = wandb_config(each.values) if fills_wandb_config(job) else as_json(each.values)
        trials.append(Trial(f"{index:0{width}}", each.label, values, words, config + "\n"))
        # As a launch sends it: the values go twice, as `settings` and among `vars`.
        size += len(json.dumps([trials[-1], values], separators=(",", ":")))
        if size > MAX_SETTINGS_BYTES:
            raise too_large()
    _check_placeholders(job, used, [trial.vars for trial in trials], [each.where for each in combined])
    return trials


def _hydra(value: str) -> str:
    """Hydra reads a bare comma as a sweep of its own, and refuses a bare = or bracket."""
    if re.fullmatch(r"[\w./:+@%*?|-]+|\[.*\]|\{\}|'.*'|\".*\"|\$\{.*\}", value):
        return value
    return "'" + re.sub(r"(?<!\\)(\\*+)('|$)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value) + "'"


def _placeholders_of(job: Job) -> set[str]:
    """Those that stand where the host fills them. Only a command has room for several words."""
    in_command = _placeholders([job.command, job.resume_args])
    elsewhere = _placeholders([msgspec.to_builtins(getattr(job, key)) for key in _FILLED_KEYS])
    return in_command | (elsewhere - {"flags", "overrides"})


def _check_placeholders(job: Job, used: set[str], settings: list[dict[str, str]], origins: list[str]) -> None:
    for key in filter(used.__contains__, varying_keys(settings)):
        if key in _BUILT_IN:
            raise UsageError(f"The sweep sets `{key}`, but offsite fills {{{{{key}}}}} itself.", hint="Rename the key.")
        for values, where in zip(settings, origins, strict=True):
            if key not in values and key not in job.vars:
                hint = f"Add it to the entry, or give a default with --set {key}=VALUE."
                raise UsageError(f"{where} has no `{key}`, which the command uses.", hint=hint)


def _warnings_for(job: Job, settings: list[dict[str, str]], sweep: Sweep) -> Iterator[str]:
    used, keys = _placeholders_of(job), list(dict.fromkeys(key for values in settings for key in values))
    has_all = used & {"flags", "overrides", *MACROS} or (
        "config" in used and not (job.config or fills_wandb_config(job))
    )
    unused = [] if has_all else [key for key in keys if key not in used or key in _BUILT_IN]
    if unused and fills_wandb_config(job):
        yield (
            f"The command has no place for {_named(unused)}, so the program gets the values only through wandb.config. "
            "If it reads its arguments, put {{flags}} or {{overrides}} in the command."
        )
    elif unused:
        same = ", so trials that differ only in that are the same run" if {*unused} & {*varying_keys(settings)} else ""
        own = " {{config}} stays your own file, which is not changed." if "config" in used else ""
        one = "" if unused[0] in _BUILT_IN else f"{{{{{unused[0][:80]}}}}}, "
        yield (
            f"warning: The sweep's values of {_named(unused)} never reach the command{same}.{own} "
            f"Put {one}{{{{flags}}}} or {{{{overrides}}}} in the command."
        )
    ranges = {key: value for values in settings for key, value in values.items() if _is_range(value)}
    for key, choices in sweep.axes.items():
        value = as_text(choices[0]) if len(choices) == 1 else ""
        if len(value) < 2000 and (_SEVERAL.fullmatch(value) or (len(settings) == 1 and value.startswith("["))):
            ranges[key] = value
    for key, value in list(ranges.items())[:KEYS_NAMED]:
        yield (
            f"warning: {key[:80]}={value[:80]} is one value, and is passed as that literal text. List the values, as "
            "in --grid seed=1,2,3, or sample them, as in --search lr=loguniform:1e-5,1e-2 --trials 20."
        )
    single = {key for key, choices in sweep.axes.items() if len(choices) == 1}
    for low, high in ((".min", ".max"), (".low", ".high")):
        if ends := [key[: -len(low)] for key in single if key.endswith(low) and key[: -len(low)] + high in single]:
            yield f"warning: Under {_named(sorted(ends))}, {low[1:]} and {high[1:]} are two settings, and not a range."
    if sweep.passed_over:
        yield f"Keys that begin with _ are notes, and are not passed as settings: {_named(list(sweep.passed_over))}."


def _is_range(value: str) -> bool:
    return len(value) < 200 and not value.isalnum() and bool(_RANGE.fullmatch(value.strip("'\"")))


def _placeholders(value: object) -> set[str]:
    if isinstance(value, dict | list):
        items: Iterable[object] = value.values() if isinstance(value, dict) else value
        return {name for item in items for name in _placeholders(item)}
    return set(PLACEHOLDER.findall(value)) if isinstance(value, str) else set()


def _named(keys: list[str]) -> str:
    return some_of([f"`{key[:80]}`" for key in keys], KEYS_NAMED)
