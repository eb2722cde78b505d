"""Answers one client's requests, in order, until it hangs up.

client: {"op": NAME, "args": {...}}, then any number of {"item": ...} and {"end": true} if the request reads a stream
agent:  any number of {"item": ...} and {"alive": true}, then {"ok": VALUE} or {"error": ...}
Meanwhile the agent may send {"ask": NAME, "args": {...}}, and the client sends {"answer": ...} or {"failure": ...}.
"""

import contextlib
import importlib
import os
import signal
import sys
import threading
import time
from typing import IO, TYPE_CHECKING, Any, Callable, Generic, Iterator, List, Mapping, Tuple, TypeVar, cast

from offsite.agent import client_link
from offsite.shared import agent_log, processes
from offsite.shared.compat import NotRequired, TypedDict
from offsite.shared.errors import OffsiteError, UnreachableError, as_error, decode_error, encode_error
from offsite.shared.host import restore_variables
from offsite.shared.wire import Frame, FrameWriter, Reply, Request, read_frame

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec

    import typing_extensions

    Arguments = ParamSpec("Arguments")
    Item = typing_extensions.TypeVar("Item", default=None)
else:
    Item = TypeVar("Item")

HEARTBEAT_SECONDS = 1.0


class Hello(TypedDict):
    """The client's first frame, as boot.py has completed it."""

    root: str  # which holds the records, expanded
    host: str  # the name by which the client knows this machine
    timeout: float
    cache: bool  # false in a dry run
    cache_error: NotRequired[Tuple[int, str, str]]  # why the agent could not be installed


class ClientGone(Exception):
    pass


class Session(Generic[Item]):
    """A request that streams items ahead of its reply declares their type, as in `Session[RunStatus]`."""

    def __init__(self, source: IO[bytes], sink: IO[bytes], early: List[Frame], hello: Hello) -> None:
        self.root = hello["root"]
        self.host = hello["host"]
        self.timeout = hello["timeout"]
        self._cache_error = hello.get("cache_error")
        self._source = source
        self._writer = FrameWriter(sink)
        self._early = early
        self._beat_until = 0.0

    def answer_soon(self) -> None:
        """For a request that should be quick: if it hangs on a dead disk, the client gives up on this host."""
        self._beat_until = time.monotonic() + 2 * self.timeout

    def require_installed(self) -> None:
        """For requests that leave a process behind, which needs the agent's files on disk."""
        if self._cache_error:
            raise OSError(*self._cache_error)

    def send(self, item: Item, blob: bytes = b"") -> None:
        """Streams one item ahead of the reply."""
        self._write({"item": item}, blob)

    def items(self) -> Iterator[Tuple[Any, bytes]]:
        """What the client streams after its request."""
        while True:
            message, blob = self._read()
            if "item" not in message:
                return
            yield message["item"], blob

    def ask(self, question: str, arguments: Mapping[str, object]) -> Any:
        """Further requests may be on their way ahead of the answer."""
        try:
            self._write({"ask": question, "args": arguments})
            while True:
                message, blob = read_frame(self._source)
                if "failure" in message:
                    raise decode_error(message["failure"])
                if "answer" in message:
                    return message["answer"]
                self._early.append((message, blob))
        except (ClientGone, EOFError, ConnectionError):  # the request is finished all the same
            raise UnreachableError("The client has gone.", code="no_client") from None

    def pause(self, seconds: float) -> None:
        """Sleeps, in a request that should end when the client goes."""
        import select

        hangup = select.poll()
        hangup.register(self._source.fileno(), 0)
        if hangup.poll(seconds * 1000):
            raise ClientGone

    def serve(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        while True:
            message, _ = self._read()
            if "op" not in message:
                continue  # the rest of a stream whose request has failed
            self._beat_until = float("inf")
            try:
                agent_log.hide((message["args"].get("secrets") or {}).values())
                reply = {"ok": _handler(message["op"])(self, **message["args"])}
            except ClientGone:
                raise
            except Exception as error:
                reply = {"error": encode_error(as_error(error))}
            self._beat_until = 0.0
            try:
                self._write(reply)
            except OffsiteError as error:
                self._write({"error": encode_error(error)})

    def _beat(self) -> None:
        with contextlib.suppress(ClientGone):
            while True:
                time.sleep(min(HEARTBEAT_SECONDS, self.timeout / 4))
                if time.monotonic() < self._beat_until:
                    self._write({"alive": True})

    def _read(self) -> Frame:
        if self._early:
            return self._early.pop(0)
        try:
            return read_frame(self._source)
        except (EOFError, ConnectionError):
            raise ClientGone from None

    def _write(self, message: Mapping[str, object], blob: bytes = b"") -> None:
        try:
            self._writer.write(message, blob)
        except ConnectionError:
            raise ClientGone from None


def request(
    handler: "Callable[Concatenate[Session[Item], Arguments], Reply]",
) -> "Callable[Arguments, Request[Reply, Item]]":
    """Gives a handler the type that it has for the client, so that mypy checks each request against its handler."""
    return cast(Any, handler)  # type: ignore[no-any-return]


def _handler(name: str) -> Any:
    """A module's name is its whole name, or that of one beside this."""
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(module if "." in module else "." + module, __package__), function)


def main(source: IO[bytes], early: List[Frame], hello: Hello, greeting: bytes) -> None:
    restore_variables()
    if hello["cache"]:
        agent_log.start(hello["root"], "agent")
        processes.show_signs_of_life()
    # A request that has begun is finished even if the connection drops. A handler, unlike SIG_IGN, is not inherited.
    signal.signal(signal.SIGHUP, lambda *_: None)
    # Child processes must not write to the wire.
    sink = os.fdopen(os.dup(1), "wb")
    sink.write(greeting)  # it leaves with the first frame: TCP would hold a second small packet for a round trip
    os.dup2(2, 1)
    session: Session = Session(source, sink, early, hello)
    client_link.connect(session.ask)
    try:
        session.serve()
    except ClientGone:
        sys.stderr.flush()
        os._exit(0)
    except Exception as error:
        agent_log.record(error, "serving a client")
        raise
