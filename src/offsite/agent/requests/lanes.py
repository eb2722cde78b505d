"""The host's end of a transfer's further connections. See channel/lanes.py.

Each lane has an agent of its own, which passes blobs to or from the transfer's agent through a socket.
"""

import contextlib
import os
import socket
import struct
from typing import IO, Dict, Iterable, Iterator

from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.tree.packets import Packet, dealt_out
from offsite.shared.wire import FrameWriter, read_frame

from .server import Session, request


class Hub:
    """Where lanes join. Without Linux's abstract sockets none can, and the transfer does without."""

    def __init__(self, name: str) -> None:
        self._lanes: Dict[int, IO[bytes]] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        with contextlib.suppress(OSError):
            self._listener.bind("\0" + name)
            self._listener.listen(8)

    def spread(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        return dealt_out(packets, self._accept, self._send)

    def gather(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        for header, blob in packets:
            if "lane" in header:
                self._accept()
                with _using_a_lane():
                    blob = read_frame(self._lanes[header["lane"]])[1]
            yield header, blob

    def close(self) -> None:
        self._listener.close()
        for lane in self._lanes.values():
            with contextlib.suppress(OSError):
                lane.close()

    def _send(self, lane: int, blob: bytes) -> None:
        with _using_a_lane():
            FrameWriter(self._lanes[lane]).write({}, blob)

    def _accept(self) -> Iterable[int]:
        """Returns all that have joined."""
        with contextlib.suppress(OSError, IndexError):
            while True:
                with self._listener.accept()[0] as line:
                    line.setblocking(True)
                    if _is_own(line):
                        number = line.recv(1)[0]
                        self._lanes[number] = line.makefile("rwb")  # type: ignore[assignment]
        return self._lanes


@request
def carry(session: Session[bool], *, hub: str, number: int, to_client: bool) -> None:
    """Streams True once it has joined. From then on blobs pass, until either end hangs up."""
    with socket.socket(socket.AF_UNIX) as line:
        line.connect("\0" + hub)  # which fails on another of a cluster's login nodes
        if not _is_own(line):
            raise OffsiteError("Another user's process answered in place of the transfer's.", code="protocol")
        line.sendall(bytes([number]))
        session.send(True)
        with contextlib.suppress(EOFError, ConnectionError), line.makefile("rwb") as file:
            if to_client:
                while True:
                    session.send(False, read_frame(file)[1])  # type: ignore[arg-type]
            for _, blob in session.items():
                FrameWriter(file).write({}, blob)  # type: ignore[arg-type]


def _is_own(line: socket.socket) -> bool:
    """Anyone on the host can see such a socket's name."""
    return bool(struct.unpack("3I", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] == os.getuid())


@contextlib.contextmanager
def _using_a_lane() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        hint = "Repeat the command. It carries on where this one ended."
        raise UnreachableError("One of the transfer's connections was lost.", "", hint, "unreachable") from None
