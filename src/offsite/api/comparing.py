"""The metrics of runs, and what differed between them."""

import html
import importlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, cast, overload

from offsite.channel.reporter import Reporter
from offsite.operations.metrics import comparison
from offsite.operations.metrics.table import Table, figure_text, table_of_means, table_of_runs
from offsite.operations.runs.pulled import select_each
from offsite.operations.runs.refreshing import refresh_all
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError
from offsite.shared.metrics.series import MOST_POINTS
from offsite.shared.text import plain, some_of

from .arguments import Place, Texts, texts_of
from .launched import Launched, Subjects, each_of
from .session import Notices, client, warn
from .values import as_numbers
from .waiting import Tracked, take

if TYPE_CHECKING:
    from offsite.operations.history.differences import Differences

ROWS_SHOWN = 60
Row = dict[str, Any]


class MetricFigures(TypedDict):
    """`last` and `best` are None without a reading."""

    last: float | None
    best: float | None
    count: int


class Comparison(Sequence[Row]):
    """A table. Each row is a dictionary, with the columns of `offsite compare --csv`. `offsite.compare` returns one."""

    def __init__(self, table: Table) -> None:
        keys, figures = table.columns()
        columns: dict[str, Sequence[object]] = {
            "name": [row.name for row in table.rows],
            "state": [row.state for row in table.rows],
        }
        for title, key in keys.items():
            texts = [row.settings[key] for row in table.rows]
            columns[title] = texts if key in ("code", "job.code") else as_numbers(texts)  # a hash may be all digits
        columns |= {title: [row.metrics[name][kind] for row in table.rows] for title, (name, kind) in figures.items()}
        self._rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        self._shown = [list(columns)] + [
            [
                row.short_name,
                row.state,
                *("-" if text is None else text for text in row.settings.values()),
                *(figure_text(row.metrics[name][kind]) for name, kind in figures.values()),
            ]
            for row in table.rows[:ROWS_SHOWN]
        ]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        return self._rows[index]

    def __repr__(self) -> str:
        cells = [[" ".join(plain(text).split()) for text in row] for row in self._shown]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join(["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] + self._rest())

    def _repr_html_(self) -> str:
        rows = [
            "<tr>" + "".join(f"<{tag}>{html.escape(plain(text))}</{tag}>" for text in row) + "</tr>"
            for tag, row in zip(["th", *["td"] * ROWS_SHOWN], self._shown, strict=False)
        ]
        # Without these classes, a notebook takes the text between two dollar signs for a formula.
        table = f'<table class="tex2jax_ignore mathjax_ignore"><thead>{rows[0]}</thead><tbody>{"".join(rows[1:])}'
        return table + "</tbody></table>" + "".join(f"<p>{line}</p>" for line in self._rest())

    def to_pandas(self) -> Any:
        """The same as pandas.DataFrame(comparison). offsite does not install pandas."""
        return importlib.import_module("pandas").DataFrame(self._rows)

    def _rest(self) -> list[str]:
        return [f"The first {ROWS_SHOWN} of {len(self):,} rows."] * (len(self) > ROWS_SHOWN)


def compare(
    *runs: Subjects, metric: Texts | None = None, mean_over: Texts | None = None, on: str | None = None
) -> Comparison:
    """One row for each run or trial: the settings that differ, and the metrics. By default, those it can find.

        offsite.compare(sweep, "baseline", metric=["val_loss", "max:accuracy"]).to_pandas()

    Each argument is a run, a sweep, a name, a pulled folder, or a list of those.
    With `mean_over`, the runs that differ only in those settings make one row, which has each mean, std and n.
    """
    over, compared = texts_of(mean_over, "mean_over"), _read(runs, metric, 0, on)
    table = table_of_means(compared, over) if over else table_of_runs(compared)
    warn(*table.notices)
    return Comparison(table)


def diff(first: Launched | Place, second: Launched | Place, *, on: str | None = None) -> "Differences":
    """What differed between two runs, names or pulled folders. It has the fields of `offsite diff --json`."""
    from offsite.operations.history.differences import differences

    workspace = Workspace(client)
    with Notices() as notices, client.task("transfer"):
        found = _located(workspace, [first, second], on, notices)
        runs = [run for own in found for run in own]
        if len(runs) != 2:
            names = some_of([run.name for run in runs], 8)
            raise UsageError(f"diff takes two runs, and these are {len(runs)}.", names, "Name two.", "ambiguous")
        return differences(workspace, *runs)


def figures_of(run: Launched, names: Sequence[str]) -> dict[str, MetricFigures]:
    return cast(dict[str, MetricFigures], table_of_runs(_read([run], names, 0, None)).rows[0].metrics)


def curve_of(run: Launched, name: str) -> list[dict[str, float]]:
    compared = _read([run], [name], 2 * MOST_POINTS, None)
    (metric,) = compared.metrics
    axis, (points,) = compared.curves(metric)
    if (count := compared.runs[0].readings(metric)["summary"]["count"]) > len(points):
        warn(f"This curve has {len(points):,} of the {count:,} readings of `{metric.name}`.")
    return [{axis: at, metric.name: value} for at, value in points]


def _read(subjects: Iterable[Subjects], metric: Texts | None, points: int, on: str | None) -> comparison.Comparison:
    metrics, workspace = texts_of(metric, "metric"), Workspace(client)
    if fault := comparison.fault_in(metrics):
        raise UsageError(f"The metric cannot be {repr(metric)[:80]}.", "", fault, "bad_argument")
    with Notices() as notices, client.task("ask"):
        runs = [run for own in _located(workspace, subjects, on, notices) for run in own]
        if not runs:
            hint = "Give runs, sweeps or names. offsite.compare(offsite.runs()) takes the live and recent ones."
            raise UsageError("There are no runs to compare.", "", hint, "no_run")
        compared = comparison.compare(workspace.project, runs, metrics, points, Reporter()).require_readable()
    names = [each.name for each in compared.metrics]
    plain_to_see = comparison.describe_found(names) if names else ""
    warn(*(error.fact for error in compared.errors), *(each for each in compared.notices if each != plain_to_see))
    return compared


def _located(
    workspace: Workspace, subjects: Iterable[Subjects], on: str | None, reporter: Reporter
) -> list[Sequence[comparison.AnyRun]]:
    """For each, its runs as they are now."""
    given = list(each_of(subjects))
    named = iter(select_each(workspace, [each for each in given if isinstance(each, str)], on, reporter))
    single = [each for each in given if isinstance(each, Tracked)]
    take(single, refresh_all([each._run for each in single]))
    return [
        next(named) if isinstance(each, str) else [each._run] if isinstance(each, Tracked) else each._current()
        for each in given
    ]
