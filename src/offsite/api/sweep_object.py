"""A sweep, as a program sees it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, overload

from offsite.operations.launching.launch import Launch
from offsite.operations.runs import find
from offsite.operations.runs.refreshing import with_earlier_trials
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.records.endings import outcome_of
from offsite.shared.records.needs import failures
from offsite.shared.text import some_of

from .arguments import Duration, Place, Texts
from .launched import Launched
from .run_object import Run
from .session import client, warn
from .waiting import Tracked, take, wait_for

if TYPE_CHECKING:
    from .comparing import Comparison


class Sweep(Launched, Sequence[Run]):
    """A sweep's trials, in order, each a `Run`. `offsite.sweep` and `offsite.get_sweep` return one."""

    def __init__(self, runs: Sequence[find.LocatedRun], on: str | None = None) -> None:
        self._trials, self._on = list(map(Run, sorted(runs, key=_number))), on

    def __repr__(self) -> str:
        """With the states that were last seen."""
        counts = Counter(outcome_of(trial._run.status) for trial in self)
        return f"<Sweep {self.name}: {', '.join(f'{count:,} {state}' for state, count in counts.items())}>"

    def __len__(self) -> int:
        return len(self._trials)

    @overload
    def __getitem__(self, index: int) -> Run: ...
    @overload
    def __getitem__(self, index: slice) -> list[Run]: ...
    def __getitem__(self, index: int | slice) -> Run | list[Run]:
        return self._trials[index]

    @property
    def name(self) -> str:
        """Its trials are called NAME/00, NAME/01 and so on."""
        return self._trials[0]._run.group

    @property
    def state(self) -> str:
        """queued or running, then succeeded, or else the state of the first trial that failed it. Asks the hosts."""
        with client.task("ask"):
            statuses = [run.status for run in self._current()]
        if live := {status["state"] for status in statuses if status["ended"] is False}:
            return "queued" if live == {"queued"} else "running"
        return next((status["state"] for status in failures(statuses)), "succeeded")

    @property
    def ended(self) -> bool:
        """Whether every trial has. Asks the hosts."""
        return self.state not in ("queued", "running")

    def wait(self, timeout: Duration | None = None, *, until: str | None = None) -> Self:
        """Returns it once every trial has ended, or any has got as far as `until`. Raises BusyError after `timeout`."""
        with client.task("ask"):
            self._current()
        wait_for(self._trials, timeout, until=until)
        return self

    def pull(self, to: Place | None = None, *, code: bool = False, bwlimit: str | None = None) -> Path:
        """Fetches the results, and returns the folder that has a subfolder for each trial. `code` is as for a run."""
        return self._pull(to, None, code, bwlimit)

    def compare(self, metric: Texts | None = None, *, mean_over: Texts | None = None) -> "Comparison":
        """As `offsite.compare` of its trials."""
        from .comparing import compare

        return compare(self, metric=metric, mean_over=mean_over)

    def best(self, metric: str | None = None) -> Run:
        """The trial that `offsite show` ranks first, by the last reading of `metric` or of the sweep's own."""
        from offsite.operations.metrics.ranking import rank_trials

        with client.task("ask"):
            runs = self._current()
            ranking = rank_trials(runs, metric)
        for error in ranking.errors:  # the best may be among those
            raise error
        if not ranking.metric:
            hint = 'Name one, as in best("val_loss") or best("max:accuracy").'
            raise UsageError(f"{self.name} has no `metric` to rank its trials by.", "", hint, "no_metric")
        if not ranking.groups[0].rank:
            fact = f"No trial of {self.name} has succeeded with a reading of `{ranking.metric}`."
            raise OffsiteError(fact, repr(self), "Its compare() shows what each has reported.", "no_winner")
        if ranking.read_as:
            warn(f"Where a log has no plain `{ranking.metric}`, the ranking uses {some_of(ranking.read_as, 3)}.")
        if live := [run.name for run in runs if not run.status["ended"]]:
            warn(f"These trials have not ended, and are not ranked: {some_of(live, 5)}.")
        return next(trial for trial in self if trial.id == ranking.trials[0].status["id"])

    @classmethod
    def _from_launch(cls, launch: Launch) -> Self:
        with client.task("ask"):
            sweep = cls(with_earlier_trials(launch.runs))
            if launch.resolved.provider.makes_machines:  # its earlier trials are on other machines, or in a bucket
                sweep._current()
        return sweep._adopt(launch)

    @property
    def _members(self) -> Sequence[Tracked]:
        return self._trials

    def _current(self) -> list[find.LocatedRun]:
        """Trials may have been added or removed meanwhile."""
        runs = sorted(find.select(self._trials[0]._run.workspace, self.name, self._on, exact=True), key=_number)
        known = {trial.id: trial for trial in self._trials}
        if known.keys().isdisjoint(run.status["id"] for run in runs):
            hint = "If it was set aside, offsite.runs(all=True) lists its trials under their new names."
            raise UsageError(f"Another launch has taken the name of the sweep {self.name}.", "", hint, "no_run")
        take(self._trials, runs)
        self._trials = [known.get(run.status["id"]) or Run(run) for run in runs]
        return runs

    def _name_now(self) -> str:
        with client.task("ask"):
            return self._current()[0].group


def _number(run: find.LocatedRun) -> int:
    return int(run.name.partition("/")[2] or 0)
