"""Reads TOML on hosts, whose Python has no reader before 3.11. Numbers and dates stay text, and so enter cache keys.

The client cannot parse in its place: it never sees a host's uv.toml, a folder used in place, or a resumed run's code.
"""

import re
from typing import Any, Dict, List, Optional, Pattern

SPACE = re.compile(r"(?:\s+|#[^\n]*)*")
BARE_KEY = re.compile(r"[\w-]+")
SCALAR = re.compile(r"[\w+-][^,\]}#\n]*")
STRING = re.compile(
    r'"""\n?((?:[^\\]|\\.)*?"{0,2})"""(?!")|"((?:[^"\\\n]|\\.)*)"|' r"'''\n?(.*?'{0,2})'''(?!')|'([^'\n]*)'", re.DOTALL
)
ESCAPE = re.compile(r"\\(?:u(\w{4})|U(\w{8})|\s+|(.))")
ESCAPED = {"b": "\b", "t": "\t", "n": "\n", "f": "\f", "r": "\r", "e": "\x1b"}


def parse(text: str) -> Dict[str, Any]:
    """Raises ValueError, with the line."""
    reader = _Reader(text)
    try:
        return reader.document()
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError):
        raise ValueError("line {} is not valid TOML".format(text.count("\n", 0, reader.at) + 1)) from None


def _unescape(match: "re.Match[str]") -> str:
    code, letter = match.group(1) or match.group(2), match.group(3) or ""
    return chr(int(code, 16)) if code else ESCAPED.get(letter, letter)


def _descend(table: Dict[str, Any], keys: List[str]) -> Dict[str, Any]:
    for key in keys:
        inner = table.setdefault(key, {})
        table = inner[-1] if isinstance(inner, list) else inner
    return table


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def document(self) -> Dict[str, Any]:
        top: Dict[str, Any] = {}
        table = top
        while self._match(SPACE) and self.at < len(self.text):
            if self._take("[["):
                *parents, name = self._keys("]]")
                table = {}
                _descend(top, parents).setdefault(name, []).append(table)
            elif self._take("["):
                table = _descend(top, self._keys("]"))
            else:
                self._pair(table)
        return top

    def _match(self, pattern: Pattern[str]) -> "Optional[re.Match[str]]":
        found = pattern.match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def _take(self, token: str) -> bool:
        self._match(SPACE)
        found = self.text.startswith(token, self.at)
        self.at += len(token) if found else 0
        return found

    def _word(self, unquoted: Pattern[str]) -> Any:
        self._match(SPACE)
        found = self._match(STRING)
        if found:
            content = found.group(found.lastindex or 0)
            return ESCAPE.sub(_unescape, content) if found.group().startswith('"') else content
        found = self._match(unquoted)
        if not found:
            raise ValueError
        word = found.group().strip()
        return {"true": True, "false": False}.get(word, word) if unquoted is SCALAR else word

    def _keys(self, end: str) -> List[str]:
        keys = [self._word(BARE_KEY)]
        while self._take("."):
            keys.append(self._word(BARE_KEY))
        if not self._take(end):
            raise ValueError
        return keys

    def _pair(self, table: Dict[str, Any]) -> None:
        *parents, name = self._keys("=")
        _descend(table, parents)[name] = self._value()

    def _value(self) -> Any:
        if self._take("["):
            items = []
            while not self._take("]"):
                items.append(self._value())
                self._take(",")
            return items
        if self._take("{"):
            table: Dict[str, Any] = {}
            while not self._take("}"):
                self._pair(table)
                self._take(",")
            return table
        return self._word(SCALAR)
