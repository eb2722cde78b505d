"""Makes a conda environment from an environment.yml."""

import os
import re
from typing import List, Tuple

from .. import files
from .activation import CONDA_HOMES
from .workshop import Unavailable, Workshop, require


def split_pip(text: str) -> Tuple[str, List[str]]:
    """The file without its pip section, name and prefix, and that section's lines, which may name own code."""
    kept: List[str] = []
    pip: List[str] = []
    depth = None
    for line in text.splitlines():
        content = re.sub(r"(^|\s)#.*", "", line).strip()
        indent = len(line) - len(line.lstrip())
        opening = re.fullmatch(r"-\s*pip\s*:\s*(?:\[(.*)\])?", content)
        if opening:
            depth = indent
            pip += re.findall(r'"[^"]*"|\'[^\']*\'|[^,\s][^,]*', opening.group(1) or "")
        elif depth is not None and (indent > depth or not content):
            pip.append(content[1:].strip())
        else:
            depth = None
            kept += [] if re.match(r"(name|prefix)\s*:", line) else [line]
    return "\n".join(kept) + "\n", [re.sub(r"^([\"'])(.*)\1$", r"\2", line) for line in pip if line]


def find_conda(shop: Workshop) -> str:
    folders = [os.path.dirname(shop.env[name]) for name in ("MAMBA_EXE", "CONDA_EXE") if shop.env.get(name)]
    folders += [home + "/bin" for home in CONDA_HOMES]
    for name in ("micromamba", "mamba", "conda"):
        if shop.container:
            found = shop.run(["sh", "-c", "command -v " + name], capture=True).stdout.strip()
        else:
            found = shop.find(name, *folders) or ""
        if found:
            return found
    hint = "Put micromamba in ~/.local/bin there, name a conda module in `modules`, or use a requirements file."
    raise Unavailable(
        "This host has no conda, mamba or micromamba.", "needed for " + shop.keys["requirements"], hint, "no_conda"
    )


def create(shop: Workshop, tool: str, text: str, prefix: str) -> None:
    listing = prefix + ".yml"
    files.write_new(listing, text.encode("utf-8"), sync=False)
    reply = shop.run(
        [tool, "env", "create", "--prefix", prefix, "--file", listing], CONDA_ALWAYS_YES="true", MAMBA_ALWAYS_YES="true"
    )
    hint = "Correct the package or the channel that the lines above name."
    require(reply, "The conda environment of {} was not made.".format(shop.keys["requirements"]), hint)
