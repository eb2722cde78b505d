"""Runs the user's own git."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from offsite.shared.errors import OffsiteError

# In a git hook these point every git command at the hook's repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
STATUS = ("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames")
SUBMODULE = "160000"  # its mode


class GitCommand:
    """A git command that runs beside others until its output is asked for."""

    def __init__(self, folder: Path, *words: str, **variables: str) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        self._folder = folder
        self._process = subprocess.Popen(
            ["git", *words],
            cwd=folder,
            env={**environment, "GIT_OPTIONAL_LOCKS": "0", **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def output(self, given: bytes = b"") -> bytes:
        output, errors = self._process.communicate(given)
        if self._process.returncode:
            fact, hint = f"git cannot read {self._folder}.", "Check that `git status` works there."
            raise OffsiteError(fact, errors.decode(errors="replace"), hint, "git")
        return output

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()

    def rows(self, separator: str = "\0", given: bytes = b"") -> list[str]:
        return os.fsdecode(self.output(given)).split(separator)[:-1]


class TreeState(NamedTuple):
    """What git has said of a whole working tree."""

    status: list[str]  # rows
    staged: bytes  # from `ls-files -z --stage`


class TreeQuery:
    """Asks for the files in a folder of a working tree. Raises FileNotFoundError if git is missing."""

    def __init__(self, folder: Path, excluded: Sequence[str] = ()) -> None:
        self.key = folder, list(excluded)
        scope = ["--", ".", *(f":(exclude,literal){path}" for path in excluded)]
        self.status = GitCommand(folder, *STATUS, "-uall", "--ignored=matching", "--ignore-submodules=dirty", *scope)
        self.index = GitCommand(folder, "ls-files", "-z", "--stage", *scope)

    def close(self) -> None:
        """Unread, they could wait on their pipes for ever."""
        self.status.close()
        self.index.close()


def repository_top(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)
