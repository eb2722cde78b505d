"""GPU claims and the queue for them, as abstract Unix sockets.

The kernel lets one process at a time bind a name, shows the names to every user, and frees them when their holders
die. Under `offsite/UUID/` there is `claim`, `by/WHO/NONCE` for each holder, and `wait/TICKET` for each waiting run.
"""

import errno
import os
import re
import time
from typing import TYPE_CHECKING, Iterable, List, Optional, Set

from offsite.shared import files, host

if TYPE_CHECKING:
    import socket

# The scope of claims on a whole host. A hold has one of its own, no longer than this, for the runs that share its GPUs.
HOST = "offsite"
MOST_WATCHERS = 1024  # of one socket in its life: see watch.py


class Claims:
    """The claims and the tickets of this moment."""

    def __init__(self, scope: str = HOST) -> None:
        self.names: Set[str] = set(re.findall(rf"(?m) @{scope}/([!-~]+)$", files.text_or_empty("/proc/net/unix")))

    def holders(self, uuid: str) -> List[str]:
        labels = sorted(rest.split("/")[0].replace("+", "/") for rest in self._under(uuid + "/by/"))
        return labels or (["another run"] if uuid + "/claim" in self.names else [])

    def tickets(self, uuid: str) -> List[str]:
        return self._under(uuid + "/wait/")

    def _under(self, prefix: str) -> List[str]:
        return [name[len(prefix) :] for name in self.names if name.startswith(prefix)]


def claim(uuid: str, run_name: str, force: bool, scope: str = HOST) -> Optional[List["socket.socket"]]:
    """The sockets to hold, or None if the GPU is taken."""
    exclusive = _bind(f"{scope}/{uuid}/claim")
    if exclusive is None and not force:
        return None
    label = re.sub(r"[^!-~]", "_", f"{host.user_name(os.getuid())}:{run_name.replace('/', '+')}")
    shown = _bind(f"{scope}/{uuid}/by/{label[:44]}/{files.unique_word()[:6]}")
    return [held for held in (exclusive, shown) if held]


class Ticket:
    """A position in the queue for each GPU that would do. Tickets sort by age."""

    def __init__(self, uuids: Iterable[str], scope: str = HOST) -> None:
        # Unlike the wall clock, this one is never set back.
        self.name = f"{int(time.monotonic() * 1e6):016d}-{files.unique_word()[:6]}"
        self.names = {f"{uuid}/wait/{self.name}" for uuid in uuids}
        self.sockets = [held for held in (_bind(f"{scope}/{name}") for name in self.names) if held]


def release(sockets: List["socket.socket"]) -> None:
    """In order, so that a claim has gone when its `by` wakes the runs that wait."""
    while sockets:
        sockets.pop(0).close()


def _bind(name: str) -> Optional["socket.socket"]:
    import socket  # not for a mere listing

    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind("\0" + name)
        held.listen(MOST_WATCHERS)
    except OSError as error:
        held.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return held
