"""Reads the sweep files of W&B. Their meaning follows github.com/wandb/sweeps."""

import itertools
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from offsite.config.documents import Table, Unquoted
from offsite.config.keys import Count
from offsite.config.text import read_text, suggestion
from offsite.config.values import as_table, read_key
from offsite.shared.errors import UsageError
from offsite.shared.text import some_of

from .dialects import is_wandb
from .distributions import Choice, Numbers, Space, beta, between, integers, normal, read_number
from .files import MAX_SWEEP_BYTES, MAX_TRIALS, read_sweep_file

METHODS = ("grid", "random", "bayes")
_READ = ("method", "parameters", "run_cap", "program", "command", "metric", "early_terminate", "project", "entity")
_REMARKS = ("description", "apiVersion", "kind")
_REFUSED = {
    "job": "Give `program`.",
    "image_uri": "Remove it, and pass the image with --image.",
    "scheduler": "Remove it, and choose a `method`.",
    "metrics": "Name one of them under `metric`.",
}
_RANGES = ("uniform", "log_uniform", "log_uniform_values")
# The keys that each distribution needs, and those that it may have.
_DISTRIBUTIONS = {
    "constant": ("value", ""),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values probabilities", ""),
    **dict.fromkeys(("int_uniform", *_RANGES, "inv_log_uniform", "inv_log_uniform_values"), ("min max", "")),
    **{f"q_{name}": ("min max", "q") for name in _RANGES},
    **dict.fromkeys(("normal", "log_normal"), ("", "mu sigma")),
    **dict.fromkeys(("q_normal", "q_log_normal"), ("", "mu sigma q")),
    "beta": ("", "a b"),
    "q_beta": ("", "a b q"),
}
_YAML_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class WandbFile(NamedTuple):
    source: str
    table: Table
    method: str
    run_cap: int | None
    base: Table  # the constants, and a table for each group of nested parameters
    axes: Table
    space: Space
    notices: list[str]


def wandb_file(path: Path) -> WandbFile | None:
    """None for any other sweep file, which is seldom parsed to find that out."""
    is_likely = "parameters" in read_text(path, MAX_SWEEP_BYTES)
    return read_wandb(read_sweep_file(path), str(path)) if is_likely else None


def read_wandb(table: object, source: str) -> WandbFile | None:
    if not isinstance(table, dict) or {"base", "configs", "grid"} & set(map(str.lower, table)) or not is_wandb(table):
        return None
    table = {key: value for key, value in table.items() if not (isinstance(value, Unquoted) and value == "null")}
    if (method := table.get("method")) not in METHODS:
        fact = f"{source} is a W&B sweep file, and its `method` is missing or is not one that offsite has."
        raise UsageError(fact, hint=suggestion(str(method), METHODS))
    for key in filter(table.__contains__, _REFUSED):
        raise UsageError(f"{source}: offsite cannot do what W&B's `{key}` asks for.", hint=_REFUSED[key])
    if not table.get("parameters"):
        raise UsageError(f"{source} is a W&B sweep file with no `parameters`.", hint="Add the settings to vary.")
    run_cap = read_key(table["run_cap"], Count, "run_cap", source) if "run_cap" in table else None
    file = WandbFile(source, table, method, run_cap, {}, {}, {}, [])
    _add_parameters(file, table["parameters"], file.base, "")
    if unused := [f"`{key[:80]}`" for key in _unused_keys(table)]:
        naming = " Give the sweep a name with --name." * ("name" in table)
        file.notices.append(f"These keys of {Path(source).name} have no effect: {some_of(unused, 8)}.{naming}")
    return file


def _unused_keys(table: Table) -> Iterator[str]:
    yield from (key for key in table if key not in _READ and key not in _REMARKS)
    for section, read in (
        ("metric", ("name", "goal")),
        ("early_terminate", ("type", "min_iter", "max_iter", "s", "eta")),
    ):
        if isinstance(table.get(section), dict):
            yield from (f"{section}.{key}" for key in table[section] if key not in read)


def _add_parameters(file: WandbFile, parameters: object, constants: Table, prefix: str) -> None:
    for name, described in as_table(parameters, f"{file.source}, `{prefix}parameters`").items():
        key = prefix + name
        where = f"{file.source}, parameter `{key[:80]}`"
        if not isinstance(described, dict):
            raise UsageError(f"{where} is not a table.", hint="W&B takes {value: A} or {values: [A, B]}.")
        if described.keys() == {"parameters"}:
            _add_parameters(file, described["parameters"], constants.setdefault(name, {}), key + ".")
        elif (kind := _kind(described, where)) == "constant":
            constants[name] = _as_wandb_reads(described["value"])
        elif file.method == "grid":
            file.axes[key] = _grid_values(kind, described, where)
        else:
            file.space[key] = _distribution(kind, described, where)
            if kind.endswith("log_uniform") and 0 < float(described["min"]) < float(described["max"]) <= 1:
                file.notices.append(
                    f"warning: The bounds of {kind} are exponents, as in W&B, so `{key}` is not between "
                    f"{described['min']} and {described['max']}. For that, write {kind}_values."
                )


