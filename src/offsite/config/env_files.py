"""Files of NAME=VALUE lines. Nothing in them is expanded or run."""

import re
from pathlib import Path

from offsite.agent.errors import UsageError
from offsite.config.text import read_text
from offsite.config.values import VARIABLE_NAME

_ENTRY = rf"""
    [ \t]*+ (?:
        (?i: export[ \t]+ | set[ \t]+ | \$env: )? (?P<name>{VARIABLE_NAME}) [ \t]* =
        (?: [ \t]* "(?P<double>(?:[^"\\]|\\(?s:.))*+)" | [ \t]* '(?P<single>[^']*)' | (?![ \t]*["'])(?P<bare>.*) )
    )? [ \t]*+ (?:\#.*)? (?:\n|\Z)
"""
_ESCAPES = {"n": "\n", "\n": ""}


def read_env_file(path: Path) -> dict[str, str]:
    text = read_text(path)
    entry = re.compile(_ENTRY, re.VERBOSE)
    variables = {}
    position = 0
    while position < len(text):
        match = entry.match(text, position)
        if not match or "\0" in match[0]:
            line = text.count("\n", 0, position) + 1  # the line itself may hold a secret, so it is not shown
            raise UsageError(f"{path}, line {line}, is not NAME=VALUE.", hint="Check its name and its quotes.")
        position = match.end()
        if match["double"] is not None:
            variables[match["name"]] = re.sub(r'\\([n\n"\\$`])', lambda m: _ESCAPES.get(m[1], m[1]), match["double"])
        elif match["single"] is not None:
            variables[match["name"]] = match["single"]
        elif match["name"]:
            variables[match["name"]] = re.split(r"[ \t]#", match["bare"])[0].strip()
    return variables
