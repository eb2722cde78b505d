"""What `offsite usage` says. The keys are those of --json."""

from collections.abc import Callable, Sequence
from typing import TypedDict

from offsite.config.keys import Budget
from offsite.operations.runs.workspace import Workspace

from .asking import Answers
from .guard import limits_of
from .spending import MEASURES, Charge, Measure, Spending
from .tally import TallyFile

LARGEST = 10
DIGITS = 6


class Amounts(TypedDict):
    gpu_hours: float
    cost: float  # in US dollars


class Spender(Amounts):
    name: str  # of a run, a sweep, a hold or a cloud machine
    reserved: Amounts


class BudgetLimit(TypedDict):
    key: Measure
    limit: float
    per: float | None  # in seconds; None for `live_runs`
    spent: float
    reserved: float  # what live runs and machines may still take, or the number of live runs
    left: float
    file: str


class Usage(Amounts):
    """`gpu_hours` and `cost` were spent in the last `per` seconds."""

    project: str
    per: float
    reserved: Amounts
    live_runs: int
    budget: list[BudgetLimit]
    largest: list[Spender]
    reachable: bool  # False if the last known figures of a target stand in for it
    notices: list[str]


def usage(workspace: Workspace) -> Usage:
    """Over the budgets' longest period, or a week."""
    file, budgets = TallyFile(workspace.project.name), workspace.config.budgets
    answers = Answers(workspace, file)
    with file.locked(may_write=True) as tally:
        answers.update(tally)
        spending = Spending(answers, tally)
    per = max((budget.per for budget in budgets.values()), default=Budget().per)
    start, charges = spending.now - per, spending.charges
    spenders: list[Spender] = [
        {"name": name, **_spent(own, start), "reserved": _reserved(own)} for name, own in spending.by_name().items()
    ]
    return {
        "project": workspace.project.name,
        "per": per,
        **_spent(charges, start),
        "reserved": _reserved(charges),
        "live_runs": int(spending.reserved("live_runs")),
        "budget": [_limit(spending, *each) for each in limits_of(budgets)],
        "largest": sorted((each for each in spenders if any(_size(each))), key=_size, reverse=True)[:LARGEST],
        "reachable": not answers.silent,
        "notices": spending.notices(MEASURES, per),
    }


def _limit(spending: Spending, file: str, key: Measure, limit: float, per: float) -> BudgetLimit:
    spent, reserved = spending.spent(key, per), spending.reserved(key)
    return {
        "key": key,
        "limit": limit,
        "per": None if key == "live_runs" else per,
        "spent": round(spent, DIGITS),
        "reserved": round(reserved, DIGITS),
        "left": round(max(0, limit - spent - reserved), DIGITS),
        "file": file,
    }


def _spent(charges: Sequence[Charge], start: float) -> Amounts:
    return _amounts(lambda measure: sum(charge.spent(measure, start) for charge in charges))


def _reserved(charges: Sequence[Charge]) -> Amounts:
    return _amounts(lambda measure: sum(charge.reserved(measure) for charge in charges))


def _amounts(total: Callable[[Measure], float]) -> Amounts:
    return {"gpu_hours": round(total("gpu_hours"), DIGITS), "cost": round(total("cost"), DIGITS)}


def _size(spender: Spender) -> tuple[float, float]:
    return spender["gpu_hours"] + spender["reserved"]["gpu_hours"], spender["cost"] + spender["reserved"]["cost"]
