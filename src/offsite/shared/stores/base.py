"""What offsite needs of an object store. The client and the agent use the same class."""

import abc
import importlib
from typing import Callable, Dict, Iterable, Iterator, NamedTuple, Optional, TypeVar

from offsite.shared import agent_log, files
from offsite.shared.compat import NotRequired, TypedDict
from offsite.shared.errors import OffsiteError

from . import package_of

THREADS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


class Blob(NamedTuple):
    size: int
    checksum: str  # means something only to its store, and may be empty
    version: str  # changes with each write


class Access(TypedDict):
    """All that it takes to use a store from any machine. It is a secret, and belongs in no record."""

    url: str
    settings: Dict[str, str]
    keys: Dict[str, str]
    expires: Optional[float]
    origin: str  # for people: the server, and where the keys came from
    user: NotRequired[str]  # on the client


class ObjectRefused(OffsiteError):
    """The store will not take this one object, as when its name is too long. `fact` is the store's reason."""


class Store(abc.ABC):
    """Names are relative to `url`. Any number of threads may use it, and every transfer is verified."""

    url: str

    @abc.abstractmethod
    def list(self, prefix: str) -> Dict[str, Blob]:
        """All that starts with `prefix`, by the rest of its name."""

    @abc.abstractmethod
    def read(self, name: str) -> Optional[bytes]:
        """None if there is no such object."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes) -> None: ...

    @abc.abstractmethod
    def write_if(self, name: str, data: bytes, version: Optional[str]) -> None:
        """Writes only over that version, or with None only where there is no object. Otherwise it does nothing."""

    @abc.abstractmethod
    def upload(self, name: str, path: str, only_grows: bool = False) -> bool:
        """False if the file changed while it was read; the store then keeps what it had. May raise ObjectRefused."""

    @abc.abstractmethod
    def download(self, name: str, path: str, blob: Blob) -> None:
        """`path` appears only once its content is known to be right."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Already gone counts as done."""

    def delete_all(self, prefix: str) -> None:
        for name in self.list(prefix):
            self.delete(prefix + name)

    def abort_unfinished(self, writer: str) -> None:  # noqa: B027
        """Of the writers whose names begin so. Only for a store that would keep, and bill, half an upload."""

    def check(self) -> None:
        """Raises unless it grants every right that a backup needs."""
        name = ".offsite/checks/" + files.unique_word()
        self.list(name)
        self.read(name)  # S3 calls a missing object forbidden, if the right to list does not cover it
        self.write(name, b"")
        try:
            self.read(name)
        finally:
            self.delete(name)


class StoreLogin(abc.ABC):
    """Finds the user's keys, on the client."""

    @abc.abstractmethod
    def access(self) -> Access:
        """With keys that are valid now. Raises if there are none."""


def open_store(access: Access, timeout: float, writer: str = "") -> Store:
    """`writer` names the uploader, for `abort_unfinished`."""
    agent_log.hide(access["keys"].values())
    store: Store = importlib.import_module(f"{package_of(access['url'])}.agent.store").STORE(access, timeout, writer)
    return store


def in_threads(transfer: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, a few at a time: each request spends most of its time waiting."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(THREADS) as pool:
        yield from pool.map(transfer, items)
