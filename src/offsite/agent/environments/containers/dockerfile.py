"""What an image depends on. Code is mounted at run time, so code that is merely copied in does not count."""

import fnmatch
import os
import re
from typing import Dict, List

from offsite.shared.dependencies.manifests import DEPENDENCY_FILE
from offsite.shared.dependencies.project import ProjectReader


def image_inputs(project: ProjectReader, path: str) -> List[object]:
    text = project.text(path, "`dockerfile`")
    instructions = re.sub(r"(?m)^\s*#.*\n", "", text).replace("\\\n", " ")
    commands = re.findall(r"(?im)^\s*RUN\s+(.*)", instructions)
    named = {os.path.basename(word) for command in commands for word in re.findall(r"[\w./+-]+", command)}
    sources = [source for command in commands for source in re.findall(r"\b(?:source|src)=([^,\s]+)", command)]
    for line in re.findall(r"(?im)^\s*(?:COPY|ADD)\s+(.*)", instructions):
        if "--from" not in line:
            sources += [word for word in re.findall(r'[^\s"\[\],]+', line) if not word.startswith("--")][:-1]
    counted: Dict[str, str] = {}
    for source in (os.path.normpath(source.lstrip("/") or ".") for source in sources):
        pattern = re.sub(r"\$\{?\w+\}?", "*", source)
        fixed = os.path.dirname(re.split(r"[*?]", pattern)[0]) if re.search(r"[*?]", pattern) else source
        # A folder that is used in place may hold a great deal of data.
        for name, version in project.versions(fixed or ".", deep=project.is_small).items():
            by_name = fnmatch.fnmatchcase(name, pattern)
            if by_name or fixed == source or fnmatch.fnmatchcase(name, pattern + "/*"):
                needed = DEPENDENCY_FILE.match(name) or os.path.basename(name) in named
                if needed or (by_name and not name.endswith(".py")):
                    counted[name] = version
    return [text, counted]
