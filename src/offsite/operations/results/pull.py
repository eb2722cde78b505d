"""Copies files to this machine: a run's results, or any path on a host."""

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
from offsite.channel.transfer import RemoteSource, transfer
from offsite.operations.runs.copies import copy_in_bucket
from offsite.operations.runs.find import LocatedRun, by_endpoint, make_readable
from offsite.operations.runs.pulled import RESULTS as RESULTS
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.file_names import system_name
from offsite.shared.text import some_of
from offsite.shared.tree.entries import refusal
from offsite.shared.tree.packets import ListingReply, Packet, Want
from offsite.shared.tree.receiver import listed, split_problems
from offsite.shared.tree.source import CHANGED, GONE, LEADS_OUT, VANISHED, Source

from .results_folder import PullReceiver, local_name, set_aside_another, set_aside_earlier_trials

WAIT_FOR_LATEST = 30.0

Results = RemoteSource[ListingReply]


class Pulled(NamedTuple):
    """`files`, `bytes` and `paths` are what was fetched this time. `path` is the one file or folder asked for.

    `complete`: the run has ended, and every result is verified here. `problems`: what is not, and why.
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


def _ignore_in_git(folder: Path) -> None:
    """Or `git add -A` would commit checkpoints. A file that is there already is the user's."""
    top = next((above for above in folder.parents if above.name == RESULTS), None)
    if not top:
        return
    with contextlib.suppress(OSError):
        top.mkdir(exist_ok=True)
        with open(top / ".gitignore", "x", encoding="ascii") as file:
            file.write("# Made by offsite. To commit these results, empty this file.\n*\n")


