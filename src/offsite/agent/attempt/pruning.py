"""Early stopping: a trial goes on only while it is among the best of those that have reached its last rung."""

import contextlib
import hashlib
import json
import math
import time
from typing import Dict, Iterator, List, Optional, Set, Tuple

from offsite.agent.metrics.reports import Reports, RungSeries
from offsite.agent.runs.standings import MEMBERS, Decision, Entry, Standings
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.metrics.halving import group_of, place_of, places_that_go_on
from offsite.shared.records.endings import WENT_WELL, make_end, outcome_of
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End

from .monitor import Monitor

# Between two looks: a share of the time that the command has run, within these limits.
PAUSE_SHARE, SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 0.05, 5.0
READING_SECONDS, LAST_READING_SECONDS = 0.5, 10.0  # the supervisor has other things to do
FINISHED = "finished"  # beside the rungs: how many reports the trials that succeeded have made
Entries = Set[Tuple[str, Entry]]  # each with its folder


def is_judged(attempt: Attempt) -> bool:
    """Not the rerun of one trial, nor a trial that the user has resumed after it was pruned or had succeeded."""
    if "/" not in attempt.run.name:
        return False
    attempts = [Attempt(attempt.run, number) for number in reversed(attempt.run.numbers())]
    for each in (each for each in attempts if not each.moved()):
        end = each.end()
        if end and outcome_of(end) in WENT_WELL:
            return False
        if not each.spec["resumed"]:
            break
    return True


