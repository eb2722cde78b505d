"""Turns Python values into the words and keys of a job."""

import numbers
import os
from collections.abc import Iterable, Mapping, Set
from datetime import timedelta

from offsite.config.flags import plain
from offsite.config.units import parse_duration
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

Place = str | os.PathLike[str]
Word = Place | float
Duration = float | str | timedelta
Texts = str | Iterable[str]


class Named:
    """A run or a sweep, which stands for its name among the keys."""

    def _name_now(self) -> str:
        """Its host is asked, since a later launch with `fresh` may have taken the name that it had."""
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


def texts_of(given: Texts | None, what: str) -> list[str]:
    """One text, or several."""
    texts = (
        [] if given is None else list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    for text in texts:
        if not isinstance(text, str):
            raise UsageError(f"`{what}` takes text, and not {repr(text)[:80]}.", code="bad_argument")
    return texts


def seconds_of(given: Duration, what: str) -> float:
    if isinstance(given, str):
        return parse_duration(given)
    if isinstance(given, timedelta):
        return given.total_seconds()
    if not isinstance(given, numbers.Real) or given != given:
        hint = 'Give seconds, a timedelta, or text such as "2h".'
        raise UsageError(f"`{what}` cannot be {repr(given)[:80]}.", "", hint, "bad_argument")
    return min(float(given), 1e9)  # JSON has no infinity


def flags_of(keys: Table) -> Table:
    if isinstance(keys.get("inputs"), Mapping):
        keys = {**keys, "inputs": {os.fspath(path): _source(each) for path, each in keys["inputs"].items()}}
    return {key: plain(_with_lists(value)) for key, value in keys.items() if value is not None}


def _source(given: object) -> object:
    """Of an input: (run, glob) is RUN:GLOB, and a run by itself stands for all its results."""
    if isinstance(given, Named):
        given = given, "."
    return "{}:{}".format(*map(_with_lists, given)) if isinstance(given, tuple) and len(given) == 2 else given


def _with_lists(value: object) -> object:
    """A tuple, a range or an array stands for its items, at any depth, and not for its own description."""
    if isinstance(value, Named):  # as in needs=[pretraining]
        return value._name_now()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", None) != 0:
        return [_with_lists(item) for item in (sorted(value, key=str) if isinstance(value, Set) else value)]
    return value
