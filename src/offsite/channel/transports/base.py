"""What every transport answers."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from offsite.shared.errors import OffsiteError

_SSH_PROGRESS = ("Authenticated to ", "Authenticated using ", "Transferred: ", "Bytes per second: ", "OpenSSH_")


class Failure(NamedTuple):
    """Why a connection ended, and whether another try, or one that may ask the user, could succeed."""

    error: OffsiteError
    next_step: Literal["give_up", "retry", "prompt"] = "give_up"


class OpenLogin(NamedTuple):
    transport: "Transport"  # adds a session to it or fails, and never logs in
    for_spare: "Transport"  # the same, but the login shell stays as the command's parent
    settings: str  # all that such a session depends on, on this side
    socket: str


class Transport(abc.ABC):
    """A way to run a command on one host. The index makes it again from its class and its arguments.

    The `address` tells hosts apart. `settings` are whatever else it takes to reach one, as JSON.
    """

    is_local = False
    python = "python3"  # the first interpreter to try there
    preamble = ""  # shell text that runs there before Python is looked for

    def __init__(self, address: Sequence[str] = (), settings: Mapping[str, Any] | None = None) -> None:
        self.address, self.settings = tuple(address), dict(settings or {})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (other.address, other.settings) == (self.address, self.settings)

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

    def python_hint(self) -> str:
        """For a host on which none was found."""
        return "offsite needs Python 3.6 or later there, as python3 on the PATH of `ssh HOST COMMAND`."

    def check_login(self, host: str, stderr: str) -> None:  # noqa: B027
        """Raises if a login that has succeeded must still not be used."""

    def note_unattended(self, stderr: str) -> None:  # noqa: B027
        """Told of each command that has reached the host without leave to ask the user anything."""

    def note_refused(self) -> None:  # noqa: B027
        """Told when a `new_login` has failed."""

    def open_login(self) -> OpenLogin | None:
        """The login that commands share, if there is one now."""
        return None

    def new_login(self) -> "Transport | None":
        """A way to a connection of its own, if that is known to need nothing of the user."""
        return None

    def spare_socket(self) -> str | None:
        """Where a spare channel to this host is offered between commands, if it may have one."""
        return None

    def answer(self, question: str, arguments: Mapping[str, Any], timeout: float) -> object:
        """For a scheduler that calls `ask_client`. The question comes from the host, and so cannot be trusted."""
        raise OffsiteError("The host's scheduler cannot be asked over this connection.", question[:80], code="protocol")


def last_lines(stderr: str) -> str:
    lines = [line for line in stderr.splitlines() if line.strip(" @\r") and not line.startswith(_SSH_PROGRESS)]
    return "\n".join(lines[-4:])
