"""Which channels belong to whom.

A transfer is several requests in a row, so two tasks must never share a channel. A command of the command line has
the process's own lease. Each call of the Python API takes another, and leaves its channels for a later call.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from offsite.shared.errors import UnreachableError

from .endpoint import Endpoint

if TYPE_CHECKING:
    from .connection import Channel


class Lease:
    """One channel for each place. With `dry_run`, nothing is left on a host or in the index."""

    def __init__(self, new_local_agent: bool = False) -> None:
        self.dry_run = False
        self._new_local_agent = new_local_agent
        self._channels: dict[Endpoint, Channel] = {}
        self._users: dict[Endpoint, set[threading.Thread]] = {}
        self._has_ended = False

    def channel(self, endpoint: Endpoint, connect: Callable[[Endpoint], "Channel"]) -> "Channel":
        with _pool.lock:
            if self._has_ended:
                raise UnreachableError(f"The answer of {endpoint.host} is no longer awaited.")
            if self is not _pool.own:
                self._users.setdefault(endpoint, set()).add(threading.current_thread())
            if endpoint in self._channels and self._channels[endpoint].is_usable:
                return self._channels[endpoint]
            channel = _pool.take(endpoint, may_reuse=bool(endpoint.ssh) or not self._new_local_agent)
        channel = channel or connect(endpoint)  # outside the lock, so that hosts are asked at once
        return self.attach(endpoint, channel)

    def attach(self, endpoint: Endpoint, channel: "Channel") -> "Channel":
        """Returns the place's channel, which is another if another thread was quicker."""
        with _pool.lock:
            present = self._channels.get(endpoint)
            if self._has_ended or (present and present.is_usable):
                channel.close()
                return present or channel
            self._channels[endpoint] = channel
            return channel

    def detach(self, endpoint: Endpoint) -> None:
        with _pool.lock:
            self._channels.pop(endpoint, None)

    def close(self) -> None:
        with _pool.lock:
            while self._channels:
                self._channels.popitem()[1].close()

    def end(self) -> None:
        with _pool.lock:
            self._has_ended = True
            for endpoint, channel in list(self._channels.items()):
                # A launch does not wait for a slow host that it has no need of, so that host's thread may live on.
                users = self._users[endpoint] - {threading.current_thread()}
                if channel.is_idle and not any(user.is_alive() for user in users):
                    _pool.idle.append(self._channels.pop(endpoint))
            self.close()


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.own = Lease()
        self.idle: list[Channel] = []

    def take(self, endpoint: Endpoint, may_reuse: bool) -> "Channel | None":
        """Without one to reuse, an idle one makes room: sshd allows only ten sessions in a login."""
        same_login = [channel for channel in reversed(self.idle) if channel.endpoint.ssh == endpoint.ssh]
        fitting = next(
            (each for each in same_login if may_reuse and each.endpoint == endpoint and each.is_usable), None
        )
        for channel in [fitting] if fitting else same_login[-1:]:
            self.idle.remove(channel)
            if not fitting:
                channel.close()
        return fitting


_pool = _Pool()
_current: ContextVar[Lease | None] = ContextVar("lease", default=None)


def current_lease() -> Lease:
    return _current.get() or _pool.own


@contextlib.contextmanager
def leased(new_local_agent: bool = False) -> Iterator[None]:
    """A launch needs a new local agent, because a local job inherits the variables that its agent was started with."""
    lease = Lease(new_local_agent)
    token = _current.set(lease)
    try:
        yield
    finally:
        _current.reset(token)
        lease.end()


@atexit.register
def _close_all() -> None:
    with _pool.lock:
        _pool.own.close()
        while _pool.idle:
            _pool.idle.pop().close()


def _forget_parents_channels() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_channels)
