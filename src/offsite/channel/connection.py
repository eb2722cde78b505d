"""A conversation with the agent on one host."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any, Generic

from offsite.shared.errors import OffsiteError, UnreachableError, UsageError, decode_error, encode_error
from offsite.shared.host import NO_PYTHON, START_PYTHON
from offsite.shared.wire import Frame, FrameWriter, Item, Reply, Request, read_frame

from . import requests
from .bundle import LOADER_CODE, Bundle
from .endpoint import Endpoint
from .transports.base import Failure, last_lines

Items = Iterable[tuple[Any, bytes]]

RETRIES = 8
MAX_BANNER = 2**20


class Options:
    """How a client's channels behave."""

    def __init__(self) -> None:
        self.dry_run = False  # nothing is left on a host or in the index
        self.may_prompt = True  # for a password or a host key, on a terminal
        self.one_prompt = threading.Lock()


class Stream(Generic[Reply, Item]):
    """Yields what the agent streams, and then has its `reply`. Leaving early closes the channel."""

    reply: Reply

    def __init__(self, exchange: Generator[tuple[Item, bytes], None, Reply]) -> None:
        self._exchange = exchange

    def __iter__(self) -> Iterator[tuple[Item, bytes]]:
        self.reply = yield from self._exchange


class Channel:
    """Requests are answered in order, and threads take turns. client.py keeps a channel to one task."""

    def __init__(self, endpoint: Endpoint, bundle: Callable[[], Bundle], options: Options) -> None:
        self.endpoint = endpoint
        self.may_prompt = options.may_prompt
        self.closed = False
        self._bundle, self._options = bundle, options
        self._unanswered: deque[tuple[str, float]] = deque()  # each request's name, and when it was sent
        self._opening: dict[str, object] | None = None  # the first request, sent again if the login has to be
        self._logins = 0
        self._turn = threading.RLock()
        self._process = AgentProcess(endpoint, bundle, prompt=False, dry_run=options.dry_run)

    def call(self, request: Request[Reply, object], items: Items | None = None) -> Reply:
        """`items` are streamed after the request."""
        stream = self.stream(request, items)
        for _ in stream:
            pass
        return stream.reply

    def post(self, request: Request[object, object], items: Items) -> None:
        """Sends a request without waiting. If it fails, the next call raises its error."""
        with self._turn:
            self._send(request, items)

    def stream(self, request: Request[Reply, Item], items: Items | None = None) -> Stream[Reply, Item]:
        return Stream(self._exchange(request, items))

    def tell(self, item: object, blob: bytes = b"") -> None:
        """From any thread, to a request that is under way and reads items."""
        with contextlib.suppress(OSError, ValueError):
            self._process.writer.write({"item": item}, blob)

    @property
    def is_usable(self) -> bool:
        """False also if its connection has dropped while it was idle."""
        return not self.closed and (bool(self._unanswered) or not self._process.has_ended)

    @property
    def is_idle(self) -> bool:
        return self.is_usable and not self._unanswered

    def close(self) -> None:
        self.closed = True
        self._process.close()

    def _exchange(
        self, request: Request[Reply, Item], items: Items | None
    ) -> Generator[tuple[Item, bytes], None, Reply]:
        failure: OffsiteError | None = None
        with self._turn:
            try:
                self._send(request, items)
                while self._unanswered:
                    message, blob = self._receive()
                    if "item" in message:
                        if len(self._unanswered) == 1 and failure is None:
                            yield message["item"], blob
                    elif "ask" in message:
                        self._answer(message["ask"], message["args"])
                    elif "alive" not in message:
                        self._trace(*self._unanswered.popleft(), "failed" if "error" in message else "answered")
                        if "error" in message:
                            failure = failure or error_from(self.endpoint, message["error"])
            finally:
                for unanswered in self._unanswered:
                    self._trace(*unanswered, "left unanswered")
                if self._unanswered:
                    self.close()
        if failure:
            raise failure
        reply: Reply = message.get("ok")
        return reply

    def _send(self, request: Request[object, object], items: Items | None) -> None:
        if self.closed:
            raise self._process.failure().error
        message: dict[str, object] = {"op": request.name, "args": request.arguments}
        if items is not None and not self._process.greeted.is_set():
            self.call(requests.status.hello())  # a stream can be neither repeated nor held back by the loader
        if not self._process.greeted.is_set():
            self._opening = message
        self._unanswered.append((request.name, time.monotonic()))
        try:
            self._process.writer.write(message)
            if items is not None:
                for item, blob in items:
                    self._process.writer.write({"item": item}, blob)
                self._process.writer.write({"end": True})
        except (BrokenPipeError, ConnectionError):
            pass  # the reader has the reason
        except BaseException:
            self.close()
            raise

    def _answer(self, question: str, arguments: dict[str, Any]) -> None:
        try:
            answer = {"answer": self.endpoint.transport.answer(question, arguments, self.endpoint.timeout)}
        except OffsiteError as error:
            answer = {"failure": encode_error(error)}
        with contextlib.suppress(OSError):  # the reader has the reason
            self._process.writer.write(answer)

    def _trace(self, name: str, sent: float, outcome: str) -> None:
        """For --debug. A request's arguments are left out, since they can hold secrets."""
        if os.environ.get("OFFSITE_DEBUG"):  # not an option: `run` makes its client before it has read --debug
            sys.stderr.write(f"debug: {self.endpoint.host} {name} {outcome} after {time.monotonic() - sent:.3f} s\n")

    def _receive(self) -> Frame:
        while True:
            try:
                return self._process.receive()
            except EOFError:
                failure = self._process.failure()
                if self._process.greeted.is_set() or not self._log_in_again(failure):
                    raise failure.error from None

    def _log_in_again(self, failure: Failure) -> bool:
        self._logins += 1
        prompt = failure.next_step == "prompt" and self._logins == 1 and self.may_prompt and os.isatty(0)
        if not prompt and not (failure.next_step == "retry" and self._logins <= RETRIES):
            return False
        if not prompt:
            time.sleep(0.1 * self._logins * (1 + os.urandom(1)[0] / 128))
        with self._options.one_prompt if prompt else contextlib.nullcontext():
            self._process.close()
            self._process = AgentProcess(self.endpoint, self._bundle, prompt, self._options.dry_run)
            with contextlib.suppress(OSError):
                self._process.writer.write(self._opening or {})
            if prompt:
                self._process.settled.wait()
        return True


