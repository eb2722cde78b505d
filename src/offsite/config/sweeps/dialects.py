"""Recognises the sweep files of other tools, whose keys describe a search and are not settings for a trainer."""

import json
import re
from collections.abc import Iterator

from offsite.config.documents import Table, Unquoted
from offsite.shared.errors import UsageError

SHOWN_VALUES = 20
_RANGE = (("min", "max"), ("low", "high"), ("lower", "upper"), ("minval", "maxval"), ("min_value", "max_value"))
_CHOICES = ("values", "value", "_value", "grid_search", "choices", "vals", "val")
_WANDB_PARAMETER = {"values", "value", "min", "max", "distribution", "probabilities", "mu", "sigma", "q", "parameters"}
# Keys that together, in one table, identify a tool.
_SIGNATURES = (
    ("NNI", {"_type", "_value"}),
    ("NNI", {"trialcommand"}),
    ("NNI", {"searchspacefile"}),
    ("Ray Tune", {"param_space"}),
    ("Ray Tune", {"tune_config"}),
    ("Optuna", {"n_trials", "direction"}),
    ("Optuna", {"n_trials", "study_name"}),
    ("Determined", {"searcher", "hyperparameters"}),
    ("Azure ML", {"sampling_algorithm", "search_space"}),
    ("Katib", {"apiversion", "kind", "spec"}),
    ("Comet", {"algorithm", "parameters", "spec"}),
)
_SPACES = {"search_space", "searchspace", "parameterranges", "studyspec"}
_PARAMETERS = {"parameters", "params", "hyperparameters", "hparams", "space", "matrix", "param_grid"}
_CONTROLS = {"method", "algorithm", "strategy", "sampler", "metric", "objective", "n_trials", "num_samples", "program"}


def refuse_other_tools(table: Table, source: str) -> None:
    """For a file that has none of offsite's sections."""
    tables = list(_tables(table))
    if any(map(is_wandb, tables)):
        fact = f"{source} holds a W&B sweep inside another table."
        raise UsageError(fact, hint="Move `method`, `parameters` and their neighbours to the top of the file.")
    tool = next(filter(None, map(_tool, tables)), None)
    if tool or _describes_a_search(table):
        fact = f"{source} looks like a sweep file for {tool or 'another tool'}, which offsite cannot read."
        hint = "List each setting's values under `grid`, as in grid: {lr: [0.001, 0.01], seed: [1, 2]}."
        more = " {{overrides}} in the command passes them as Hydra takes them." if tool == "Hydra" else ""
        raise UsageError(
            fact, hint=hint + more + " Under `grid`, every key is taken for a setting. To sample values, use --search."
        )


def refuse_described_values(grid: Table, where: str) -> None:
    """`lr: {values: [1, 2]}` would otherwise be a setting called `lr.values`."""
    for table in _tables(grid):
        for key, value in table.items():
            if isinstance(value, dict) and _describes_values(value):
                fact = f"{where}: `{key[:80]}` describes its values, as in a sweep file for W&B, Optuna or Ray Tune."
                listed = _line(key, value) or f"{_shown(key)}: [A, B]"
                raise UsageError(fact, hint=f"To sample it, use --search. Or list the values themselves: {listed}")


def _tables(table: Table) -> Iterator[Table]:
    yield table
    for value in table.values():
        if isinstance(value, dict):
            yield from _tables(value)


def is_wandb(table: Table) -> bool:
    parameters = table.get("parameters")
    if table.get("method") in ("grid", "random", "bayes") and table.keys() & {"parameters", "program"}:
        return True
    if not isinstance(parameters, dict):
        return False
    described = (each for each in parameters.values() if isinstance(each, dict) and each)
    return "program" in table or any(each.keys() <= _WANDB_PARAMETER for each in described)


def _tool(table: Table) -> str | None:
    keys, hydra, defaults = {key.lower() for key in table}, table.get("hydra"), table.get("defaults")
    if isinstance(hydra, dict) and hydra.keys() & {"sweeper", "mode"}:
        return "Hydra"
    if isinstance(defaults, list) and any(isinstance(each, dict) or each == "_self_" for each in defaults):
        return "Hydra"
    if keys == {"grid_search"}:
        return "Ray Tune"
    return next((tool for tool, signature in _SIGNATURES if signature <= keys), None)


def _describes_a_search(table: Table) -> bool:
    holders = {key.lower() for key, value in table.items() if isinstance(value, dict)}
    controls = {key.lower() for key, value in table.items() if not isinstance(value, list)} & _CONTROLS
    has_command = any(isinstance(table.get(key), list) for key in ("command", "cmd", "entrypoint"))
    return bool(holders & _SPACES or (holders & _PARAMETERS and controls) or has_command)


def _describes_values(table: Table) -> bool:
    keys = set(table)
    is_range = any(map(keys.issuperset, _RANGE))
    lists = {key for key in keys & {*_CHOICES, "bounds", "range"} if isinstance(table[key], list)}
    if "distribution" in keys and len(keys) > 1 and keys <= _WANDB_PARAMETER:
        return True
    if is_range and keys & {"type", "_type", "distribution", "log", "scale", "step"}:
        return True
    return bool(lists) and keys - lists <= {"type", "_type", "name", "distribution", "probabilities", "log", "scale"}


def _line(key: str, described: object) -> str | None:
    """The parameter as a line of a grid in YAML. None where only a distribution is known."""
    values, remark = described, ""
    if isinstance(described, dict):
        ends = next((ends for ends in _RANGE if set(ends) <= described.keys()), None)
        name = next((name for name in _CHOICES if name in described), None)
        if name:
            values = [described[name]] if name in ("value", "val") else described[name]
        elif ends and described.get("distribution") not in ("log_uniform", "q_log_uniform", "inv_log_uniform"):
            values, remark = [described[end] for end in ends], "  # the ends of its range: add values between them"
        else:  # the ends of those three are logarithms
            return None
    return f"{_shown(key)}: {_shown(values if isinstance(values, list) else [values])}{remark}"


def _shown(value: object) -> str:
    if isinstance(value, list):
        more = f", and {len(value) - SHOWN_VALUES} more" if len(value) > SHOWN_VALUES else ""
        return f"[{', '.join(map(_shown, value[:SHOWN_VALUES]))}{more}]"[:2000]
    if isinstance(value, str):
        bare = r"[\w.+/-]+" if isinstance(value, Unquoted) else r"[A-Za-z_][\w./-]*"
        return value[:200] if re.fullmatch(bare, value[:200]) else json.dumps(value[:200])
    return json.dumps(value, default=str)[:200]
