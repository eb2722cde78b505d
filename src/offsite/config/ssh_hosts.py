"""The hosts that ~/.ssh/config names. ssh itself still reads the file to connect."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from offsite.shared.errors import UsageError

from .text import read_text


def ssh_config_path() -> Path:
    return Path.home() / ".ssh" / "config"


def known_aliases() -> list[str]:
    """Every `Host` that is not a pattern, in the file's order."""
    names = (name for keyword, words in _settings(ssh_config_path(), set()) if keyword == "host" for name in words)
    return list(dict.fromkeys(name for name in names if not re.search(r"^[!-]|[*?\s]|^$", name)))


def mentions(keyword: str) -> bool:
    return any(each == keyword.lower() for each, _ in _settings(ssh_config_path(), set()))


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name))


def expand(names: list[str], aliases: list[str]) -> list[str]:
    """Replaces each pattern by the aliases that it matches. A user@ in front is kept."""
    hosts: list[str] = []
    for name in names:
        user, at, pattern = name.rpartition("@")
        matches = [alias for alias in aliases if fnmatchcase(alias, pattern)] if is_pattern(pattern) else [pattern]
        hosts += [user + at + host for host in matches]
    return list(dict.fromkeys(hosts))


def _settings(path: Path, seen: set[str]) -> Iterator[tuple[str, list[str]]]:
    real = os.path.realpath(path)
    if real in seen:
        return
    seen.add(real)
    try:
        text = read_text(path, limit=16 * 2**20, errors="replace")
    except UsageError:
        return  # like ssh, do without a file that is absent or unreadable
    for keyword, rest in re.findall(r"^[ \t]*(\w+)[ \t=]+(.*)", text, re.MULTILINE):
        words = [word.strip("\"'") for word in re.findall(r""""[^"]*"|'[^']*'|#.*|\S+""", rest) if word[0] != "#"]
        if keyword.lower() != "include":
            yield keyword.lower(), words
            continue
        import glob

        for word in words:
            pattern = os.path.join(glob.escape(str(ssh_config_path().parent)), os.path.expanduser(word))
            for included in sorted(glob.glob(pattern)):
                yield from _settings(Path(included), seen)
