"""The client's end of a visit to a node: a command's streams and forwarded connections, over a channel of its own."""

import itertools
import socket
import sys
import threading
from collections.abc import Callable

from offsite.shared.errors import UsageError
from offsite.shared.relay import FIRST_CONNECTION, Relay, in_background
from offsite.shared.schema import RunRef
from offsite.shared.wire import Json

from . import requests
from .connection import Channel

LOOPBACK = "127.0.0.1"


class Tunnel:
    """agent/access/exec_server.py describes the orders and the messages."""

    def __init__(self, channel: Channel, ref: RunRef | None, node: int, orders: Json) -> None:
        self._channel = channel
        self.endpoint = channel.endpoint
        self.tell, self.close = channel.tell, channel.close  # `tell` only once it is ready
        self.relay = Relay(self.tell)
        self.ready = threading.Event()
        self._over = threading.Event()
        orders = {**orders, "patience": 3 * self.endpoint.timeout}
        self._visit = channel.stream(requests.inside.visit(ref=ref, node=node, orders=orders))
        self._streams = itertools.count(FIRST_CONNECTION)

    @property
    def closed(self) -> bool:
        return self._channel.closed

    def run(self, on_ready: Callable[[], None], on_refusal: Callable[[], None] = lambda: None) -> int | None:
        """Returns the command's exit status, or None if the visit was ended before the command."""
        try:
            for message, blob in self._visit:
                if "ready" in message and not self.ready.is_set():
                    self.ready.set()
                    in_background(self._show_life)
                    on_ready()
                elif "refused" in message:
                    on_refusal()
                else:
                    self.relay.hear(message, blob)
            return self._visit.reply if isinstance(self._visit.reply, int) else None
        finally:
            self._over.set()
            self.close()

    def leave(self) -> None:
        """From another thread. Returns once the node has cleaned up, or has had its time."""
        if self.ready.is_set():
            in_background(lambda: self.tell({"leave": True}))
            self._over.wait(self.endpoint.timeout)
        self.close()

    def forward(self, listener: socket.socket, port: int) -> None:
        """From now on, whoever connects to `listener` reaches that port of the node."""

        def carry(connection: socket.socket, stream: int) -> None:
            self.relay.carry(stream, connection, lambda: self.tell({"connect": stream, "port": port}))

        def accept() -> None:
            while listener.fileno() >= 0:
                try:
                    carry(listener.accept()[0], next(self._streams))
                except OSError:  # given up by its client, or too many are open
                    self._over.wait(0.1)

        in_background(accept)

    def _show_life(self) -> None:
        while not self._over.wait(self.endpoint.timeout / 4):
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
