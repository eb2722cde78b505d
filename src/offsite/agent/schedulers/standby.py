"""Starts a dispatcher ahead of its launch, so that its Python is up when the client's request arrives.

It is handed GPU claims and then its launch through a socket. If the agent ends first, it gets none and exits.
"""

import array
import contextlib
import json
import os
import socket
from typing import List, Optional, Sequence, Tuple

from offsite.shared import files, host
from offsite.shared.compat import NotRequired, TypedDict
from offsite.shared.replies import Gpu
from offsite.shared.tools import start_detached

MOST_DESCRIPTORS = 253  # Linux's limit for one message


class Dispatch(TypedDict):
    turns: List[Tuple[str, int, str]]  # each run's folder, attempt and launch
    is_reserved: bool  # whether the first of them has its `cards`
    cards: Optional[List[Gpu]]
    member: NotRequired[str]  # its file, if other hosts take from the same list


def dispatcher_command() -> List[str]:
    return host.agent_command("offsite.agent.attempt.dispatcher")


class Standby:
    def __init__(self, words: Optional[List[str]] = None) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = start_detached(words or dispatcher_command(), theirs.fileno())

    def hand_over(self, dispatch: Dispatch, descriptors: Sequence[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
        # If it has died, its runs are found gone, and the log says why.
        with contextlib.suppress(ConnectionError), self._socket:
            self._socket.sendmsg([b" "], rights)
            self._socket.sendall(files.json_bytes(dispatch))


_waiting: List[Standby] = []


def prepare() -> None:
    if not _waiting or _waiting[0].process.poll() is not None:
        _waiting[:] = [Standby()]


def take(words: Optional[List[str]] = None) -> Standby:
    """`words` may start the dispatcher of another release."""
    if words and words != dispatcher_command():
        return Standby(words)
    prepare()
    return _waiting.pop()


def await_dispatch() -> Tuple[Optional[Dispatch], List[int]]:
    """In the dispatcher: what was handed over, or None."""
    descriptors = array.array("i")
    with socket.fromfd(0, socket.AF_UNIX, socket.SOCK_STREAM) as line, line.makefile("rb") as rest:
        for _, _, rights in line.recvmsg(1, socket.CMSG_SPACE(MOST_DESCRIPTORS * descriptors.itemsize))[1]:
            descriptors.frombytes(rights)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return json.loads(rest.read().decode() or "null"), descriptors.tolist()
