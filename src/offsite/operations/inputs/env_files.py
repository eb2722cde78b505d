"""Files of NAME=VALUE lines. Nothing in them is expanded or run."""

import re
from collections.abc import Iterator
from pathlib import Path

from offsite.config.text import read_text
from offsite.config.values import VARIABLE_NAME
from offsite.shared.errors import UsageError

_ENTRY = rf"""
    [ \t]*+ (?:
        (?i: export[ \t]+ | set[ \t]+ | \$env: )? (?P<name>{VARIABLE_NAME}) [ \t]* =
        (?: [ \t]* "(?P<double>(?:[^"\\]|\\(?s:.))*+)" | [ \t]* '(?P<single>[^']*)' | (?![ \t]*["'])(?P<bare>.*) )
    )? [ \t]*+ (?:\#.*)? (?:\n|\Z)
"""
_REFERENCE = re.compile(r"(?<!\\)\$[{(A-Za-z_]|^~/")
_ESCAPES = {"n": "\n", "\n": ""}


def read_env_file(path: Path) -> dict[str, str]:
    return {name: value for name, value, _ in _entries(path)}


def names_with_references(path: Path) -> list[str]:
    """The variables in whose values a shell would have expanded something."""
    return [name for name, _, expands in _entries(path) if expands]


def _entries(path: Path) -> Iterator[tuple[str, str, bool]]:
    text = read_text(path)
    entry = re.compile(_ENTRY, re.VERBOSE)
    position = 0
    while position < len(text):
        match = entry.match(text, position)
        if not match or "\0" in match[0]:
            line = text.count("\n", 0, position) + 1  # the line itself may hold a secret, so it is not shown
            raise UsageError(f"{path}, line {line}, is not NAME=VALUE.", hint="Check its name and its quotes.")
        position = match.end()
        if match["double"] is not None:
            value = re.sub(r'\\([n\n"\\$`])', lambda m: _ESCAPES.get(m[1], m[1]), match["double"])
            yield match["name"], value, bool(_REFERENCE.search(match["double"]))
        elif match["single"] is not None:
            yield match["name"], match["single"], False
        elif match["name"]:
            value = re.split(r"[ \t]#", match["bare"])[0].strip()
            yield match["name"], value, bool(_REFERENCE.search(value))
