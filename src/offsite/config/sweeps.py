"""A sweep file and a grid, multiplied out into the settings of each trial."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from offsite.agent.errors import UsageError
from offsite.config.documents import Table, Unquoted, flatten, overlay, spelling
from offsite.config.sweep_files import read_sweep_file
from offsite.config.values import as_table, canonical, split_choices

MAX_TRIALS = 10_000
_SECTIONS = dict.fromkeys(("description", "base", "configs", "grid"))

Grid = dict[str, list[object]]


class Settings(NamedTuple):
    where: str  # the file and the entry, for a message
    label: str
    values: Table


def parse_grid(options: Iterable[str]) -> dict[str, list[str]]:
    """Each --grid KEY=A,B."""
    grid: dict[str, list[str]] = {}
    for option in options:
        key, equals, choices = (part.strip() for part in option.partition("="))
        if not equals or key in grid:
            fact = f"--grid {key} is given twice." if equals else f"--grid {option[:80]!r} is not KEY=A,B."
            raise UsageError(fact, hint="Give each key once, with all its values: --grid lr=1e-4,3e-4.")
        grid[key] = split_choices(choices)
    return grid


def read_sweep(path: Path | None, grid: dict[str, list[str]]) -> Iterator[Settings]:
    """Every entry of the file with every combination of the grids. The last key varies fastest."""
    entries, axes = _read_file(path) if path else ([Settings("The grid", "", {})], {})
    axes |= _checked_grid({key: [Unquoted(each) for each in choices] for key, choices in grid.items()}, "The grid")
    count = len(entries) * math.prod(map(len, axes.values()))
    if count > MAX_TRIALS:
        shown = f"{count:,}" if count < 10**18 else "countless"
        raise UsageError(f"The sweep has {shown} trials, over the limit of {MAX_TRIALS:,}.", hint="Give fewer values.")
    for entry in entries:
        for combination in itertools.product(*axes.values()):
            yield entry._replace(values=_lay_over(entry.values, dict(zip(axes, combination, strict=True))))


def as_text(value: object) -> str:
    """A value as one word of a command."""
    return as_json(value) if value is None or isinstance(value, dict | list) else spelling(value)


def as_json(value: object) -> str:
    return msgspec.json.encode(_typed(value)).decode()


def _typed(value: object) -> object:
    """What was written without quotes is a number, a truth value or null if it looks like one, and else text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|(?i:true|false|null)", value, re.ASCII):
        return msgspec.Raw(value.lower() if value.isalpha() else str(value))
    if re.fullmatch(r"[-+]?(\d+(_\d+)*\.\d*|\.\d+)([eE][-+]?\d{1,2})?", value):  # .5 and 1. are not JSON
        return float(value)
    if listed := re.fullmatch(r"\[([^\[\]\"']*)\]", value):
        return [_typed(Unquoted(item)) for item in split_choices(listed[1])]
    return str(value)


def _read_file(path: Path) -> tuple[list[Settings], Grid]:
    document = read_sweep_file(path)
    if isinstance(document, list):
        document = {"configs": document}
    elif _is_bare_grid(table := as_table(document, str(path))):
        document = {"grid": table}
    sections = canonical(document, _SECTIONS, str(path))
    base = _checked(sections.get("base", {}), f"{path}, base")
    grid = _checked_grid(sections.get("grid", {}), f"{path}, grid")
    configs = sections.get("configs", [{}] if grid else [])
    if not isinstance(configs, list) or not configs:
        raise UsageError(
            f"{path} has no trials.", hint="Give `configs`, a list of tables, or `grid`, a table of lists."
        )
    entries = []
    for number, config in enumerate(configs[: MAX_TRIALS + 1], 1):
        values = dict(as_table(config, f"{path}, entry {number}"))
        label = as_text(values.pop("_name", ""))
        where = f"{path}, entry {number}" + (f" ({label})" if label else "")
        entries.append(Settings(where, label, _lay_over(base, _checked(values, where))))
    if len(configs) > MAX_TRIALS:
        raise UsageError(f"{path} has {len(configs):,} trials, over the limit of {MAX_TRIALS:,}.", hint="Split it.")
    return entries, grid


def _is_bare_grid(table: Table) -> bool:
    lists = [value for value in table.values() if isinstance(value, list)]
    holds_tables = any(isinstance(item, dict) for items in lists for item in items)
    return bool(lists) and not holds_tables and not _SECTIONS.keys() & {key.lower() for key in table}


def _checked(values: object, where: str) -> Table:
    table = as_table(values, where)
    for key in table:
        if not re.fullmatch(r"\+{0,2}[^\W\d][\w./@-]{0,199}", key):
            hint = "Use letters, digits and _ . - /, with a letter first. A CSV file's first row names its columns."
            raise UsageError(f"{where}: {key[:80]!r} cannot be the name of a setting.", hint=hint)
    for key, value in flatten(table).items():
        if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
            raise UsageError(f"{where}, `{key}`: it holds a character that is not text.", hint="Remove it.")
    return table


def _checked_grid(grid: object, where: str) -> Grid:
    axes = flatten(_checked(grid, where))
    for key, choices in axes.items():
        if choices in ([], {}):
            raise UsageError(f"{where}: `{key}` has no values.", hint=f"List them, as in {key}=1,2.")
    return {key: choices if isinstance(choices, list) else [choices] for key, choices in axes.items()}


def _lay_over(base: Table, values: Table) -> Table:
    """`optim.lr` reaches into the table `optim`, where there is one."""
    for key, value in values.items():
        head, dot, rest = key.partition(".")
        inside = dot and isinstance(base.get(head), dict)
        base = overlay(base, {head: _lay_over(base[head], {rest: value})} if inside else {key: value})
    return base
