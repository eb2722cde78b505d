"""A sweep file and a grid, multiplied out into the settings of each trial."""

import itertools
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from offsite.config.documents import Table, Unquoted, flatten, spelling
from offsite.config.values import as_table, canonical, split_choices
from offsite.shared.errors import UsageError

from .dialects import refuse_described_values, refuse_other_tools
from .files import MAX_SETTINGS_BYTES, MAX_TRIALS, read_sweep_file, too_large

_SECTIONS = ("description", "base", "configs", "grid")
_FORMS, _SETTING_BYTES = 5, 24  # a setting is sent in five forms, with quotes and commas around each
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_REMARK = re.compile(r"_+(note|comment|desc|description|doc|todo|why|reason|remark)s?_*\d*", re.IGNORECASE)

Grid = dict[str, list[object]]


class Settings(NamedTuple):
    where: str  # the file and the entry, for a message
    label: str
    values: Table


class Sweep(NamedTuple):
    trials: list[Settings]
    axes: Grid
    passed_over: list[str]  # keys that begin with _, and are not plainly remarks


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


def read_sweep(path: Path | None, grid: dict[str, list[str]], used: Container[str] = ()) -> Sweep:
    """Every entry of the file with every combination of the grids. The last key varies fastest.

    `used` has the placeholders of the job. A key among them is a setting, even if it begins with _.
    """
    annotations = _Annotations(used)
    base, entries, axes = _read_file(path, annotations) if path else ({}, [Settings("The grid", "", {})], {})
    axes |= _checked_grid({key: [Unquoted(each) for each in choices] for key, choices in grid.items()}, "The grid")
    count = len(entries)
    for choices in axes.values():
        count = min(count * len(choices), 10**18)
    if count > MAX_TRIALS:
        shown = f"{count:,}" if count < 10**18 else "countless"
        raise UsageError(f"The sweep has {shown} trials, over the limit of {MAX_TRIALS:,}.", hint="Give fewer values.")
    trials, size = [], 0
    for entry in entries:
        own = _lay_over(base, entry.values)
        for combination in itertools.product(*axes.values()):
            trials.append(entry._replace(values=_lay_over(own, dict(zip(axes, combination, strict=True)))))
            size += len(entry.label) + max(_least_size(trials[-1].values), _SETTING_BYTES * len(axes))
            if size > MAX_SETTINGS_BYTES:
                raise too_large()
    return Sweep(trials, axes, list(annotations.passed_over))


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
    if re.fullmatch(r"[-+]?(\d++(_\d++)*+\.\d*|\.\d+)([eE][-+]?\d{1,2})?", value):  # .5 and 1. are not JSON
        return float(value)
    if listed := re.fullmatch(r"\[([^\[\]\"']*)\]", value):
        return [_typed(Unquoted(item)) for item in split_choices(listed[1])]
    return str(value)


def _least_size(value: object, key_length: int = 0) -> int:
    """No more than the bytes that a host is sent for it, found without making any of them."""
    if isinstance(value, dict) and value:
        return sum(_least_size(item, key_length + len(key) + 1) for key, item in value.items())
    return (_FORMS - 1) * key_length + _FORMS * _length(value) + _SETTING_BYTES


