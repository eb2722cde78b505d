"""Text files as people save them."""

from collections.abc import Iterable
from pathlib import Path

from offsite.shared.errors import UsageError
from offsite.shared.text import decode_text, format_size

MAX_FILE_BYTES = 2**20


def read_text(path: Path, limit: int = MAX_FILE_BYTES, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. Lines end in LF."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}.", error.strerror or "", "Check the path and your rights.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is over the limit of {format_size(limit)}.", hint="Check that it is the right file.")
    try:
        return decode_text(data, errors).replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}, is neither UTF-8 nor UTF-16.", hint="Save it as UTF-8.") from None


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a slip for."""
    import difflib

    by_lower_case = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(name[:100].lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """The next step after an unknown name."""
    names = list(known)
    if near := nearest(name, names):
        return f"Did you mean `{near}`?"
    if len(names) > 20:
        return f"Choose from: {', '.join(sorted(names)[:100])}{', ...' if len(names) > 100 else '.'}"
    return f"Choose from: {', '.join(names)}." if names else "None is defined."
