"""The owner of all that outlasts one request: channels, logins, locks and options.

A transfer is several requests in a row, so two tasks must never share a channel. Each task has a lease, and when it
ends, its channels are kept idle for a later task.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, TypeVar
from weakref import WeakSet, WeakValueDictionary

from offsite.shared.errors import UnreachableError

from .bundle import Bundle
from .connection import Channel, Options
from .endpoint import Endpoint

Value = TypeVar("Value")
TaskKind = Literal["ask", "stop", "transfer", "wait", "follow"]

# Each task has a session on its host, and sshd allows ten in one login. Slow tasks must not hold up the quick ones.
AT_ONCE: dict[TaskKind, int] = {"ask": 2, "stop": 2, "transfer": 3, "wait": 2, "follow": 1}


class _Lease:
    """A task's channels, one for each endpoint."""

    def __init__(self, new_local_agent: bool = False) -> None:
        self.new_local_agent = new_local_agent
        self.channels: dict[Endpoint, Channel] = {}
        self.users: dict[Endpoint, WeakSet[threading.Thread]] = {}
        self.borrowed: set[Channel] = set()
        self.has_ended = False


class Client:
    """A command has one client, and so has the Python API. Any number of threads may use it, each inside a `task`."""

    def __init__(self) -> None:
        self._lease: ContextVar[_Lease] = ContextVar("lease")
        self.reset()

    def reset(self) -> None:
        """Starts anew without closing anything, as after a fork: the channels and the locks are then the parent's."""
        self.options = Options()
        self._own = _Lease()  # for whatever is outside a task
        self._idle: list[Channel] = []
        self._leasing = threading.RLock()
        self._free = {kind: threading.Semaphore(count) for kind, count in AT_ONCE.items()}
        self.options.free_sessions = self._free["transfer"]
        self._locks: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._shared: dict[Hashable, Any] = {}
        self._guard = threading.RLock()

    def channel(self, endpoint: Endpoint) -> Channel:
        """The current task's channel to an endpoint. Opening does not wait for the host."""
        lease = self._lease.get(self._own)
        with self._leasing:
            if lease.has_ended:
                raise UnreachableError(f"The answer of {endpoint.host} is no longer awaited.", code="not_awaited")
            lease.users.setdefault(endpoint, WeakSet()).add(threading.current_thread())
            if (present := lease.channels.get(endpoint)) and present.is_usable:
                return present
            idle = self._take_idle(endpoint, may_reuse=not (endpoint.is_local and lease.new_local_agent))
        return self._attach(lease, idle or self.connect(endpoint))  # outside the lock, so that hosts are asked at once

    def connect(self, endpoint: Endpoint) -> Channel:
        """A new channel, which the caller closes."""
        return Channel(endpoint, lambda: self.bundle(endpoint), self.options)

    def bundle(self, endpoint: Endpoint) -> Bundle:
        return self.shared(Bundle, *((endpoint.kind, endpoint.agent_package) if endpoint.agent_package else ()))

    @contextlib.contextmanager
    def borrow(self, endpoint: Endpoint) -> Iterator[Channel]:
        """For a long request. Meanwhile the task's other threads get a new channel, and do not wait for this one."""
        lease, channel = self._lease.get(self._own), self.channel(endpoint)
        with self._leasing:
            lease.channels.pop(endpoint, None)
            lease.borrowed.add(channel)
        try:
            yield channel
        finally:
            with self._leasing:
                lease.borrowed.discard(channel)
            self._attach(lease, channel)

    @contextlib.contextmanager
    def task(self, kind: TaskKind, *, launches: bool = False, patience: float | None = None) -> Iterator[bool]:
        """The block has channels of its own. Yields False if its turn has not come within `patience` seconds.

        A launch gets a new local agent, because a local job inherits the variables that its agent was started with.
        """
        free = self._free[kind]
        if not free.acquire(timeout=patience):
            yield False
            return
        with contextlib.ExitStack() as undo:
            undo.callback(free.release)
            lease = _Lease(new_local_agent=launches)
            undo.callback(self._end, lease)
            undo.callback(self._lease.reset, self._lease.set(lease))
            yield True

    def lock(self, *key: Hashable) -> threading.Semaphore:
        """For something that only one thread at a time may change, such as a folder of results."""
        with self._guard:
            return self._locks.setdefault(key, threading.Semaphore())

    def shared(self, make: Callable[..., Value], *arguments: Hashable) -> Value:
        """This client's one `make(*arguments)`, such as a cloud's login."""
        with self._guard:
            if (make, arguments) not in self._shared:
                self._shared[make, arguments] = make(*arguments)
            value: Value = self._shared[make, arguments]
            return value

    def close(self) -> None:
        """Closes every channel that no task is using. The client can still be used, and then opens new ones."""
        with self._leasing:
            while self._own.channels:
                self._own.channels.popitem()[1].close()
            while self._idle:
                self._idle.pop().close()

    def _take_idle(self, endpoint: Endpoint, may_reuse: bool) -> Channel | None:
        """Without one to reuse, an idle one makes room: sshd allows only ten sessions in a login."""
        same_login = [channel for channel in self._idle if channel.endpoint.transport == endpoint.transport]
        for channel in reversed(same_login):
            if may_reuse and channel.endpoint == endpoint and channel.is_usable:
                self._idle.remove(channel)
                return channel
        if same_login:
            self._idle.remove(same_login[0])
            same_login[0].close()
        return None

    def _attach(self, lease: _Lease, channel: Channel) -> Channel:
        """Returns the lease's channel to that endpoint, which is another if another thread was quicker."""
        with self._leasing:
            present = lease.channels.get(channel.endpoint)
            if lease.has_ended or (present and present.is_usable):
                channel.close()
                return present or channel
            lease.channels[channel.endpoint] = channel
            return channel

    def _end(self, lease: _Lease) -> None:
        with self._leasing:
            lease.has_ended = True
            while lease.borrowed:  # by a thread that would otherwise keep its session for as long as a run lives
                lease.borrowed.pop().close()
            for endpoint in list(lease.channels):
                channel = lease.channels.pop(endpoint)
                # A launch does not wait for a slow host that it has no need of, so that host's thread may live on.
                users = {*lease.users[endpoint]} - {threading.current_thread()}
                if channel.is_idle and not any(user.is_alive() for user in users):
                    self._idle.append(channel)
                else:
                    channel.close()
