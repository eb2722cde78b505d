"""Follows any number of calls from one thread, with one question to each host at a time."""

import time
from collections.abc import Sequence
from typing import Protocol

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import Pending
from offsite.channel.reporter import Reporter
from offsite.operations.launching.carry_over import carry_over
from offsite.operations.launching.follow_launch import bring_home, carry_on, is_interrupted
from offsite.operations.launching.launch import Launch
from offsite.operations.runs import find
from offsite.operations.runs.find import LocatedRun, may_pass, retry_pause
from offsite.operations.runs.follow_pool import Mover
from offsite.shared.errors import OffsiteError

from .outcomes import Outcome, fetch_outcomes

# Records are read often. Asking whether a job still lives may go to a batch scheduler, which is a shared resource.
OBSERVE_SECONDS, SCHEDULER_OBSERVE_SECONDS = 3.0, 15.0

News = LocatedRun | Outcome | OffsiteError


class Listener(Protocol):
    def changed(self, run: LocatedRun) -> None: ...

    def ended(self, outcome: Outcome | Exception) -> None: ...


class _Notices(Reporter):
    def __init__(self) -> None:
        self.said: list[str] = []

    def note(self, text: str) -> None:
        if not text.startswith("Results: "):  # which is no news
            self.said.append(text)


class _Followed:
    def __init__(self, run: LocatedRun, listener: Listener, launch: "_FollowedLaunch") -> None:
        self.run, self.listener, self.launch = run, listener, launch
        self.is_done = False

    def update(self, run: LocatedRun) -> None:
        self.run = run
        self.listener.changed(run)

    def end(self, outcome: Outcome | Exception) -> None:
        self.is_done = True
        self.run = outcome.run if isinstance(outcome, Outcome) else self.run
        self.listener.ended(outcome)


class _FollowedLaunch:
    def __init__(self, launch: Launch, listeners: Sequence[Listener], pulls: bool) -> None:
        self.calls = [_Followed(run, listener, self) for run, listener in zip(launch.runs, listeners, strict=True)]
        self.pulls = pulls
        self.move: Mover | None = None
        if launch.spread and launch.spread.may_move and launch.spread.has_separate_disks:
            from offsite.operations.launching.rebalancing import Rebalancer

            self.move = Rebalancer(launch.spread)


class _Host:
    """One project's calls on one host. A slow host is not waited for, and so holds up no other."""

    def __init__(self) -> None:
        self.question: Pending[list[tuple[_Followed, News]]] | None = None
        self.asked: list[_Followed] = []
        self.ask_at, self.observed_at, self.failures = 0.0, time.monotonic(), 0


class CallFollower:
    def __init__(self) -> None:
        self._launches: list[_FollowedLaunch] = []
        self._hosts: dict[tuple[str, Endpoint], _Host] = {}

    @property
    def count(self) -> int:
        return sum(not call.is_done for launch in self._launches for call in launch.calls)

    def add(self, launch: Launch, listeners: Sequence[Listener], pulls: bool) -> None:
        """There is a listener for each of the launch's runs."""
        self._launches.append(_FollowedLaunch(launch, listeners, pulls))

    def fail(self, error: Exception) -> None:
        launches, self._launches = self._launches, []
        for call in (call for launch in launches for call in launch.calls if not call.is_done):
            call.end(error)

    def look(self) -> bool:
        """Tells the listeners what is new, and returns whether anything was."""
        has_news = False
        self._move_waiting()
        places: dict[tuple[str, Endpoint], list[_Followed]] = {key: [] for key in self._hosts}
        asked = {call for host in self._hosts.values() for call in host.asked}
        for call in (call for launch in self._launches for call in launch.calls):
            if not call.is_done and call not in asked:
                places.setdefault((call.run.workspace.project.name, call.run.endpoint), []).append(call)
        for key, calls in places.items():
            host = self._hosts.setdefault(key, _Host())
            if calls and not host.question and time.monotonic() >= host.ask_at:
                self._ask(host, calls)
        deadline = time.monotonic() + 0.5
        for host in self._hosts.values():
            if host.question and host.question.ends_by(deadline):
                has_news |= self._hear(host)
        self._launches = [launch for launch in self._launches if not all(call.is_done for call in launch.calls)]
        return has_news

    def _ask(self, host: _Host, calls: list[_Followed]) -> None:
        interval = SCHEDULER_OBSERVE_SECONDS if any(_is_scheduled(call.run) for call in calls) else OBSERVE_SECONDS
        observes = time.monotonic() > host.observed_at + interval
        host.observed_at = time.monotonic() if observes else host.observed_at
        host.asked, host.question = calls, Pending(lambda _: _news_of(calls, observes), None)

    def _hear(self, host: _Host) -> bool:
        assert host.question
        answer, asked = host.question.outcome(), host.asked
        host.question, host.asked = None, []
        if may_pass(answer):
            host.failures += 1
            host.ask_at = time.monotonic() + retry_pause(host.failures)
            return False
        host.failures = 0
        for call, news in [(call, answer) for call in asked] if isinstance(answer, OffsiteError) else answer:
            if isinstance(news, LocatedRun):
                call.update(news)
            else:
                call.end(news)
        return bool(answer)

    def _move_waiting(self) -> None:
        """Only while no question is under way, whose answer would be older than the move."""
        for launch in self._launches:
            if launch.move and not any(call.launch is launch for host in self._hosts.values() for call in host.asked):
                calls = {call.run.status["id"]: call for call in launch.calls}
                for run in launch.move([call.run for call in launch.calls]):
                    calls[run.status["id"]].update(run)


