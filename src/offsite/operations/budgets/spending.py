"""Turns runs, machines and launches under way into figures for a period."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from offsite.backends.provider import MachineSpan
from offsite.shared.text import some_of

from .asking import Answers, latest_end
from .tally import Demand, KnownRun, Tally

Measure = Literal["gpu_hours", "cost", "live_runs"]
MEASURES: tuple[Measure, ...] = ("gpu_hours", "cost", "live_runs")


class Charge(NamedTuple):
    """GPUs and a price for a stretch of time, and for the seconds that may follow it."""

    name: str  # of a run, a sweep or a machine
    gpus: float
    hourly: float = 0
    since: float = 0
    until: float = 0
    ahead: float = 0
    runs: int = 0  # that are live

    def spent(self, measure: Measure, start: float) -> float:
        return self._rate(measure) * max(0, self.until - max(self.since, start)) / 3600

    def reserved(self, measure: Measure) -> float:
        return self.runs if measure == "live_runs" else self._rate(measure) * self.ahead / 3600

    def _rate(self, measure: Measure) -> float:
        return self.gpus if measure == "gpu_hours" else self.hourly if measure == "cost" else 0


class Spending:
    def __init__(self, answers: Answers, tally: Tally, stopping: Collection[str] = ()) -> None:
        """The runs with the ids in `stopping` count as if they had just ended."""
        self._answers, self._tally, self._machines = answers, tally, answers.machines()
        self.now = time.time()
        self._unlimited: list[str] = []
        self.charges = [charge for run in tally.runs.values() for charge in self._of_run(run, stopping)]
        self.charges += map(self._of_machine, self._machines)
        self.charges += [charge for each in tally.reservations.values() for charge in self.charges_of(each.demand)]

    def spent(self, measure: Measure, per: float) -> float:
        return sum(charge.spent(measure, self.now - per) for charge in self.charges)

    def reserved(self, measure: Measure) -> float:
        return sum(charge.reserved(measure) for charge in self.charges)

    def by_name(self) -> dict[str, list[Charge]]:
        named: dict[str, list[Charge]] = {}
        for charge in self.charges:
            named.setdefault(charge.name, []).append(charge)
        return named

    def charges_of(self, demand: Demand) -> Iterator[Charge]:
        """Less the runs that have begun, and a machine that is up, since those count by themselves."""
        known, machine = self._tally.runs, demand.machine
        runs = sum(run not in known or known[run].use["attempt"] < first for run, first in demand.runs.items())
        yield Charge(demand.name, demand.gpus * runs, ahead=(demand.limit or 0) * demand.attempts, runs=runs)
        if machine and not any(span.terms.id == machine.id and span.until is None for span in self._machines):
            yield Charge(demand.name, machine.gpus, machine.hourly or 0, ahead=machine.seconds)

    def notices(self, measures: Sequence[Measure], per: float) -> list[str]:
        """What these figures leave out, or are not sure of."""
        notices = list(self._answers.notices)
        if self._unlimited and "gpu_hours" in measures:
            names = some_of(sorted(set(self._unlimited)), 4)
            notices.append(f"Without a time limit, only the hours so far are counted for {names}.")
        for span in self._machines if "cost" in measures else ():
            if span.terms.hourly is None and (span.until or self.now) > self.now - per:
                fact = f"The price of {span.terms.shape} is not known, so the cost leaves those machines out."
                notices.append(f"{fact} {span.terms.price_cure}")
        return list(dict.fromkeys(notices))

    def _of_run(self, run: KnownRun, stopping: Collection[str]) -> Iterator[Charge]:
        name, live = run.use["name"].partition("/")[0], run.use["live"]
        for since, until, gpus in run.use["spans"]:
            yield Charge(name, gpus, 0, since, until)
        if not live:
            return
        since = min(live["since"] or self.now, self.now)  # a host's clock may be ahead
        until = min(self.now, (run.site in self._answers.silent and latest_end(live)) or self.now)
        charge = Charge(name, live["gpus"], 0, since, until)
        if run.use["id"] in stopping:
            yield charge
            return
        if live["gpus"] and not live["limit"]:
            self._unlimited.append(name)
        limit = live["limit"] or 0
        left = limit * (1 + live["further"]) - (until - since)
        # Further attempts have their whole limit, unless the host is silent and they may already have had it.
        yield charge._replace(
            ahead=max(left, 0 if run.site in self._answers.silent else limit * live["further"]), runs=1
        )

    def _of_machine(self, span: MachineSpan) -> Charge:
        since = min(span.since, self.now)
        ahead = 0 if span.until else max(0, since + span.terms.seconds - self.now)
        return Charge(span.name, span.terms.gpus, span.terms.hourly or 0, since, span.until or self.now, ahead)


def amount(measure: Measure, value: float, smallest: float = 1) -> str:
    """With two decimals, or as many as it takes to show a difference of `smallest`."""
    text = f"{value:,.{max(2, math.ceil(-math.log10(smallest or 1)))}f}"
    return f"${text}" if measure == "cost" else text.rstrip("0").rstrip(".")
