"""What a command sets, as names and values by which runs are told apart."""

import re
from collections.abc import Sequence

_OPTION = re.compile(r"--?[^\W\d]")  # not -1 or -.5, which are values
_ASSIGNMENT = re.compile(r"(?:--?|\+\+?)?([^\W\d][\w./@:-]*)=(.*)", re.DOTALL)
_SEPARATORS = ("--", "&&", "||", "|", ";", ">", ">>")


def settings_in(words: Sequence[str]) -> dict[str, str]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1` all set lr. A bare flag is "true", and the other words are `command`.

    The values of an option that has several, or is repeated, are joined with spaces.
    """
    found: dict[str, list[str]] = {}
    option = None
    for word in words:
        if assignment := _ASSIGNMENT.fullmatch(word):
            if option and not found[option] and not word.startswith("-"):  # as in --set lr=0.1
                del found[option]
            found.setdefault(assignment[1], []).append(assignment[2])
            option = None
        elif _OPTION.match(word):
            option = word.lstrip("-")
            found.setdefault(option, [])
        else:
            if word in _SEPARATORS or (word.endswith((".py", ".sh")) and "command" in found and _awaits_script(found)):
                option = None
            found.setdefault(option or "command", []).append(word)
    return {name: " ".join(values) if values else "true" for name, values in found.items()}


def _awaits_script(found: dict[str, list[str]]) -> bool:
    """After `python -u` or `torchrun --nnodes 2`, the script is no value of the launcher's option."""
    return not any(word.endswith((".py", ".sh")) for word in found["command"]) and "m" not in found
