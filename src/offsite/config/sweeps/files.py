"""Sweep files in JSON, YAML, TOML and CSV, parsed so that every value keeps its spelling."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from offsite.config.documents import MAX_NESTING, Table, Unquoted, check_nesting, parse_toml, too_deep
from offsite.config.text import read_text
from offsite.shared.errors import UsageError
from offsite.shared.text import format_size

MAX_SWEEP_BYTES = 8 * 2**20
MAX_VALUES = 1_000_000
MAX_SETTINGS_BYTES = 32 * 2**20
MAX_TRIALS = 10_000


def too_large(subject: str = "The settings of all trials together are") -> UsageError:
    fact = f"{subject} over the limit of {format_size(MAX_SETTINGS_BYTES)}."
    return UsageError(fact, hint="Move what the trials share into a file that the trainer reads.")


def _too_many(source: str) -> UsageError:
    hint = f"Split it. The settings of all trials together also have a limit of {format_size(MAX_SETTINGS_BYTES)}."
    return UsageError(f"{source} holds more than {MAX_VALUES:,} values.", hint=hint)


def read_sweep_file(path: Path) -> object:
    parse = _PARSERS.get(path.suffix.lower())
    if not parse:
        raise UsageError(f"The format of {path} is not known.", hint=f"End its name in one of {', '.join(_PARSERS)}.")
    return parse(read_text(path, MAX_SWEEP_BYTES), str(path))


def _unique(pairs: Iterable[tuple[str, object]], where: str) -> Table:
    table: Table = {}
    for key, value in pairs:
        if key in table:
            raise UsageError(f"{where}: `{key[:80]}` is given twice.", hint="Remove one.")
        table[key] = value
    return table


def _json(text: str, source: str) -> object:
    _check_count(text, source)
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


class _Node(NamedTuple):
    """A YAML value, and its measures with every alias written out."""

    value: Any
    values: int
    characters: int
    height: int


def _yaml(text: str, source: str) -> object:
    """Built from events: PyYAML's composer recurses in C, where too deep is a crash, and takes 400 bytes a value.

    Aliases let a few lines stand for terabytes, so each is charged in full, and shares its anchor's value.
    """
    import yaml

    events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    anchors: dict[str, _Node | None] = {}  # None while it is being read
    values = characters = 0

    def read(event: Any, depth: int) -> tuple[Any, int]:
        """The value that begins with this event, and its height."""
        nonlocal values, characters
        values_before, characters_before, height = values, characters, 0
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise yaml.YAMLError(f"there is no anchor &{str(event.anchor)[:80]}")
            if not (node := anchors[str(event.anchor)]):
                raise too_deep(source)
            value, height = node.value, node.height
            values, characters = values + node.values, characters + node.characters
        else:
            if event.anchor:
                anchors[event.anchor] = None
            if isinstance(event, yaml.ScalarEvent):
                value = event.value if event.style else Unquoted("null" if event.value in ("", "~") else event.value)
                characters += len(value)
            else:
                value, height = collection(event, depth)
            values += 1
            if event.anchor:
                anchors[event.anchor] = _Node(value, values - values_before, characters - characters_before, height)
        if depth + height > MAX_NESTING:
            raise too_deep(source)
        if characters > MAX_SETTINGS_BYTES:
            raise too_large(f"{source}, with its aliases written out, is")
        if values > MAX_VALUES:
            raise _too_many(source)
        return value, height

    def collection(start: Any, depth: int) -> tuple[Any, int]:
        nonlocal values
        if depth > MAX_NESTING:
            raise too_deep(source)
        is_table, where = isinstance(start, yaml.MappingStartEvent), f"{source}, line {start.start_mark.line + 1}"
        items: list[Any] = []
        height = 0
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            item, below = read(event, depth + 1)
            if is_table and len(items) % 2 == 0:
                if not isinstance(item, str):
                    raise UsageError(f"{where}: a key is a list or a table.", hint="Put {{placeholders}} in quotes.")
                item, values = str(item), values - 1  # a key is not a value
            items.append(item)
            height = max(height, below + 1)
        return _merged(_unique(zip(items[::2], items[1::2], strict=True), where), where) if is_table else items, height

    try:
        documents = (read(next(events), 0)[0] for event in events if isinstance(event, yaml.DocumentStartEvent))
        first, *more = list(itertools.islice(documents, 2)) or [[]]
    except yaml.YAMLError as error:
        raise UsageError(f"{source} is not valid YAML.", str(error), "Check its indentation and quotes.") from None
    if more:
        raise UsageError(f"{source} holds several YAML documents.", hint="Make them the entries of one list.")
    return first


def _merged(table: Table, where: str) -> Table:
    """`<<` lays a table over others, of which the first wins."""
    named = table.pop("<<", [])
    merged: Table = {}
    for below in reversed(named if isinstance(named, list) else [named]):
        if not isinstance(below, dict):
            raise UsageError(f"{where}: `<<` takes tables only.", hint="Point it at a table's anchor.")
        merged |= below
    return merged | table


def _toml(text: str, source: str) -> object:
    _check_count(text, source)
    return parse_toml(text, source)


def _check_count(text: str, source: str) -> None:
    """Before JSON or TOML is parsed, which takes up to a kilobyte of memory for each value."""
    if len(text) > MAX_VALUES:
        bare = re.sub(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*""", "", text)
        bare = re.sub(r"(?<![\w.])[\d_]++\.[\d_eE+-]++(?=[ \t]*+[,\]}\n])", "", bare)  # other dots open tables
        if sum(map(bare.count, ",.[{")) + len(re.findall(r"(?m)^[^=\n]*+=", bare)) > MAX_VALUES:
            raise _too_many(source)
        if re.search(rf"(?:\.[\w \t-]*+){{{MAX_NESTING + 1}}}", bare):
            raise too_deep(source)


def _csv(text: str, source: str) -> object:
    import csv

    text = re.sub(r"\Asep=.", "", text)  # Excel's note of the delimiter
    first_line = next((line for line in re.sub(r'"[^"]*"', "", text).split("\n") if line.strip()), "")
    delimiter = max(",;\t|", key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        filled = ((reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip())
        rows = list(itertools.islice(filled, MAX_TRIALS + 2))
    except csv.Error as error:
        raise UsageError(f"{source}, line {reader.line_num}, is not valid CSV.", str(error), "Check it.") from None
    if len(rows) > MAX_TRIALS + 1:
        raise UsageError(f"{source} has more rows than the limit of {MAX_TRIALS:,} trials.", hint="Split it.")
    if sum(len(cells) - cells.count("") for _, cells in rows) > MAX_VALUES:
        raise _too_many(source)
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
    ".toml": _toml,
    ".csv": _csv,
    ".tsv": _csv,
}
