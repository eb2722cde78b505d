"""A conversation with the agent on one host, through ssh or a pipe."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any

from offsite.shared.errors import OffsiteError, UnreachableError, UsageError, decode_error
from offsite.shared.host import START_PYTHON
from offsite.shared.wire import Frame, FrameWriter, Json, read_frame

from . import bundle
from .endpoint import Endpoint
from .pool import current_lease
from .transports import ssh

Items = Iterable[tuple[Any, bytes]]

MAX_BANNER = 2**20
CROWDED_RETRIES = 8
_one_prompt = threading.Lock()


class Channel:
    """Requests are answered in order, and threads take turns. lease.py keeps a channel to one task."""

    cache_agent = True
    may_prompt = True

    def __init__(self, endpoint: Endpoint) -> None:
        if not endpoint.ssh and sys.platform == "win32":
            hint = "Choose a host with --on, or run offsite inside WSL."
            raise UsageError("Jobs cannot run on Windows itself.", "the target is this machine", hint, "no_local")
        self.endpoint = endpoint
        self.result: Any = None
        self.closed = False
        self._unanswered: deque[tuple[str, float]] = deque()  # each request's name, and when it was sent
        self._dry_run = current_lease().dry_run or not self.cache_agent
        self._opening: Json | None = None  # the first request, sent again if the login has to be
        self._logins = 0
        self._turn = threading.RLock()
        self._link = _Link(endpoint, prompt=False, dry_run=self._dry_run)

    def call(self, op: str, /, **args: Any) -> Any:
        with self._turn:
            for _ in self.stream(op, None, **args):
                pass
            return self.result

    def post(self, op: str, /, items: Items = (), **args: Any) -> None:
        """Sends a request without waiting. If it fails, the next call raises its error."""
        with self._turn:
            self._request(op, items, args)

    def stream(self, op: str, /, items: Items | None = None, **args: Any) -> Iterator[tuple[Any, bytes]]:
        """Yields what the agent streams, and leaves its reply in `result`. Leaving early closes the channel."""
        failure: OffsiteError | None = None
        self._turn.acquire()
        try:
            self._request(op, items, args)
            while self._unanswered:
                message, blob = self._receive()
                if "item" in message:
                    if len(self._unanswered) == 1 and failure is None:
                        yield message["item"], blob
                elif "alive" not in message:
                    self._trace(*self._unanswered.popleft(), "failed" if "error" in message else "answered")
                    self.result = message.get("ok")
                    if "error" in message:
                        failure = failure or error_from(self.endpoint, message["error"])
        finally:
            for request in self._unanswered:
                self._trace(*request, "left unanswered")
            if self._unanswered:
                self.close()
            self._turn.release()
        if failure:
            raise failure

    @property
    def is_usable(self) -> bool:
        """False also if its connection has dropped while it was idle."""
        return not self.closed and (bool(self._unanswered) or not self._link.has_ended)

    @property
    def is_idle(self) -> bool:
        return self.is_usable and not self._unanswered

    def close(self) -> None:
        self.closed = True
        self._link.close()

    def _request(self, op: str, items: Items | None, args: Json) -> None:
        if self.closed:
            raise ssh.explain(self.endpoint, self._link.last_words())
        request = {"op": op, "args": args}
        if items is not None and not self._link.greeted.is_set():
            self.call("status.hello")  # a stream can be neither repeated nor held back by the loader
        if not self._link.greeted.is_set():
            self._opening = request
        self._unanswered.append((op, time.monotonic()))
        try:
            self._link.writer.write(request)
            if items is not None:
                for item, blob in items:
                    self._link.writer.write({"item": item}, blob)
                self._link.writer.write({"end": True})
        except (BrokenPipeError, ConnectionError):
            pass  # the reader has the reason
        except BaseException:
            self.close()
            raise

    def _trace(self, op: str, sent: float, outcome: str) -> None:
        """For --debug. A request's arguments are left out, since they can hold secrets."""
        if os.environ.get("OFFSITE_DEBUG"):
            sys.stderr.write(f"debug: {self.endpoint.host} {op} {outcome} after {time.monotonic() - sent:.3f} s\n")

    def _receive(self) -> Frame:
        while True:
            try:
                return self._link.receive()
            except EOFError:
                stderr = self._link.last_words()
                if self._link.greeted.is_set() or not self._log_in_again(stderr):
                    raise ssh.explain(self.endpoint, stderr) from None

    def _log_in_again(self, stderr: str) -> bool:
        self._logins += 1
        prompt = self._logins == 1 and self.may_prompt and ssh.needs_person(stderr) and os.isatty(0)
        if not prompt and not (ssh.is_crowded(stderr) and self._logins <= CROWDED_RETRIES):
            return False
        if not prompt:
            time.sleep(0.1 * self._logins * (1 + os.urandom(1)[0] / 128))
        with _one_prompt if prompt else contextlib.nullcontext():
            self._link.close()
            self._link = _Link(self.endpoint, prompt, self._dry_run)
            with contextlib.suppress(OSError):
                self._link.writer.write(self._opening or {})
            if prompt:
                self._link.settled.wait()
        return True


