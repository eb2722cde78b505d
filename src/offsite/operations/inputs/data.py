"""Data on its way to a host: the `data` key, and `push`."""

import glob
import os
import posixpath
from pathlib import Path

from offsite.channel import requests
from offsite.channel.client import Client
from offsite.channel.connection import Channel
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import RemoteReceiver, RemoteSource, Transferred, transfer
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError
from offsite.shared.file_names import listed_name, system_name
from offsite.shared.tree.data import data_version, split_location
from offsite.shared.tree.entries import FILE, FOLDER, Entry, Tree, parents, tree_id
from offsite.shared.tree.receiver import Receiver, require_all
from offsite.shared.tree.source import Source, Walk, source_of

MOST_MATCHES = 1000


def data_paths(job: Job, root: Path) -> list[str]:
    """The `data` key with its globs expanded. A bad one is refused here, before anything is sent."""
    found: set[str] = set()
    for written in [] if job.in_place else job.data:
        path = os.path.normpath(written).replace(os.sep, "/")
        if os.path.isabs(path) or path.startswith("~") or path.split("/")[0] in (".", ".."):
            hint = "Name a path inside the project. A link there may lead anywhere; `offsite push` sends any folder."
            raise UsageError(f"The data `{written}` is not inside the project.", f"The project is {root}.", hint)
        path = system_name(path)
        matches = [path] if (root / path).exists() else glob.glob(path, root_dir=root, recursive=True)
        if not matches:
            raise UsageError(f"The data `{written}` does not exist.", f"Looked in {root}.", "Check the `data` key.")
        if len(matches) > MOST_MATCHES:
            fact = f"The data `{written}` matches {len(matches):,} paths; the limit is {MOST_MATCHES:,}."
            raise UsageError(fact, hint="Name the folder that holds them.")
        found.update(listed_name(match).replace(os.sep, "/").rstrip("/") for match in matches)
    return sorted(path for path in found if found.isdisjoint(parents(path)))


def send_data(channel: Channel, job: Job, project: Project, store: str, reporter: Reporter) -> dict[str, str]:
    """Returns where on the host each path of the `data` key is."""
    here = {path: project.root / system_name(path) for path in data_paths(job, project.root)}
    sources = {path: source_of(str(location), follow=True) for path, location in here.items()}
    if not sources:
        return {}
    versions = {path: data_version(path, _version_of(source.entries)) for path, source in sources.items()}
    locations = {}
    for path, (folder, ready) in channel.call(requests.tree.find_data(store=store, versions=versions)).items():
        require_all(sources[path].problems, path)
        if not ready:
            send_version(channel, sources[path], path, folder, reporter, job.bwlimit)
        locations[path] = folder if here[path].is_dir() else f"{folder}/{posixpath.basename(path)}"
    return locations


def _version_of(entries: Tree) -> str:
    """Reading an LMDB here changes its lock file, but not the data. Nor does an empty folder's time count."""
    locks = (path for path in entries if path == "lock.mdb" or path.endswith("/lock.mdb"))
    empty = (path for path, entry in entries.items() if entry.kind == FOLDER)
    return tree_id({**entries, **dict.fromkeys(locks, Entry(FILE)), **dict.fromkeys(empty, Entry(FOLDER))})


def send_version(
    channel: Channel, source: Source, path: str, folder: str, reporter: Reporter, bwlimit: int | None
) -> None:
    receiver = RemoteReceiver(channel, requests.tree.plan_data(folder=folder))
    require_all(transfer(source, receiver, reporter, path, bwlimit).problems, path)


def copy_versions(
    source: Channel, there: Channel, data: dict[str, str], store: str, reporter: Reporter, bwlimit: int | None
) -> dict[str, str]:
    """From host to host, whatever has become of the client's own copy. Leaves out a version that neither has."""
    parts = {path: found for path, location in data.items() if (found := split_location(location))}
    versions = {path: "/".join(theirs.split("/")[-2:]) for path, (theirs, _) in parts.items()}
    locations = {}
    for path, (folder, ready) in there.call(requests.tree.find_data(store=store, versions=versions)).items():
        theirs, rest = parts[path]
        if not ready and not source.call(requests.move.has_data(folder=theirs)):
            continue
        if not ready:
            files = RemoteSource(source, requests.move.list_data(folder=theirs))
            send_version(there, files, path, folder, reporter, bwlimit)
        locations[path] = folder + rest
    return locations


def endpoints_of(workspace: Workspace, on: str) -> list[Endpoint]:
    """The hosts that files are pushed to, or pulled from."""
    endpoints = [endpoint for provider in workspace.providers(on) for endpoint in provider.endpoints()]
    if not endpoints:
        raise UsageError(f"{on} has no machine now.", "", "Use the `data` key, or keep one with `offsite vm create`.")
    return endpoints


def push(
    client: Client,
    path: Path,
    endpoint: Endpoint | None,
    to: str | None,
    reporter: Reporter,
    bwlimit: int | None,
    dry_run: bool,
) -> tuple[str, Transferred]:
    """Makes `to` a copy of `path`, on a host or, without one, in a folder mounted here.

    A single file goes inside `to` if that is a folder or ends in a slash. Nothing is deleted.
    Returns the copy's path, and what was sent.
    """
    location = os.path.abspath(path)
    default_folder = endpoint.scratch + "/pushed/" if endpoint and endpoint.scratch else "~/"
    to = to or default_folder + os.path.basename(location)
    if not endpoint or endpoint.is_local:
        endpoint, to = None, os.path.expandvars(os.path.expanduser(to))
    folder, name = to, ""
    if not os.path.isdir(location):
        name = os.path.basename(location)
        is_folder = client.channel(endpoint).call(requests.tree.is_folder(path=to)) if endpoint else os.path.isdir(to)
        if not is_folder and not to.endswith(("/", os.sep)):
            folder, name = posixpath.split(to) if endpoint else os.path.split(to)
    source = source_of(location, name) if name else Walk(location, follow=True)
    if endpoint:
        remote = RemoteReceiver(client.channel(endpoint), requests.tree.plan_push(folder=folder))
        transferred, folder = transfer(source, remote, reporter, path.name, bwlimit, dry_run), remote.folder
    else:
        folder = os.path.abspath(folder)
        if not name and Path(folder).resolve().is_relative_to(Path(location).resolve()):
            raise UsageError(f"{to} is inside {path}.", hint="Choose a folder outside it.")
        transferred = transfer(source, Receiver(folder, durable=False), reporter, path.name, bwlimit, dry_run)
    require_all(transferred.problems, str(path))
    return posixpath.join(folder, name) if name else folder, transferred
