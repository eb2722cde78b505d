"""GPU claims and the queue for them, as abstract Unix sockets.

The kernel lets one process at a time bind a name, shows the names to every user, and frees them when their holders
die. Under `offsite/UUID/` there is `claim`, `by/WHO/NONCE` for each holder, and `wait/TICKET` for each waiting run.

A holder of a share also has `share/NONCE/SHARER/PARTS`. Only one of a card's sharers can have `claim`, and it may end
first. The others' `by` then keeps the card taken, for release 0.1 too. `turn` is held for the moment of claiming.
"""

import errno
import os
import re
import time
from typing import TYPE_CHECKING, Dict, Iterable, List, NamedTuple, Optional, Set

from offsite.shared import files, host
from offsite.shared.shares import WHOLE

if TYPE_CHECKING:
    import socket

# The scope of claims on a whole host. A hold has one of its own, no longer than this, for the runs that share its GPUs.
HOST = "offsite"
MOST_WATCHERS = 1024  # of one socket in its life: see watch.py
TURN_SECONDS = 2.0


class Share(NamedTuple):
    sharer: str  # only runs with the same one share a card
    parts: int


class Claims:
    """The claims and the tickets of this moment."""

    def __init__(self, scope: str = HOST) -> None:
        self._sockets = re.findall(rf"(?m) (\d+) @{scope}/([!-~]+)$", files.text_or_empty("/proc/net/unix"))
        self.names: Set[str] = {name for _, name in self._sockets}

    def holders(self, uuid: str) -> List[str]:
        labels = sorted(rest.split("/")[0].replace("+", "/") for rest in self._under(uuid + "/by/"))
        return labels or (["another run"] if uuid + "/claim" in self.names else [])

    def shares(self, uuid: str) -> List[Share]:
        """Empty unless every holder has a share."""
        known: Dict[str, Share] = {}
        for nonce, sharer, parts in re.findall(r"(?m)^(\w+)/(\w+)/(\d+)$", "\n".join(self._under(uuid + "/share/"))):
            known[nonce] = Share(sharer, int(parts))
        nonces = [rest.rpartition("/")[2] for rest in self._under(uuid + "/by/")]
        return [known[nonce] for nonce in nonces] if set(nonces).issubset(known) else []

    def parts_left(self, uuid: str, sharer: str) -> int:
        """Of a card that this sharer's runs already share, and otherwise 0."""
        held = self.shares(uuid)
        return max(0, WHOLE - sum(each.parts for each in held)) if {each.sharer for each in held} == {sharer} else 0

    def descriptors(self, uuid: str) -> Set[str]:
        """The holders' sockets, as /proc/PID/fd shows them."""
        return {f"socket:[{inode}]" for inode, name in self._sockets if name.startswith(uuid + "/by/")}

    def tickets(self, uuid: str) -> List[str]:
        return self._under(uuid + "/wait/")

    def _under(self, prefix: str) -> List[str]:
        return [name[len(prefix) :] for name in self.names if name.startswith(prefix)]


def claim(
    uuid: str, run_name: str, force: bool, scope: str = HOST, share: Optional[Share] = None
) -> Optional[List["socket.socket"]]:
    """The sockets to hold, or None if the GPU is taken."""
    nonce = files.unique_word()[:6]
    own = f"{uuid}/by/{_label(run_name)}/{nonce}"
    turn = _await_turn(f"{scope}/{uuid}/turn")
    if not turn and not force:
        return None
    try:
        # Shown before the others are looked at, so that the card does not seem free if the last of them ends now.
        size = _bind(f"{scope}/{uuid}/share/{nonce}/{share.sharer}/{share.parts}") if share else None
        shown, exclusive = _bind(f"{scope}/{own}"), _bind(f"{scope}/{uuid}/claim")
        sockets = [held for held in (exclusive, shown, size) if held]
        others = Claims(scope)
        # The kernel's list can skip a name while another is being removed.
        others.names = (others.names | Claims(scope).names) - {own, uuid + "/claim"}
        if others.holders(uuid):
            fits = share is not None and share.parts <= others.parts_left(uuid, share.sharer)
        else:
            fits = exclusive is not None
        if fits or force:
            return sockets
        release(sockets)
        return None
    finally:
        release(turn)


def relabel(sockets: List["socket.socket"], run_name: str) -> None:
    """Shows the same claims under another run's name. The new name is there before the old one goes."""
    for place, held in enumerate(sockets):
        card, _, holder = held.getsockname()[1:].decode().partition("/by/")
        shown = _bind(f"{card}/by/{_label(run_name)}/{holder.rpartition('/')[2]}") if holder else None
        if shown:
            sockets[place] = shown
            held.close()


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


def _label(run_name: str) -> str:
    return re.sub(r"[^!-~]", "_", f"{host.user_name(os.getuid())}:{run_name.replace('/', '+')}")[:44]


def _await_turn(name: str) -> List["socket.socket"]:
    """Empty if its holder is stuck."""
    give_up = time.monotonic() + TURN_SECONDS
    while time.monotonic() < give_up:
        held = _bind(name)
        if held:
            return [held]
        time.sleep(0.002)
    return []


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
