"""Has Optuna choose a search's next sample. It is told everything anew each time, so nothing of it is stored."""

import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from offsite.config.documents import Table
from offsite.config.sweeps.distributions import Choice, Numbers, random_samples
from offsite.config.sweeps.trials import Sweep
from offsite.config.sweeps.value_text import as_texts
from offsite.shared.errors import UsageError

EDGE = 1e-6  # a normal distribution has no value at 0 or 1
TRIES = 20  # to get a sample that is new


class Outcome(NamedTuple):
    """What became of one sample."""

    settings: dict[str, str]  # the sampled ones
    state: Literal["live", "finished", "cut_short"]
    loss: float | None  # lower is better


def require_optuna(source: str) -> None:
    if not importlib.util.find_spec("optuna"):
        hint = "Install it beside offsite with `pip install 'offsite[optuna]'`, or change the method to random."
        raise UsageError(f"{source} has `method: bayes`, which needs Optuna on this machine.", "", hint, "no_optuna")


def is_sampled(key: str, sampled: Iterable[str]) -> bool:
    """A choice among tables gives several settings."""
    return any(key == name or key.startswith(name + ".") for name in sampled)


class Chooser:
    """Optuna sees a number as its place from 0 to 1 in its distribution, so it serves every distribution alike."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._places: dict[object, dict[str, float] | None] = {}

    def next_sample(self, outcomes: Sequence[Outcome]) -> Table | None:
        """None if every sample has been tried."""
        space, tried = self._sweep.space, [each.settings for each in outcomes]
        ended = sum(each.state != "live" for each in outcomes)
        is_informed = ended >= min(10, max(3, self._sweep.samples // 4))
        ask = self._study(outcomes) if is_informed else None
        asked = (ask() for _ in range(TRIES)) if ask else ()
        samples = itertools.chain(asked, random_samples(space, self._sweep.seed))
        return next((sample for sample in samples if not any(_has(each, sample) for each in tried)), None)

    def _study(self, outcomes: Sequence[Outcome]) -> Callable[[], Table]:
        import optuna
        from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
        from optuna.trial import TrialState, create_trial

        space = self._sweep.space
        kinds: dict[str, BaseDistribution] = {
            key: CategoricalDistribution(range(len(each.values)))
            if isinstance(each, Choice)
            else FloatDistribution(EDGE, 1 - EDGE)
            for key, each in space.items()
        }
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings(action="ignore"):  # constant_liar is called experimental
            seed = (self._sweep.seed + len(outcomes)) % 2**32  # all that NumPy takes
            sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, constant_liar=True)
            study = optuna.create_study(sampler=sampler)
        optuna.logging.set_verbosity(verbosity)
        for settings, state, loss in outcomes:
            if (places := self._places_of(settings)) is None:
                continue
            if state == "live":
                trial = create_trial(state=TrialState.RUNNING, params=places, distributions=kinds)
            elif state == "finished" and loss is not None:
                trial = create_trial(value=loss, params=places, distributions=kinds)
            else:  # Optuna would pass over a failed trial, but it ranks a pruned one last
                steps = {} if loss is None else {0: loss}
                trial = create_trial(
                    state=TrialState.PRUNED, params=places, distributions=kinds, intermediate_values=steps
                )
            study.add_trial(trial)

        def ask() -> Table:
            places = study.ask(kinds).params
            return {
                key: each.values[places[key]] if isinstance(each, Choice) else each.at(places[key])
                for key, each in space.items()
            }

        return ask

    def _places_of(self, settings: dict[str, str]) -> dict[str, float] | None:
        """None for a sample from before the space was narrowed."""
        if (pairs := frozenset(settings.items())) not in self._places:
            places = {key: _place(key, each, settings) for key, each in self._sweep.space.items()}
            known = {key: place for key, place in places.items() if place is not None}
            self._places[pairs] = known if len(known) == len(places) else None
        return self._places[pairs]


def _has(settings: dict[str, str], sample: Table) -> bool:
    return as_texts(sample).items() <= settings.items()


def _place(key: str, distribution: Choice | Numbers, settings: dict[str, str]) -> float | None:
    """The index of a choice, or the middle of the places that give the number."""
    if isinstance(distribution, Choice):
        return next((index for index, each in enumerate(distribution.values) if _has(settings, {key: each})), None)
    try:
        number = float(settings[key])
    except (KeyError, ValueError):
        return None

    def first(holds: Callable[[float], bool]) -> float:
        low, high = EDGE, 1 - EDGE
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (low, middle) if holds(float(distribution.at(middle))) else (middle, high)
        return high

    if not float(distribution.at(EDGE)) <= number <= float(distribution.at(1 - EDGE)):
        return None
    return (first(lambda each: each >= number) + first(lambda each: each > number)) / 2