class PruningMonitor(Monitor):
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.job = attempt, attempt.spec["job"]
        self.standings, self.reports = Standings(attempt.run), Reports(attempt, self.job)
        self.own = self._entry_of(attempt)
        self.began: Optional[float] = None
        self.recorded: Optional[Entries] = None  # until this attempt has a report
        self.table: Optional[str] = None
        self.earlier_trials: Iterator[None] = iter(())
        self.has_complained = False
        if attempt.number > 1:  # before the command starts, so that what earlier attempts said cuts nothing
            with self._noting_failure():
                self.reports.read_on(False, math.inf)
        self.reports.series.seen_before = self.reports.series.seen
        self.old_position, self.old_divergence = self.reports.series.position, self.reports.series.diverged()

    def look(self) -> Optional[End]:
        now, effort, message = time.monotonic(), time.process_time(), None
        with self._noting_failure():
            message = self._why_cut(now + READING_SECONDS)
        self.began = self.began or now
        pause = min(max(PAUSE_SHARE * (now - self.began), SHORTEST_PAUSE), LONGEST_PAUSE)
        # A `metrics_file` may have to be looked for in a large folder.
        self.look_at = time.monotonic() + max(pause, 10 * (time.process_time() - effort))
        return make_end("pruned", message) if message else None

    def finish(self, end: End) -> None:
        has_succeeded = end["state"] == "succeeded"
        with self._noting_failure():
            if has_succeeded:
                self._spare_group(self.own)
            self._record(time.monotonic() + LAST_READING_SECONDS, True, has_succeeded)
        name, reports, after = self.reports.series.name, self.reports.series.reports, self.job["early_stop_after"]
        if end["state"] in ("succeeded", "timed_out") and reports < after:
            had = f"only {reports}" if reports else "none"
            self.attempt.note(f"--early-stop judges a trial after {after} reports of `{name}`, and this one has {had}.")

    def _why_cut(self, deadline: float) -> Optional[str]:
        is_grouped = bool(self.job["mean_over"])
        if is_grouped and not self.began:
            self.standings.add(MEMBERS, self.own)
        has_reported = self._record(deadline, False, False)
        diverged = self._divergence() if has_reported else None
        if not is_grouped:
            why = diverged or (self._shortfall() if has_reported else None)
            return why and f"Pruned {why}."
        decision = self.standings.decision(self.own.group)
        why = diverged or (self._shortfall() if has_reported and not decision else None)
        if why and not decision:
            cause = f"{why} in {self.attempt.run.name}" if diverged else why
            decision = self.standings.decide(self.own.group, Decision(cut=f"Pruned with its group {cause}."))
        return f"Pruned {diverged}." if diverged else decision["cut"] if decision else None

    def _divergence(self) -> Optional[str]:
        series = self.reports.series
        diverged = series.diverged()
        if not diverged or diverged == self.old_divergence:
            return None
        return f"at report {diverged[0]}, where {series.name} was {json.dumps(float(diverged[1]))}"

    def _shortfall(self) -> Optional[str]:
        """Asked at every look, because the first trials to reach a rung have nothing to be compared with yet."""
        series = self.reports.series
        reached = sorted(series.at_rungs(False))
        if not reached:
            return None
        values: Dict[str, Dict[str, float]] = {}
        for entry in self.standings.entries(f"{self.table}/{reached[-1]}"):
            values.setdefault(entry.group, {})[entry.trial] = float(entry.value)
        own = values.get(self.own.group)
        place = place_of(_mean(own), map(_mean, values.values()), series.goal) if own else 1
        if not own or place == 1:
            return None
        entrants = len({entry.group for entry in self.standings.entries(f"{self.table}/{reached[0]}")})
        places = places_that_go_on(entrants, self.job["early_stop_factor"], len(reached))
        if place <= places or self._is_at_last_report() or self._awaits_members(own):
            return None
        value = f"{series.name} was" if len(own) == 1 else f"the mean {series.name} of {len(own)} trials was"
        standing = f"place {place} of {len(values)}, and only the best {'goes' if places == 1 else f'{places} go'} on"
        return f"at report {reached[-1]}, where {value} {_mean(own):.6g}: {standing}"

    def _is_at_last_report(self) -> bool:
        finished = self.standings.entries(f"{self.table}/{FINISHED}")
        return any(entry.value == str(self.reports.series.reports) for entry in finished)

    def _awaits_members(self, arrived: Dict[str, float]) -> bool:
        """Those that are running. One that has yet to start may be waiting for this trial's GPU."""
        members = self.standings.entries(MEMBERS) if self.job["mean_over"] else []
        behind = [each.trial for each in members if each.group == self.own.group and each.trial not in arrived]
        attempts = [run.top() for run in map(self.standings.run_of, behind) if run.numbers()]
        return any("keeper" in attempt.started() and not attempt.end() for attempt in attempts)

    def _spare_group(self, member: Entry) -> None:
        """Once one of its trials has finished, the others could only be pruned apart from it."""
        if self.job["mean_over"]:
            self.standings.add(MEMBERS, member)
            self.standings.decide(member.group, Decision(cut=None))

    def _record(self, deadline: float, has_ended: bool, has_succeeded: bool) -> bool:
        """Brings the trial's entries up to date. False if there is nothing of this attempt to judge yet."""
        if not self.reports.read_on(has_ended, deadline):
            return False
        series = self.reports.series
        if series.is_log and self.attempt.log not in series.holders:  # as while a metrics file is begun anew
            return False
        if self.recorded is None:
            if not series.reports or series.position == self.old_position:
                return False
            self.recorded = self._of_earlier_attempts()
        table = self._table_for(series)
        if table != self.table and self.standings.make_folder(table):
            self.earlier_trials = self._record_earlier_trials(table)
        self.table = table
        entries = _entries(table, series, self.own, has_ended, has_succeeded)
        for folder, entry in entries - self.recorded:
            self.standings.add(folder, entry)
        for folder, entry in self.recorded - entries:  # a resumed attempt has gone back before these
            self.standings.remove(folder, entry)
        self.recorded = entries
        for _ in self.earlier_trials:
            if time.monotonic() > deadline:
                break
        return True

    def _of_earlier_attempts(self) -> Entries:
        folders = self.standings.folders_with_entries() if self.attempt.number > 1 else []
        listed = ((folder, each) for folder in folders if folder != MEMBERS for each in self.standings.entries(folder))
        return {(folder, entry) for folder, entry in listed if entry.trial == self.own.trial}

    def _record_earlier_trials(self, table: str) -> Iterator[None]:
        """Those that ran before the sweep had this metric and these rungs. It pauses wherever it yields."""
        for run in map(self.standings.run_of, self.standings.trials()):
            yield
            with contextlib.suppress(OffsiteError):  # a damaged run
                attempt = run.latest()
                end = attempt.end()
                if not end:
                    continue
                reports, entry = Reports(attempt, self.job), self._entry_of(attempt)
                while not reports.read_on(True, time.monotonic() + READING_SECONDS):
                    yield
                if end["state"] == "succeeded":
                    self._spare_group(entry)
                if self._table_for(reports.series) == table:
                    for each in _entries(table, reports.series, entry, True, end["state"] == "succeeded"):
                        self.standings.add(*each)

    def _table_for(self, series: RungSeries) -> str:
        """Values are compared only with those that were read, and grouped, in the same way."""
        rule = [self.job["early_stop_after"], self.job["early_stop_factor"], sorted(self.job["mean_over"])]
        return _digest([series.name, series.is_log, *rule])

    def _entry_of(self, attempt: Attempt) -> Entry:
        trial, over = attempt.run.name.partition("/")[2], self.job["mean_over"]
        return Entry(trial, _digest(group_of(attempt.spec["settings"], over)) if over else trial, "")

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A full disk must not end the job."""
        try:
            yield
        except (OffsiteError, OSError) as error:
            if not self.has_complained:
                self.attempt.note(f"--early-stop could not judge this trial, which goes on. {as_error(error)}")
            self.has_complained = True


def _entries(table: str, series: RungSeries, trial: Entry, has_ended: bool, has_succeeded: bool) -> Entries:
    values: List[Tuple[object, float]] = list(series.at_rungs(has_ended).items())
    values += [(FINISHED, series.reports)] if has_succeeded else []
    return {(f"{table}/{folder}", trial._replace(value=repr(value))) for folder, value in values}


def _mean(values: Dict[str, float]) -> float:
    return sum(values.values()) / len(values)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
