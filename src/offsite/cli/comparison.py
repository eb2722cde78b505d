"""The table that `compare` prints."""

from offsite.operations.metrics.table import Row, Table, figure_text

from .console import Cell, print_table, state_cell


def print_comparison(table: Table, is_brief: bool) -> None:
    """`is_brief` leaves only each metric's last value. Settings come last, since a terminal cuts there."""
    figures = [
        (name, kind) for name, kinds in table.headings.items() for kind in kinds if kind == "last" or not is_brief
    ]
    headings = [name if kind in ("last", "mean") else table.headings[name][kind].upper() for name, kind in figures]

    def cells(row: Row) -> list[Cell]:
        state = state_cell(row.runs[0].run.status) if "," not in row.state else row.state
        numbers = [figure_text(row.metrics[name][kind]) for name, kind in figures]
        return [row.short_name, state, *numbers, *map(setting_text, row.settings.values())]

    print_table(["RUN", "STATE", *headings, *table.keys], list(map(cells, table.rows)))


def setting_text(value: str | None) -> str:
    return "-" if value is None else value or '""'
