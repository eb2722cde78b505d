"""A comparison as one HTML file that fetches nothing. Users' text is escaped, and only our own script may run."""

import base64
import hashlib
import html
import json
import math
from collections.abc import Iterator
from importlib import resources

from offsite.operations.metrics.comparison import Comparison
from offsite.operations.metrics.table import Row, Table, figure_text
from offsite.shared.text import plain, some_of


def page_of(comparison: Comparison, table: Table, notices: list[str]) -> str:
    style, script = (resources.files(__name__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; img-src data:"
    title = _text(some_of(list(dict.fromkeys(run.run.name.partition("/")[0] for run in comparison.runs)), 4))
    charts = json.dumps(list(_charts(comparison, table)), separators=(",", ":")).replace("<", "\\u003c")
    rows = "\n".join(map(_row, range(len(table.rows)), table.rows))
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<h1>{title}</h1>
<p>Click a heading to sort the table, and a box to show or hide a curve.</p>
{"".join(f'<p class="notice">{_text(notice)}</p>' for notice in notices)}
<div class="card" id="table"><table>
<thead>{_header(table)}</thead>
<tbody>
{rows}
</tbody>
</table></div>
<div id="charts"></div>
<script type="application/json" id="data">{charts}</script>
<script>{script}</script>
</body>
</html>
"""


def _header(table: Table) -> str:
    def heading(text: str, kind: str = "") -> str:
        return f'<th class="{kind}" scope="col"><button>{_text(text)}</button></th>'

    groups = "".join(f'<th colspan="3" class="metric">{_text(name)}</th>' for name in table.headings)
    columns = [heading(text) for text in ("run", "state", *table.keys)]
    columns += [heading(text, "figure") for kinds in table.headings.values() for text in kinds.values()]
    every = '<th><input type="checkbox" id="all" checked aria-label="Show all curves"></th>'
    return f'<tr><td colspan="{3 + len(table.keys)}"></td>{groups}</tr><tr id="columns">{every}{"".join(columns)}</tr>'


def _row(number: int, row: Row) -> str:
    box = f'<input type="checkbox" checked aria-label="Show {_text(row.short_name)}">'
    cells = [f"<td>{box}</td>", f'<th scope="row">{_text(row.short_name)}</th>']
    cells += [f"<td>{_text('-' if text is None else text)}</td>" for text in (row.state, *row.settings.values())]
    values = [value for figures in row.metrics.values() for value in figures.values()]
    cells += [f'<td class="figure" data-value="{json.dumps(each)}">{figure_text(each)}</td>' for each in values]
    return f'<tr data-row="{number}">{"".join(cells)}</tr>'


def _charts(comparison: Comparison, table: Table) -> Iterator[dict[str, object]]:
    """A value that is not finite is null, and leaves a gap."""
    rows = {run.name: number for number, row in enumerate(table.rows) for run in row.runs}
    for metric in comparison.metrics:
        axis, curves = comparison.curves(metric)
        lines = [
            {
                "name": plain(run.name),
                "row": rows[run.name],
                "points": [(round(x, 4), y if math.isfinite(y) else None) for x, y in points],
            }
            for run, points in zip(comparison.runs, curves, strict=True)
            if points
        ]
        yield {"metric": plain(metric.name), "axis": axis, "lines": lines}


def _text(text: str) -> str:
    return html.escape(plain(text))


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
