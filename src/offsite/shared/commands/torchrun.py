"""Puts torchrun in front of a command, for `launcher = "torchrun"`."""

import os
import re
from typing import List

_MODULE = ["-m", "torch.distributed.run"]


def words_under_torchrun(words: List[str]) -> List[str]:
    program = os.path.basename(words[0])
    if program == "torchrun" or _MODULE[1] in words:
        return words
    if not program.startswith("python"):
        return ["python", *_MODULE, *([] if program.endswith(".py") else ["--no-python"]), *words]
    end = 1
    while end < len(words) and re.match(r"-[^mc-]", words[end]):
        end += 2 if re.fullmatch(r"-[a-zA-Z]*[WX]", words[end]) else 1
    if set(words[1:end]) <= {"-u"} and words[end : end + 1] != ["-c"]:
        return [*words[:end], *_MODULE, *words[end:]]
    # torchrun starts its workers as `python -u SCRIPT`, which would lose the other options.
    return [*words[:end], *_MODULE, "--no-python", *words]


def shell_under_torchrun(script: str) -> str:
    """Wraps the first Python or .py program, so that `cd x && A=1 python train.py` works. Else the first word."""
    if re.search(r"\btorchrun\b|torch\.distributed\.run", script):
        return script
    start = r"(?:^|[;&|\n])\s*(?:\w+=\S*\s+)*(?:exec\s+)?"
    python = r"\S*python[\d.]*(?: +-[a-zA-Z]*[WX] +\S+| +-[^\smc-]\S*| +-c)*"
    program = re.search(start + "(" + python + r"|\S+\.py)(?=\s|$)", script) or re.search(start + r"(\S+)", script)
    assert program
    wrapped = " ".join(words_under_torchrun(program.group(1).split()))
    return script[: program.start(1)] + wrapped + script[program.end(1) :]
