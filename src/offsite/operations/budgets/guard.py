"""Refuses what could pass a budget, and keeps the room for what is let through."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from offsite.backends.provider import MachineQuote
from offsite.channel.reporter import Reporter
from offsite.config.keys import Budget
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import BusyError, UsageError
from offsite.shared.text import format_duration, some_of
from offsite.shared.usage import LiveUse, RunUse

from .asking import Answers, site_of
from .spending import MEASURES, Charge, Measure, Spending, amount
from .tally import Demand, KnownRun, Reservation, TallyFile

if TYPE_CHECKING:
    from filelock import BaseFileLock

ROUNDING = 1e-7


class Admission:
    """Making one checks the demand, and reserves it until `close`. A dry run reserves nothing."""

    def __init__(self, workspace: Workspace, demand: Demand, dry_run: bool, stopping: Collection[str] = ()) -> None:
        self._workspace, self._demand, self._key = workspace, demand, names.new_id()
        self._file = TallyFile(workspace.project.name)
        self._lock: BaseFileLock | None = None
        budgets = workspace.config.budgets
        _require_price(budgets, demand.machine)
        answers = Answers(workspace, self._file)
        with self._file.locked(may_write=not dry_run) as tally:
            answers.update(tally)
            spending = Spending(answers, tally, stopping)
            limits = [_Limit(*each, spending, list(spending.charges_of(demand))) for each in limits_of(budgets)]
            passed = [limit for limit in limits if limit.is_passed]
            if not passed and not dry_run:
                self._lock = self._file.hold(self._key)
                tally.reservations[self._key] = Reservation(demand, time.time())
        self.notices = spending.notices([limit.measure for limit in limits], max(each.per for each in budgets.values()))
        if passed:
            raise _refusal(demand, passed, self.notices)
        self.notices += [limit.outlook() for limit in limits if dry_run and limit.wanted]

    def close(self, started: Sequence[LocatedRun] = ()) -> None:
        """Without the runs that `started`, the reservation stays until a host has said what became of them."""
        if not self._lock:
            return
        try:
            with contextlib.suppress(OSError), self._file.locked(may_write=bool(started)) as tally:
                for run in started:
                    known = tally.runs.get(run.status["id"])
                    if not known or known.use["attempt"] < run.status["attempt"]:
                        tally.runs[run.status["id"]] = self._as_launched(run, known)
                self._lock.release()
                tally.reservations.pop(self._key, None)
        finally:
            self._lock.release()
            self._lock = None

    def _as_launched(self, run: LocatedRun, known: KnownRun | None) -> KnownRun:
        demand, status = self._demand, run.status
        since = None if status["state"] == "queued" else time.time()
        gpus = 0 if run.provider.makes_machines else demand.gpus
        live: LiveUse = {"gpus": gpus, "since": since, "limit": demand.limit, "further": demand.attempts - 1}
        spans = known.use["spans"] if known else []
        use: RunUse = {"id": status["id"], "name": run.name, "attempt": status["attempt"], "spans": spans, "live": live}
        return KnownRun(use, site_of(self._workspace, run.endpoint), is_guess=True)


@contextlib.contextmanager
def machine_admitted(
    workspace: Workspace, name: str, machine: MachineQuote | None, dry_run: bool, reporter: Reporter
) -> Iterator[None]:
    """Around the making or starting of a kept machine."""
    if not workspace.config.budgets:
        yield
        return
    with contextlib.closing(Admission(workspace, Demand(name=name, machine=machine), dry_run)) as admission:
        for notice in admission.notices:
            reporter.note(notice)
        yield


def limits_of(budgets: dict[str, Budget]) -> Iterator[tuple[str, Measure, float, float]]:
    """Each one's file, measure, limit and period. All of them must hold."""
    for file, budget in budgets.items():
        for measure in MEASURES:
            if (limit := getattr(budget, measure)) is not None:
                yield file, measure, limit, budget.per


class _Limit:
    def __init__(
        self, file: str, measure: Measure, most: float, per: float, spending: Spending, wanted: list[Charge]
    ) -> None:
        self.file, self.measure, self.most, self.per, self._spending = file, measure, most, per, spending
        self.spent, self.reserved = spending.spent(measure, per), spending.reserved(measure)
        self.wanted = sum(charge.reserved(measure) for charge in wanted)
        self._excess = self.spent + self.reserved + self.wanted - most
        self.is_passed = bool(self.wanted) and self._excess > ROUNDING

    def __str__(self) -> str:
        if self.measure == "live_runs":
            return f"{self.most:g} live run{'s' * (self.most != 1)}"
        unit = "" if self.measure == "cost" else " GPU-hour" + "s" * (self.most != 1)
        return f"{self._shown(self.most)}{unit} in {format_duration(self.per)}"

    def figures(self) -> str:
        named = self._spending.by_name().items()
        holders = sorted((-sum(charge.reserved(self.measure) for charge in own), name) for name, own in named)
        who = some_of([name for share, name in holders if share], 4)
        reserved, wanted = self._shown(self.reserved), self._shown(self.wanted)
        if self.measure == "live_runs":
            return f"live_runs: {reserved} live{f' ({who})' * bool(who)}, and this adds {wanted}. Set in {self.file}."
        left = self._shown(max(0, self.most - self.spent - self.reserved))
        return (
            f"{self.measure}: {self._shown(self.spent)} spent, {reserved} reserved{f' ({who})' * bool(who)}, "
            f"{left} left, and this could take {wanted}. Set in {self.file}."
        )

    def outlook(self) -> str:
        left = self._shown(max(0, self.most - self.spent - self.reserved - self.wanted))
        return f"Of the budget of {self}, this could take {self._shown(self.wanted)}, which would leave {left}."

    def _shown(self, value: float) -> str:
        return amount(self.measure, value, min(self.most / 10 or 1, self._excess if self.is_passed else 1))


def _require_price(budgets: dict[str, Budget], machine: MachineQuote | None) -> None:
    for file, measure, _, _ in limits_of(budgets):
        if measure == "cost" and machine and machine.hourly is None:
            fact = f"The budget cannot be checked, because the price of {machine.shape} is not known."
            raise UsageError(fact, f"`cost` is set in {file}.", machine.price_cure, "unknown_price")


def _refusal(demand: Demand, passed: Sequence[_Limit], notices: Sequence[str]) -> BusyError:
    fact = f"{demand.name} could pass the project's budget of {' and of '.join(dict.fromkeys(map(str, passed)))}."
    if any(limit.wanted > limit.most + ROUNDING for limit in passed):
        hint = "It is more than the whole budget, so waiting does not help. Ask for less."
    elif all(limit.measure == "live_runs" for limit in passed):
        hint = "Wait until a run has ended, or stop one. `offsite ps` lists them."
    else:
        hint = "Ask for less time or fewer GPUs, or try again later. `offsite usage` shows what counts."
    return BusyError(fact, "\n".join([*(limit.figures() for limit in passed), *notices]), hint, "over_budget")
