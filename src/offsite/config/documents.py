"""TOML that keeps the spelling of numbers, and the limits on any parsed document."""

import re
from typing import Any

from offsite.shared.errors import UsageError

MAX_NESTING = 32
MAX_REPAIRS = 100
MAX_REPARSED = 4 * 2**20  # each repair parses the whole text again

Table = dict[str, Any]

# What people leave unquoted and TOML refuses: 24:00:00, 90m, 32gb, 007, True.
_UNQUOTED = r"(?<=[=\[,])\s*(\d[\w:.-]*(?: +[\w.]+)*|True|TRUE|False|FALSE)(?=\s*(?:[,}\]#]|$))"


class Unquoted(str):
    """A number, or another bare value, in the spelling that its file gave it."""


def spelling(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def too_deep(source: str) -> UsageError:
    return UsageError(f"{source} is nested deeper than the limit of {MAX_NESTING} levels.", hint="Flatten it.")


def check_nesting(value: object, source: str, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise too_deep(source)
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            check_nesting(child, source, depth + 1)


def parse_toml(text: str, source: str, notices: list[str] | None = None) -> Table:
    """Reads `time = 90m` and the like as if they were quoted, and adds a notice for each line that needed it."""
    import tomllib

    if re.search(r"""(?:\.[\w"'-]+){200}""", text):  # tomllib takes quadratic time over the parts of a key
        raise too_deep(source)
    lines = text.split("\n")
    repaired: list[int] = []
    while True:
        try:
            table = tomllib.loads("\n".join(lines), parse_float=Unquoted)
            break
        except RecursionError:
            raise too_deep(source) from None
        except ValueError as error:
            row = _quote_value(lines, str(error))
            if row is None or len(repaired) == MAX_REPAIRS or len(repaired) * len(text) > MAX_REPARSED:
                hint = "Put text in quotes (single ones if it holds a backslash), and give each key once."
                raise UsageError(f"{source} is not valid TOML.", str(error), hint) from None
            repaired.append(row)
    check_nesting(table, source)
    if notices is not None:
        for row in dict.fromkeys(repaired):
            notices.append(f"{source}, line {row + 1}, is not valid TOML. It is read as: {lines[row].strip()[:200]}")
    return table


def _quote_value(lines: list[str], error: str) -> int | None:
    """Quotes the bare value at which tomllib stopped, and returns its row."""
    position = re.search(r"at line (\d+), column (\d+)", error)
    row, column = (int(position[1]) - 1, int(position[2]) - 1) if position else (len(lines) - 1, len(lines[-1]))
    line = lines[row]
    for match in re.finditer(_UNQUOTED, line[:2000]):
        if match.start(1) <= column < match.end(1):
            lines[row] = f'{line[: match.start(1)]}"{match[1]}"{line[match.end(1) :]}'
            return row
    return None


def flatten(table: Table, prefix: str = "") -> Table:
    """Nested tables as dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def overlay(earlier: Table, later: Table) -> Table:
    """Later wins, and tables merge by key."""
    merged = dict(earlier)
    for key, value in later.items():
        below = merged.get(key)
        merged[key] = overlay(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged
