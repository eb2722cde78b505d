"""One host of one target, and how to reach it."""

import pkgutil
from typing import Any, NamedTuple, NotRequired, TypedDict

from offsite.shared.schema import Location

from .transports.base import Transport
from .transports.local import Local
from .transports.ssh import Ssh


class StoredEndpoint(TypedDict):
    """Release 0.1 needs `ssh`, and so passes over an endpoint that has another transport."""

    target: str
    kind: str
    host: str
    root: str
    scratch: str | None
    timeout: float
    ssh: NotRequired[list[str]]  # empty for this machine
    transport: NotRequired[str]  # MODULE:CLASS
    address: NotRequired[list[str]]
    settings: NotRequired[dict[str, Any]]
    agent_package: NotRequired[str | None]


class Endpoint(NamedTuple):
    target: str
    kind: str
    host: str  # the name that the user gave
    root: str
    scratch: str | None
    transport: Transport
    timeout: float
    agent_package: str | None = None  # of a back end from another package

    @property
    def is_local(self) -> bool:
        return self.transport.is_local

    @property
    def key(self) -> tuple[tuple[str, ...], str]:
        """Equal for the same folder behind the same login. It names the index's files, so its form must not change."""
        return self.transport.address, self.root

    def location(self) -> Location:
        """What goes into records. `Workspace.endpoint_of` turns it back into an Endpoint."""
        return {"target": self.target, "host": self.host, "root": self.root}

    def to_json(self) -> StoredEndpoint:
        stored = StoredEndpoint(
            target=self.target,
            kind=self.kind,
            host=self.host,
            root=self.root,
            scratch=self.scratch,
            timeout=self.timeout,
            agent_package=self.agent_package,
        )
        kind, address = type(self.transport), list(self.transport.address)
        if kind in (Local, Ssh):
            return {**stored, "ssh": address}
        if self.transport.settings:
            stored["settings"] = self.transport.settings
        return {**stored, "transport": f"{kind.__module__}:{kind.__name__}", "address": address}

    @classmethod
    def from_json(cls, data: StoredEndpoint) -> "Endpoint":
        """Only for what this client stored itself: a transport runs commands, so a host must not supply one."""
        if package := data.get("agent_package"):
            pkgutil.resolve_name(package.partition(".")[0])  # raises ImportError once the back end is uninstalled
        if "ssh" in data:
            transport = Ssh(data["ssh"]) if data["ssh"] else Local()
        else:
            transport = pkgutil.resolve_name(data["transport"])(data["address"])
            transport.settings = data.get("settings", {})
        where = data["target"], data["kind"], data["host"], data["root"], data["scratch"]
        return cls(*where, transport, data["timeout"], package)