class AgentProcess:
    """One connection, such as an ssh. Threads read it, because Windows cannot wait on a pipe with a time limit."""

    def __init__(self, endpoint: Endpoint, bundle: Callable[[], Bundle], prompt: bool, dry_run: bool) -> None:
        self.endpoint = endpoint
        self.greeted = threading.Event()
        self.settled = threading.Event()  # greeted, or failed
        self._frames: queue.Queue[Frame | Exception] = queue.Queue(maxsize=8)
        self._stderr = b""
        self._marker = f"offsite-{os.urandom(6).hex()}"
        start = ["sh", "-c", endpoint.transport.preamble + START_PYTHON, endpoint.transport.python, "-c", LOADER_CODE]
        words = endpoint.transport.command(start, timeout=endpoint.timeout, terminal=False, prompt=prompt)
        pipe = subprocess.PIPE
        # BatchMode does not reach the ssh of a jump host, which would open a dialog on a desktop.
        env = None if endpoint.is_local or os.isatty(0) else {"SSH_ASKPASS_REQUIRE": "never", **os.environ}
        try:
            # In a session of its own Ctrl-C does not reach it, but neither can it prompt.
            self._process = subprocess.Popen(
                words, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=not prompt
            )
        except FileNotFoundError:
            hint = "Install the OpenSSH client." if words[0] == "ssh" else "Install it, and put it on PATH."
            raise UsageError(f"{words[0]} is not installed.", "", hint, f"no_{words[0]}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin = self._process.stdin
        self.writer = FrameWriter(self._stdin)
        self._bundle = bundle()  # only now, so that it is read while the connection is being made
        hello = {"marker": self._marker, "agent": self._bundle.hash, "cache": not dry_run}
        with contextlib.suppress(OSError):
            self._stdin.write(self._bundle.loader_line)
            self.writer.write({**hello, "root": endpoint.root, "host": endpoint.host, "timeout": endpoint.timeout})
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
            raise UnreachableError(fact, self._stderr.decode(errors="replace")[-400:], hint, "no_answer") from None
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

    def close(self) -> None:
        if not self.endpoint.is_local:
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
            self.endpoint.transport.check_login(self.endpoint.host, self._stderr.decode(errors="replace"))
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


def error_from(endpoint: Endpoint, data: dict[str, str]) -> OffsiteError:
    """An agent's error. It does not know what the user calls its host."""
    error = decode_error(data)
    if not endpoint.is_local and endpoint.host not in error.fact:
        error.fact = f"{endpoint.host}: {error.fact}"
    return error
