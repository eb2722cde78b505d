"""The client's end of a session on a node: a command's streams and forwarded connections, over a channel of its own."""

import itertools
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial

from offsite.shared.errors import UsageError
from offsite.shared.relay import FIRST_CONNECTION, Message, Relay, in_background
from offsite.shared.wire import Request

from .connection import Channel

LOOPBACK = "127.0.0.1"


class Tunnel:
    def __init__(self, channel: Channel, request: Request[int | None, Message]) -> None:
        self._channel, self._timeout = channel, channel.endpoint.timeout
        self.relay = Relay(self.tell)
        self.ready = threading.Event()
        self._over = threading.Event()
        self._session = channel.stream(request)
        self._streams = itertools.count(FIRST_CONNECTION)

    @property
    def closed(self) -> bool:
        return self._channel.closed

    def tell(self, message: Message, blob: bytes = b"") -> None:
        """Only once it is ready."""
        self._channel.tell(message, blob)

    def run(self, on_ready: Callable[[], None], on_refusal: Callable[[], None] = lambda: None) -> int | None:
        """Returns the command's exit status, or None if the session was ended before the command."""
        try:
            for message, blob in self._session:
                if "ready" in message and not self.ready.is_set():
                    self.ready.set()
                    in_background(self._send_heartbeats)
                    on_ready()
                elif "refused" in message:
                    on_refusal()
                else:
                    self.relay.dispatch(message, blob)
            return self._session.reply
        finally:
            self._over.set()
            self._channel.close()

    def leave(self) -> None:
        """From another thread. Returns once the node has cleaned up, or has had its time."""
        if self.ready.is_set():
            in_background(lambda: self.tell({"leave": True}))
            self._over.wait(self._timeout)
        self._channel.close()

    def forward(self, listener: socket.socket, port: int) -> None:
        """From now on, whoever connects to `listener` reaches that port of the node."""

        def accept() -> None:
            while listener.fileno() >= 0:
                try:
                    connection, stream = listener.accept()[0], next(self._streams)
                    self.relay.bridge(stream, connection, partial(self.tell, {"connect": (stream, port)}))
                except OSError:  # given up by its client, or too many are open
                    self._over.wait(0.1)

        in_background(accept)

    def _send_heartbeats(self) -> None:
        while not self._over.wait(self._timeout / 4):
            self.tell({"alive": True})


def listen(port: int | None, preferred: int) -> socket.socket:
    """On this machine's loopback only. Without `port`, on the preferred one if that is free, else on any."""
    try:
        return _bound(port or preferred)
    except OSError as error:
        if port:
            hint = "Choose another --port, or leave it out to take a free one."
            raise UsageError(f"Port {port} cannot be used on this machine.", str(error), hint, "port_taken") from None
    return _bound(0)


def _bound(port: int) -> socket.socket:
    listener = socket.socket()
    try:
        # Elsewhere the option would let this take the loopback side of a port that another program has.
        if sys.platform == "linux":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((LOOPBACK, port))
        listener.listen(128)
    except OSError:
        listener.close()
        raise
    return listener