class Pull(NamedTuple):
    reporter: Reporter
    to: Path | None = None
    latest: str | None = None  # a pattern, of which only the newest match is fetched
    bwlimit: int | None = None
    dry_run: bool = False

    def runs(self, runs: Sequence[LocatedRun]) -> list[Pulled]:
        """One answer for each run, in order. Afterwards the machines of ended runs may go, if all has arrived."""
        pulled: dict[str, Pulled] = {}
        runs = [run.copy or run for run in runs]
        if self.dry_run and (stored := next((run for run in runs if run.in_bucket), None)):
            fact = f"A dry run cannot list the files of {stored.name}, which would come from its bucket."
            raise UsageError(fact, stored.status["work_folder"], "Leave out --dry-run.", "unsupported")
        for group in by_endpoint(runs):
            provider = group[0].provider
            folders: list[tuple[LocatedRun, Path]] = []
            has_records = False
            try:
                for run in group:
                    to = self.to / run.name.partition("/")[2] if self.to and len(runs) > 1 else self.to
                    readable = (run if self.dry_run else make_readable(run, self.reporter)).require_readable()
                    folder = Path(os.path.abspath(to or self._default_folder(readable)))
                    folders.append((readable, folder))
                    pulled[run.name] = self._run(readable, folder, len(runs) == 1)
                has_records = self._record(folders, len(runs) > 1)
            except OffsiteError as error:
                if error.code == "results_gone":  # its log and its code are still worth having
                    self._record(folders, len(runs) > 1)
                raise
            finally:
                ended = [run for run in group if run.status["ended"]]
                if ended and not self.dry_run:
                    complete = has_records and all(pulled[run.name].complete for run in ended)
                    provider.release_machines(ended, complete, self.reporter)
        return [pulled[run.name] for run in runs]

    def _record(self, folders: list[tuple[LocatedRun, Path]], is_sweep: bool) -> bool:
        """False if a record is not whole."""
        if self.latest or self.dry_run:
            return True
        from .record import Destination, Recorder

        by_host: dict[Endpoint, list[Destination]] = {}
        for run, folder in folders:
            _ignore_in_git(folder)
            is_in_sweep = "/" in run.name and (is_sweep or not self.to)
            by_host.setdefault(run.endpoint, []).append(
                Destination(run, folder, folder.parent if is_in_sweep else None)
            )
        written = [Recorder(self.reporter, self.bwlimit).write(places) for places in by_host.values()]
        return all(written)

    def path(self, client: Client, endpoint: Endpoint, path: str) -> Pulled:
        """A folder's content goes into `to`, by default a folder of its name here. A file goes into `to`, or here."""

        def listing() -> Results:
            return RemoteSource(client.channel(endpoint), requests.tree.list_path(path=path, latest=self.latest))

        def fetch(source: Results, one: str = "") -> Pulled:
            is_folder = source.facts["is_folder"]
            name = posixpath.basename(posixpath.normpath(path))
            folder = self.to or Path((local_name(name) if name.strip(".~") else endpoint.host) if is_folder else ".")
            if not is_folder:  # the host does not get to choose what appears in the current folder
                source.entries = {own: entry for own, entry in source.entries.items() if own == name}
            origin = f"{endpoint.host}:{source.facts['location']}"
            return self._fetch(source, folder, origin, one if is_folder else name)

        return self._newest(listing, f"{endpoint.host}:{path}", fetch) if self.latest else fetch(listing())

    def _default_folder(self, run: LocatedRun) -> Path:
        top = run.workspace.project.root / RESULTS
        sweep, slash, number = run.name.partition("/")
        is_first = slash and not number.strip("0") and not self.dry_run
        if is_first and (earlier := set_aside_earlier_trials(top / local_name(sweep), run.status)):
            names = some_of([folder.name for folder in earlier], 3)
            self.reporter.note(
                f"The trials of an earlier sweep called {sweep} are now in {earlier[0].parent}, as {names}."
            )
        # A sweep's folder may be an earlier single run's. The times of its files say nothing: trials can be added.
        claims = [(sweep, None)] * bool(slash) + [(run.name, run.status["created_at"])]
        for name, created in [] if self.dry_run else claims:
            if aside := set_aside_another(top / local_name(name), str(run.status["id"]), created):
                self.reporter.note(f"The results of an earlier run called {name} are now in {aside}.")
        return top / local_name(run.name)

    def _run(self, run: LocatedRun, folder: Path, alone: bool) -> Pulled:
        """A run that has lost all its results is an error if it is pulled `alone`, and otherwise a problem."""

        def listing() -> Results:
            return RemoteSource(run.channel, requests.tree.list_results(run=run.ref, latest=self.latest))

        def fetch(source: Source, one: str = "") -> Pulled:
            return self._fetch(source, folder, str(run.status["id"]), one)

        if not self.dry_run and (copy := copy_if_purged(run, self.reporter)):
            return self._run(copy, folder, alone)
        if self.latest:
            return self._newest(listing, run.name, fetch)
        source = listing()
        gone, _ = split_problems(source.problems, VANISHED)
        if gone and alone and not source.entries and not run.ranks():
            fact = f"The results of {run.name} are no longer on {run.endpoint.host}."
            hint = "If scratch is purged there, set `archive` on the target. `offsite resume` starts the run over."
            raise OffsiteError(fact, listed(gone), hint, "results_gone")
        own = fetch(source)
        is_final = source.facts["ended"] is True and run.status.get("upload_complete") is not False
        parts = [own._replace(complete=own.complete and is_final)]
        for endpoint, ref in run.ranks():
            prefix = f"nodes/{ref['rank']}/"
            try:
                theirs = RemoteSource(run.workspace.channel(endpoint), requests.tree.list_results(run=ref))
                parts.append(fetch(PrefixedSource(prefix, theirs)))
            except OffsiteError as error:
                if error.code != "no_run":  # a rank that was never launched has made nothing
                    self.reporter.note(f"The results on {endpoint.host} were left there. {error.fact}")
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

    def _newest(self, listing: Callable[[], Results], owner: str, fetch: Callable[[Results, str], Pulled]) -> Pulled:
        """A checkpoint that is being written is waited for."""
        deadline = time.monotonic() + WAIT_FOR_LATEST
        while True:
            source = listing()
            if not source.entries and not source.problems:
                hint = "See what there is with `offsite pull --dry-run`, and quote the pattern."
                raise OffsiteError(f"No file of {owner} matches {self.latest}.", "", hint, "no_match")
            problems, ended = source.problems, source.facts.get("ended")
            if source.entries:
                one = str(source.facts["latest"])
                if stray := [path for path in source.entries if not f"{path}/".startswith(f"{one}/")]:
                    raise refusal(stray[0])
                pulled = fetch(source, one)
                problems = pulled.problems
                if not problems and one not in source.entries and not ended:
                    now = listing()  # a live job may have been between two files of a folder
                    if now.facts.get("latest") == one and now.entries.keys() != source.entries.keys():
                        problems = {one: CHANGED}
                if not problems:
                    passed = {str(path): str(why) for path, why in source.facts["passed"].items()}
                    taken = f"These seem unfinished, so {one} is taken:"
                    note_paths(self.reporter, "Every match seems unfinished:" if one in passed else taken, passed)
                    return pulled._replace(complete=False)
            if ended or time.monotonic() > deadline or {CHANGED, GONE}.isdisjoint(problems.values()):
                fact = f"The newest {self.latest} could not be fetched."
                raise OffsiteError(fact, listed(problems), "Try again.", "incomplete")
            time.sleep(0.5)

    def _fetch(self, source: Source, folder: Path, origin: str, one: str) -> Pulled:
        """`origin` names the files' owner: only its own earlier copies are replaced. `one` is what was asked for."""
        folder = Path(os.path.abspath(folder))
        if source.entries and not self.dry_run:
            _ignore_in_git(folder)
        if not source.entries and not source.problems:
            return Pulled(folder, 0, 0, None, not self.dry_run, {}, [], {})
        receiver = PullReceiver(folder, origin, whole_folders=True)
        done = transfer(source, receiver, self.reporter, "results", self.bwlimit, self.dry_run)
        links, problems = split_problems(done.problems, LEADS_OUT)
        skipped = {path: why for path, why in receiver.skipped_links.items() if path not in links}
        for text, details in (
            ("Local files were kept, and the host's versions put beside them:", receiver.beside),
            ("These links were left out:", skipped),
            ("What these links lead to may be results, and is only on the host (`offsite pull HOST:PATH`):", links),
            ("These did not come home:", problems),
        ):
            note_paths(self.reporter, text, details)
        path = folder / system_name(receiver.where(one)) if one and source.entries else None
        complete = not done.problems and not self.dry_run
        return Pulled(folder, done.files, done.bytes, path, complete, problems, done.paths, links)


