"""Numbered byte streams over one connection, between a client's tunnel and a node's exec server."""

import contextlib
import queue
import socket
import threading
from typing import IO, Callable, Dict, List, Optional, Set, Tuple

from .compat import TypedDict
from .wire import read_frame

STDIN, STDOUT, STDERR, FIRST_CONNECTION = range(4)
PIECE = 2**16
WINDOW = 32  # pieces that may be under way, so that a slow stream holds up no other


class ExecOptions(TypedDict):
    words: List[str]  # the command, or none to relay connections only
    variables: Dict[str, str]  # added to the job's
    size: Optional[List[int]]  # the columns and rows of a terminal for it, or None for pipes
    holds: bool  # whether the run exists only for this session
    timeout: float  # the silence after which the client counts as gone


class Message(TypedDict, total=False):
    # Either way, with a stream's number.
    data: int  # the blob is its next piece, and an empty one ends it
    took: int  # a piece has been passed on
    drop: int  # nobody takes it any more
    # To the exec server, beginning with `start`.
    start: ExecOptions
    job: Optional[Tuple[str, int, int]]  # with `start`: the run's folder, the attempt and the node
    connect: Tuple[int, int]  # a stream and a port
    size: List[int]
    interrupt: bool
    leave: bool
    alive: bool
    # From it, ending with `exit` or `error`.
    ready: bool
    refused: int  # a port
    exit: Optional[int]
    error: Dict[str, str]


def read_message(source: IO[bytes]) -> Tuple[Message, bytes]:
    return read_frame(source)


def in_background(task: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=task, daemon=True)
    thread.start()
    return thread


class Relay:
    """`tell` sends one frame, from any thread, and is silent once the connection has gone."""

    def __init__(self, tell: Callable[[Message, bytes], None]) -> None:
        self._tell = tell
        self._room: Dict[int, threading.Semaphore] = {}
        self._arrived: Dict[int, "queue.Queue[bytes]"] = {}
        self._dropped: Set[int] = set()

    def dispatch(self, message: Message, blob: bytes) -> None:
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

    def bridge(self, stream: int, connection: socket.socket, announce: Callable[[], None] = lambda: None) -> None:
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
