"""Text as both ends read and print it."""

import json
from typing import Sequence


def decode_text(data: bytes, errors: str = "replace") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark: PowerShell's `>` writes UTF-16. CRLF becomes LF."""
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n")


def format_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB", "TB"):
        if size < 1024 or unit == "TB":
            break
        size /= 1024
    return f"{size:.1f} {unit}".replace(".0 ", " ")


def some_of(names: Sequence[str], most: int) -> str:
    """As in "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
