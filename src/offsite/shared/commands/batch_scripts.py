"""What the text of a user's batch script says."""

import re
from typing import List, Mapping

from offsite.shared.schema import Spec

from .scheduler_options import directives_in


def marker_of_script(text: str) -> str:
    """The scheduler that a batch script was written for."""
    return "#SBATCH" if directives_in(text, "#SBATCH") else "#PBS"


def unset_in_script(spec: Spec, env: Mapping[str, str]) -> List[str]:
    """The scheduler's variables that the script reads, with no default of its own, and that have no value here."""
    text = re.sub(r"(?m)^\s*#.*|'[^'\n]*'|\\\$", "", spec["script_text"] or "")  # quoted ones are for srun's tasks
    read = set(re.findall(r"\$\{?((?:SLURM|PBS)_\w+|TMPDIR)\b(?!:?[-=+?])", text))
    return sorted(name for name in read if name not in env and name + "=" not in text)
