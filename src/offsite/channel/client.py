"""The owner of all that outlasts one request: channels, logins, locks and options."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

from .bundle import Bundle
from .connection import Channel, Options
from .endpoint import Endpoint
from .pool import ChannelPool, Lease

Value = TypeVar("Value")
TaskKind = Literal["ask", "stop", "transfer", "wait"]

# Each task has a session on its host, and sshd allows ten in one login. Slow tasks must not hold up the quick ones.
AT_ONCE: dict[TaskKind, int] = {"ask": 2, "stop": 3, "transfer": 3, "wait": 2}


class Client:
    """A command has one client, and so has the Python API. Any number of threads may use it, each inside a `task`."""

    def __init__(self) -> None:
        self._task: ContextVar[Lease | None] = ContextVar("task", default=None)
        self.reset()

    def reset(self) -> None:
        """Starts anew without closing anything, as after a fork: the channels and the locks are then the parent's."""
        self.options = Options()
        self._pool = ChannelPool(self.connect)
        self._own = Lease(self._pool)
        self._free = {kind: threading.Semaphore(count) for kind, count in AT_ONCE.items()}
        self._locks: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._shared: dict[Hashable, Any] = {}
        self._guard = threading.RLock()

    def channel(self, endpoint: Endpoint) -> Channel:
        """The current task's channel to an endpoint. Opening does not wait for the host."""
        return self._lease.channel(endpoint)

    def connect(self, endpoint: Endpoint) -> Channel:
        """A new channel, which the caller closes."""
        extension = (endpoint.kind, endpoint.agent_package) if endpoint.agent_package else ()
        return Channel(endpoint, self.shared(Bundle, *extension), self.options)

    @contextlib.contextmanager
    def borrow(self, endpoint: Endpoint) -> Iterator[Channel]:
        """For a long request. Meanwhile the task's other threads get a new channel, and do not wait for this one."""
        channel = self.channel(endpoint)
        self._lease.detach(endpoint)
        try:
            yield channel
        finally:
            self._lease.attach(endpoint, channel)

    @contextlib.contextmanager
    def task(self, kind: TaskKind, *, launches: bool = False, patience: float | None = None) -> Iterator[bool]:
        """The block has channels of its own. Yields False if its turn has not come within `patience` seconds.

        A launch gets a new local agent, because a local job inherits the variables that its agent was started with.
        """
        free = self._free[kind]
        if not free.acquire(timeout=patience):
            yield False
            return
        lease = Lease(self._pool, new_local_agent=launches)
        token = self._task.set(lease)
        try:
            yield True
        finally:
            try:
                self._task.reset(token)
                lease.end()
            finally:
                free.release()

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
        self._own.close()
        self._pool.close()

    @property
    def _lease(self) -> Lease:
        return self._task.get() or self._own
