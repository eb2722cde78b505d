"""Takes secrets out of what is written down about a run, for others to read."""

import contextlib
import os
import re
from collections.abc import Iterator
from mmap import mmap
from typing import TypeVar, cast

from offsite.config.project import Project
from offsite.shared.errors import OffsiteError
from offsite.shared.logs.secret_spans import SHORTEST, Span, find_spans, forms_of
from offsite.shared.notify import secret_name
from offsite.shared.schema import Spec

from .env_files import read_env_file

BLANK = "***"
# USER:PASSWORD, unless a variable or a format string is yet to fill it, or a login so long that it is a token.
_LOGIN = re.compile(rb"""://([^/\s:@"']*:(?![$<{]|%[s(])[^/\s"']+|(?![$<{])[^/\s:@"']{16,})@""")
# Not a tokenizer's, as in --eos_token.
_WORDS = ("bos", "eos", "pad", "unk", "sep", "cls", "mask", "stop", "initializer", "placeholder")
_TOKEN = "token" + "".join(f"(?<!(?<![a-z]){word}.token)" for word in _WORDS)
_SECRET_NAME = rf"(?:{_TOKEN}|secret|passw(?:or)?d|credentials?|(?:api|access|secret|private|auth)[_-]?key)"
_SET_TO = re.compile(rf"(?i)(?:{_SECRET_NAME}=|--[\w-]*{_SECRET_NAME} |Bearer )[\"']?(?![/.~])([\w./+=~-]{{8,}})")
# Code is full of `token = self.next_token`, so there the value has to look like a key too.
_WRITTEN_KEY = re.compile(rb"""[=: ]["']?((?=hf_|[\w-]{0,40}\d)[A-Za-z0-9][\w+-]{19,}+=*+)(?![.(\[/])""")
_NAMES_KEY = rf"""{_SECRET_NAME}["'\]]* *(?:=|: *str *=|:) *|--[\w-]*{_SECRET_NAME} |login\(key=|Bearer """
_BEFORE_KEY = re.compile(rf"""(?i)(?:{_NAMES_KEY})["']?\Z""".encode())
_WEBHOOK = re.compile(rb"""(?<!\w)notify["']?\s*=\s*["']?((?:\w+\+)?https?://[^\s"']+)""")
_ADDRESS = re.compile(rb"""://[^\s"']+""")
_PARAMETER = re.compile(rb"""(?i)[?&][\w-]*(?:token|signature|sig|key|secret|password)=(?!%[s(])([^&#$<{]+)""")

Value = TypeVar("Value")


class Blanker:
    """Knows the secrets of one or more launches, as far as their specs and this shell tell."""

    def __init__(self, spec: Spec, project: Project, *others: Spec) -> None:
        self._in_log: list[str] = []
        certain = [secret for each in (spec, *others) for secret in self._learn(each, project)]
        self._in_text = sorted(map(_encoded, forms_of(certain)), key=len, reverse=True)

    def _learn(self, spec: Spec, project: Project) -> list[str]:
        """Returns those that are certain."""
        job = spec["job"]
        from_files: dict[str, str] = {}
        for path in job["env_file"]:
            with contextlib.suppress(OffsiteError, OSError):
                from_files |= read_env_file(project.find(path))
        names = [*job["secrets"], *filter(None, [secret_name(job["notify"])])]
        certain = [source.get(name, "") for name in names for source in (os.environ, from_files)]
        certain += [value for name, value in from_files.items() if _looks_secret(name, value)]
        written = "\n".join(_settings_in("", {**spec, "excerpts": {}}))  # which are lines of code
        data = _encoded(written)
        certain += [*_SET_TO.findall(written), *map(_decoded, _WEBHOOK.findall(data))]
        certain += [_decoded(data[start:end]).split(":", 1)[-1] for start, end in _in_addresses(data)]
        # An env file also has values such as "cifar10". Code or a command that had lost those would be of no use.
        self._in_log += [*certain, *(value for name, value in from_files.items() if name not in job["env"])]
        return certain

    def value(self, value: Value) -> Value:
        """Any of JSON's."""
        if isinstance(value, dict):
            return cast(Value, {key: self.value(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return cast(Value, type(value)(map(self.value, value)))
        may_hold_one = isinstance(value, str) and len(value) >= SHORTEST
        return cast(Value, _decoded(self.text(_encoded(str(value))))) if may_hold_one else value

    def code(self, data: bytes) -> bytes:
        return data if b"\0" in data else self.text(data)

    def text(self, data: bytes) -> bytes:
        for secret in self._in_text:
            data = data.replace(secret, BLANK.encode())
        parts, done = [], 0
        for start, end in sorted([*_in_addresses(data), *_in_assignments(data)]):
            parts += [data[done:start], BLANK.encode()] * (start >= done)
            done = max(done, end)
        return b"".join([*parts, data[done:]])

    def log(self, path: str) -> bool:
        """Overwrites them in the file, whose size stays. False if it has none."""
        spans = find_spans(path, self._in_log, _in_addresses)
        with open(path, "r+b") as file:
            for start, end in spans:
                file.seek(start)
                file.write(b"*" * (end - start))
        return bool(spans)


def _settings_in(name: str, value: object) -> Iterator[str]:
    """Everything in a record as NAME=VALUE, where a list's words are joined as in a command."""
    if isinstance(value, dict):
        yield from (line for key, item in value.items() for line in _settings_in(key, item))
    elif isinstance(value, list) and not all(isinstance(item, str) for item in value):
        yield from (line for item in value for line in _settings_in(name, item))
    elif isinstance(value, str | list):
        yield f"{name}={value if isinstance(value, str) else ' '.join(value)}"


def _looks_secret(name: str, value: str) -> bool:
    return bool(re.search(rf"(?i){_SECRET_NAME}|_key$|hook", name) or re.fullmatch(r"(?=.*\d)[\w+=-]{20,}", value))


def _in_addresses(data: bytes | mmap) -> Iterator[Span]:
    for address in _ADDRESS.finditer(data):
        for pattern in (_LOGIN, _PARAMETER):
            yield from (match.span(1) for match in pattern.finditer(data, *address.span()))


def _in_assignments(data: bytes) -> Iterator[Span]:
    yield from (match.span(1) for match in (_WEBHOOK.finditer(data) if b"notify" in data else ()))
    for match in _WRITTEN_KEY.finditer(data):
        if _BEFORE_KEY.search(data, max(0, match.start(1) - 60), match.start(1)):
            yield match.span(1)


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _decoded(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
