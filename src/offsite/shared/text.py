"""Text as both ends read and print it."""

import json
import re
from typing import List, Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode_text(data: bytes, errors: str = "replace") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark: PowerShell's `>` writes UTF-16. CRLF becomes LF."""
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n")


def format_duration(seconds: float) -> str:
    """The two largest units, as in 1d12h or 3m20s."""
    rest = max(0, round(seconds))
    parts: List[str] = []
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def format_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if size < 1024 or unit == "TB":
            break
        size /= 1024
    return f"{size:.1f} {unit}".replace(".0 ", " ")


def some_of(names: Sequence[str], most: int) -> str:
    """As in "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def plain(text: object) -> str:
    """Names and messages come from other people's machines, so codes in them must not reach the terminal."""
    return _CONTROL.sub("?", re.sub(r"\x1b\[[0-9;]*m|\r(?=\n|$)", "", str(text)))
