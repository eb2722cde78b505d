"""A conversation with the agent on one host."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic

from offsite.shared.errors import OffsiteError, decode_error, encode_error
from offsite.shared.wire import Frame, Item, Reply, Request

from . import requests
from .bundle import Bundle
from .endpoint import Endpoint
from .process import AgentProcess
from .spares import Spares
from .transports.base import Failure, Transport

Items = Iterable[tuple[Any, bytes]]

RETRIES = 8
# A spare channel may turn out to be dead, with no telling what it has done. So it begins with one that only reads.
SAFE_TO_REPEAT = ("status.", "launch.probe")


class Options:
    """How a client's channels behave."""

    def __init__(self) -> None:
        self.dry_run = False  # nothing is left on a host or in the index
        self.may_prompt = True  # for a password or a host key, on a terminal
        self.one_prompt = threading.Lock()
        self.one_further_login = threading.Lock()
        self.free_sessions = threading.Semaphore(0)  # for the lanes of transfers
        self.spares = Spares()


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
        self.round_trip = float("inf")  # the quickest answer so far, in seconds
        self.options, self._bundle = options, bundle
        self._unanswered: deque[tuple[str, float]] = deque()  # each request's name, and when it was sent
        self._opening: dict[str, object] | None = None  # the first request, sent again if the login has to be
        self._logins = 0
        self._turn = threading.RLock()
        spare = options.spares.take(endpoint, bundle)
        self._process = AgentProcess(endpoint, bundle, False, options.dry_run, spare)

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

    def beside(self, transport: Transport) -> AgentProcess:
        """A further connection to the same host, which is tried once and asks nothing."""
        return AgentProcess(self.endpoint._replace(transport=transport), self._bundle, False, self.options.dry_run)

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
                        name, sent = self._unanswered.popleft()
                        self.round_trip = min(self.round_trip, time.monotonic() - sent)
                        self._trace(name, sent, "failed" if "error" in message else "answered")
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
        # A stream can be neither repeated nor held back by the loader.
        must_wait = items is not None or (self._process.is_spare and not request.name.startswith(SAFE_TO_REPEAT))
        if must_wait and not self._process.greeted.is_set():
            self.call(requests.status.hello())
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
        except BaseException as error:
            if self.closed and isinstance(error, ValueError):  # by another thread
                raise self._process.failure().error from None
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
                is_new = not self._process.greeted.is_set()
                if is_new and self._process.is_spare:
                    self._start_again(prompt=False)
                    continue
                failure = self._process.failure()
                if not is_new or not self._log_in_again(failure):
                    raise failure.error from None

    def _log_in_again(self, failure: Failure) -> bool:
        self._logins += 1
        prompt = failure.next_step == "prompt" and self._logins == 1 and self.may_prompt and os.isatty(0)
        if not prompt and not (failure.next_step == "retry" and self._logins <= RETRIES):
            return False
        if not prompt:
            time.sleep(0.1 * self._logins * (1 + os.urandom(1)[0] / 128))
        with self.options.one_prompt if prompt else contextlib.nullcontext():
            self._start_again(prompt)
            if prompt:
                self._process.settled.wait()
        return True

    def _start_again(self, prompt: bool) -> None:
        self._process.close()
        self._process = AgentProcess(self.endpoint, self._bundle, prompt, self.options.dry_run)
        with contextlib.suppress(OSError):
            self._process.writer.write(self._opening or {})


def error_from(endpoint: Endpoint, data: dict[str, str]) -> OffsiteError:
    """An agent's error. It does not know what the user calls its host."""
    error = decode_error(data)
    if not endpoint.is_local and endpoint.host not in error.fact:
        error.fact = f"{endpoint.host}: {error.fact}"
    return error
