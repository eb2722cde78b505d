"""Moves an ended run to another host, through the client.

1. Code, data, results and history are copied. The run can still continue only at its source.
2. The source's next attempt slot is taken by a record of the move. Now it can continue only at the destination.
3. The history gets its name there. Whoever finds the record of step 2 can do this.
"""

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Sequence

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.channel.transfer import RemoteReceiver, RemoteSource, transfer
from offsite.config.targets import target_record
from offsite.operations.inputs.data import copy_versions
from offsite.operations.inputs.snapshot import send_code
from offsite.operations.runs.copies import give_way
from offsite.operations.runs.find import LocatedRun, accept, make_readable, runs_named, statuses_from
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import Spec
from offsite.shared.tree.entries import in_batches, read_tree
from offsite.shared.tree.layout import EARLIER_NODES
from offsite.shared.tree.packets import WantRows
from offsite.shared.tree.receiver import require_all, split_problems
from offsite.shared.tree.source import LEADS_OUT, VANISHED, Source
from offsite.shared.wire import Request

from .pull import PrefixedSource, copy_if_purged, note_paths


def move_run(run: LocatedRun, destination: Endpoint, reporter: Reporter) -> LocatedRun:
    """The run at the destination, where an ordinary next attempt can start. The source keeps its files."""
    run = finish_move(run, reporter)
    if run.endpoint == destination:
        return run
    if run.workspace.buckets():  # the run may once have left the destination without its knowing
        for earlier in runs_named(run.workspace, run.name, [destination]).runs:
            give_way(earlier)
    move = _Move(run, destination, reporter)
    reporter.note(f"Moving {run.name} from {run.endpoint.host} to {destination.host}.")
    if not move.copy():
        return run._replace(endpoint=destination)
    run.provider.hand_over(run, destination)
    run.channel.call(requests.move.depart(run=run.ref, attempt=move.attempt, destination=destination.location()))
    return finish_move(move.finish(), reporter)


def finish_move(run: LocatedRun, reporter: Reporter) -> LocatedRun:
    """The run on the host that it has moved to, also if a move was cut short."""
    seen = set()
    while moved := run.status.get("_moved"):
        if run.in_bucket:  # what was copied may have to be copied again
            run = make_readable(run, reporter)
        move = _Move(run, run.workspace.endpoint_of(moved["place"]), reporter)
        if move.number in seen:
            raise _removed(run)
        seen.add(move.number)
        run = move.finish()
    return run


@contextlib.contextmanager
def preparing_ranks(
    run: LocatedRun, endpoints: Sequence[Endpoint], same_code: bool, reporter: Reporter
) -> Iterator[None]:
    """Wraps the start of a further attempt on several plain hosts, of which `endpoints` are ranks 1 and up.

    Each gets the run's code, and the files that a move has brought along from the rank that it succeeds.
    """
    spec, attempt, delivered = run.spec(), run.status["attempt"], []
    for rank, endpoint in enumerate(endpoints, 1) if not spec["in_place"] else ():
        there = run.workspace.channel(endpoint)
        kept = posixpath.join(spec["work"], EARLIER_NODES.format(attempt), str(rank))
        own, known = there.call(requests.move.rank_folders(spec={**_spec_for(run, spec, endpoint), "rank": rank}))
        if same_code and spec["snapshot"] not in known:
            copy_code(run.channel, there, spec, own["store"], known, reporter)
        for part, folder in enumerate([own["work"], own["output"]] if spec["ran_at"] else []):
            source = RemoteSource(run.channel, requests.move.list_rank_files(spec=spec, folder=kept, part=part))
            if source.entries:
                receiver = RemoteReceiver(there, requests.move.plan_files(folder=folder))
                require_all(transfer(source, receiver, reporter, f"rank {rank}").problems, f"rank {rank}'s results")
                delivered.append((there, rank, kept))
    yield
    for there, rank, kept in delivered:
        # Rank 0 keeps its copy unless the files now belong to a rank that is on record.
        with contextlib.suppress(OffsiteError):
            now = there.call(requests.status.spec(ref={**run.ref, "rank": rank}))
            if now["first_attempt"] > attempt and not now["gang"].get("shares_work"):
                run.channel.call(requests.move.drop(folder=kept))


def _spec_for(run: LocatedRun, spec: Spec, endpoint: Endpoint) -> Spec:
    target = target_record(run.workspace.target_of(endpoint))
    return {**spec, "place": endpoint.location(), "target": target, "gang": {}, "pool": []}


def copy_code(source: Channel, there: Channel, spec: Spec, store: str, known: list[str], reporter: Reporter) -> None:
    snapshot = spec["snapshot"]
    assert snapshot, "a run in place has no code to copy"

    def read(paths: list[str]) -> Iterator[bytes]:
        request = requests.move.read_code(store=spec["store"], snapshot=snapshot)
        return (data for _, data in source.stream(request, ((batch, b"") for batch in in_batches(paths))))

    entries = read_tree(source.stream(requests.tree.snapshot_entries(store=spec["store"], snapshot=snapshot)))
    send_code(there, entries, read, store, known, reporter, snapshot)


