"""Takes secrets out of what is written down about a run, for others to read."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import TypeVar, cast

from offsite.config.project import Project
from offsite.shared.errors import OffsiteError
from offsite.shared.logs.secret_spans import find_spans, forms_of
from offsite.shared.notify import secret_name
from offsite.shared.schema import Spec

from .env_files import read_env_file

BLANK = "***"
# USER:PASSWORD, unless a variable or a format string is yet to fill it, or a login so long that it is a token.
_LOGIN = r"""://([^/\s:@"']*:(?![$<{]|%[s(])[^/\s"']+|(?![$<{])[^/\s:@"']{16,})@"""
_SECRET_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|(?:api|access|secret|private|auth)[_-]?key)"
_SET_TO = re.compile(rf"(?i)(?:{_SECRET_NAME}=|--[\w-]*{_SECRET_NAME} |Bearer )[\"']?(?![/.~])([\w./+=~-]{{8,}})")
_WEBHOOK = r"""(?<!\w)notify["']?\s*=\s*["']?((?:\w+\+)?https?://[^\s"']+)"""
_IN_ADDRESS = r"""(?i)://[^\s"']*?[?&][\w-]*(?:token|signature|sig|key|secret|password)=([^&#\s"'$<{]+)"""

Value = TypeVar("Value")


class Blanker:
    """Knows a run's secrets as far as its spec and this shell tell."""

    def __init__(self, spec: Spec, project: Project) -> None:
        job = spec["job"]
        from_files: dict[str, str] = {}
        for path in job["env_file"]:
            with contextlib.suppress(OffsiteError, OSError):
                from_files |= read_env_file(project.find(path))
        names = [*job["secrets"], *filter(None, [secret_name(job["notify"])])]
        certain = [source.get(name, "") for name in names for source in (os.environ, from_files)]
        certain += [value for name, value in from_files.items() if _looks_secret(name, value)]
        written = "\n".join(_settings_in("", {**spec, "excerpts": {}}))  # which are lines of code
        certain += [*_SET_TO.findall(written), *re.findall(_WEBHOOK, written), *re.findall(_IN_ADDRESS, written)]
        certain += [login.split(":", 1)[-1] for login in re.findall(_LOGIN, written)]
        # An env file also has values such as "cifar10". Code or a command that had lost those would be of no use.
        self._in_text = sorted(forms_of(certain), key=len, reverse=True)
        self._in_log = [*certain, *(value for name, value in from_files.items() if name not in job["env"])]

    def value(self, value: Value) -> Value:
        """Any of JSON's."""
        if isinstance(value, dict):
            return cast(Value, {key: self.value(item) for key, item in value.items()})
        if isinstance(value, list):
            return cast(Value, [self.value(item) for item in value])
        return cast(Value, _blanked(value, self._in_text)) if isinstance(value, str) else value

    def code(self, data: bytes) -> bytes:
        if b"\0" in data:
            return data
        return _blanked(data.decode("utf-8", "surrogateescape"), self._in_text).encode("utf-8", "surrogateescape")

    def log(self, path: str) -> bool:
        """Overwrites them in the file, whose size stays. False if it has none."""
        spans = find_spans(path, self._in_log, _LOGIN)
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


def _blanked(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, BLANK)
    for pattern in (_LOGIN, _WEBHOOK, _IN_ADDRESS) if "://" in text else ():
        text = re.sub(pattern, lambda match: BLANK.join(match[0].rsplit(match[1], 1)), text)
    return text
