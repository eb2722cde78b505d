"""Values as people write them, to the types that keys.py declares."""

import math
import re
import shlex
from collections.abc import Callable, Collection
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from offsite.shared.errors import UsageError

from .backends import backend_of
from .documents import Table, flatten, spelling
from .keys import EnvironmentTable, GpuRequest, key_types
from .text import suggestion
from .units import parse_duration, parse_gpus, parse_size

ALIASES = {"host": "hosts", "secret": "secrets", "tag": "tags", "input": "inputs"}
_OTHER_TOOLS_KEYS = {"walltime": "time", "gres": "gpus", "mem": "memory", "target": "on"}
VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
# By name, because the target's signals are not the client's. KILL and STOP cannot serve as a warning.
SIGNALS = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "CONT", "TSTP", "URG", "XCPU", "WINCH")


def canonical_key(key: str) -> str:
    name = key.strip().lower().replace("-", "_")
    return ALIASES.get(name, name)


def canonical(table: object, known: Collection[str], where: str) -> Table:
    """The table with its keys in their one spelling. An unknown key is an error."""
    result: Table = {}
    for key, value in as_table(table, where).items():
        name = canonical_key(key)
        if name not in known:
            hint = suggestion(_OTHER_TOOLS_KEYS.get(name, name), known)
            raise UsageError(f"{where}: unknown key `{key[:80]}`.", hint=hint)
        if name in result:
            raise UsageError(f"{where}: `{name}` is given twice, once as `{key}`.", hint="Remove one.")
        result[name] = value
    return result


def as_table(value: object, where: str) -> Table:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table, not {_shown(value)}.", hint='Write it as { key = "value" }.')
    return value


def read_table(table: object, known: dict[str, Any], where: str) -> Table:
    return {key: read_key(value, known[key], key, where) for key, value in canonical(table, known, where).items()}


def read_key(value: object, kind: Any, key: str, where: str) -> Any:
    try:
        return read_value(value, kind)
    except UsageError as error:
        raise UsageError(f"{where}, `{key}`: {error.fact}", error.evidence, error.hint) from None


def read_value(value: object, kind: Any) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _read_either(value, args)
    if origin is Annotated:
        if args[1] in _SPLITTERS:
            return read_value(_SPLITTERS[args[1]](value) if isinstance(value, str) else value, args[0])
        return _READERS[args[1]](value)
    if origin is Literal:
        word = _text(value).strip().lower()
        if word not in args:
            raise UsageError(f"{_shown(value)} is not a choice here.", hint=suggestion(word, args))
        return word
    if origin is list:
        items = value if isinstance(value, list | tuple) else [] if value == "" else [value]
        return [read_value(item, args[0]) for item in items]
    if origin is dict:
        table = as_table(value, "It")
        entries = table if args[1] is EnvironmentTable else flatten(table)
        return {read_value(key, args[0]): read_value(item, args[1]) for key, item in entries.items()}
    if kind in _READERS:
        return _READERS[kind](value)
    return kind(**read_table(value, key_types(kind), "in its table"))


def _read_either(value: object, options: tuple[Any, ...]) -> Any:
    if NoneType in options and value in (None, ""):
        return None
    if Literal[False] in options and spelling(value).lower() == "false":
        return False
    lists = [option for option in options if get_origin(option) is list]
    return read_value(value, lists[0] if lists and isinstance(value, list | tuple) else options[0])


def _shown(value: object) -> str:
    return "a table" if isinstance(value, dict) else "a list" if isinstance(value, list) else repr(spelling(value)[:80])


def _text(value: object) -> str:
    if isinstance(value, dict | list | tuple) or value is None:
        raise UsageError(f"Expected one value, not {_shown(value)}.", hint="Write it in quotes.")
    text = spelling(value)
    if "\0" in text:
        raise UsageError("It holds a NUL character, which no command can be given.", hint="Remove it.")
    return text


