"""Commands that run on a lab's machines, and waiting for things to happen."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import termios
import threading
import time
from dataclasses import dataclass
from pathlib import Path

PATIENCE = int(os.environ.get("LAB_PATIENCE", 90))


def wait_until(condition, what="a condition", timeout=PATIENCE):
    """Return the first true value of `condition()`. `what` may be a function, to describe the latest state."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(pause + min(time.monotonic() - asked, 1))  # A costly question must not starve what it awaits.
        pause = min(pause * 1.5, 0.25)


@dataclass(repr=False)
class Result:
    argv: list
    status: int | None
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def check(self, status=0):
        assert self.status == status, f"expected status {status} from {self}"
        return self

    def refused(self, status, *words):
        """It ended with a message that holds these words, in any letter case, and no traceback."""
        self.check(status)
        assert "Traceback" not in self.stderr, self
        for word in words:
            assert word.lower() in " ".join(self.stderr.lower().split()), f"expected {word!r} from {self}"
        return self

    def json(self):
        try:
            return json.loads(self.stdout)
        except ValueError:
            raise AssertionError(f"expected one JSON value from {self}") from None

    def __repr__(self):
        return (
            f"{self.argv}: status {self.status}\n--- stdout\n{self.stdout[-4000:]}\n--- stderr\n{self.stderr[-4000:]}"
        )


class Process:
    """A running command. On a terminal, all that it prints is in `stdout`."""

    def __init__(self, entry, argv, env, *, terminal=False, input=None):
        self.argv = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in argv]
        self._printed = (bytearray(), bytearray())
        words = [*entry, *self.argv]
        if terminal:
            self._keyboard, device = pty.openpty()
            termios.tcsetwinsize(device, (40, 160))
            self._popen = subprocess.Popen(words, env=env, stdin=device, stdout=device, stderr=device)
            os.close(device)
            sources = [open(self._keyboard, "rb", buffering=0)]  # noqa: SIM115
        else:
            stdin = subprocess.DEVNULL if input is None else subprocess.PIPE
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            self._popen = subprocess.Popen(words, env=env, bufsize=0, stdin=stdin, **pipes)
            sources = [self._popen.stdout, self._popen.stderr]
        jobs = [(self._collect, pair) for pair in zip(sources, self._printed, strict=False)]
        if input is not None and not terminal:
            jobs.append((self._feed, (input.encode() if isinstance(input, str) else input,)))
        # The command's machine cannot finish powering off while its way in is a zombie.
        jobs.append((self._popen.wait, ()))
        self._threads = [threading.Thread(target=job, args=args, daemon=True) for job, args in jobs]
        for thread in self._threads:
            thread.start()

    @staticmethod
    def _collect(source, printed):
        with source, contextlib.suppress(OSError):  # A terminal's end reads as EIO.
            while chunk := source.read(1 << 16):
                printed.extend(chunk)

    def _feed(self, data):
        with contextlib.suppress(BrokenPipeError), self._popen.stdin as stdin:
            while data:
                data = data[stdin.write(data) :]

    @property
    def stdout(self):
        return bytes(self._printed[0]).decode(errors="replace")

    @property
    def stderr(self):
        return bytes(self._printed[1]).decode(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def running(self):
        return self._popen.returncode is None

    @property
    def pid(self):
        """As the tests see it, or None once it has ended. The process that we started is only nsenter."""
        children = Path(f"/proc/{self._popen.pid}/task/{self._popen.pid}/children")
        while self.running:
            with contextlib.suppress(OSError, ValueError):
                return int(children.read_text())
            time.sleep(0.001)
        return None

    def result(self):
        return Result(self.argv, self._popen.returncode, self.stdout, self.stderr)

    def wait_for(self, text, timeout=PATIENCE):
        def settled():
            return text in self.output or not any(thread.is_alive() for thread in self._threads)

        wait_until(settled, lambda: f"{text!r} from {self.result()}", timeout)
        assert text in self.output, f"expected {text!r} from {self.result()}"
        return self

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def signal(self, number, *, group=False):
        with contextlib.suppress(ProcessLookupError):
            if pid := self.pid:
                (os.killpg if group else os.kill)(pid, number)

    def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole process group."""
        self.signal(signal.SIGINT, group=True)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._threads[-1].join()

    def wait(self, timeout=PATIENCE):
        """Wait for its end and, as `$(...)` does, for everything that holds its output open."""
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                problem = "still running" if self.running else "ended, but its output is still held open"
                self.kill()
                raise AssertionError(f"after {timeout} s {problem}: {self.result()}")
        return self.result()
