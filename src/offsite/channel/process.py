"""One connection to a host's agent, from its start to its end."""

import contextlib
import os
import queue
import selectors
import subprocess
import threading
from collections.abc import Callable
from typing import IO, TYPE_CHECKING

from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.host import NO_PYTHON, START_PYTHON
from offsite.shared.wire import Frame, FrameWriter, encode_frame, read_frame

from .bundle import LOADER_CODE, Bundle
from .endpoint import Endpoint
from .transports.base import Failure, last_lines

if TYPE_CHECKING:
    import socket

MAX_BANNER = 2**20


def loader_command(endpoint: Endpoint, prompt: bool) -> list[str]:
    start = ["sh", "-c", endpoint.transport.preamble + START_PYTHON, endpoint.transport.python, "-c", LOADER_CODE]
    return endpoint.transport.command(start, timeout=endpoint.timeout, terminal=False, prompt=prompt)


def _spawn(endpoint: Endpoint, prompt: bool) -> "subprocess.Popen[bytes]":
    words, pipe = loader_command(endpoint, prompt), subprocess.PIPE
    # BatchMode does not reach the ssh of a jump host, which would open a dialog on a desktop.
    env = None if endpoint.is_local or os.isatty(0) else {"SSH_ASKPASS_REQUIRE": "never", **os.environ}
    try:
        # In a session of its own Ctrl-C does not reach it, but neither can it prompt.
        return subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=not prompt)
    except FileNotFoundError:
        hint = "Install the OpenSSH client." if words[0] == "ssh" else "Install it, and put it on PATH."
        raise UsageError(f"{words[0]} is not installed.", "", hint, f"no_{words[0]}") from None


