"""The agent's requests, for the client to send: `channel.call(requests.status.spec(ref=ref))`.

mypy checks each against its handler in agent/requests/. The client never loads a handler, since that needs Unix.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from offsite.shared.wire import Request

__all__ = [
    "archive",
    "calls",
    "control",
    "details",
    "doctor",
    "environments",
    "history",
    "inside",
    "labels",
    "lanes",
    "launch",
    "metrics",
    "move",
    "needs",
    "pools",
    "status",
    "tree",
    "usage",
]


class RequestsOf:
    """Stands for one of the agent's modules."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, function: str) -> Callable[..., Request[Any, Any]]:
        return lambda **arguments: Request(f"{self._module}.{function}", arguments)


if TYPE_CHECKING:
    from offsite.agent.requests import (
        archive,
        calls,
        control,
        details,
        doctor,
        environments,
        history,
        inside,
        labels,
        lanes,
        launch,
        metrics,
        move,
        needs,
        pools,
        status,
        tree,
        usage,
    )
else:
    globals().update({name: RequestsOf(name) for name in __all__})
