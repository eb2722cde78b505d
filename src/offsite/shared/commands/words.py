"""A command as separate words."""

import re
import shlex
from typing import List

from offsite.shared.schema import Command


def split_command(command: Command) -> List[str]:
    if not isinstance(command, str):
        return command
    try:
        # shlex is slow, and a listing may split thousands.
        return shlex.split(command) if re.search(r"['\"\\]", command) else command.split()
    except ValueError:
        return command.split()
