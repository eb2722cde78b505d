"""The last reading of a run's own metric."""

import re
from typing import Optional, Tuple

from offsite.shared.logs.lines import COLOUR, read_end
from offsite.shared.records.run_folder import Attempt, RunFolder

END_BYTES = 2**18
_NUMBER = rb"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?(?i:nan|inf(?:inity)?)\b)"


def last_reading(run: RunFolder) -> Optional[Tuple[str, float]]:
    """Its name, without max: or min:, and its value, which may be nan or inf. None if there is no metric or reading."""
    name = re.sub(r"^(?i:max|min):", "", run.latest().spec["job"]["metric"] or "")
    label = rb"(?<![\w/.-])" + re.escape(name.encode()) + rb"[\"']?(?:[ \t]*[:=|][ \t]*|[ \t]+)"
    for number in reversed(run.numbers() if name else []):
        text = COLOUR.sub(b"", read_end(Attempt(run, number).log, END_BYTES))
        values = re.findall(label + rb"(?:[\"']|[\w.]{1,20}\()?" + _NUMBER, text)
        if values:
            return name, float(values[-1])
    return None
