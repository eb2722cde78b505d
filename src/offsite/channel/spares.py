"""A command leaves a started agent on each of its hosts, so that the next one need not wait for a session.

A spare serves one command. It is used only if a new session would be the same: this side compares the agent's code and
ssh's settings, and the host what its shell sets up (agent/spare.py). Otherwise it is ended, to free its session.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from offsite.shared.wire import encode_frame

from .bundle import Bundle
from .endpoint import Endpoint
from .parallel import all_of
from .process import Spare, loader_command
from .transports.base import OpenLogin

if TYPE_CHECKING:
    from .spare_holder import Order

SWITCH = "OFFSITE_KEEP_CHANNEL"
IDLE_SECONDS = 600
GRACE_SECONDS = 60  # after which the host ends it, if the client has not
DECLINED = 75  # the exit status of an agent that finds its host changed, or cannot tell
PATIENCE = 2.0


class Spares:
    def __init__(self) -> None:
        self._used: dict[str, tuple[Endpoint, Callable[[], Bundle]]] = {}  # by the path of the holder's socket
        self._logins: dict[str, OpenLogin | None] = {}

    def take(self, endpoint: Endpoint, bundle: Callable[[], Bundle]) -> Spare | None:
        path = endpoint.transport.spare_socket()
        if not path:
            return None
        self._used[path] = endpoint, bundle
        offered = _fetch(path) if os.path.exists(path) else None
        if not offered:
            return None
        key, spare = offered
        login = self._logins[path] = endpoint.transport.open_login() if _is_wanted() else None
        if login and key == _key(endpoint, bundle(), login):
            return spare
        spare.dismiss()
        return None

    def leave(self) -> None:
        """At the end of a command. It waits for no host, and whatever goes wrong only costs the next command time."""
        paths = [path for path in self._used.copy() if not os.path.exists(path) and not _was_declined(path)]
        if not paths or not _is_wanted():
            return
        with contextlib.suppress(OSError, KeyboardInterrupt), contextlib.ExitStack() as listeners:
            orders = [order for order in all_of(lambda path: self._order(path, listeners), paths) if order]
            if orders:
                _start_holder(orders)

    def _order(self, path: str, listeners: contextlib.ExitStack) -> "Order | None":
        import socket

        endpoint, bundle = self._used[path]
        login = self._logins.get(path) or endpoint.transport.open_login()
        # On the user's own shared login, a spare could take the session that their next ssh needs.
        if not login or not login.socket.startswith(os.path.splitext(path)[0]):
            return None
        listener = listeners.enter_context(socket.socket(socket.AF_UNIX))
        try:  # here, so that the very next command finds it
            listener.bind(path)
            listener.listen()
        except OSError:
            return None
        offer = {
            "spare": IDLE_SECONDS + GRACE_SECONDS,
            "declined": DECLINED,
            "root": endpoint.root,
            "kind": endpoint.kind,
        }
        opening = bundle().loader_line + encode_frame({**offer, "agent": bundle().hash})
        return {
            "path": path,
            "listener": listener.fileno(),
            "key": _key(endpoint, bundle(), login),
            "words": loader_command(endpoint._replace(transport=login.for_spare), prompt=False),
            "opening": opening.decode("latin-1"),
        }


def _is_wanted() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("0", "false", "no", "off")


def _was_declined(path: str) -> bool:
    """A host that changes at every look would otherwise be slower with a spare than without."""
    with contextlib.suppress(OSError):
        return abs(time.time() - os.stat(path + "-declined").st_mtime) < IDLE_SECONDS
    return False


def _key(endpoint: Endpoint, bundle: Bundle, login: OpenLogin) -> str:
    kind = type(endpoint.transport)
    parts = bundle.hash, endpoint.root, kind.__module__, kind.__name__, endpoint.transport.settings, login.settings
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _fetch(path: str) -> tuple[str, Spare] | None:
    import socket

    line = socket.socket(socket.AF_UNIX)
    line.settimeout(PATIENCE)
    with contextlib.suppress(OSError):
        try:
            line.connect(path)
        except ConnectionRefusedError:  # its holder was killed
            os.unlink(path)
            raise
        key, descriptors, _, _ = socket.recv_fds(line, 64, 3)
        if len(descriptors) == 3:
            return key.decode(), Spare(line, descriptors)
    line.close()
    return None


def _start_holder(orders: "list[Order]") -> None:
    words = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "spare_holder.py")]
    quiet = subprocess.DEVNULL
    holder = subprocess.Popen(
        [*words, str(IDLE_SECONDS), str(DECLINED)],
        stdin=subprocess.PIPE,
        stdout=quiet,
        stderr=quiet,
        pass_fds=[order["listener"] for order in orders],
        cwd="/",
        start_new_session=True,
    )
    assert holder.stdin
    with holder.stdin:
        holder.stdin.write(json.dumps(orders).encode())
