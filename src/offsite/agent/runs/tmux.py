"""--tmux: a session on the user's own tmux server, joined to a terminal that the job runs in.

The job is not started by tmux, so it stays the supervisor's descendant, and the server never becomes one.
"""

import contextlib
import fcntl
import os
import select
import termios
import tty
from typing import List, Optional, Sequence

from offsite.shared import files
from offsite.shared.compat import TypedDict
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import Spec
from offsite.shared.tools import Reply, run_tool


class Pane(TypedDict):
    """tmux.json"""

    tty: str


def session_name(spec: Spec) -> str:
    name = f"offsite-{spec['name']}-{spec['id'][:4]}" + (f"-{spec['rank']}" if spec["rank"] else "")
    return name.replace(".", "_").replace("/", "-")


def open_session(attempt: Attempt) -> None:
    close_session(attempt)
    # The pane only holds the terminal open, and goes by itself if the launch's record does.
    holder = ["sh", "-c", 'trap "" INT; while [ -e "$0" ]; do sleep 5; done', attempt.first.file("spec.json")]
    reply = _tmux("new-session", "-d", "-P", "-F", "#{pane_tty}", "-s", session_name(attempt.spec), *holder)
    if reply.status:
        hint = "Install it, or leave out --tmux."
        raise UsageError("tmux could not start on the host.", reply.words, hint, "no_tmux")
    files.replace_json(attempt.first.file("tmux.json"), Pane(tty=reply.stdout.strip()), sync=False)


def close_session(attempt: Attempt) -> None:
    with contextlib.suppress(OffsiteError):
        _tmux("kill-session", "-t", "=" + session_name(attempt.spec))


def _tmux(*words: str) -> Reply:
    return run_tool(["tmux", *words], 10, {name: value for name, value in os.environ.items() if name != "TMUX"}, "/")


class Terminal:
    """Copies the job's output to the log and the pane, and what is typed in the pane to the job."""

    def __init__(self, attempt: Attempt, log: int) -> None:
        self._log = log
        self._ours, self.job_side = os.openpty()
        self._pane = -1
        self.abandoned = True
        # The terminal's name is reused once the session has gone.
        if _tmux("has-session", "-t", "=" + session_name(attempt.spec)).status == 0:
            pane: Optional[Pane] = files.read_json(attempt.first.file("tmux.json"))
            assert pane
            self._pane = os.open(pane["tty"], os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
            tty.setraw(self._pane)
            self.abandoned = False

    def descriptors(self) -> List[int]:
        return [self._ours] if self.abandoned else [self._ours, self._pane]

    def relay(self, ready: Sequence[int]) -> None:
        if self._ours in ready:
            output = os.read(self._ours, 2**16)
            with contextlib.suppress(OSError):
                os.write(self._log, output.replace(b"\r\n", b"\n"))
            with contextlib.suppress(OSError):
                os.write(self._pane, output)
        if self.abandoned:
            return
        try:
            fcntl.ioctl(self._ours, termios.TIOCSWINSZ, fcntl.ioctl(self._pane, termios.TIOCGWINSZ, bytes(8)))
            if self._pane in ready:
                typed = os.read(self._pane, 1024)
                self.abandoned = not typed
                os.write(self._ours, typed)
        except OSError as error:
            self.abandoned = not isinstance(error, BlockingIOError)

    def close(self) -> None:
        while select.select([self._ours], [], [], 0.05)[0]:
            self.relay([self._ours])
