"""Puts the user's terminal in front of something on a host."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator

from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import UsageError

_LINE_EDITING, _KEYS_AS_CODES, _CODES_IN_OUTPUT = 0x7, 0x200, 0x5  # modes of a Windows console


def attach(run: LocatedRun) -> int:
    """Returns when the user detaches, or the session ends."""
    name, session = run.name, run.status["tmux_name"]
    if run.status["ended"]:
        raise UsageError(f"{name} has ended.", "", f"See its output with `offsite logs {name}`.", "not_running")
    if not session or not re.fullmatch(r"[\w~-]+", session, re.ASCII):
        hint = f"Follow it with `offsite logs -f {name}`, or open a shell beside it with `offsite shell {name}`."
        raise UsageError(f"{name} was not started with --tmux.", "", hint, "no_tmux")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError("`attach` needs a terminal.", "", f"Follow the output with `offsite logs -f {name}`.")
    tmux = ["tmux", "attach-session", "-t", f"={session}:"]
    words = run.endpoint.transport.command(tmux, timeout=run.endpoint.timeout, terminal=True, prompt=True)
    return subprocess.call(words, env={name: value for name, value in os.environ.items() if name != "TMUX"})


def terminal_size() -> list[int] | None:
    """Columns and rows, unless a stream is redirected: a terminal would mix stderr into stdout, and alter bytes."""
    if not all(map(os.isatty, (0, 1, 2))):
        return None
    size = os.get_terminal_size(1)
    return [size.columns or 80, size.lines or 24]


@contextlib.contextmanager
def raw_keys() -> Iterator[None]:
    """Every key goes to the other side, Ctrl-C too."""
    with contextlib.ExitStack() as undo:
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        undo.callback(signal.signal, signal.SIGTERM, previous)
        if sys.platform == "win32":
            import ctypes
            import msvcrt

            console = ctypes.windll.kernel32
            for descriptor, off, on in ((0, _LINE_EDITING, _KEYS_AS_CODES), (1, 0, _CODES_IN_OUTPUT)):
                handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_ulong()
                if console.GetConsoleMode(handle, ctypes.byref(mode)):
                    undo.callback(console.SetConsoleMode, handle, mode.value)
                    console.SetConsoleMode(handle, mode.value & ~off | on)
            yield
        else:
            import termios
            import tty

            before = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)
            try:
                yield
            finally:
                with contextlib.suppress(termios.error):  # the terminal may have gone
                    termios.tcsetattr(0, termios.TCSADRAIN, before)