def copy_if_purged(run: LocatedRun, reporter: Reporter) -> LocatedRun | None:
    """Its copy from the bucket, ready to be read, if its host no longer has its work folder."""
    if "_bucket" not in run.status or run.in_bucket or not run.channel.call(requests.archive.is_purged(ref=run.ref)):
        return None
    copy = copy_in_bucket(run, may_lag=True)
    return make_readable(copy, reporter) if copy else None


def note_paths(reporter: Reporter, text: str, details: dict[str, str]) -> None:
    if details:
        reporter.note(f"{text}\n  " + listed(details).replace("\n", "\n  "))


class PrefixedSource(Source):
    """A source whose files appear in a subfolder."""

    def __init__(self, prefix: str, source: Source) -> None:
        self._prefix, self._source = prefix, source
        super().__init__({prefix + path: entry for path, entry in source.entries.items()}, str)
        self.problems = {prefix + path: why for path, why in source.problems.items()}

    def read(self, wants: list[Want]) -> Iterator[Packet]:
        prefix = self._prefix
        for item, blob in self._source.read([want._replace(path=want.path[len(prefix) :]) for want in wants]):
            for key in ("open", "drop"):
                if key in item:
                    item[key] = prefix + item[key]
            if "files" in item:
                item["files"] = [(prefix + row[0], *row[1:]) for row in item["files"]]
            yield item, blob
