"""This machine, through a pipe."""

import sys
from collections.abc import Sequence

from offsite.shared.errors import UnreachableError, UsageError

from .base import Failure, Transport, last_lines


class Local(Transport):
    is_local = True
    python = sys.executable

    def command(self, words: Sequence[str], *, timeout: float, terminal: bool, prompt: bool) -> list[str]:
        if sys.platform == "win32":
            hint = "Choose a host with --on, or run offsite inside WSL."
            raise UsageError("Jobs cannot run on Windows itself.", "the target is this machine", hint, "no_local")
        return list(words)

    def explain(self, host: str, stderr: str) -> Failure:
        hint = "Check `root` and the disk that it is on."
        return Failure(UnreachableError(f"There is no connection to {host}.", last_lines(stderr), hint, "unreachable"))

    def describe(self, host: str) -> str:
        return "this machine"