class _Link:
    """One ssh process. Threads read it, because Windows cannot wait on a pipe with a time limit."""

    def __init__(self, endpoint: Endpoint, prompt: bool, dry_run: bool) -> None:
        self.endpoint = endpoint
        self.greeted = threading.Event()
        self.settled = threading.Event()  # greeted, or failed
        self._frames: queue.Queue[Frame | Exception] = queue.Queue(maxsize=8)
        self._stderr = b""
        self._marker = f"offsite-{os.urandom(6).hex()}"
        if endpoint.ssh:
            remote = f"exec sh -c '{START_PYTHON}' python3 -c '{bundle.LOADER_CODE}'"
            words = [*ssh.ssh_command(endpoint, "-T", prompt=prompt), remote]
        else:
            words = ["sh", "-c", START_PYTHON, sys.executable, "-c", bundle.LOADER_CODE]
        pipe = subprocess.PIPE
        try:
            # In a session of its own Ctrl-C does not reach it, but neither can it prompt.
            self._process = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=not prompt)
        except FileNotFoundError:
            raise UsageError(f"{words[0]} is not installed.", "", "Install the OpenSSH client.", "no_ssh") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin = self._process.stdin
        self.writer = FrameWriter(self._stdin)
        hello = {"marker": self._marker, "agent": bundle.agent_hash(), "cache": not dry_run}
        with contextlib.suppress(OSError):
            self._stdin.write(bundle.loader_line())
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

    def last_words(self) -> str:
        # A shared login that stays in the background can keep the pipe open.
        self._listener.join(0.5)
        return self._stderr.decode(errors="replace")

    def close(self) -> None:
        if self.endpoint.ssh:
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
            if ssh.CHANGED_KEY.encode() in self._stderr:
                raise ssh.explain(self.endpoint, self._stderr.decode(errors="replace"))  # even if ssh is told to go on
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
            if line == f"{self._marker} send\n".encode():
                self._frames.put(({"alive": True}, b""))
                self.writer.write({"agent": True}, bundle.packed_agent())
        if line:
            hint = "Make its shell's start-up files quiet when there is no terminal."
            raise UnreachableError(
                f"A login on {self.endpoint.host} prints without end.", repr(line[:80]), hint, "protocol"
            )
        raise EOFError


def error_from(endpoint: Endpoint, data: Json) -> OffsiteError:
    """An agent's error. It does not know what the user calls its host."""
    error = decode_error(data)
    if endpoint.ssh and endpoint.host not in error.fact:
        error.fact = f"{endpoint.host}: {error.fact}"
    return error


def open_channel(endpoint: Endpoint) -> Channel:
    """The current lease's channel to a place. Opening does not wait for the host."""
    return current_lease().channel(endpoint, Channel)


@contextlib.contextmanager
def borrowed_channel(endpoint: Endpoint) -> Iterator[Channel]:
    """For a long request. Meanwhile the lease's other threads get a new channel, and do not wait for this one."""
    channel = open_channel(endpoint)
    current_lease().detach(endpoint)
    try:
        yield channel
    finally:
        current_lease().attach(endpoint, channel)


def close_channels() -> None:
    current_lease().close()
