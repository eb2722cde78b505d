"""Numbered byte streams over one line of frames. Both ends use this module.

{"data": N} with a blob   the next piece of stream N; an empty one ends it
{"took": N}               a piece has been passed on. Only WINDOW may be under way, so a slow stream holds up no other
{"drop": N}               nobody takes stream N any more
"""

import contextlib
import queue
import socket
import threading
from typing import Callable, Dict, Set

from .wire import Json

STDIN, STDOUT, STDERR, FIRST_CONNECTION = range(4)
PIECE = 2**16
WINDOW = 32


def in_background(task: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=task, daemon=True)
    thread.start()
    return thread


class Relay:
    """`tell` sends one frame, from any thread, and is silent once the line has gone."""

    def __init__(self, tell: Callable[[Json, bytes], None]) -> None:
        self._tell = tell
        self._room: Dict[int, threading.Semaphore] = {}
        self._arrived: Dict[int, "queue.Queue[bytes]"] = {}
        self._dropped: Set[int] = set()

    def hear(self, message: Json, blob: bytes) -> None:
        """Never waits."""
        arrived = self._arrived.get(message.get("data", -1))
        if arrived:
            arrived.put(blob)
        room = self._room.get(message["drop"] if "drop" in message else message.get("took", -1))
        if room:
            if "drop" in message:
                self._dropped.add(message["drop"])
            room.release()

    def send(self, stream: int, read: Callable[[], bytes]) -> threading.Thread:
        room = self._room[stream] = threading.Semaphore(WINDOW)

        def pump() -> None:
            with contextlib.suppress(OSError):
                for piece in iter(read, b""):
                    room.acquire()
                    if stream in self._dropped:
                        break
                    self._tell({"data": stream}, piece)
            self._tell({"data": stream}, b"")
            del self._room[stream]
            self._dropped.discard(stream)

        return in_background(pump)

    def receive(self, stream: int, write: Callable[[bytes], object], finish: Callable[[], object]) -> threading.Thread:
        """`finish` is called at the stream's end, or when `write` fails."""
        arrived = self._arrived[stream] = queue.Queue()

        def pump() -> None:
            try:
                for piece in iter(arrived.get, b""):
                    write(piece)
                    self._tell({"took": stream}, b"")
            except OSError:
                self._tell({"drop": stream}, b"")
            del self._arrived[stream]
            with contextlib.suppress(OSError):
                finish()

        return in_background(pump)

    def carry(self, stream: int, connection: socket.socket, announce: Callable[[], None] = lambda: None) -> None:
        """Both ways, and then closes it. `announce` is called once replies can be taken, and before any data goes."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        incoming = self.receive(stream, connection.sendall, lambda: connection.shutdown(socket.SHUT_WR))
        announce()
        outgoing = self.send(stream, lambda: connection.recv(PIECE))

        def close() -> None:
            incoming.join()
            outgoing.join()
            connection.close()

        in_background(close)
