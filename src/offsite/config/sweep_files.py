"""Sweep files in JSON, YAML, TOML and CSV, parsed so that every value keeps its spelling."""

import io
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from offsite.agent.errors import UsageError
from offsite.config.documents import MAX_NESTING, Table, Unquoted, check_nesting, parse_toml, too_deep
from offsite.config.text import read_text

MAX_SWEEP_BYTES = 8 * 2**20
MAX_YAML_VALUES = 1_000_000


def read_sweep_file(path: Path) -> object:
    parse = _PARSERS.get(path.suffix.lower())
    if not parse:
        raise UsageError(f"The format of {path} is not known.", hint=f"End its name in one of {', '.join(_PARSERS)}.")
    return parse(read_text(path, MAX_SWEEP_BYTES), str(path))


def _unique(pairs: Iterable[tuple[str, object]], where: str) -> Table:
    table: Table = {}
    for key, value in pairs:
        if key in table:
            raise UsageError(f"{where}: `{key}` is given twice.", hint="Remove one.")
        table[key] = value
    return table


def _json(text: str, source: str) -> object:
    try:
        document = json.loads(
            text, parse_float=Unquoted, parse_int=Unquoted, object_pairs_hook=lambda pairs: _unique(pairs, source)
        )
    except RecursionError:
        raise too_deep(source) from None
    except ValueError as error:
        hint = "JSON takes double quotes only, no comments and no comma after the last item."
        raise UsageError(f"{source} is not valid JSON.", str(error), hint) from None
    check_nesting(document, source)
    return document


def _yaml(text: str, source: str) -> object:
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    budget = iter(range(MAX_YAML_VALUES))  # aliases let a few lines stand for billions of values

    def convert(node: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise too_deep(source)
        if next(budget, None) is None:
            raise UsageError(f"{source} holds more than {MAX_YAML_VALUES:,} values.", hint="Split it.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else Unquoted("null" if node.value in ("", "~") else node.value)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        where = f"{source}, line {node.start_mark.line + 1}"
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise UsageError(f"{where}: a key is a list or a table.", hint="Put {{placeholders}} in quotes.")
        table = _unique(((key.value, convert(value, depth + 1)) for key, value in node.value), where)
        merged = table.pop("<<", [])
        for below in merged if isinstance(merged, list) else [merged]:
            if not isinstance(below, dict):
                raise UsageError(f"{where}: `<<` takes tables only.", hint="Point it at a table's anchor.")
            table = below | table
        return table

    try:
        depth = 0
        for event in yaml.parse(text, loader):  # the composer recurses in C, where too deep is a crash
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise too_deep(source)
        root = yaml.compose(text, loader)
    except yaml.YAMLError as error:
        raise UsageError(f"{source} is not valid YAML.", str(error), "Check its indentation and quotes.") from None
    return convert(root, 0) if root else []


def _csv(text: str, source: str) -> object:
    import csv

    text = re.sub(r"\Asep=.", "", text)  # Excel's note of the delimiter
    first_line = next((line for line in re.sub(r'"[^"]*"', "", text).split("\n") if line.strip()), "")
    delimiter = max(",;\t|", key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise UsageError(f"{source}, line {reader.line_num}, is not valid CSV.", str(error), "Check it.") from None
    names = rows[0][1] if rows else []
    _unique(((name, None) for name in names if name), f"{source}, header")
    entries = []
    for line, cells in rows[1:]:
        entry = {}
        for column, cell in enumerate(cells):
            if not cell:
                continue
            if column >= len(names) or not names[column]:
                hint = "The first row must name every column. Put a value that holds a comma in quotes."
                raise UsageError(f"{source}, line {line}: {cell[:80]!r} is in a column with no name.", hint=hint)
            if delimiter != "," and re.fullmatch(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?", cell):
                fact = f"{source}, line {line}, `{names[column]}`: {cell} could be a decimal or a list."
                raise UsageError(fact, hint=f"Write {cell.replace(',', '.')} or [{cell}].")
            entry[names[column]] = Unquoted(cell)
        entries.append(entry)
    return entries


_PARSERS: dict[str, Callable[[str, str], object]] = {
    ".json": _json,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".toml": parse_toml,
    ".csv": _csv,
    ".tsv": _csv,
}
