"""Copies files that belong to no run, to hosts and from them."""

import os
from pathlib import Path

from offsite.config.units import parse_size
from offsite.operations.inputs import data
from offsite.operations.results.pull import Pull
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.text import some_of
from offsite.shared.tree.receiver import require_all

from .arguments import Place
from .session import Notices, client


def push(path: Place, *, on: str, to: Place | None = None, bwlimit: str | None = None) -> dict[str, str]:
    """Copies a file or a folder to each host of a target, and returns the copy's path by host.

    Only what has changed travels, and nothing is deleted. A host that fails does not keep the copy from the others.
    """
    source, limit = Path(path).expanduser(), parse_size(bwlimit) if bwlimit else None
    place, copies, errors = os.fspath(to) if to else None, dict[str, str](), dict[str, OffsiteError]()
    with Notices() as notices, client.task("transfer"):
        for endpoint in data.endpoints_of(Workspace(client), on):
            try:
                copies[endpoint.host], _ = data.push(client, source, endpoint, place, notices, limit, dry_run=False)
            except UsageError:
                raise
            except OffsiteError as error:
                errors[endpoint.host] = error
    for failure in errors.values():
        failure.fact += f" The copy is made, except on {some_of(list(errors), 8)}." * bool(copies)
        raise failure
    return copies


def pull(
    path: Place, *, on: str, to: Place | None = None, latest: str | None = None, bwlimit: str | None = None
) -> Path:
    """Fetches any file or folder from one host, and returns its path here. A run's results come with its own pull()."""
    folder, limit = Path(to).expanduser() if to else None, parse_size(bwlimit) if bwlimit else None
    with Notices() as notices, client.lock("folder", os.path.realpath(folder or ".")), client.task("transfer"):
        endpoint, *others = data.endpoints_of(Workspace(client), on)
        if others:
            raise UsageError(f"{on} has several hosts.", "", f"Name one, such as {endpoint.host}.", "ambiguous")
        pulled = Pull(notices, folder, latest, limit).path(client, endpoint, os.fspath(path))
    require_all(pulled.problems, os.fspath(path))
    return pulled.path or pulled.folder
