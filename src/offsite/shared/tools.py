"""Runs the host's own programs, with a time limit that holds even when they hang in the kernel."""

import contextlib
import os
import signal
from typing import TYPE_CHECKING, Mapping, NamedTuple, Optional, Sequence

from .errors import UnreachableError

if TYPE_CHECKING:
    import subprocess


class Reply(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def words(self) -> str:
        """What the tool said, for quoting."""
        return "\n".join(part.strip() for part in (self.stderr, self.stdout) if part.strip())


def start_tool(
    words: Sequence[str], env: Optional[Mapping[str, str]] = None, cwd: Optional[str] = None
) -> "subprocess.Popen[bytes]":
    import subprocess  # `ps` on a plain host runs no program

    pipe = subprocess.PIPE
    return subprocess.Popen(
        list(words), stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env, cwd=cwd, start_new_session=True
    )


def start_detached(
    words: Sequence[str], stdin: int, env: Optional[Mapping[str, str]] = None
) -> "subprocess.Popen[bytes]":
    """It outlives this process, and holds neither its folder nor its output."""
    import subprocess

    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        list(words), stdin=stdin, stdout=quiet, stderr=quiet, start_new_session=True, cwd="/", env=env
    )


def await_tool(process: "subprocess.Popen[bytes]", name: str, timeout: float) -> Reply:
    import subprocess

    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        abandon_tool(process)
        fact = f"{name} did not answer within {timeout:g} s."
        raise UnreachableError(fact, "", "Try again later, or raise the target's `timeout`.", "no_answer") from None
    return Reply(process.returncode, stdout.decode("utf-8", "replace"), stderr.decode("utf-8", "replace"))


def abandon_tool(process: "subprocess.Popen[bytes]") -> None:
    """Does not wait: a tool that is stuck in a driver can survive SIGKILL."""
    if process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def run_tool(
    words: Sequence[str], timeout: float, env: Optional[Mapping[str, str]] = None, cwd: Optional[str] = None
) -> Reply:
    """A missing program has status 127, as in a shell. Raises UnreachableError when the time is up."""
    try:
        process = start_tool(words, env, cwd)
    except FileNotFoundError:
        return Reply(127, "", f"{words[0]}: command not found")
    return await_tool(process, os.path.basename(words[0]), timeout)


def try_tool(
    words: Sequence[str], timeout: float, env: Optional[Mapping[str, str]] = None, cwd: Optional[str] = None
) -> Reply:
    """As `run_tool`, where no answer counts as a failure like any other."""
    try:
        return run_tool(words, timeout, env, cwd)
    except UnreachableError as error:
        return Reply(1, "", error.fact)


def find_tool(name: str, path: Optional[str] = None) -> Optional[str]:
    for folder in (os.environ.get("PATH", os.defpath) if path is None else path).split(os.pathsep):
        candidate = os.path.join(folder, name)
        if os.access(candidate, os.X_OK) and os.path.isfile(candidate):
            return candidate
    return None
