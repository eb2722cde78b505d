"""Turns Python values into the words and keys of a job."""

import numbers
import os
from collections.abc import Iterable, Mapping, Set

from offsite.config.flags import plain
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

Word = str | os.PathLike[str] | float


class Named:
    """A run or a sweep, which stands for its name among the keys."""

    @property
    def name(self) -> str:
        raise NotImplementedError


def words_of(command: object) -> list[str]:
    hint = "Give a string for bash, or a list of strings, numbers and paths."
    given = [command] if isinstance(command, os.PathLike) else command
    if not isinstance(given, Iterable) or isinstance(given, Set | Mapping | bytes):
        raise UsageError(f"A {type(command).__name__} is not a command.", "", hint, "bad_command")
    words = []
    for position, word in enumerate(given, 1):
        if not isinstance(word, str | bytes | os.PathLike | numbers.Number):
            raise UsageError(f"Word {position} of the command is {repr(word)[:80]}.", "", hint, "bad_command")
        words.append(str(word) if isinstance(word, numbers.Number) else os.fsdecode(word))
    return words


def flags_of(keys: Table) -> Table:
    return {key: plain(_with_lists(value)) for key, value in keys.items() if value is not None}


def _with_lists(value: object) -> object:
    """A tuple, a range or an array stands for its items, at any depth, and not for its own description."""
    if isinstance(value, Named):  # as in needs=[pretraining]
        return value.name
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", None) != 0:
        return [_with_lists(item) for item in (sorted(value, key=str) if isinstance(value, Set) else value)]
    return value
