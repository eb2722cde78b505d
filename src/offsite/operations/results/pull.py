"""Brings files home: a run's results, or any path on a host."""

import contextlib
import os
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import RemoteSource, Sender, transfer
from offsite.operations.runs.find import LocatedRun, by_endpoint, make_readable
from offsite.shared.errors import OffsiteError
from offsite.shared.file_names import system_name
from offsite.shared.tree.entries import Listing, Packet, refusal
from offsite.shared.tree.receiver import listed
from offsite.shared.tree.source import CHANGED, GONE, LEADS_OUT, VANISHED, Want

from .results_folder import Home, local_name, set_aside_another

RESULTS = "offsite-results"
PATIENCE_FOR_LATEST = 30.0


class Pulled(NamedTuple):
    """`files`, `bytes` and `paths` are what was fetched this time. `path` is the one file or folder asked for.

    `complete`: the run has ended, and every result is verified at home. `problems`: what is not, and why.
    `links` lead to results outside the run's folders. They are no failure, but the pull is not complete.
    """

    folder: Path
    files: int
    bytes: int
    path: Path | None
    complete: bool
    problems: dict[str, str]
    paths: list[str]
    links: dict[str, str]

    def failures(self, is_live: bool) -> dict[str, str]:
        """A file that a live job is writing, or has just deleted, is none."""
        return {path: why for path, why in self.problems.items() if not (is_live and why in (CHANGED, GONE))}


def results_folder(found: LocatedRun, reporter: Reporter, dry_run: bool = False) -> Path:
    top, run_id = found.workspace.project.root / RESULTS, str(found.status["id"])
    sweep, slash, _ = found.name.partition("/")
    # A sweep's folder may be an earlier single run's. The times of its files say nothing: trials can be added.
    claims = [(sweep, None)] * bool(slash) + [(found.name, found.status.get("created_at"))]
    for name, created in [] if dry_run else claims:
        if aside := set_aside_another(top / local_name(name), run_id, created):
            reporter.note(f"The results of an earlier run called {name} are now in {aside}.")
    return top / local_name(found.name)


def _ignore_in_git(top: Path) -> None:
    """Or `git add -A` would commit checkpoints. A file that is there already is the user's."""
    with contextlib.suppress(OSError):
        top.mkdir(exist_ok=True)
        with open(top / ".gitignore", "x", encoding="ascii") as file:
            file.write("# Made by offsite. To commit these results, empty this file.\n*\n")


def pull_runs(
    runs: Sequence[LocatedRun],
    reporter: Reporter,
    to: Path | None = None,
    latest: str | None = None,
    bwlimit: int | None = None,
    dry_run: bool = False,
) -> list[Pulled]:
    """One answer for each run, in order. Afterwards the machines of ended runs may go, if all is at home."""
    pulled: dict[str, Pulled] = {}
    for group in by_endpoint(runs):
        provider = group[0].workspace.provider_of(group[0].endpoint)
        try:
            for found in group:
                folder = to / found.name.partition("/")[2] if to and len(runs) > 1 else to
                reached = found if dry_run else make_readable(found, reporter)
                pulled[found.name] = pull(reached, reporter, folder, latest, bwlimit, dry_run, len(runs) == 1)
        finally:
            ended = [found for found in group if found.status["ended"]]
            if ended and not dry_run:
                provider.release_machines(
                    ended, all(f.name in pulled and pulled[f.name].complete for f in ended), reporter
                )
    return [pulled[found.name] for found in runs]


def pull(
    found: LocatedRun,
    reporter: Reporter,
    to: Path | None = None,
    latest: str | None = None,
    bwlimit: int | None = None,
    dry_run: bool = False,
    alone: bool = True,
) -> Pulled:
    """A run that has lost all its results is an error if it is pulled `alone`, and otherwise one of the problems."""
    run_id = str(found.require_readable().status["id"])
    folder = to or results_folder(found, reporter, dry_run)

    def listing() -> RemoteSource:
        return RemoteSource(found.channel, requests.tree.list_results(run=found.ref, latest=latest))

    def fetch(source: Sender, one: str = "") -> Pulled:
        return bring_home(source, folder, run_id, reporter, bwlimit, dry_run, one)

    if latest:
        return _pull_latest(listing, latest, found.name, fetch, reporter)
    source = listing()
    gone = {path: why for path, why in source.problems.items() if why.startswith(VANISHED)}
    if gone and alone and not source.entries and not found.ranks():
        hint = "If scratch is purged there, set `archive` on the target. `offsite resume` starts the run over."
        raise OffsiteError(
            f"The results of {found.name} are no longer on {found.endpoint.host}.", listed(gone), hint, "results_gone"
        )
    own = fetch(source)
    is_final = source.facts["ended"] is True and found.status.get("upload_complete") is not False
    parts = [own._replace(complete=own.complete and is_final)]
    for endpoint, ref in found.ranks():
        prefix = f"nodes/{ref['rank']}/"
        try:
            parts.append(
                fetch(
                    Below(prefix, RemoteSource(found.workspace.channel(endpoint), requests.tree.list_results(run=ref)))
                )
            )
        except OffsiteError as error:
            if error.code != "no_run":  # a rank that was never launched has made nothing
                reporter.note(f"The results on {endpoint.host} were left there. {error.fact}")
                parts.append(Pulled(own.folder, 0, 0, None, False, {prefix: error.fact}, [], {}))
    return Pulled(
        own.folder,
        sum(part.files for part in parts),
        sum(part.bytes for part in parts),
        None,
        all(part.complete for part in parts),
        {path: why for part in parts for path, why in part.problems.items()},
        [path for part in parts for path in part.paths],
        {path: why for part in parts for path, why in part.links.items()},
    )


