"""Metrics in CSV and JSON-lines files."""

import codecs
import contextlib
import csv
import json
import math
import re
from typing import Any, Dict, Iterator, List, Optional, Sequence

from .readings import Reader, Reading

Row = Dict[str, Any]
_STEPS = ("global_step", "trainer/global_step", "step", "steps", "_step", "iteration", "iter", "Step", "Iteration")
_EPOCHS = ("epoch", "Epoch")
_DRESSED = re.compile(r"[\w.]+\(\[*([^,\])]+).*|(.+)%")  # tensor(0.5, device='cuda:0'), np.float32(0.5) and 95%
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")


class FileReader(Reader):
    """A row may lack the metric, as most of Lightning's do."""

    def is_whole(self, rest: bytes) -> bool:
        return bool(_json_row(_text(rest)))

    def read(self, piece: bytes) -> Iterator[Reading]:
        for row in self.rows(piece):
            value = _number(row.get(self.name))
            if value is not None:
                yield Reading(_position(row, _EPOCHS), _position(row, _STEPS), value)

    def rows(self, piece: bytes) -> Iterator[Row]:
        lines = [line for line in map(_text, piece.splitlines()) if line]
        for line in lines:
            if line.startswith("{"):
                yield _json_row(line)
                continue
            header = self.context.get("header")
            cells = _cells(line, self.context["delimiter"]) if header else []
            if not header or not _has_number(cells):
                self._consider_header(line, header)
            elif not any(cells[len(header) :]):  # or else a row was cut off, and the next was appended to it
                is_cut = len(cells) < len(header) and line is lines[-1] and not piece.endswith((b"\n", b"\r"))
                yield {} if is_cut else dict(zip(header, cells))

    def _consider_header(self, line: str, header: Optional[List[str]]) -> None:
        """A title or a comment may come first. A trainer that appends may write its header again, in another order."""
        delimiter = max(",\t;", key=line.count)
        cells = _cells(line.lstrip("# "), delimiter)  # as NumPy writes it
        if not header or len(cells) > len(header) or {self.name, header[0] or header[-1]} & {*filter(None, cells)}:
            self.context.update(delimiter=delimiter, header=cells)


def _cells(line: str, delimiter: str) -> List[str]:
    cells = line.split(delimiter)
    if '"' in line:
        with contextlib.suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    if delimiter == ";":
        cells = [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell.strip()) else cell for cell in cells]
    return [cell.strip() for cell in cells]


def _has_number(cells: List[str]) -> bool:
    return any(_number(cell) is not None for cell in cells)


def names_in_file(content: bytes) -> List[str]:
    found: Dict[str, None] = {}
    for row in FileReader("", {}).rows(content):
        found.update((name, None) for name in row if name not in found and _number(row[name]) is not None)
    return list(found)


def _text(line: bytes) -> str:
    return line.replace(codecs.BOM_UTF8, b"").decode("utf-8", "replace").strip(" \r\n\0")


def _json_row(line: str) -> Row:
    try:
        row = json.loads(line.rstrip(","))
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
        dressed = _DRESSED.fullmatch(cell) if isinstance(cell, str) and len(cell) < 200 else None
        return _number(dressed.group(1) or dressed.group(2)) if dressed else None


def _position(row: Row, names: Sequence[str]) -> Optional[float]:
    numbers = (_number(row[name]) for name in names if name in row)
    return next((number for number in numbers if number is not None and math.isfinite(number)), None)
