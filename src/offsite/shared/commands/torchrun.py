"""Puts torchrun in front of a command, for `launcher = "torchrun"`."""

import os
import re
from typing import List, Tuple

_MODULE = ["-m", "torch.distributed.run"]


def words_under_torchrun(words: List[str]) -> List[str]:
    launcher, replaced = _launcher(words)
    return [*launcher, *words[replaced:]]


def shell_under_torchrun(script: str) -> str:
    """Wraps the first Python or .py program, so that `cd x && A=1 python train.py` works. Else the first word."""
    if re.search(r"\btorchrun\b|torch\.distributed\.run", script):
        return script
    start = r"(?:^|[;&|\n])\s*(?:\w+=\S*\s+)*(?:exec\s+)?"
    python = r"(?:\S*python[\d.]*|\S+\.py)(?!\S)"
    program = re.search(f"{start}({python}.*)", script) or re.search(start + r"(\S.*)", script)
    assert program
    launcher, replaced = _launcher(program.group(1).split())
    kept = program.group(1).split(None, replaced)[replaced:]
    return script[: program.start(1)] + " ".join(launcher + kept) + script[program.end(1) :]


def _launcher(words: List[str]) -> Tuple[List[str], int]:
    """The words that start torchrun, and how many of the command's first words they replace."""
    program = os.path.basename(words[0])
    if program == "torchrun" or _MODULE[1] in words:
        return [], 0
    if not program.startswith("python"):
        return ["python", *_MODULE, *([] if program.endswith(".py") else ["--no-python"])], 0
    end = 1
    while end < len(words) and re.match(r"-[^mc-]", words[end]):
        end += 2 if re.fullmatch(r"-[a-zA-Z]*[WX]", words[end]) else 1
    if set(words[1:end]) <= {"-u"} and words[end : end + 1] != ["-c"]:
        return [*words[:end], *_MODULE], end
    # torchrun starts its workers as `python -u SCRIPT`, which would lose the other options.
    return [*words[:end], *_MODULE, "--no-python"], 0
