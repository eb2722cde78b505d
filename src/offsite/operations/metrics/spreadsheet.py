"""CSV in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable

from offsite.shared.text import plain


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def _inert(cell: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = "" if cell is None else plain(cell)
    is_number = re.fullmatch(r"-(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-inf|-Infinity", text)
    return f"'{text}" if re.match(r"\s*[=+@-]|\t", text) and not is_number else text