def _length(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + _length(list(value.values()))
    return len(value) + sum(map(_length, value)) if isinstance(value, list) else 1


class _Annotations:
    """Takes out keys such as `_note`. Hydra's `_target_` is a setting, and so is fairseq's nested `model._name`."""

    def __init__(self, used: Container[str]) -> None:
        self._used = used
        self.passed_over: dict[str, None] = {}

    def strip(self, table: Table, is_nested: bool = False) -> Table:
        kept = {}
        for key, value in table.items():
            is_remark = key.startswith("_") and _REMARK.fullmatch(key)
            is_private = key.startswith("_") and not key.endswith("_") and not is_nested
            if not (is_remark or is_private) or key in self._used:
                kept[key] = self.strip(value, is_nested=True) if isinstance(value, dict) else value
            elif not is_remark and key != "_name":
                self.passed_over[key[:80]] = None
        return kept


def _read_file(path: Path, annotations: _Annotations) -> tuple[Table, list[Settings], Grid]:
    document = read_sweep_file(path)
    table = {"configs": document} if isinstance(document, list) else as_table(document, str(path))
    if not {"base", "configs", "grid"} & {key.lower() for key in table}:
        refuse_other_tools(table, str(path))
        refuse_described_values(table, str(path))
        if _is_bare_grid(annotations.strip(table)):
            table = {"grid": table}
    sections = canonical({key: value for key, value in table.items() if key[:1] != "_"}, _SECTIONS, str(path))
    base, grid = (annotations.strip(as_table(sections.get(key, {}), f"{path}, {key}")) for key in ("base", "grid"))
    refuse_described_values(grid, f"{path}, grid")
    configs = sections.get("configs", [{}] if grid else [])
    if not isinstance(configs, list) or not configs:
        hint = "Give `configs`, a list of tables, or `grid`, a table of lists."
        raise UsageError(f"{path} has no trials.", hint=hint)
    if len(configs) > MAX_TRIALS:
        raise UsageError(f"{path} has {len(configs):,} trials, over the limit of {MAX_TRIALS:,}.", hint="Split it.")
    entries, size = [], 0
    for number, config in enumerate(configs, 1):
        values = as_table(config, f"{path}, entry {number}")
        label = as_text(values.get("_name", ""))
        where = f"{path}, entry {number}" + (f" ({label[:80]})" if label else "")
        values = annotations.strip(values)
        size += _least_size(values)
        if size > MAX_SETTINGS_BYTES:
            raise too_large()
        entries.append(Settings(where, label, _checked(values, where)))
    return _checked(base, f"{path}, base"), entries, _checked_grid(grid, f"{path}, grid")


def _is_bare_grid(table: Table) -> bool:
    lists = [value for value in table.values() if isinstance(value, list)]
    holds_tables = any(isinstance(item, dict) for items in lists for item in items)
    return bool(lists) and not holds_tables and not any(key.lower() in _SECTIONS for key in table)


def _checked(table: Table, where: str) -> Table:
    if _least_size(table) > MAX_SETTINGS_BYTES:  # before its keys are joined with dots, which repeats them
        raise too_large()
    for key in table:
        if not re.fullmatch(r"\+{0,2}[^\W\d][\w./@-]{0,199}", key):
            hint = "Use letters, digits and _ . - /, with a letter first. A CSV file's first row names its columns."
            raise UsageError(f"{where}: {key[:80]!r} cannot be the name of a setting.", hint=hint)
    for key, value in flatten(table).items():
        if not (_is_text(key) and _is_text(value)):
            raise UsageError(f"{where}, `{key[:80]}`: it holds a character that is not text.", hint="Remove it.")
    return table


def _is_text(value: object) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_text, [*value, *value.values()] if isinstance(value, dict) else value))
    return not (isinstance(value, str) and _NOT_TEXT.search(value))


def _checked_grid(grid: Table, where: str) -> Grid:
    axes = flatten(_checked(grid, where))
    for key, choices in axes.items():
        if choices in ([], {}):
            raise UsageError(f"{where}: `{key}` has no values.", hint=f"List them, as in {key}=1,2.")
    return {key: choices if isinstance(choices, list) else [choices] for key, choices in axes.items()}


def _lay_over(base: Table, values: Table) -> Table:
    """Tables merge by key, and `optim.lr` reaches into the table `optim`, where there is one."""
    merged = dict(base)
    copies: dict[int, Table] = {}  # each table is copied once, however many keys reach into it

    def own(table: Table, key: str) -> Table:
        if id(table[key]) not in copies:
            table[key] = dict(table[key])
        return copies.setdefault(id(table[key]), table[key])

    def put(table: Table, key: str, value: object) -> None:
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            inner = own(table, key)
            for each in value.items():
                put(inner, *each)
        else:
            table[key] = value

    for key, value in values.items():
        table = merged
        while "." in key and isinstance(table.get(key.partition(".")[0]), dict):
            head, _, key = key.partition(".")
            table = own(table, head)
        put(table, key, value)
    return merged
