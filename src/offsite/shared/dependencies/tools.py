"""Which packaging tool a command uses by itself."""

import re
from typing import Optional

from offsite.shared.schema import Command, DraftSpec

_TOOL = re.compile(r"\s*(uv|poetry|pixi) ")


def text_of(command: Optional[Command]) -> str:
    return " ".join(command) if isinstance(command, list) else command or ""


def tool_in(command: Optional[Command]) -> str:
    """The tool that a command such as `uv run` begins with, if it has projects of its own."""
    found = _TOOL.match(text_of(command))
    return found.group(1) if found else ""


def needs_uv(spec: DraftSpec) -> bool:
    """For the command itself, whether or not anything is built."""
    is_open = spec["target"]["kind"] != "local" and spec["job"]["requirements"] is not False
    return is_open and tool_in(spec["command"]) == "uv"
