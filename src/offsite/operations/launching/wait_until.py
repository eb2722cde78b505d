"""Waits until a run's metric gets to a value. The host reads it, and the run is left going."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

from offsite.channel import requests
from offsite.channel.parallel import in_parallel
from offsite.channel.reporter import Reporter
from offsite.config.text import nearest
from offsite.operations.metrics.comparison import describe_found, find_metrics
from offsite.operations.metrics.condition import Condition
from offsite.operations.metrics.numbers import json_number, number_text
from offsite.operations.runs.find import LocatedRun, by_endpoint, may_pass, refresh
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.metrics.answers import Extremes, Sighting
from offsite.shared.records.endings import outcome_of
from offsite.shared.replies import Unread
from offsite.shared.schema import RunStatus

from .carry_over import LONGEST_PAUSE, wait_for

LOOK_SECONDS = 0.5
READ_SECONDS = 2.0  # of a long log, a host reads for so long before it answers


class Progress(NamedTuple):
    """How near one run has come."""

    run: LocatedRun
    condition: Condition
    extremes: Extremes | None  # None until its host has answered

    @property
    def best(self) -> Sighting | None:
        return self.condition.nearest(self.extremes) if self.extremes else None

    @property
    def is_reached(self) -> bool:
        return self.best is not None and self.condition.is_met_by(self.best["value"])

    @property
    def has_readings(self) -> bool:
        return self.extremes is not None and self.extremes["last"] is not None

    def as_json(self) -> dict[str, object]:
        best, extremes = self.best, self.extremes
        return {
            "condition": self.condition.text,
            "reached": self.is_reached,
            "metric": extremes["name"] if extremes else self.condition.metric,
            "value": json_number(best["value"]) if best else None,
            "step": _whole(best["step"]) if best else None,
            "epoch": _whole(best["epoch"]) if best else None,
            "attempt": best["attempt"] if best else None,
            "last": json_number(extremes["last"]) if extremes else None,
        }

    def describe(self) -> str:
        """As in "val_loss=0.4 at step 30", for a run that has readings."""
        assert self.extremes
        fields = self.as_json()
        if not self.best:
            return f"{fields['metric']}={number_text(self.extremes['last'])}"
        place = ", ".join(f"{kind} {fields[kind]}" for kind in ("epoch", "step") if fields[kind] is not None)
        earlier = f" of attempt {fields['attempt']}" * (fields["attempt"] not in (None, self.run.status["attempt"]))
        return f"{fields['metric']}={number_text(self.best['value'], 10)}" + f" at {place}" * bool(place) + earlier


class Outcome(NamedTuple):
    runs: list[Progress]
    exit_status: int  # 0 if a run got there, 125 if all ended without it, and 75 if the time is up
    message: str
    found: list[str] | None  # the metrics that the runs do report, if none has the one that was asked for


def wait_until(
    runs: Sequence[LocatedRun], condition: Condition, reporter: Reporter, seconds: float | None = None
) -> Outcome:
    """Returns once any of the runs has met the condition, when all have ended, or when `seconds` have passed."""
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    waiter, interval = _Waiter(runs, condition, _EachNoteOnce(reporter)), 2.0
    refresh_at = time.monotonic() + interval
    while True:
        waiter.look(deadline)
        if waiter.is_settled or time.monotonic() >= deadline:
            break
        # Only a refresh asks the scheduler, which is a shared resource.
        if time.monotonic() >= refresh_at or waiter.has_news:
            waiter.refresh()
            waiter.mention_missing_metric()
            interval = min(2 * interval, LONGEST_PAUSE)
            refresh_at = time.monotonic() + interval
        if waiter.has_live_runs or waiter.failures:
            time.sleep(max(0, min(waiter.pause, deadline - time.monotonic())))
    if waiter.has_live_runs:
        waiter.refresh()
        if not waiter.is_settled and not waiter.has_live_runs:
            waiter.look(deadline)
    return waiter.outcome()


class _EachNoteOnce(Reporter):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._said = reporter, set[str]()

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._reporter.note(text)

    def changed(self, before: RunStatus, now: RunStatus) -> None:
        self._reporter.changed(before, now)


class _Waiter:
    def __init__(self, runs: Sequence[LocatedRun], condition: Condition, reporter: Reporter) -> None:
        self._condition, self._reporter = condition, reporter
        self._open = {run.status["id"]: run for run in runs}  # those that may have more to read
        self._known = {run.status["id"]: Progress(run, condition, None) for run in runs}
        self._has_named_metrics = False
        self.failures = 0  # looks in a row that some host did not answer
        self.has_news = False  # whether the records say that every run has ended
        self.pause = LOOK_SECONDS

    @property
    def has_live_runs(self) -> bool:
        return any(run.status["ended"] is False for run in self._open.values())

    @property
    def is_settled(self) -> bool:
        return not self._open or any(each.is_reached for each in self._known.values())

    def look(self, deadline: float) -> None:
        """Reads to the end of what has been written, unless the answer or the `deadline` comes first."""
        while True:
            began, groups = time.monotonic(), by_endpoint(list(self._open.values()))
            outcomes = in_parallel(self._read, groups)
            errors = [(group, each) for group, each in zip(groups, outcomes, strict=True) if not isinstance(each, bool)]
            if self.is_settled or True not in outcomes or time.monotonic() > deadline:
                break
        for group, error in [] if self.is_settled else errors:
            self._recover(group, error)
        self.failures = self.failures + 1 if errors else 0
        self.has_news = (
            all((own := self._known[key].extremes) and own["has_ended"] for key in self._open) and not errors
        )
        # A host that has many files to look at is asked less often.
        slower = 2 ** min(self.failures, 10) if errors else max(1, 10 * (time.monotonic() - began))
        self.pause = min(LOOK_SECONDS * slower, LONGEST_PAUSE)

    def refresh(self) -> None:
        """Also lets go the runs that wait for a client, and finds those that have moved."""
        if self.has_live_runs:
            self._update(wait_for([run for run in self._open.values() if not run.status["ended"]], self._reporter, 0))

    def mention_missing_metric(self) -> None:
        """It may be misspelt, or be still to come."""
        is_due = self.has_live_runs and not (self._has_named_metrics or self.failures)
        if is_due and (found := self._other_metrics()):
            self._has_named_metrics = True
            self._reporter.note(f"There is no reading of `{self._condition.metric}` yet. {self._suggest(found)}")

    def outcome(self) -> Outcome:
        runs, condition = list(self._known.values()), self._condition
        sign = -1 if condition.sign[0] == ">" else 1
        ranked = sorted(
            runs, key=lambda each: (not each.best, not each.has_readings, each.best and sign * each.best["value"])
        )
        first = ranked[0]
        if first.is_reached:
            told = f"{first.run.name} has reached {condition.text}, with {first.describe()}."
            now = f"It has ended ({outcome_of(first.run.status)})." if first.run.status["ended"] else "It carries on."
            return Outcome(runs, 0, f"{told} {now}", None)
        name = first.run.name if len(runs) == 1 else first.run.group
        if self._open:
            told = f"The time is up, and {name} has not been seen to reach {condition.text}."
        else:
            told = f"{name} has ended without reaching {condition.text}."
        found = None if self.failures else self._other_metrics()
        if first.has_readings:
            whose = f", in {first.run.name}" * (len(runs) > 1)
            told += f" The {'nearest' if first.best else 'last'} was {first.describe()}{whose}."
        elif found is not None:
            told += f" There is no reading of `{condition.metric}`."
            told += f" {self._suggest(found)}" if found or not self._open else ""
        if any(each.extremes and not each.extremes["is_complete"] for each in runs):
            told += " Only a part of its output has been read so far. The same command reads on."
        return Outcome(runs, 75 if self._open else 125, told, found)

    def _read(self, group: list[LocatedRun]) -> bool:
        """True if the host has more to read."""
        refs, has_more, unread = [run.ref for run in group], False, None
        request = requests.metrics.extremes(refs=refs, metric=self._condition.metric, patience=READ_SECONDS)
        for run, (item, _) in zip(group, list(group[0].channel.stream(request)), strict=True):
            if why := cast(Unread, item).get("unread"):
                unread = OffsiteError(f"The metrics of {run.name} cannot be read.", why, "See `offsite ps`.", "unread")
                continue
            extremes = cast(Extremes, item)
            self._known[run.status["id"]] = Progress(run, self._condition, extremes)
            has_more = has_more or not extremes["is_complete"]
            if extremes["is_complete"] and run.status["ended"]:  # which was known before the reading began
                del self._open[run.status["id"]]
        if unread:
            raise unread
        return has_more

    def _recover(self, group: list[LocatedRun], error: OffsiteError) -> None:
        ended = [run for run in group if run.status["ended"] and run.status["id"] in self._open]
        if error.code == "unread":  # a live run may be on its way to another host
            is_lasting = bool(ended) or self.failures > 5
        else:
            is_gone = bool(ended) and self.failures > 0 and group[0].provider.makes_machines
            is_lasting = is_gone or not may_pass(error)
        if is_lasting:
            raise error
        if isinstance(error, UnreachableError):
            self._reporter.note(f"{error.fact} The run does not depend on it. Trying again.")
        if group[0].provider.makes_machines:  # the machine may have gone, leaving its records elsewhere
            self._update(list(map(refresh, ended)))

    def _update(self, runs: list[LocatedRun]) -> None:
        for run in runs:
            key = run.status["id"]
            self._open[key], self._known[key] = run, self._known[key]._replace(run=run)

    def _other_metrics(self) -> list[str] | None:
        """None if the metric has a reading, or if that is not known."""
        known = self._known.values()
        if any(each.has_readings or not each.extremes or not each.extremes["is_complete"] for each in known):
            return None
        started = [each.run for each in known if each.run.status["started_at"]]
        found = find_metrics(started[:20], Reporter()).names
        return [name for name in found if name != self._condition.metric]

    def _suggest(self, found: list[str]) -> str:
        near = nearest(self._condition.metric, found)
        return f"Did you mean `{near}`? " * bool(near) + describe_found(found)


def _whole(count: float | None) -> float | None:
    return int(count) if count is not None and count.is_integer() else count
