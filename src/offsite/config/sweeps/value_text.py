"""A setting's value as a word of a command, and as JSON."""

import re

import msgspec

from offsite.config.documents import Table, Unquoted, flatten, spelling
from offsite.config.values import split_choices


def as_texts(values: Table) -> dict[str, str]:
    """Nested tables have dotted keys."""
    return {key: as_text(value) for key, value in flatten(values).items()}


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