def _kind(described: Table, where: str) -> str:
    if "distribution" in described:
        kind = str(described["distribution"])
    elif "value" in described or "values" in described:
        kind = "constant" if "value" in described else "categorical"
    else:
        is_whole = all(re.fullmatch(r"[-+]?[\d_]+", str(described.get(end))) for end in ("min", "max"))
        kind = "int_uniform" if is_whole else "uniform"
    if kind not in _DISTRIBUTIONS:
        raise UsageError(f"{where}: offsite has no distribution `{kind[:80]}`.", hint=suggestion(kind, _DISTRIBUTIONS))
    needed, optional = (keys.split() for keys in _DISTRIBUTIONS[kind])
    for key in sorted(described.keys() - {"distribution", *needed, *optional}):
        hint = f"It takes {', '.join(needed + optional)}. For a list, write `values`, and for a group, `parameters`."
        raise UsageError(f"{where}: `{key[:80]}` does not go with the distribution {kind}.", hint=hint)
    for key in sorted({*needed} - described.keys()):
        raise UsageError(f"{where} has no `{key}`.", hint=f"The distribution {kind} needs it.")
    return kind


def _distribution(kind: str, described: Table, where: str) -> Choice | Numbers:
    def number(key: str, default: float = 1) -> float:
        return read_number(described.get(key, default), f"{where}, `{key}`")

    if kind.startswith("categorical"):
        return _choice(described, where)
    step = number("q") if kind.startswith("q_") else None
    if step is not None and step <= 0:
        raise UsageError(f"{where}: `q` must be above 0.", hint="Give the step between the values.")
    if kind.endswith("normal"):
        return normal(number("mu", 0), number("sigma"), "log" in kind, where, step)
    if kind.endswith("beta"):
        return beta(number("a"), number("b"), where, step)
    low, high = number("min"), number("max")
    if kind == "int_uniform":
        return integers(low, high, where)
    if kind.endswith("log_uniform"):
        if max(abs(low), abs(high)) > 690:
            raise UsageError(f"{where}: the bounds of {kind} are exponents.", hint=f"Use {kind}_values.")
        low, high = (math.exp(-high), math.exp(-low)) if kind.startswith("inv") else (math.exp(low), math.exp(high))
    # If 1/x is uniform in the logarithm, so is x.
    return between(low, high, "log" in kind, where, step)


def _choice(described: Table, where: str) -> Choice:
    values = described["values"]
    if not isinstance(values, list) or not values:
        raise UsageError(f"{where}: `values` is not a list of values.", hint="Write it as values: [A, B].")
    values = list(map(_as_wandb_reads, values))
    if "probabilities" not in described:
        return Choice(values)
    listed = described["probabilities"]
    weights = [read_number(each, f"{where}, `probabilities`") for each in listed] if isinstance(listed, list) else []
    if len(weights) != len(values) or min(weights) < 0 or not any(weights):
        raise UsageError(f"{where}: its `probabilities` do not fit.", hint="Give one, from 0 to 1, for each value.")
    return Choice(values, list(itertools.accumulate(weights)))


def _grid_values(kind: str, described: Table, where: str) -> list[object]:
    distribution = _distribution(kind, described, where)
    if isinstance(distribution, Choice) and not distribution.limits:
        return list(distribution.values)
    if kind not in ("int_uniform", "q_uniform"):
        what = "`probabilities`" if isinstance(distribution, Choice) else f"the distribution {kind}"
        raise UsageError(f"{where}: a grid cannot have {what}.", hint="List its `values`, or use `method: random`.")
    low, high, step = (Decimal(str(float(described.get(key, 1)))) for key in ("min", "max", "q"))
    count = math.ceil((high - low) / step) + (kind == "int_uniform")  # W&B leaves out the `max` of q_uniform
    if count > MAX_TRIALS:
        raise UsageError(f"{where} has more values than the limit of {MAX_TRIALS:,} trials.", hint="Narrow it.")
    is_whole = low == int(low) and step == int(step)
    return [Unquoted(int(each) if is_whole else float(each)) for each in (low + n * step for n in range(count))]


def _as_wandb_reads(value: object) -> object:
    """To its YAML parser, `no` is false and 1_000 is a number."""
    if isinstance(value, dict):
        return {key: _as_wandb_reads(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_wandb_reads, value))
    if isinstance(value, Unquoted) and re.fullmatch(r"-?[1-9]\d*(_\d+)+", value):
        return Unquoted(value.replace("_", ""))
    return Unquoted(_YAML_WORDS.get(value.lower(), value)) if isinstance(value, Unquoted) else value