class Spare:
    """Stands in for the `Popen` of an ssh. Its holder ends the ssh when the `line` closes, and the other way round."""

    def __init__(self, line: "socket.socket", descriptors: list[int]) -> None:
        self._line = line
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self.stdin = os.fdopen(descriptors[0], "wb")
        self.stdout, self.stderr = (os.fdopen(descriptor, "rb") for descriptor in descriptors[1:])

    def poll(self) -> int | None:
        with selectors.DefaultSelector() as ended:
            ended.register(self._line, selectors.EVENT_READ)
            return 255 if ended.select(0) else None

    def terminate(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(1)

    def wait(self) -> None:
        with contextlib.suppress(OSError):
            self._line.recv(1)

    def dismiss(self) -> None:
        """Returns once the host has freed the session."""
        with self._line, self.stdout, self.stderr:
            self.stdin.close()
            self.wait()


class AgentProcess:
    """One connection, such as an ssh. Threads read it, because Windows cannot wait on a pipe with a time limit."""

    def __init__(
        self,
        endpoint: Endpoint,
        bundle: Callable[[], Bundle],
        prompt: bool,
        dry_run: bool,
        spare: Spare | None = None,
    ) -> None:
        self.endpoint, self.is_spare = endpoint, bool(spare)
        self.greeted = threading.Event()
        self.settled = threading.Event()  # greeted, or failed
        self._frames: queue.Queue[Frame | Exception] = queue.Queue(maxsize=8)
        self._stderr = b""
        self._marker = f"offsite-{os.urandom(6).hex()}"
        self._prompt = prompt
        self._process = spare or _spawn(endpoint, prompt)
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin = self._process.stdin
        self.writer = FrameWriter(self._stdin)
        self._bundle = bundle()  # only now, so that it is read while the connection is being made
        hello = {"marker": self._marker, "agent": self._bundle.hash, "cache": not dry_run}
        hello |= {"root": endpoint.root, "host": endpoint.host, "timeout": endpoint.timeout}
        with contextlib.suppress(OSError):
            if spare:  # it leaves with the first request: TCP would hold a second small packet for a round trip
                self._stdin.write(encode_frame(hello))
            else:
                self._stdin.write(self._bundle.loader_line)
                self.writer.write(hello)
        self._listener = threading.Thread(target=self._collect_stderr, args=[self._process.stderr], daemon=True)
        self._listener.start()
        threading.Thread(target=self._read, args=[self._process.stdout], daemon=True).start()

    def receive(self) -> Frame:
        try:
            # ssh's own time limit comes first, and has the better words.
            frame = self._frames.get(timeout=self.endpoint.timeout + (0 if self.greeted.is_set() else 0.5))
        except queue.Empty:
            fact = f"{self.endpoint.host} did not answer within {self.endpoint.timeout:g} s."
            hint = "Check the host and the network, or raise the target's `timeout`."
            raise UnreachableError(
                fact, last_lines(self._stderr.decode(errors="replace"))[-400:], hint, "no_answer"
            ) from None
        if isinstance(frame, Exception):
            raise frame
        return frame

    @property
    def has_ended(self) -> bool:
        return self.greeted.is_set() and self._process.poll() is not None

    def failure(self) -> Failure:
        """Why it has ended."""
        self._listener.join(0.5)  # a shared login that stays in the background can keep the pipe open
        host, stderr = self.endpoint.host, self._stderr.decode(errors="replace")
        if NO_PYTHON in stderr:
            tried, hint = "tried python3, platform-python and python", self.endpoint.transport.python_hint()
            return Failure(UnreachableError(f"{host} has no Python.", tried, hint, "no_python"))
        failure = self.endpoint.transport.explain(host, stderr)
        # A proxy that is written in Python can leave a traceback too, when ssh hangs up on it.
        if "Traceback (most recent call last)" in stderr and not failure.error.code.startswith("host_key"):
            hint = "Check that `root` can be read and written there. If it can, please report this as a bug."
            fact = f"offsite's agent failed on {host}."
            return failure._replace(error=UnreachableError(fact, last_lines(stderr), hint, "agent_failed"))
        return failure

    def close(self, gently: bool = False) -> None:
        """`gently` lets a login that is under way finish, since a server may count one that is broken off as failed."""
        if not self.endpoint.is_local and not (gently and not self.settled.is_set()):
            self._process.terminate()
        with contextlib.suppress(OSError, ValueError):
            self._stdin.close()
        with contextlib.suppress(queue.Empty):
            while True:
                self._frames.get_nowait()

    def _collect_stderr(self, source: IO[bytes]) -> None:
        while chunk := os.read(source.fileno(), 4096):
            self._stderr = (self._stderr + chunk)[-8192:]

    def _read(self, source: IO[bytes]) -> None:
        try:
            self._skip_to_greeting(source)
            stderr = self._stderr.decode(errors="replace")
            self.endpoint.transport.check_login(self.endpoint.host, stderr)
            if not self._prompt:
                self.endpoint.transport.note_unattended(stderr)
            self.greeted.set()
            self.settled.set()
            self._frames.put(({"alive": True}, b""))
            while True:
                frame = read_frame(source)
                if "alive" not in frame[0] or self._frames.empty():  # nobody reads them during a long upload
                    self._frames.put(frame)
        except (EOFError, OSError, ValueError, OffsiteError) as error:
            self.settled.set()
            self._frames.put(error if isinstance(error, OffsiteError) else EOFError())
            source.close()
            self._process.wait()

    def _skip_to_greeting(self, source: IO[bytes]) -> None:
        skipped = 0
        while (line := source.readline(4096)) and (skipped := skipped + len(line)) < MAX_BANNER:
            if line == f"{self._marker} ready\n".encode():
                return
            if line == f"{self._marker} busy\n".encode() and self._frames.empty():
                self._frames.put(({"alive": True}, b""))
            if line == f"{self._marker} send\n".encode():
                self._frames.put(({"alive": True}, b""))
                self.writer.write({"agent": True}, self._bundle.packed)
        if line:
            hint = "Make its shell's start-up files quiet when there is no terminal."
            raise UnreachableError(
                f"A login on {self.endpoint.host} prints without end.", repr(line[:80]), hint, "protocol"
            )
        raise EOFError
