"""The values of settings are kept as text. A program gets numbers back as numbers."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?", re.ASCII)


def as_numbers(texts: Sequence[str | None]) -> list[Any]:
    """All of them or none. Versions such as 1.1 and 1.10, which would become one number, stay text."""
    numbers = {text: json.loads(text) for text in texts if text is not None and _NUMBER.fullmatch(text)}
    distinct = set(filter(math.isfinite, numbers.values()))
    return [numbers.get(text or "") for text in texts] if len(distinct) == len({*texts} - {None}) else list(texts)
