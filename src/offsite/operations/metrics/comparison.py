"""Runs side by side: the settings in which they differ, and their metrics."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.config.project import Project
from offsite.config.text import nearest
from offsite.operations.inputs.blanking import Blanker
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.names import varying_keys
from offsite.operations.runs.pulled import PulledRun
from offsite.shared.errors import OffsiteError
from offsite.shared.metrics.answers import Curve, Readings, RunAnswer
from offsite.shared.metrics.readings import split_metric
from offsite.shared.records.defaults import load_spec
from offsite.shared.text import some_of

from .asking import ask_any
from .settings import settings_of

AnyRun = LocatedRun | PulledRun
MOST_UNASKED = 6  # metrics that are shown when none is asked for
NAMED = 5
NO_READINGS: Readings = {
    "summary": {
        "name": "",
        "longer_names": [],
        "is_mixed": False,
        "count": 0,
        "last": None,
        "lowest": None,
        "highest": None,
        "not_finite": 0,
        "files": 0,
        "is_complete": True,
    },
    "curve": None,
}


class Metric(NamedTuple):
    name: str
    is_highest_best: bool


class ComparedRun(NamedTuple):
    name: str  # which no other run of the comparison has
    run: AnyRun
    answer: RunAnswer | None  # None if it could not be read
    settings: dict[str, str]

    def readings(self, metric: Metric) -> Readings:
        return self.answer["metrics"][metric.name] if self.answer else NO_READINGS

    def best(self, metric: Metric) -> float | None:
        summary = self.readings(metric)["summary"]
        best = summary["highest"] if metric.is_highest_best else summary["lowest"]
        return math.nan if best is None and summary["count"] else best


class Comparison(NamedTuple):
    runs: list[ComparedRun]
    metrics: list[Metric]
    keys: list[str]  # of the settings that differ
    notices: list[str]
    errors: list[OffsiteError]  # why some runs could not be read

    def curves(self, metric: Metric) -> tuple[str, list[list[tuple[float, float]]]]:
        """The name of an axis that all the runs have, and each run's points on it."""
        curves = [run.readings(metric)["curve"] or Curve(axis=None, points=[]) for run in self.runs]
        axes = {curve["axis"] for curve in curves if curve["points"]}
        axis = axes.pop() if len(axes) == 1 else None
        points = [[(at if axis else number, value) for number, at, value in curve["points"]] for curve in curves]
        return axis or "reading", points

    def require_readable(self) -> "Comparison":
        if not any(run.answer for run in self.runs):
            error = self.errors[0]
            hint = "A folder that was pulled can be given in place of the run's name."
            raise type(error)(error.fact, error.evidence, f"{error.hint} {hint}".strip(), error.code)
        return self


class FoundMetrics(NamedTuple):
    names: list[str]  # the runs' own first, and then the likeliest
    errors: list[OffsiteError]


def fault_in(metrics: Sequence[str]) -> str | None:
    """Why these cannot be asked for."""
    if not all(split_metric(metric)[0].strip() for metric in metrics):
        return "It needs a name, as in val_loss or max:accuracy."
    if len(set(map(split_metric, metrics))) > len(dict(map(split_metric, metrics))):
        return "A metric can have only one of max: and min:. Give each name once."
    return None


def find_metrics(runs: Sequence[AnyRun], reporter: Reporter) -> FoundMetrics:
    answers, errors = ask_any(runs, lambda refs: requests.metrics.names(refs=refs), lambda m: m.names_found(), reporter)
    own = [split_metric(each["own_metric"])[0] for each in answers if each and each["own_metric"]]
    counts = Counter(name for each in answers if each for name in each["names"])
    return FoundMetrics(list(dict.fromkeys([*own, *(name for name, _ in counts.most_common())])), errors)


