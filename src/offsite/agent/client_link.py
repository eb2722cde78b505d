"""For a scheduler whose commands are on the user's machine: the client's transport answers in its place."""

from typing import Any, Callable, Dict, List

from offsite.shared.errors import UnreachableError

_links: List[Callable[[str, Dict[str, object]], Any]] = []


def connect(link: Callable[[str, Dict[str, object]], Any]) -> None:
    _links.append(link)


def ask_client(question: str, **arguments: object) -> Any:
    """Only during a request. Raises what the client has met."""
    if not _links:
        raise UnreachableError("Only a client can ask this scheduler.", code="no_client")
    return _links[0](question, arguments)