def _removed(run: LocatedRun) -> UsageError:
    fact = f"{run.name} has moved away from {run.endpoint.host}, and has since been removed."
    hint = f"`offsite pull {run.name}` fetches the results that it had before the move. Launch it anew with --fresh."
    return UsageError(fact, "", hint, "no_run")


class _Move:
    def __init__(self, run: LocatedRun, destination: Endpoint, reporter: Reporter) -> None:
        self.run, self.destination, self.reporter = run, destination, reporter
        self.source, self.there = run.channel, run.workspace.channel(destination)
        self.origin = self.source.call(requests.move.describe(run=run.ref))
        self.attempt, self.number = self.origin["attempt"], self.origin["move"]
        self.bwlimit = self.origin["spec"]["job"]["bwlimit"]

    def copy(self) -> bool:
        """False if both hosts read the same records, so that there is no history to hand over."""
        ref, old, fingerprint = self.run.ref, self.origin["spec"], self.origin["work_fingerprint"]
        spec: Spec = {**_spec_for(self.run, old, self.destination), "ran_at": old["ran_at"] or old["place"]}
        prepare = requests.move.prepare(run=ref, spec=spec, move=self.number, work_fingerprint=fingerprint)
        site = self.there.call(prepare)
        spec, draft, shared = site["spec"], site["draft"], site["shared_records"]
        if self.origin["has_code"]:
            copy_code(self.source, self.there, old, spec["store"], site["known"], self.reporter)
        if old["data"]:  # one that is gone keeps its location, where the next attempt finds it missing
            copied = copy_versions(
                self.source, self.there, old["data"], site["data_store"], self.reporter, self.bwlimit
            )
            spec["data"] = old["data"] | copied
        if not site["shared_work"]:
            lay_out = requests.move.lay_out(run=ref, spec=spec, draft=draft, shared_records=shared)
            for notice in self.there.call(lay_out):
                self.reporter.note(notice)
            self._copy_results(spec, draft)
        if not spec["in_place"]:
            plan = requests.move.plan_outputs(spec=spec, draft=draft, left_at=site["left_at"])
            self._copy(self._results(1), "outputs", plan)
        if shared:
            self.there.call(requests.move.drop(folder=draft))
            return False
        history = requests.move.list_history(run=ref, attempt=self.attempt, with_layout=site["shared_work"])
        self._copy(RemoteSource(self.source, history), "history", requests.move.plan_files(folder=draft, draft=draft))
        self.there.call(requests.move.seal(draft=draft, spec=spec, attempt=self.attempt, move=self.number))
        return True

    def finish(self) -> LocatedRun:
        arrive = requests.move.arrive(run=self.run.ref, attempt=self.attempt, move=self.number)
        arrived = self.there.call(arrive)
        if not arrived and not self.origin["arrived"] and self.copy():  # what was copied has gone since
            arrived = self.there.call(arrive)
        if not arrived:
            raise _removed(self.run)
        self.source.call(requests.move.confirm(run=self.run.ref, attempt=self.attempt))
        self._look_up(self.run.endpoint)
        return self._look_up(self.destination)

    def _look_up(self, endpoint: Endpoint) -> LocatedRun:
        """Asks, and so also corrects the index."""
        workspace = self.run.workspace
        request = requests.status.named(project=workspace.project.name, name=self.run.name)
        statuses = statuses_from(workspace.channel(endpoint), request)
        for each in accept(workspace, endpoint, statuses):
            if each.status["id"] == self.run.status["id"]:
                return each
        raise _removed(self.run)

    @functools.cached_property
    def _with_results(self) -> LocatedRun:
        return copy_if_purged(self.run, self.reporter) or self.run

    def _results(self, part: int) -> Source:
        run = self.run if part and self.origin["spec"]["fixed_output"] else self._with_results
        return RemoteSource(run.channel, requests.move.list_results(run=self.run.ref, part=part))

    def _copy_results(self, spec: Spec, draft: str) -> None:
        plan = requests.move.plan_files(folder=spec["work"], draft=draft)
        self._copy(self._results(0), "results", plan)
        for endpoint, ref in self.run.ranks():
            # A channel of its own, since the rank's host may be the destination.
            with contextlib.closing(self.run.workspace.client.connect(endpoint)) as channel:
                try:
                    theirs = RemoteSource(channel, requests.tree.list_results(run=ref, everything=True))
                except OffsiteError as error:
                    if error.code == "no_run":
                        continue
                    raise
                prefix = f"{EARLIER_NODES.format(self.attempt)}/{ref['rank']}/"
                self._copy(PrefixedSource(prefix, theirs), "results", plan)

    def _copy(self, source: Source, label: str, plan: Request[str, WantRows]) -> None:
        problems = source.problems
        if source.entries:
            problems = transfer(source, RemoteReceiver(self.there, plan), self.reporter, label, self.bwlimit).problems
        # The source keeps its files, so what can never travel need not hold the run there.
        left, failed = split_problems(problems, LEADS_OUT, VANISHED)
        note_paths(self.reporter, "The run moves without these:", left)
        require_all(failed, f"the {label} of {self.run.name}")
