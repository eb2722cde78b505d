"""Readings as they are shown. JSON has no way to write one that is not finite, so that becomes a word there too."""

import json
import math

Figures = dict[str, float | None]


def number_text(value: float | None, digits: int = 6) -> str:
    """NaN, Infinity and -Infinity are spelt so that both Python and JavaScript read them back."""
    if value is None:
        return ""
    return f"{value:.{digits}g}" if math.isfinite(value) else json.dumps(value)


def json_number(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else number_text(value)


def mean_of(values: list[float]) -> Figures:
    """`std` is a sample's, so one value has none. `statistics` would refuse a NaN."""
    count = len(values)
    mean = sum(values) / count if count else None
    deviations = [value - mean for value in values] if mean is not None and count > 1 else []
    return {"mean": mean, "std": math.hypot(*deviations) / math.sqrt(count - 1) if deviations else None, "n": count}