def _boolean(value: object) -> bool:
    word = _text(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise UsageError(f"{_shown(value)} is neither true nor false.", hint="Write true or false.")
    return word in ("true", "yes", "on", "1")


def _number(value: object, most: float = math.inf) -> float:
    try:
        number = float(_text(value))
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) and 0 <= number <= most):
        limits = "0 or more" if most == math.inf else f"from 0 to {most:g}"
        raise UsageError(f"{_shown(value)} is not a number in range.", hint=f"Give a number, {limits}.")
    return number


def _integer(value: object, least: int = 0) -> int:
    match = re.fullmatch(r"\+?(\d{1,9})(?:\.0*)?", _text(value).strip())
    if not match or int(match[1]) < least:
        hint = f"Give {least} or more" + ", with at most nine digits" * (len(_text(value)) > 9) + "."
        raise UsageError(f"{_shown(value)} is not a whole number in range.", hint=hint)
    return int(match[1])


def _time_limit(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise UsageError("A limit of no time leaves nothing to run in.", hint="Give a longer one, or leave it out.")
    return seconds


def _signal(value: object) -> str:
    name = _text(value).strip().upper().removeprefix("SIG")
    if name not in SIGNALS:
        raise UsageError(f"{_shown(value)} is not a signal that a job can catch.", hint=suggestion(name, SIGNALS))
    return f"SIG{name}"


def _variable(value: object) -> str:
    name, equals, _ = _text(value).partition("=")
    if equals:  # what follows may be a secret, and is not repeated
        raise UsageError(f"Expected a name, not {name}=...", hint=f"Set {name} in your shell, and give its name alone.")
    if not re.fullmatch(VARIABLE_NAME, name):
        raise UsageError(f"{_shown(name)} is not a variable's name.", hint="Use letters, digits and _, no digit first.")
    return name


def _pattern(value: object) -> str:
    try:
        return re.compile(_text(value)).pattern
    except (re.error, RecursionError, OverflowError) as error:
        hint = "Put a backslash before each of ( ) [ ] * + ? that stands for itself."
        raise UsageError(f"{_shown(value)} is not a regular expression.", str(error), hint) from None


def host_name(value: object) -> str:
    """A host, user@host or pattern that ssh cannot take for an option, nor a ProxyCommand for shell code."""
    name = _text(value)
    if not re.fullmatch(r"(?:\w[\w.@\\+-]*@)?[\w*?\[:][\w.*?\[\]:%+/-]{0,254}", name):
        raise UsageError(f"{_shown(name)} is not the name of a target or a host.", hint="Write HOST or USER@HOST.")
    return name


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError("Its quotes do not match.", str(error), "Write it as a list of words.") from None


def split_choices(text: str) -> list[str]:
    """Splits at commas, but not at those in brackets or quotes: 1,[2,3] is two choices."""
    cuts, depth = [-1], 0
    for token in re.finditer(r""""[^"]*"|'[^']*'|[][(){},]""", text):
        depth += (token[0] in ("[", "(", "{")) - (token[0] in ("]", ")", "}"))
        if token[0] == "," and depth <= 0:
            cuts.append(token.start())
    choices = (text[start + 1 : end].strip() for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True))
    return [choice for choice in choices if choice]


_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "commas": lambda text: text.replace(",", " ").split(),
    "words": _words,
    "choices": split_choices,
}
_READERS: dict[object, Callable[[object], object]] = {
    str: _text,
    bool: _boolean,
    int: _integer,
    float: _number,
    GpuRequest: parse_gpus,
    "duration": parse_duration,
    "time_limit": _time_limit,
    "size": parse_size,
    "count": lambda value: _integer(value, least=1),
    "percent": lambda value: _number(_text(value).strip().removesuffix("%"), most=100),
    "signal": _signal,
    "variable": _variable,
    "pattern": _pattern,
    "kind": lambda value: backend_of(_text(value).strip().lower()).kind,
    "host": host_name,
}
