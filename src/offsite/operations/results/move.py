"""Carries an ended run to another place, through the client.

1. Code, data, results and history are copied. The run can still continue only at its source.
2. The source's next attempt slot is taken by a record of the move. Now it can continue only at the destination.
3. The history gets its name there. Whoever finds the record of step 2 can do this.
"""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import RemoteReceiver, RemoteSource, Sender, transfer
from offsite.config.targets import target_record
from offsite.operations.inputs.data import send_version
from offsite.operations.inputs.snapshot import send_code
from offsite.operations.runs.find import LocatedRun, accept
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import Spec
from offsite.shared.tree.data import split_location
from offsite.shared.tree.entries import in_batches, read_tree
from offsite.shared.tree.layout import EARLIER_NODES
from offsite.shared.tree.receiver import listed, require_all
from offsite.shared.tree.source import LEADS_OUT, VANISHED
from offsite.shared.wire import Json

from .pull import Below


def carry(found: LocatedRun, destination: Endpoint, reporter: Reporter) -> LocatedRun:
    """The run at the destination, where an ordinary next attempt can start. The source keeps its files."""
    found = finish_move(found, reporter)
    if found.endpoint == destination:
        return found
    move = _Move(found, destination, reporter)
    reporter.note(f"Moving {found.name} from {found.endpoint.host} to {destination.host}.")
    if not move.copy():
        return found._replace(endpoint=destination)
    found.channel.call(requests.move.depart(run=found.ref, attempt=move.attempt, place=destination.location()))
    return finish_move(move.finish(), reporter)


def finish_move(found: LocatedRun, reporter: Reporter) -> LocatedRun:
    """The run at the place that it has moved to, also if a move was cut short."""
    seen = set()
    while found.status.get("_moved"):
        move = _Move(found, found.workspace.endpoint_of(found.status["_moved"]["place"]), reporter)
        if move.number in seen:
            raise _removed(found)
        seen.add(move.number)
        found = move.finish()
    return found


@contextlib.contextmanager
def ranks_equipped(
    found: LocatedRun, endpoints: Sequence[Endpoint], same_code: bool, reporter: Reporter
) -> Iterator[None]:
    """Wraps the start of a further attempt on several plain hosts, of which `places` are ranks 1 and up.

    Each gets the run's code, and the files that a move has brought along from the rank that it succeeds.
    """
    spec, handed = found.spec(), []
    for rank, endpoint in enumerate(endpoints, 1) if not spec["in_place"] else ():
        there, left = (
            found.workspace.channel(endpoint),
            {"spec": spec, "attempt": found.status["attempt"], "rank": rank},
        )
        own = there.call(requests.move.rank_folders(spec={**_placed(found, spec, endpoint), "rank": rank}))
        if same_code and spec["snapshot"] not in own["known"]:
            copy_code(found.channel, there, spec, own["store"], own["known"], reporter)
        for part, folder in enumerate([own["work"], own["output"]] if spec.get("ran_at") else []):
            source = RemoteSource(found.channel, requests.move.list_left_by(part=part, **left))
            if source.entries:
                receiver = RemoteReceiver(there, requests.move.plan_rank_files(folder=folder))
                require_all(transfer(source, receiver, reporter, f"rank {rank}").problems, f"rank {rank}'s results")
                handed.append((there, left))
    yield
    for there, left in handed:
        # Rank 0 keeps its copy unless the files now belong to a rank that is on record.
        with contextlib.suppress(OffsiteError):
            now = there.call(requests.status.spec(ref={**found.ref, "rank": left["rank"]}))
            if now["first_attempt"] > found.status["attempt"] and not now["gang"].get("shares_work"):
                found.channel.call(requests.move.drop_left_by(**left))


def _placed(found: LocatedRun, spec: Spec, endpoint: Endpoint) -> Json:
    target = target_record(found.workspace.target_of(endpoint))
    return {**spec, "place": endpoint.location(), "target": target, "gang": {}}


def copy_code(source: Channel, there: Channel, spec: Spec, store: str, known: list[str], reporter: Reporter) -> None:
    snapshot = {"store": spec["store"], "snapshot": spec["snapshot"]}

    def read(paths: list[str]) -> Iterator[bytes]:
        wanted = ((batch, b"") for batch in in_batches(paths))
        return (data for _, data in source.stream(requests.move.read_code(**snapshot), wanted))

    entries = read_tree(source.stream(requests.tree.snapshot_entries(**snapshot)))
    send_code(there, entries, read, store, known, reporter, spec["snapshot"])


def _removed(found: LocatedRun) -> UsageError:
    fact = f"{found.name} has moved away from {found.endpoint.host}, and has since been removed."
    hint = f"`offsite pull {found.name}` fetches the results that it had before the move. Launch it anew with --fresh."
    return UsageError(fact, "", hint, "no_run")


