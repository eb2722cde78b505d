"""A sweep's first trial keeps its list of packages for the others, which then need not start a second Python."""

import contextlib
import os
from typing import Dict, Optional

from offsite.agent.environments.packages import folders_in
from offsite.shared import files, paths
from offsite.shared.history import Packages
from offsite.shared.records.run_folder import Attempt


class SharedListing:
    def __init__(self, attempt: Attempt, python: str, env: Dict[str, str]) -> None:
        spec, self._python = attempt.spec, python
        self._work, number = spec["work"], spec["name"].partition("/")[2]
        self._is_first = bool(number) and not number.strip("0")
        self._path = number and os.path.join(attempt.run.path[: -len(number)] + "0" * len(number), ".packages")
        variables = sorted(pair for pair in env.items() if pair[0].startswith("PYTHON") or pair[0] == "HOME")
        self._key = ascii([spec["launch"], python, variables]).replace(self._work, "")

    def read(self) -> Optional[Packages]:
        """None if a package has come or gone since, which changes the time of its folder."""
        kept = files.read_cache(self._path) if self._path else None
        with contextlib.suppress(OSError):
            if kept and kept["key"] == self._key and all(os.stat(at).st_mtime == t for at, t in kept["times"].items()):
                packages: Packages = kept["packages"]
                return packages
        return None

    def write(self, packages: Optional[Packages], printed: str) -> None:
        if not packages or not self._is_first or paths.is_inside(self._python, self._work):
            return
        with contextlib.suppress(OSError), open(self._python, "rb") as program:
            if program.read(2) != b"#!":  # a script, such as pyenv's, may choose another Python for each trial
                times = {top: time for top, time in folders_in(printed).items() if not paths.is_inside(top, self._work)}
                files.replace_json(self._path, {"key": self._key, "times": times, "packages": packages}, sync=False)
