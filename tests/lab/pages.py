"""The commands that an example's page tells its reader to type."""

import re
import shlex

from .needs import REPO


def readme_commands(example):
    """The arguments of each `offsite` line in the page's first shell block."""
    block = re.search(r"```sh\n(.*?)```", (REPO / "examples" / example / "README.md").read_text(), re.DOTALL)
    return [shlex.split(line, comments=True)[1:] for line in block.group(1).splitlines()]
