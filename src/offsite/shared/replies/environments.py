"""What a host says about a job's environment before the launch."""

from typing import Dict, List

from offsite.shared.compat import TypedDict


class Platform(TypedDict):
    machine: str
    glibc: str
    macos: str
    python: str
    markers: Dict[str, str]


class LockedPackage(TypedDict):
    name: str
    version: str
    kind: str  # of its source: registry, git, url, path, directory or editable
    source: str  # an address, or a path from the project's top
    marker: str


class WantedWheels(Platform, total=False):
    """Its digest names the folder of wheels, on the host and on the client."""

    lines: List[str]
    constraints: List[str]
    locked: List[LockedPackage]
    tools: List[str]
    builds: List[str]  # what the project's own build needs
    options: List[str]


class Missing(TypedDict):
    """What the client can fetch for a host, and send to `folder`."""

    is_uv: bool  # or else wheels
    wanted: WantedWheels
    folder: str
    why: str


class LookAhead(TypedDict, total=False):
    missing: Missing
    builds: bool  # once it has what is missing
    error: str  # which the run will probably meet
    notices: List[str]
    self_sufficient: bool  # it builds in the run, and has needed no help
