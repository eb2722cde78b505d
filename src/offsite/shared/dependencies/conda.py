"""Reads a conda environment.yml."""

import re
from typing import List, Tuple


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
