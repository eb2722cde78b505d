"""Wakes a waiting run as soon as a claim is given up.

A claim's socket listens, and never accepts. A connection to it therefore waits in its backlog, and the kernel resets
that connection when the claim's last descriptor is closed.
"""

import select
import socket
from typing import Dict, Set

# Runs of release 0.1 do not listen, and a stop or a place in the queue is noticed only by looking.
LOOK_SECONDS = 0.25
SOONEST_SECONDS = 0.01


class Watch:
    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._lines: Dict[str, socket.socket] = {}
        self._seconds = SOONEST_SECONDS

    def pause(self, names: Set[str]) -> None:
        """Returns when a holder among `names` has gone, or it is time for another look."""
        holders = {name for name in names if "/by/" in name}
        for name in set(self._lines) - holders:
            self._lines.pop(name).close()
        for name in holders - set(self._lines):
            self._connect(name)
        poller = select.poll()
        for line in self._lines.values():
            poller.register(line, select.POLLHUP)
        gone = dict(poller.poll(self._seconds * 1000))
        for name in [name for name, line in self._lines.items() if line.fileno() in gone]:
            self._lines.pop(name).close()
        # More is about to change: the holder's other sockets close, and the runs ahead leave the queue.
        self._seconds = SOONEST_SECONDS if gone else min(2 * self._seconds, LOOK_SECONDS)

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()

    def _connect(self, name: str) -> None:
        line = socket.socket(socket.AF_UNIX)
        line.setblocking(False)
        if line.connect_ex(f"\0{self._scope}/{name}"):
            line.close()
        else:
            self._lines[name] = line