def compare(
    project: Project, runs: Sequence[AnyRun], metrics: Sequence[str], points: int, reporter: Reporter
) -> Comparison:
    """Without `metrics`, by the first few that can be found. Each curve has about `points`, and there is none for 0."""
    runs = list({(run.status["id"] or run.name, run.status["attempt"]): run for run in runs}.values())
    found = None if metrics else find_metrics(runs, reporter).names
    goals = dict(map(split_metric, metrics or (found or [])[:MOST_UNASKED]))
    names = list(goals)
    answers, errors = ask_any(
        runs,
        lambda refs: requests.metrics.read(refs=refs, metrics=names, points=points),
        lambda metrics: metrics.read(names, points),
        reporter,
    )
    own = {split_metric(each["own_metric"]) for each in answers if each and each["own_metric"]}
    settings = _without_secrets([settings_of(each["choices"]) if each else {} for each in answers], project)
    comparison = Comparison(
        list(map(ComparedRun, _distinct_names(runs), runs, answers, settings)),
        [Metric(name, goal == "max" if goal else (name, "max") in own) for name, goal in goals.items()],
        varying_keys([each for each, answer in zip(settings, answers, strict=True) if answer]),
        [],
        errors,
    )
    if any(answers):
        comparison.notices.extend(_notices(comparison, found, reporter))
    return comparison


def _without_secrets(settings: list[dict[str, str]], project: Project) -> list[dict[str, str]]:
    """Blanked as in a pulled folder's record, since a table or a page is made to be passed on."""
    pairs = {pair for each in settings for pair in each.items()}
    blanker = Blanker(load_spec({"job": {}, "target": {}, "pairs": [dict([pair]) for pair in pairs]}), project)
    blanked = {value: blanker.value(value) for _, value in pairs}
    return [{key: blanked[value] for key, value in each.items()} for each in settings]


def _distinct_names(runs: Sequence[AnyRun]) -> list[str]:
    counts = Counter(run.name for run in runs)

    def apart(run: AnyRun) -> str:
        return str(run.folder) if isinstance(run, PulledRun) else f"{run.name} ({run.status['id']})"

    return [run.name if counts[run.name] == 1 else apart(run) for run in runs]


def _notices(comparison: Comparison, found: list[str] | None, reporter: Reporter) -> Iterator[str]:
    """A blank is always explained."""
    read = [run for run in comparison.runs if run.answer]
    patterns = {run.name: run.answer["unmatched"] for run in read if run.answer and run.answer["unmatched"]}
    if patterns:
        pattern = next(iter(patterns.values()))
        yield f"`metrics_file` ({pattern}) matches no file of {some_of(list(patterns), NAMED)}, so the log was read."
    if found is not None:
        yield describe_found(found) + (" Choose among them with --metric." if len(found) > MOST_UNASKED else "")
    for metric in comparison.metrics:
        lacking = [run.name for run in read if not run.readings(metric)["summary"]["count"]]
        if len(lacking) == len(read):
            found = find_metrics([run.run for run in read], reporter).names if found is None else found
            others = [name for name in found if name != metric.name]
            near = nearest(metric.name, others)
            hint = f"Did you mean `{near}`? " if near else ""
            yield f"No run has a reading of `{metric.name}`. {hint}{describe_found(others)}"
        elif lacking:
            yield f"There is no reading of `{metric.name}` for {some_of(lacking, NAMED)}."
        yield from _doubts(metric, read)
        if several := [r.name for r in read if r.readings(metric)["summary"]["files"] > r.run.status["attempt"]]:
            yield (
                f"Several files of {some_of(several, NAMED)} have `{metric.name}`. "
                "Where they have the same steps, the newest file counts."
            )


def _doubts(metric: Metric, runs: list[ComparedRun]) -> Iterator[str]:
    """Where the figures may not be of the series that the user has in mind."""
    summaries = {run.name: run.readings(metric)["summary"] for run in runs}
    read_as = dict.fromkeys(each["name"] for each in summaries.values())
    for name in (name for name in read_as if name != metric.name):
        whose = some_of([run for run, each in summaries.items() if each["name"] == name], NAMED)
        yield f"`{metric.name}` is read as `{name}` for {whose}, since the log has it only in a longer name."
    if longer := list(dict.fromkeys(f"`{name}`" for each in summaries.values() for name in each["longer_names"])):
        yield f"`{metric.name}` leaves out {some_of(longer, NAMED)}, which you can ask for by name."
    if mixed := [run for run, each in summaries.items() if each["is_mixed"]]:
        yield (
            f"The steps of `{metric.name}` repeat or go back in {some_of(mixed, NAMED)}. Every reading is counted, "
            "so several ranks, phases or folds may be mixed."
        )


def describe_found(names: list[str]) -> str:
    if not names:
        return "No metrics were found. Print them as in loss=0.25, or name their file with the key `metrics_file`."
    return f"The metrics found are {some_of(names, 40)}."
