"""While a client follows a sweep: moves trials that have not begun to a host that has come free, on another disk."""

import time
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.operations.reports.diagnosis import diagnose
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, describe_problem, runs_named
from offsite.operations.runs.trial_moves import end_move
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import outcome_of
from offsite.shared.records.host_faults import TrialEnd, host_fault
from offsite.shared.schema import RunStatus, TrialMove

from .placement import Candidate, HostPool, probe_hosts
from .spreading import Portion, Spread, group_of

LOOK_SECONDS = 3.0
LONGEST_PAUSE = 600.0  # after moves to a host have failed


Groups = list[list[LocatedRun]]


class _Move(NamedTuple):
    record: TrialMove
    runs: list[LocatedRun]  # as they were at the source
    portion: Portion  # that they form at the destination


class Rebalancer:
    def __init__(self, spread: Spread) -> None:
        self.spread, self.job, self.submission = spread, spread.job, spread.submission
        self.workspace, self.reporter = self.submission.workspace, self.submission.reporter
        self.planned = {trial["id"]: trial for portion in spread.portions for trial in portion.trials}
        self.portion_of = {trial["id"]: portion for portion in spread.portions for trial in portion.trials}
        # Groups with a trial from an earlier launch stay where that is.
        earlier = [] if self.submission.fresh else [run for host in spread.hosts for run in host.probe["existing"]]
        self.staying = {group_of(self.job, run) for run in earlier}
        self._asked: dict[Endpoint, HostPool] = {}
        self._ask_at = dict.fromkeys(spread.disks, time.monotonic() + LOOK_SECONDS)
        self._failures = Counter[Endpoint]()
        self._left_out: set[Endpoint] = set()  # of which the user has been told
        self._unfinished: _Move | None = None

    def __call__(self, runs: list[LocatedRun]) -> list[LocatedRun]:
        """Returns those that it has moved. It does not wait for a host that is slow to answer."""
        if self._unfinished:
            is_due = time.monotonic() > self._ask_at[self._unfinished.portion.host.endpoint]
            return self._finish(self._unfinished) if is_due else []
        live = [run for run in runs if run.status["ended"] is False]
        offered = self._offered(runs)
        for host in self.spread.hosts:
            disk = self.spread.disk_of(host.endpoint)
            others = [groups for groups in offered if self._disk_of(groups[0][0]) != disk]
            if not others or self._is_supplied(host, live):
                self._asked.pop(host.endpoint, None)
            elif (free := self._if_free(host)) and not self._has_fault(host.endpoint, runs):
                moved = self._move(max(others, key=len), free, live)
                if moved or self._unfinished:
                    return moved
        return []

    def _offered(self, runs: list[LocatedRun]) -> list[Groups]:
        """For each portion that has any, its groups that have not begun."""
        groups: dict[Hashable, list[LocatedRun]] = {}
        for run in runs:
            groups.setdefault(group_of(self.job, run.status), []).append(run)
        portions: dict[int, Groups] = {}
        for key, group in groups.items():
            if key not in self.staying and all(_waits(run) and run.status["reachable"] for run in group):
                portions.setdefault(id(self.portion_of[group[0].status["id"]]), []).append(group)
        return list(portions.values())

    def _is_supplied(self, host: Candidate, live: list[LocatedRun]) -> bool:
        """Whether it has trials to take. A host always has room for a trial without GPUs, so there any trial counts."""
        own = [run for run in live if host.endpoint.location() in (run.status.get("_pool") or [])]
        return any(map(_waits, own)) if _claims_gpus(host) else bool(own)

    def _has_fault(self, endpoint: Endpoint, runs: list[LocatedRun]) -> bool:
        """One failure is enough here, since a move puts many trials at stake."""
        ended = [run.status for run in runs if run.status["ended"] and run.status["host"] == endpoint.host]
        cause = host_fault([_end_of(each) for each in sorted(ended, key=lambda each: each["ended_at"] or 0)], 1)
        if cause and endpoint not in self._left_out:
            self._left_out.add(endpoint)
            self.reporter.note(
                f"No trial moves to {endpoint.host}, because its last one could not run there ({cause})."
            )
        return bool(cause)

    def _if_free(self, host: Candidate) -> Candidate | None:
        endpoint = host.endpoint
        if endpoint not in self._asked and time.monotonic() > self._ask_at[endpoint]:
            # Under a name that no run has, since the answer would list the sweep's trials.
            self._asked[endpoint] = probe_hosts(self.workspace, host.resolved, [endpoint], names.new_id(), True)
        if endpoint not in self._asked or not self._asked[endpoint].probes[endpoint].is_done:
            return None
        self._ask_at[endpoint] = time.monotonic() + LOOK_SECONDS
        free = next(self._asked.pop(endpoint).free(), None)
        return free if free and free.offer["gpus"] == host.offer["gpus"] else None

    def _move(self, groups: Groups, free: Candidate, live: list[LocatedRun]) -> list[LocatedRun]:
        """Takes as many as would end with the rest, from the end of the queue."""
        source, room = self.portion_of[groups[0][0].status["id"]], free.offer["room"]
        running = sum(self.portion_of[run.status["id"]] is source and not _waits(run) for run in live)
        count = max(-(-room // len(groups[0])), len(groups) * room // (room + running))
        # The source's part of `parallel` comes free only with its last trials, so those may all have to go.
        for chosen in (groups[-count:], groups):
            if self._part(live, [run for group in chosen for run in group]) != 0:
                try:
                    self.submission.deliver_from(chosen[0][0], source.host, free, source.trials[0])
                    self._send(chosen, free, live)
                except OffsiteError as error:
                    self._note_failure(free, error)
                break
        return self._finish(self._unfinished) if self._unfinished else []

    def _send(self, groups: Groups, free: Candidate, live: list[LocatedRun]) -> None:
        record = TrialMove(id=names.new_id(), to=free.endpoint.location())
        runs, refs = [run for group in groups for run in group], [[run.ref for run in group] for group in groups]
        self._unfinished = _Move(record, runs, Portion(free, [], None))
        ids = set(runs[0].channel.call(requests.pools.set_aside(groups=refs, move=record["id"], to=record["to"])))
        self.staying.update(group_of(self.job, run.status) for run in runs if run.status["id"] not in ids)
        taken = [run for run in runs if run.status["id"] in ids]
        part = self._part(live, taken)
        if taken and part != 0:
            trials = [self.planned[run.status["id"]] for run in taken]
            portion = Portion(free, trials, part and min(part, free.offer["capacity"] if _claims_gpus(free) else part))
            self._unfinished = _Move(record, runs, portion)
            self.submission.start_moved(free, trials, portion.parallel, record["id"])

    def _finish(self, move: _Move) -> list[LocatedRun]:
        """Until this has worked, nobody knows where the trials are, so no others move."""
        source, there = move.runs[0].endpoint, move.portion.host.endpoint
        self._ask_at[there] = max(self._ask_at[there], time.monotonic() + LOOK_SECONDS)
        try:
            arrived = end_move(self.workspace, source, move.record, [run.status for run in move.runs])
        except OffsiteError:
            return []
        listed, unreachable = runs_named(self.workspace, self.spread.name, [there] if arrived else [])
        if unreachable:
            return []
        self._unfinished = None
        self.portion_of.update(dict.fromkeys(arrived, move.portion))
        if arrived:
            self._failures.pop(there, None)
            trials = "1 trial has" if len(arrived) == 1 else f"{len(arrived)} trials have"
            self.reporter.note(f"{trials} moved from {move.runs[0].status['host']} to {there.host}, which came free.")
        return [run for run in listed if self.portion_of.get(run.status["id"]) is move.portion]

    def _part(self, live: list[LocatedRun], leaving: list[LocatedRun]) -> int | None:
        """How much of `parallel` no portion can use once these have left theirs."""
        if not self.job.parallel:
            return None
        gone = {run.status["id"] for run in leaving}
        portions = [self.portion_of[run.status["id"]] for run in live if run.status["id"] not in gone]
        counts, parts = Counter(map(id, portions)), {id(portion): portion.parallel or 0 for portion in portions}
        return max(0, self.job.parallel - sum(min(parts[key], count) for key, count in counts.items()))

    def _disk_of(self, run: LocatedRun) -> int:
        return self.spread.disk_of(self.portion_of[run.status["id"]].host.endpoint)

    def _note_failure(self, host: Candidate, error: OffsiteError) -> None:
        endpoint = host.endpoint
        if not self._failures[endpoint]:
            self.reporter.note(f"For now no trial moves to {describe_problem(endpoint, error)}")
        self._failures[endpoint] += 1
        self._ask_at[endpoint] = time.monotonic() + min(LOOK_SECONDS * 2 ** self._failures[endpoint], LONGEST_PAUSE)


def _claims_gpus(host: Candidate) -> bool:
    return bool(host.offer["gpus"] and host.offer["gpus"]["count"])


def _end_of(status: RunStatus) -> TrialEnd:
    cause = diagnose(status, None).code if status["state"] == "failed" else None
    return TrialEnd(outcome_of(status), status["reason"] or "", cause or "")


def _waits(run: LocatedRun) -> bool:
    return run.status["state"] == "queued" and run.status["attempt"] == 1
