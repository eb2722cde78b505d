"""The distributions of a search, and samples of them that depend on nothing but the seed."""

import bisect
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from offsite.config.documents import Table, Unquoted
from offsite.config.text import suggestion
from offsite.config.values import split_choices
from offsite.shared.errors import UsageError

from .value_text import as_json

KINDS = ("loguniform", "uniform", "int", "choice")
DIGITS = 4
LARGEST_INTEGER = 10**15  # a float holds every integer up to here


class Choice(NamedTuple):
    values: Sequence[object]
    limits: Sequence[float] = ()  # the running totals of their probabilities, if those differ

    def at(self, share: float) -> object:
        if self.limits:
            return self.values[bisect.bisect_left(self.limits, share * self.limits[-1])]
        return self.values[int(share * len(self.values))]


class Numbers(NamedTuple):
    """`at` gives the number below which that share of the samples lies, as it is written in a command."""

    at: Callable[[float], Unquoted]


Space = dict[str, Choice | Numbers]


def parse_distribution(key: str, text: str) -> Choice | Numbers:
    """As in loguniform:1e-5,1e-2."""
    where = f"--search {key}={text[:80]}"
    kind, colon, rest = (part.strip() for part in text.partition(":"))
    kind, items = kind.lower(), split_choices(rest)
    if not colon:
        hint = f"Write {key}=loguniform:1e-5,1e-2, or use uniform:LOW,HIGH, int:LOW,HIGH or choice:A,B."
        raise UsageError(f"{where} is not KEY=KIND:A,B.", hint=hint)
    if kind not in KINDS:
        raise UsageError(f"{where}: there is no distribution `{kind[:80]}`.", hint=suggestion(kind, KINDS))
    if kind == "choice":
        if not items:
            raise UsageError(f"{where} has no values.", hint=f"List them, as in {key}=choice:adam,sgd.")
        return Choice(list(map(Unquoted, items)))
    if len(items) != 2:
        raise UsageError(f"{where} needs two bounds.", hint=f"Write {kind}:LOW,HIGH, with a point in decimals.")
    low, high = (read_number(item, where) for item in items)
    return integers(low, high, where) if kind == "int" else between(low, high, kind == "loguniform", where)


def read_number(value: object, where: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not abs(number) < 1e300:
        raise UsageError(f"{where}: {str(value)[:80]!r} is not a finite number.", hint="Write it as 0.001 or 1e-3.")
    return number


def integers(low: float, high: float, where: str) -> Numbers:
    """With both ends."""
    _check_order(low, high, where)
    if low % 1 or high % 1 or max(-low, high) > LARGEST_INTEGER:
        hint = "Give whole numbers of up to 15 digits, or use uniform."
        raise UsageError(f"{where}: its bounds are not whole numbers in range.", hint=hint)
    return Numbers(lambda share: Unquoted(int(low) + int(share * (high - low + 1))))


def between(low: float, high: float, is_log: bool, where: str, step: float | None = None) -> Numbers:
    """Uniform, or uniform in the logarithm. With `step`, rounded to a multiple of it."""
    _check_order(low, high, where)
    if is_log and low <= 0:
        hint = "Give the values themselves and not their exponents, as in 1e-5 and 1e-2."
        raise UsageError(f"{where}: on a logarithmic scale, both bounds must be above 0.", hint=hint)
    start, end = (math.log(low), math.log(high)) if is_log else (low, high)
    digits = _digits(max(-low, high), high - low)

    def at(share: float) -> Unquoted:
        number = start + share * (end - start)
        number = math.exp(number) if is_log else number
        return _multiple(number, step) if step else Unquoted(min(max(float(f"{number:.{digits}g}"), low), high))

    return Numbers(at)


def normal(mean: float, deviation: float, is_log: bool, where: str, step: float | None = None) -> Numbers:
    from statistics import NormalDist

    if deviation < 0 or (is_log and mean + 9 * deviation > 700):
        raise UsageError(f"{where}: `mu` or `sigma` is out of range.", hint="On a log scale, both are exponents.")
    digits = _digits(1 if is_log else abs(mean), deviation)

    def at(share: float) -> Unquoted:
        number = mean + deviation * NormalDist().inv_cdf(share)
        number = math.exp(number) if is_log else number
        return _multiple(number, step) if step else Unquoted(float(f"{number:.{digits}g}"))

    return Numbers(at)


def beta(a: float, b: float, where: str, step: float | None = None) -> Numbers:
    """From a table of its density over log(x / (1 - x)), where that is smooth and has one peak for any a and b."""
    if not all(0.01 <= each <= 1e6 for each in (a, b)):
        raise UsageError(f"{where}: `a` or `b` is out of range.", hint="Both must be from 0.01 to 1,000,000.")

    def log_x(odds: float) -> float:
        return min(odds, 0) - math.log1p(math.exp(-abs(odds)))

    peak, width = math.log(a / b), math.sqrt(1 / a + 1 / a**2 + 1 / b + 1 / b**2) / 200
    logs = [a * log_x(odds) + b * log_x(-odds) for odds in (peak + width * (n - 2999.5) for n in range(6000))]
    totals = [0, *itertools.accumulate(math.exp(each - logs[3000]) for each in logs)]

    def at(share: float) -> Unquoted:
        n = bisect.bisect_left(totals, total := share * totals[-1])
        number = math.exp(log_x(peak + width * (n - 3000 - (totals[n] - total) / (totals[n] - totals[n - 1]))))
        return _multiple(number, step) if step else Unquoted(float(f"{number:.{_digits(number, 1 - number)}g}"))

    return Numbers(at)


def random_samples(space: Space, seed: int) -> Iterator[Table]:
    """No sample comes twice, so those of a small space come to an end.

    Each value comes from a hash of the seed, the setting's name and the draw's number, so it is the same on any
    version of Python, and whatever else is sampled.
    """
    seen: set[str] = set()
    repeats = 0
    for draw in itertools.count():
        sample = {key: each.at(_share(f"{seed} {key} {draw}")) for key, each in space.items()}
        if (text := as_json(sample)) not in seen:
            seen.add(text)
            repeats = 0
            yield sample
        elif (repeats := repeats + 1) > 1000 + 15 * len(seen):
            return


def _share(text: str) -> float:
    """Above 0 and below 1."""
    return (int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big") + 0.5) / 2**48


def _check_order(low: float, high: float, where: str) -> None:
    if low > high:
        raise UsageError(f"{where}: the lower bound is above the upper one.", hint="Swap them.")


def _digits(size: float, width: float) -> int:
    """A narrow range, such as 0.999 to 0.9999, needs more."""
    return DIGITS + int(math.log10(min(size / width, 1e13))) if 0 < width < size else DIGITS if width else 17


def _multiple(number: float, step: float) -> Unquoted:
    count = round(Decimal(number) / Decimal(step))
    return Unquoted(float(count * Decimal(str(step))) if step % 1 else count * int(step))
