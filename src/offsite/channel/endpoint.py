"""One host of one target, and how to reach it."""

from typing import NamedTuple

from offsite.shared.wire import Json


class Endpoint(NamedTuple):
    target: str
    kind: str
    host: str  # the name that the user gave
    root: str
    scratch: str | None
    ssh: tuple[str, ...]  # ssh's options, "--" and the destination; empty for this machine
    timeout: float

    @property
    def key(self) -> tuple[tuple[str, ...], str]:
        """Equal for places that are the same folder behind the same login."""
        return self.ssh, self.root

    def to_json(self) -> Json:
        return {**self._asdict(), "ssh": list(self.ssh)}

    @classmethod
    def from_json(cls, data: Json) -> "Endpoint":
        """Only for what this client stored itself: ssh's options can run commands, so a host must not supply them."""
        return cls(**{**{field: data[field] for field in cls._fields}, "ssh": tuple(data["ssh"])})

    def describe(self) -> Json:
        """What goes into records. `Workspace.place_of` turns it back into a Place."""
        return {"target": self.target, "host": self.host, "root": self.root}
