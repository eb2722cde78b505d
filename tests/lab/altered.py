"""A copy of offsite with a fault added to its agent, which the client then sends to hosts as usual."""

import shutil
import textwrap

from .needs import REPO


def alter_agent(client, module, code):
    """From now on the client's agent has `code` at the end of that module."""
    package = client.home / "altered/offsite"
    if not package.exists():
        shutil.copytree(REPO / "src/offsite", package)
    with (package / f"{module}.py").open("a") as file:
        file.write("\n" + textwrap.dedent(code))
    client.env["PYTHONPATH"] = package.parent
