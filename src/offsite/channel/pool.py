"""Which channels belong to whom.

A transfer is several requests in a row, so two tasks must never share a channel. Each task has a lease, and when it
ends, its channels go back to the pool for a later task.
"""

import threading
from collections.abc import Callable
from weakref import WeakSet

from offsite.shared.errors import UnreachableError

from .connection import Channel
from .endpoint import Endpoint


class ChannelPool:
    def __init__(self, connect: Callable[[Endpoint], Channel]) -> None:
        self.connect = connect
        self.lock = threading.RLock()
        self.idle: list[Channel] = []

    def take(self, endpoint: Endpoint, may_reuse: bool) -> Channel | None:
        """Without one to reuse, an idle one makes room: sshd allows only ten sessions in a login."""
        same_login = [channel for channel in reversed(self.idle) if channel.endpoint.transport == endpoint.transport]
        fitting = next(
            (each for each in same_login if may_reuse and each.endpoint == endpoint and each.is_usable), None
        )
        for channel in [fitting] if fitting else same_login[-1:]:
            self.idle.remove(channel)
            if not fitting:
                channel.close()
        return fitting

    def close(self) -> None:
        with self.lock:
            while self.idle:
                self.idle.pop().close()


class Lease:
    """One channel for each endpoint."""

    def __init__(self, pool: ChannelPool, new_local_agent: bool = False) -> None:
        self._pool = pool
        self._new_local_agent = new_local_agent
        self._channels: dict[Endpoint, Channel] = {}
        self._users: dict[Endpoint, WeakSet[threading.Thread]] = {}
        self._has_ended = False

    def channel(self, endpoint: Endpoint) -> Channel:
        with self._pool.lock:
            if self._has_ended:
                raise UnreachableError(f"The answer of {endpoint.host} is no longer awaited.")
            self._users.setdefault(endpoint, WeakSet()).add(threading.current_thread())
            if endpoint in self._channels and self._channels[endpoint].is_usable:
                return self._channels[endpoint]
            channel = self._pool.take(endpoint, may_reuse=not (endpoint.is_local and self._new_local_agent))
        channel = channel or self._pool.connect(endpoint)  # outside the lock, so that hosts are asked at once
        return self.attach(endpoint, channel)

    def attach(self, endpoint: Endpoint, channel: Channel) -> Channel:
        """Returns the place's channel, which is another if another thread was quicker."""
        with self._pool.lock:
            present = self._channels.get(endpoint)
            if self._has_ended or (present and present.is_usable):
                channel.close()
                return present or channel
            self._channels[endpoint] = channel
            return channel

    def detach(self, endpoint: Endpoint) -> None:
        with self._pool.lock:
            self._channels.pop(endpoint, None)

    def close(self) -> None:
        with self._pool.lock:
            while self._channels:
                self._channels.popitem()[1].close()

    def end(self) -> None:
        with self._pool.lock:
            self._has_ended = True
            for endpoint, channel in list(self._channels.items()):
                # A launch does not wait for a slow host that it has no need of, so that host's thread may live on.
                users = {*self._users[endpoint]} - {threading.current_thread()}
                if channel.is_idle and not any(user.is_alive() for user in users):
                    self._pool.idle.append(self._channels.pop(endpoint))
            self.close()