class _Move:
    def __init__(self, found: LocatedRun, destination: Endpoint, reporter: Reporter) -> None:
        self.found, self.destination, self.reporter = found, destination, reporter
        self.source, self.there = found.channel, found.workspace.channel(destination)
        self.run: Json = self.source.call(requests.move.describe(run=found.ref))
        self.attempt: int = self.run["attempt"]
        self.number: int = self.run["move"]
        self.bwlimit: int | None = self.run["spec"]["job"]["bwlimit"]

    def copy(self) -> bool:
        """False if both places read the same records, so that there is no history to hand over."""
        ref, old = self.found.ref, self.run["spec"]
        asked = {**_placed(self.found, old, self.destination), "ran_at": old.get("ran_at") or old["place"]}
        site = self.there.call(
            requests.move.prepare(run=ref, spec=asked, move=self.number, work_mark=self.run["work_mark"])
        )
        spec, draft, shared = site["spec"], site["draft"], site["shared_records"]
        if self.run["has_code"]:
            copy_code(self.source, self.there, old, spec["store"], site["known"], self.reporter)
        spec["data"] = self._copy_data(site["data_store"])
        if not site["shared_work"]:
            for notice in self.there.call(
                requests.move.lay_out(run=ref, spec=spec, draft=draft, shared_records=shared)
            ):
                self.reporter.note(notice)
            self._copy_results(spec, draft)
        if not spec["in_place"]:
            receiver = RemoteReceiver(
                self.there, requests.move.plan_outputs(spec=spec, draft=draft, left_at=site["left_at"])
            )
            self._copy(self._results(1), "outputs", receiver)
        if shared:
            self.there.call(requests.move.abandon(draft=draft))
            return False
        listing = {"run": ref, "attempt": self.attempt, "with_layout": site["shared_work"]}
        self._copy(
            RemoteSource(self.source, requests.move.list_history(**listing)), "history", self._into(draft, draft)
        )
        self.there.call(requests.move.seal(draft=draft, spec=spec, attempt=self.attempt, move=self.number))
        return True

    def finish(self) -> LocatedRun:
        step = {"run": self.found.ref, "attempt": self.attempt}
        arrived = self.there.call(requests.move.arrive(move=self.number, **step))
        if not arrived and not self.run["arrived"] and self.copy():  # what was copied has gone since
            arrived = self.there.call(requests.move.arrive(move=self.number, **step))
        if not arrived:
            raise _removed(self.found)
        self.source.call(requests.move.confirm(**step))
        self._note(self.found.endpoint)
        return self._note(self.destination)

    def _note(self, endpoint: Endpoint) -> LocatedRun:
        """Asks, and so also corrects the index."""
        workspace = self.found.workspace
        items = workspace.channel(endpoint).stream(
            requests.status.named(project=workspace.project.name, name=self.found.name)
        )
        statuses = [status for item, _ in items for status in item["views"]]
        for found in accept(workspace, endpoint, statuses):
            if found.status["id"] == self.found.status["id"]:
                return found
        raise _removed(self.found)

    def _copy_data(self, store: str) -> dict[str, str]:
        """The versions that the run had, whatever has become of the client's own copy."""
        endpoints = {}
        for path, location in self.run["spec"]["data"].items():
            if not (parts := split_location(location)):
                continue
            theirs, versions = parts[0], {path: posixpath.basename(parts[0])}
            [(folder, ready)] = self.there.call(requests.tree.find_data(store=store, versions=versions)).values()
            endpoints[path] = folder + parts[1]
            if not ready and self.source.call(requests.tree.has_data(folder=theirs)):
                source = RemoteSource(self.source, requests.tree.list_data(folder=theirs))
                send_version(self.there, source, path, folder, self.reporter, self.bwlimit)
        return endpoints

    def _results(self, part: int) -> RemoteSource:
        return RemoteSource(self.source, requests.move.list_results(run=self.found.ref, part=part))

    def _into(self, folder: str, draft: str) -> RemoteReceiver:
        return RemoteReceiver(self.there, requests.move.plan_files(folder=folder, draft=draft))

    def _copy_results(self, spec: Spec, draft: str) -> None:
        self._copy(self._results(0), "results", self._into(spec["work"], draft))
        for endpoint, ref in self.found.ranks():
            # A channel of its own, since the rank's host may be the destination.
            with contextlib.closing(self.found.workspace.client.connect(endpoint)) as channel:
                try:
                    theirs = RemoteSource(channel, requests.tree.list_results(run=ref, everything=True))
                except OffsiteError as error:
                    if error.code == "no_run":
                        continue
                    raise
                below = Below(f"{EARLIER_NODES.format(self.attempt)}/{ref['rank']}/", theirs)
                self._copy(below, "results", self._into(spec["work"], draft))

    def _copy(self, source: Sender, label: str, receiver: RemoteReceiver) -> None:
        problems = source.problems
        if source.entries:
            problems = transfer(source, receiver, self.reporter, label, self.bwlimit).problems
        # The source keeps its files, so what can never travel need not hold the run there.
        left = {path: why for path, why in problems.items() if why.startswith((LEADS_OUT, VANISHED))}
        if left:
            self.reporter.note("The run moves without these:\n  " + listed(left).replace("\n", "\n  "))
        require_all(
            {path: why for path, why in problems.items() if path not in left}, f"the {label} of {self.found.name}"
        )
