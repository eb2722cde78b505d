"""Which packaging tool a command uses by itself."""

import re

from offsite.shared.schema import Spec


def text_of(command: object) -> str:
    return " ".join(command) if isinstance(command, list) else str(command)


def tool_in(command: object) -> str:
    """The tool that a command such as `uv run` begins with, if it has projects of its own."""
    found = re.match(r"\s*(uv|poetry|pixi) ", text_of(command))
    return found.group(1) if found else ""


def needs_uv(spec: Spec) -> bool:
    """For the command itself, whether or not anything is built."""
    is_open = spec["target"]["kind"] != "local" and spec["job"]["requirements"] is not False
    return is_open and tool_in(spec["command"]) == "uv"
