"""Readings as they are shown. JSON has no way to write one that is not finite, so that becomes a word there too."""

import json
import math


def number_text(value: float | None, digits: int = 6) -> str:
    """NaN, Infinity and -Infinity are spelt so that both Python and JavaScript read them back."""
    if value is None:
        return ""
    return f"{value:.{digits}g}" if math.isfinite(value) else json.dumps(value)


def json_number(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else number_text(value)
