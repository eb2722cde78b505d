"""Metrics in CSV and JSON-lines files."""

import codecs
import contextlib
import csv
import json
import math
from typing import Any, Dict, Iterator, List, Optional, Sequence

from .readings import Reader, Reading

Row = Dict[str, Any]
_STEPS = ("global_step", "trainer/global_step", "step", "steps", "_step", "iteration", "iter", "Step", "Iteration")
_EPOCHS = ("epoch", "Epoch")


class FileReader(Reader):
    """The first line tells which kind of file it is. A row may lack the metric, as most of Lightning's do."""

    def is_whole(self, rest: bytes) -> bool:
        return bool(_json_row(_text(rest)))

    def read(self, piece: bytes) -> Iterator[Reading]:
        for row in self.rows(piece):
            value = _number(row.get(self.name))
            if value is not None:
                yield Reading(_position(row, _EPOCHS), _position(row, _STEPS), value)

    def rows(self, piece: bytes) -> Iterator[Row]:
        lines = [line for line in map(_text, piece.splitlines()) if line]
        if lines and not self.context:
            self.context["delimiter"] = None if lines[0].startswith("{") else max(",\t;", key=lines[0].count)
        for line in lines:
            if not self.context["delimiter"]:
                yield _json_row(line)
                continue
            cells, header = self._cells(line), self.context.get("header")
            # A trainer that appends may write its header again, and not in the same order.
            if header is None or (header[0] or header[-1]) in cells:
                self.context["header"] = cells
            elif not any(cells[len(header) :]):  # or else a row was cut off, and the next was appended to it
                is_cut = len(cells) < len(header) and line is lines[-1] and not piece.endswith((b"\n", b"\r"))
                yield {} if is_cut else dict(zip(header, cells))

    def _cells(self, line: str) -> List[str]:
        cells = line.split(self.context["delimiter"])
        if '"' in line:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=self.context["delimiter"], skipinitialspace=True))
        return [cell.strip() for cell in cells]


def names_in_file(content: bytes) -> List[str]:
    found: Dict[str, None] = {}
    for row in FileReader("", {}).rows(content):
        found.update((name, None) for name in row if name not in found and _number(row[name]) is not None)
    return list(found)


def _text(line: bytes) -> str:
    return line.replace(codecs.BOM_UTF8, b"").decode("utf-8", "replace").strip(" \r\n\0")


def _json_row(line: str) -> Row:
    try:
        row = json.loads(line)
        return _flat(row) if isinstance(row, dict) else {}
    except (ValueError, RecursionError):
        return {}


def _flat(table: Row) -> Row:
    flat: Row = {}
    for name, value in table.items():
        if isinstance(value, dict):
            flat.update((f"{name}.{inner}", each) for inner, each in _flat(value).items())
        else:
            flat[name] = value
    return flat


def _number(cell: Any) -> Optional[float]:
    if cell is None or cell == "" or isinstance(cell, bool):
        return None
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


def _position(row: Row, names: Sequence[str]) -> Optional[float]:
    numbers = (_number(row[name]) for name in names if name in row)
    return next((number for number in numbers if number is not None and math.isfinite(number)), None)
