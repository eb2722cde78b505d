"""Further connections for one large transfer, since an ssh session has at most 2 MB under way.

The transfer's own channel still carries every packet's header, in order. A header may name the lane on which its blob
comes. Lanes join while the transfer runs, so it never waits for a login, and does without those that are refused.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator

from offsite.shared.errors import OffsiteError
from offsite.shared.relay import in_background
from offsite.shared.tree.packets import Packet, dealt_out

from . import requests
from .connection import Channel
from .process import AgentProcess
from .transports.base import Transport

LOGINS = 4
SESSIONS = 2  # in one login, TCP's own buffer leaves no use for more
# A session that moves so many bytes in so few round trips is held back by its window, and not by a slow link.
SAMPLE_BYTES, SAMPLE_ROUND_TRIPS = 8 * 2**20, 12


class Lanes:
    def __init__(self, channel: Channel, to_client: bool) -> None:
        self.hub = f"offsite-lanes-{os.urandom(8).hex()}"
        self._channel, self._to_client = channel, to_client
        self._opened: list[AgentProcess] = []
        self._asked: dict[int, tuple[AgentProcess, threading.Event]] = {}  # and whether it has answered
        self._joined: list[int] = []
        self._sessions = 0
        self._is_closed = False
        self._guard = threading.Lock()

    def spread(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        return dealt_out(self._open_if_quick(packets), self._joined.copy, self._send)

    def gather(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        for header, blob in self._open_if_quick(packets):
            if "lane" in header:
                process, has_answered = self._asked[header.pop("lane")]
                has_answered.wait()
                blob = _next_blob(process)
            yield header, blob

    def close(self) -> None:
        with self._guard:
            self._is_closed = True
            for process in self._opened:
                process.close(gently=True)
        self._keep_sessions(0)

    def _send(self, lane: int, blob: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # `_watch` ends the transfer
            self._asked[lane][0].writer.write({"item": None}, blob)

    def _open_if_quick(self, packets: Iterable[Packet]) -> Iterator[Packet]:
        rest, moved, since = iter(packets), 0, time.monotonic()
        for packet in rest:
            yield packet
            moved += len(packet[1])
            if moved >= SAMPLE_BYTES:
                if time.monotonic() - since <= SAMPLE_ROUND_TRIPS * self._channel.round_trip:
                    in_background(self._open)
                    break
                moved, since = 0, time.monotonic()
        yield from rest

    def _keep_sessions(self, count: int) -> None:
        with self._guard:
            while self._sessions > count:
                self._sessions -= 1
                self._channel.options.free_sessions.release()

    def _open(self) -> None:
        transport = self._channel.endpoint.transport
        with contextlib.suppress(OffsiteError, OSError, ValueError):
            if separate := transport.new_login():
                self._add_logins(separate)
            if not self._joined and (login := transport.open_login()):
                self._add_sessions(login.transport)

    def _add_logins(self, transport: Transport) -> None:
        """One at a time, for sshd's MaxStartups, and none after one that has failed."""
        for _ in range(LOGINS):
            with self._channel.options.one_further_login:
                process = self._connect(transport)
                if not process or not _is_greeted(process):
                    if not self._is_closed:
                        transport.note_refused()
                    return
            if not self._join(process):
                return

    def _add_sessions(self, transport: Transport) -> None:
        """One more is opened and closed again. Were MaxSessions reached, another command would have to log in."""
        with self._guard:
            while (
                not self._is_closed and self._sessions < SESSIONS and self._channel.options.free_sessions.acquire(False)
            ):
                self._sessions += 1
        started = [self._connect(transport) for _ in range(self._sessions and self._sessions + 1)]
        greeted = [process for process in started if process and _is_greeted(process)]
        for process in greeted[-1:]:
            process.close()
        for process in greeted[:-1]:
            self._join(process)
        self._keep_sessions(len(self._joined))

    def _connect(self, transport: Transport) -> AgentProcess | None:
        with self._guard:
            if self._is_closed:
                return None
            self._opened.append(self._channel.beside(transport))
            return self._opened[-1]

    def _join(self, process: AgentProcess) -> bool:
        number, has_answered = len(self._asked) + 1, threading.Event()
        self._asked[number] = process, has_answered
        request = requests.lanes.carry(hub=self.hub, number=number, to_client=self._to_client)
        try:
            process.writer.write({"op": request.name, "args": request.arguments})
            _next_blob(process)
        except (OffsiteError, OSError):
            process.close()
            return False
        finally:
            has_answered.set()
        self._joined.append(number)
        if not self._to_client:
            in_background(lambda: self._watch(process))
        return True

    def _watch(self, process: AgentProcess) -> None:
        """The host would wait for a lost lane's blob, and this side for the host."""
        try:
            while "ok" not in process.receive()[0]:
                pass
        except (EOFError, OffsiteError):
            if not self._is_closed:
                self._channel.close()


def _is_greeted(process: AgentProcess) -> bool:
    with contextlib.suppress(EOFError, OffsiteError):
        while not process.greeted.is_set():
            process.receive()
        return True
    process.close(gently=True)
    return False


def _next_blob(process: AgentProcess) -> bytes:
    with contextlib.suppress(EOFError):
        while "alive" in (frame := process.receive())[0]:
            pass
        if "item" in frame[0]:
            return frame[1]
    raise process.failure().error
