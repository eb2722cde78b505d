"""A comparison as rows: one for each run, or for each group of runs whose mean is taken."""

from collections.abc import Sequence
from typing import NamedTuple

from offsite.config.text import nearest
from offsite.shared.errors import UsageError
from offsite.shared.text import some_of

from .comparison import NAMED, ComparedRun, Comparison
from .numbers import Figures, json_number, mean_of, number_text


class Row(NamedTuple):
    runs: list[ComparedRun]
    settings: dict[str, str | None]  # None for one that it does not have
    metrics: dict[str, Figures]

    @property
    def name(self) -> str:
        return ",".join(run.name for run in self.runs)

    @property
    def short_name(self) -> str:
        return some_of([run.name for run in self.runs], 3)

    @property
    def state(self) -> str:
        return ",".join(dict.fromkeys(run.run.status["state"] or "unknown" for run in self.runs))


class Table(NamedTuple):
    keys: list[str]
    headings: dict[str, dict[str, str]]  # for each metric, of each of its figures
    rows: list[Row]
    notices: list[str]

    def as_json(self) -> list[dict[str, object]]:
        return [
            {
                "name": row.name,
                "runs": [run.name for run in row.runs],
                "state": row.state,
                "settings": row.settings,
                "metrics": {
                    name: {kind: json_number(value) for kind, value in figures.items()}
                    for name, figures in row.metrics.items()
                },
            }
            for row in self.rows
        ]

    def columns(self) -> tuple[dict[str, str], dict[str, tuple[str, str]]]:
        """By their headings: the settings, and each metric's figures. They follow `name` and `state`.

        A program's own --name, --loss or loss_best must not hide a column from those who read by name.
        """
        figures: dict[str, tuple[str, str]] = {}
        for name, kinds in self.headings.items():
            for kind in kinds:
                title = name if kind == "last" else f"{name}_{kind}"
                is_taken = title in ("name", "state") or (kind != "last" and title in self.headings)
                figures[f"{name}.{kind}" if is_taken else title] = name, kind
        return {f"setting.{key}" if key in ("name", "state", *figures) else key: key for key in self.keys}, figures

    def as_cells(self) -> list[list[object]]:
        """With a header, and with every digit."""
        keys, figures = self.columns()
        header: list[object] = ["name", "state", *keys, *figures]
        return [header] + [
            [
                row.name,
                row.state,
                *row.settings.values(),
                *(json_number(row.metrics[n][k]) for n, k in figures.values()),
            ]
            for row in self.rows
        ]


def figure_text(value: float | None) -> str:
    return str(value) if isinstance(value, int) else number_text(value) or "-"


def table_of_runs(comparison: Comparison) -> Table:
    def row_of(run: ComparedRun) -> Row:
        figures: dict[str, Figures] = {}
        for metric in comparison.metrics:
            summary = run.readings(metric)["summary"]
            figures[metric.name] = {"last": summary["last"], "best": run.best(metric), "count": summary["count"]}
        return Row([run], {key: run.settings.get(key) for key in comparison.keys}, figures)

    headings = {
        metric.name: {"last": "last", "best": "max" if metric.is_highest_best else "min", "count": "count"}
        for metric in comparison.metrics
    }
    return Table(comparison.keys, headings, list(map(row_of, comparison.runs)), [])


def table_of_means(comparison: Comparison, over: Sequence[str]) -> Table:
    """Runs are one group if they differ only in the settings of `over`."""
    read = [run for run in comparison.runs if run.answer]
    known = {key for run in read for key in run.settings}
    if unknown := [key for key in over if read and key not in known]:
        evidence = f"They differ in {some_of(comparison.keys, 20) or 'nothing'}."
        near = nearest(unknown[0], known)
        hint = f"Did you mean {near}?" if near else "Give --mean-over a setting, as `offsite compare` names it."
        raise UsageError(f"No run has the setting `{unknown[0]}`.", evidence, hint, "no_setting")
    keys = [key for key in comparison.keys if key not in over]
    groups: dict[tuple[str | None, ...], list[ComparedRun]] = {}
    for run in read:
        groups.setdefault(tuple(map(run.settings.get, keys)), []).append(run)
    rows = []
    for values, runs in groups.items():
        lasts = {each.name: [run.readings(each)["summary"]["last"] for run in runs] for each in comparison.metrics}
        means = {name: mean_of([value for value in each if value is not None]) for name, each in lasts.items()}
        rows.append(Row(runs, dict(zip(keys, values, strict=True)), means))
    notices = []
    if len(groups) == len(read) > 1:
        fact = f"No two runs differ in {' and '.join(over)} alone: they also differ in {some_of(keys, NAMED)}."
        notices.append(f"{fact} --mean-over can be repeated.")
    if unfinished := [run.name for run in read if run.run.status["state"] != "succeeded"]:
        notices.append(f"The means take in runs that have not succeeded: {some_of(unfinished, NAMED)}.")
    headings = {metric.name: {"mean": "mean", "std": "std", "n": "n"} for metric in comparison.metrics}
    return Table(keys, headings, rows, notices)
