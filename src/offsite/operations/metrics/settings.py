"""What a run was started with, as names and values by which runs are told apart."""

import json
import re
from collections.abc import Sequence

from offsite.config.units import format_duration
from offsite.operations.runs.names import split_command
from offsite.shared.calls import CALLS
from offsite.shared.metrics.answers import Choices
from offsite.shared.text import format_size

_OPTION = re.compile(r"--?[^\W\d]")  # not -1 or -.5, which are values
_ASSIGNMENT = re.compile(r"(?:--?|\+\+?)?([^\W\d][\w./@:-]*)=(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?")
_SEPARATORS = ("--", "&&", "||", "|", ";", ">", ">>")
_SCRIPTS = (".py", ".sh")


def settings_in(words: Sequence[str]) -> dict[str, str]:
    """`--lr 0.1`, `--lr=0.1` and `lr=0.1` all set lr. A bare flag is "true", and the other words are `command`.

    Several values are joined with spaces, but a number that is given again replaces the earlier one.
    """
    uses: dict[str, list[list[str]]] = {}
    command: list[str] = []
    values = command  # where the next plain word belongs
    for word in words:
        if assignment := _ASSIGNMENT.fullmatch(word):
            uses.setdefault(assignment[1], []).append([assignment[2]])
            values = command
        elif _OPTION.match(word):
            values = []
            uses.setdefault(word.lstrip("-"), []).append(values)
        else:
            # After `python -u` or `torchrun --nnodes 2`, the script is no value of the launcher's option.
            is_script = word.endswith(_SCRIPTS) and "m" not in uses and not any(w.endswith(_SCRIPTS) for w in command)
            values = command if is_script or word in _SEPARATORS else values
            values.append(word)
    found = {name: _joined([" ".join(use) if use else "true" for use in each]) for name, each in uses.items()}
    return _merged({"command": " ".join(command)} if command else {}, found, "--")


def settings_of(choices: Choices) -> dict[str, str]:
    """Placeholders are not filled, so that a value which reaches the command through one counts only once."""
    words = split_command(choices["command"])
    if words[:2] in (["bash", "-c"], ["sh", "-c"]) and words[2:]:
        words = [*split_command(words[2]), *words[3:]]
    words = [word for word in words if not re.fullmatch(r"\{\{(flags|overrides)}}", word)]
    arguments = {name: value for name, value in settings_in(words).items() if value != "{{" + name + "}}"}
    settings = _merged(choices["trial"], arguments, "--")
    settings = _merged(settings, {k: v for k, v in choices["vars"].items() if k not in choices["trial"]}, "vars.")
    settings = _merged(settings, choices["env"], "env.")
    settings = _merged(settings, {key: option_text(key, value) for key, value in choices["options"].items()}, "job.")
    # A version of data is the name of its folder on the host.
    sent = {path: re.sub(r"(?s).*/offsite-data/\w+/(\w{1,8}).*", r"\1", at) for path, at in choices["data"].items()}
    sent.pop(CALLS, None)  # which no two launches share
    for path, each in choices["inputs"].items():
        sent[path] = f"{each['run']}:{each.get('match') or each['pattern']} {each.get('checksum', '')[:8]}".strip()
    code = "+".join(each[:8] for each in (choices["commit"], choices["snapshot"]) if each)
    return _merged(_merged(settings, sent, "data."), {"code": code} if code else {}, "job.")


def _merged(settings: dict[str, str], more: dict[str, str], prefix: str) -> dict[str, str]:
    """A name that already has another value gets the prefix."""
    return settings | {(name if settings.get(name, v) == v else prefix + name): v for name, v in more.items()}


def _joined(values: list[str]) -> str:
    return values[-1] if all(map(_NUMBER.fullmatch, values)) else " ".join(dict.fromkeys(values))


def option_text(key: str, value: object) -> str:
    """A job key's value, as -o takes it."""
    if key == "gpus" and isinstance(value, dict):
        amount = value.get("fraction") or value["count"]
        return f"{value['type']}:{amount}" if value["type"] else str(amount)
    if key in ("time", "grace", "stall", "idle") and isinstance(value, int | float):
        return format_duration(value)
    if key in ("memory", "gpu_memory", "bwlimit") and isinstance(value, int):
        return format_size(value).replace(" ", "")
    return value if isinstance(value, str) else json.dumps(value)
