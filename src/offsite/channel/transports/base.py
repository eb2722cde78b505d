"""What every transport answers."""

import abc
from collections.abc import Sequence
from typing import Literal, NamedTuple

from offsite.shared.errors import OffsiteError


class Failure(NamedTuple):
    """Why a connection ended, and whether another try, or one that may ask the user, could succeed."""

    error: OffsiteError
    next_step: Literal["give_up", "retry", "prompt"] = "give_up"


class Transport(abc.ABC):
    """A way to run a command on one host. The index makes it again from its class and its `address`."""

    is_local = False
    python = "python3"  # the first interpreter to try there
    preamble = ""  # shell text that runs there before Python is looked for

    def __init__(self, address: Sequence[str] = ()) -> None:
        self.address = tuple(address)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.address == self.address

    def __hash__(self) -> int:
        return hash(self.address)

    @abc.abstractmethod
    def command(self, words: Sequence[str], *, timeout: float, terminal: bool, prompt: bool) -> list[str]:
        """What to start here so that `words` run there, with their streams joined. No word holds a single quote."""

    @abc.abstractmethod
    def explain(self, host: str, stderr: str) -> Failure:
        """For a command that ended before its time."""

    @abc.abstractmethod
    def describe(self, host: str) -> str:
        """For `doctor`, such as "ssh gpu-1"."""

    def check_login(self, host: str, stderr: str) -> None:  # noqa: B027
        """Raises if a login that has succeeded must still not be used."""


def last_lines(stderr: str) -> str:
    return "\n".join([line for line in stderr.splitlines() if line.strip(" @\r")][-4:])