def _is_scheduled(run: LocatedRun) -> bool:
    return bool(run.status["job_id"] or run.status["hold"] or run.provider.makes_machines)


def _news_of(calls: list[_Followed], observes: bool) -> list[tuple[_Followed, News]]:
    """The calls are on one host."""
    live = [call for call in calls if not call.run.status["ended"]]
    now: dict[_Followed, News] = {call: call.run for call in calls}
    if live:
        now.update(zip(live, _statuses([call.run for call in live], observes), strict=True))
    ended = {call: run for call, run in now.items() if isinstance(run, LocatedRun) and run.status["ended"]}
    for launch in dict.fromkeys(call.launch for call in ended):
        own = {call: run for call, run in ended.items() if call.launch is launch}
        now.update(zip(own, _finish(list(own.values()), launch.pulls), strict=True))
    return [(call, news) for call, news in now.items() if news != call.run]


def _statuses(runs: list[LocatedRun], observes: bool) -> list[LocatedRun | OffsiteError]:
    first, refs = runs[0], [run.ref for run in runs]
    if observes and first.provider.makes_machines:  # only the provider knows of a preemption
        return _find_again(runs)
    if observes and any(run.status.get("_waits") for run in runs):
        runs = carry_over(runs, Reporter(), seconds=0)
    started = [run.status["state"] != "queued" for run in runs]
    request = (
        requests.status.watch(refs=refs, patience=0) if observes else requests.calls.changes(refs=refs, started=started)
    )
    try:
        statuses = find.statuses_from(first.channel, request)
    except OffsiteError as error:
        if may_pass(error) and not (first.provider.makes_machines or any(map(find.is_pooled, runs))):
            raise
        if may_pass(error) and not observes:
            raise
        return _find_again(runs)
    known = {run.status["id"]: run.status for run in runs}
    statuses = [status for status in statuses if status != known.get(status.get("id", ""))]
    now = {run.status["id"]: run.status for run in find.accept(first.workspace, first.endpoint, statuses)}
    runs = [run._replace(status=now.get(run.status["id"], run.status)) for run in runs]
    has_left = any(map(_has_left, runs)) or any(status.get("_unreadable") for status in statuses)
    return _find_again(runs) if has_left else list(runs)


def _has_left(run: LocatedRun) -> bool:
    """A trial in a pool is asked for on the host that has taken it, which alone may see its results."""
    is_taken = find.is_pooled(run) and run.status["state"] != "queued" and not find.is_on_own_host(run)
    return bool(is_taken or run.status.get("_moved") or run.status.get("_moving"))


def _find_again(runs: list[LocatedRun]) -> list[LocatedRun | OffsiteError]:
    workspace = runs[0].workspace
    groups, endpoints = dict.fromkeys(run.group for run in runs), workspace.endpoints()
    listed = {run.status["id"]: run for name in groups for run in find.runs_named(workspace, name, endpoints).runs}
    found: list[LocatedRun | OffsiteError] = []
    for run in runs:
        try:
            found.append(find.follow_move(listed.get(run.status["id"]) or find.refresh(run)).require_readable())
        except OffsiteError as error:
            found.append(run if may_pass(error) else error)
    return found


def _finish(runs: list[LocatedRun], pulls: bool) -> list[News]:
    """The outcome of each of a launch's ended runs, unless it goes on with a further attempt."""
    done: dict[str, News] = {}
    notices = _Notices()
    try:
        if over := [run for run in runs if not is_interrupted(run)]:
            outcomes = fetch_outcomes(over, notices)
            bring_home(over, notices, pulls)
            done |= {outcome.run.name: outcome._replace(notices=notices.said) for outcome in outcomes}
        if interrupted := list(filter(is_interrupted, runs)):
            done |= {run.name: run for run in carry_on(interrupted, Reporter())}
    except OffsiteError as error:
        if not may_pass(error) and not may_pass(error.__cause__):
            return [done.get(run.name, error) for run in runs]
        time.sleep(OBSERVE_SECONDS)
        return [done.get(run.name) or found for run, found in zip(runs, _find_again(runs), strict=True)]
    return [done[run.name] for run in runs]
