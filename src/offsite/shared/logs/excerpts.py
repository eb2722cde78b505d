"""The end of a log, in a size that a program's reader can take in."""

import os
import re

from offsite.shared.compat import TypedDict

from .lines import COLOUR

SEARCHED_BYTES = 2**20  # progress bars fill a log with what they have drawn over


class Excerpt(TypedDict):
    text: str
    size: int  # of the whole file
    is_cut: bool


def last_lines(path: str, lines: int, characters: int) -> Excerpt:
    """Without colours, and with only the last state of a progress bar. Of a line that is too long, its end."""
    window = max(SEARCHED_BYTES, 4 * characters)
    try:
        with open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - window))
            data = file.read(min(size, window))
    except FileNotFoundError:
        data, size = b"", 0
    rows = re.findall(r"[^\n]*\n|[^\n]+", COLOUR.sub(b"", data).decode("utf-8", "replace"))
    last = rows[max(0, len(rows) - lines) :]
    text = "".join(row.rstrip("\r\n").rpartition("\r")[2] + "\n" * row.endswith("\n") for row in last)
    is_cut = size > window or len(rows) > lines or len(text) > characters
    return {"text": text[max(0, len(text) - characters) :], "size": size, "is_cut": is_cut}