def pull_path(
    client: Client,
    endpoint: Endpoint,
    path: str,
    reporter: Reporter,
    to: Path | None = None,
    latest: str | None = None,
    bwlimit: int | None = None,
    dry_run: bool = False,
) -> Pulled:
    """A folder's content goes into `to`, by default a folder of its name here. A file goes into `to`, or here."""

    def listing() -> RemoteSource:
        return RemoteSource(client.channel(endpoint), requests.tree.list_path(path=path, latest=latest))

    def fetch(source: RemoteSource, one: str = "") -> Pulled:
        is_folder = source.facts["is_folder"]
        name = posixpath.basename(posixpath.normpath(path))
        folder = to or Path((local_name(name) if name.strip(".~") else endpoint.host) if is_folder else ".")
        if not is_folder:  # the host does not get to choose what appears in the current folder
            source.entries = {own: entry for own, entry in source.entries.items() if own == name}
        origin = f"{endpoint.host}:{source.facts['location']}"
        return bring_home(source, folder, origin, reporter, bwlimit, dry_run, one if is_folder else name)

    return _pull_latest(listing, latest, f"{endpoint.host}:{path}", fetch, reporter) if latest else fetch(listing())


def _pull_latest(
    listing: Callable[[], RemoteSource],
    pattern: str,
    owner: str,
    fetch: Callable[[RemoteSource, str], Pulled],
    reporter: Reporter,
) -> Pulled:
    """A checkpoint that is being written is waited for."""
    deadline = time.monotonic() + PATIENCE_FOR_LATEST
    while True:
        source = listing()
        if not source.entries and not source.problems:
            hint = "See what there is with `offsite pull --dry-run`, and quote the pattern."
            raise OffsiteError(f"No file of {owner} matches {pattern}.", "", hint, "no_match")
        problems = source.problems
        if source.entries:
            one = str(source.facts["latest"])
            if stray := [path for path in source.entries if not f"{path}/".startswith(f"{one}/")]:
                raise refusal(stray[0])
            pulled = fetch(source, one)
            problems = pulled.problems
            if (
                not problems
                and one not in source.entries
                and not source.facts.get("ended")
                and _has_grown(one, source, listing())
            ):
                problems = {one: CHANGED}
            if not problems:
                if doubts := {str(path): str(why) for path, why in source.facts["passed"].items()}:
                    text = (
                        f"These seem unfinished, so {one} is taken:"
                        if one not in doubts
                        else "Every match seems unfinished:"
                    )
                    reporter.note(f"{text}\n  " + listed(doubts).replace("\n", "\n  "))
                return pulled._replace(complete=False)
        if source.facts.get("ended") or time.monotonic() > deadline or {CHANGED, GONE}.isdisjoint(problems.values()):
            raise OffsiteError(
                f"The newest {pattern} could not be fetched.", listed(problems), "Try again.", "incomplete"
            )
        time.sleep(0.5)


def _has_grown(folder: str, before: RemoteSource, now: RemoteSource) -> bool:
    """A live job may have been between two files of a folder."""
    return now.facts.get("latest") == folder and now.entries.keys() != before.entries.keys()


def bring_home(
    source: Sender,
    folder: Path,
    origin: str,
    reporter: Reporter,
    bwlimit: int | None = None,
    dry_run: bool = False,
    one: str = "",
) -> Pulled:
    """`origin` names the owner of the files: only its own earlier copies are replaced. `one` is what was asked for."""
    folder = Path(os.path.abspath(folder))
    top = next((above for above in folder.parents if above.name == RESULTS), None)
    if top and not dry_run and (source.entries or top.is_dir()):
        _ignore_in_git(top)
    if not source.entries and not source.problems:
        return Pulled(folder, 0, 0, None, not dry_run, {}, [], {})
    home = Home(folder, origin)
    done = transfer(source, home, reporter, "results", bwlimit, dry_run)
    links = {path: why for path, why in done.problems.items() if why.startswith(LEADS_OUT)}
    problems = {path: why for path, why in done.problems.items() if path not in links}
    for text, details in (
        ("Local files were kept, and the host's versions put beside them:", home.beside),
        ("These links were left out:", {path: why for path, why in home.links_left.items() if path not in links}),
        ("What these links lead to may be results, and is only on the host (`offsite pull HOST:PATH`):", links),
        ("These did not come home:", problems),
    ):
        if details:
            reporter.note(f"{text}\n  " + listed(details).replace("\n", "\n  "))
    path = folder / system_name(home.where(one)) if one and source.entries else None
    return Pulled(folder, done.files, done.bytes, path, not done.problems and not dry_run, problems, done.paths, links)


class Below:
    """A source whose files appear in a subfolder."""

    def __init__(self, prefix: str, source: Sender) -> None:
        self._prefix, self._source = prefix, source
        self.entries = {prefix + path: entry for path, entry in source.entries.items()}
        self.problems = {prefix + path: why for path, why in source.problems.items()}

    def listing(self) -> Listing:
        return self.entries.items()

    def read(self, wants: list[Want]) -> Iterator[Packet]:
        prefix = self._prefix
        for item, blob in self._source.read([want._replace(path=want.path[len(prefix) :]) for want in wants]):
            item.update({key: prefix + item[key] for key in ("open", "drop") if key in item})
            if "files" in item:
                item["files"] = [(prefix + row[0], *row[1:]) for row in item["files"]]
            yield item, blob
