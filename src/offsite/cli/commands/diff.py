"""`diff`."""

import json

import click
import msgspec

from offsite.cli.common import command, completer, json_option, on_option, workspace
from offsite.cli.console import Console, print_json, styled
from offsite.operations.history.differences import PARTS, Differences, FileChange, Pairs, differences
from offsite.operations.runs.pulled import select_each
from offsite.shared.errors import UsageError
from offsite.shared.text import some_of

_COLOURS = {"-": "red", "+": "green", "@": "cyan"}
JSON_LIMIT = 100


@command("diff")
@click.argument("first", metavar="A", shell_complete=completer("runs"))
@click.argument("second", metavar="B", shell_complete=completer("runs"))
@on_option
@json_option
def diff(first: str, second: str, on: str | None, as_json: bool) -> None:
    """Show what differed between two runs: command, options, values, inputs, installed packages and code.

    A and B are runs, trials or pulled folders. Uncommitted edits count as code. What cannot be compared is named.
    """
    found = select_each(workspace(), [first, second], on, Console())
    for word, runs in zip((first, second), found, strict=True):
        if len(runs) > 1:
            names = some_of([run.name for run in runs], 8)
            raise UsageError(f"{word} has several runs.", names, "Name one of them.", "ambiguous")
    compared = differences(workspace(), found[0][0], found[1][0])
    if as_json:
        print_json(msgspec.to_builtins(compared), limit=JSON_LIMIT)
    else:
        click.echo("\n".join(_lines(compared)))


def _lines(compared: Differences) -> list[str]:
    lines = [_marked(f"{sign} {_origin(run)}") for sign, run in zip("-+", compared.runs, strict=True)]
    sections = {
        "command": [
            _marked(f"{sign} {line}")
            for sign, text in zip("-+", compared.command, strict=False)
            for line in text.splitlines()
        ],
        **{part: _pair_lines(getattr(compared, part) or {}) for part in PARTS[1:-1]},
        "code": [line for change in compared.code or () for line in _file_lines(change)],
    }
    for part, own in sections.items():
        lines += ["", styled(part.capitalize(), bold=True), *own] if own else []
    closing = [f"The same: {', '.join(compared.same)}."] * bool(compared.same)
    closing += [styled(text, "yellow") for text in compared.not_compared]
    return [*lines, "", *closing] if closing else lines


def _origin(run: dict[str, object]) -> str:
    commit = f", commit {str(run['commit'])[:8]}" if run["commit"] else ""
    return f"{run['name']} on {run['host']}{commit}" + " with uncommitted edits" * bool(run["uncommitted"])


def _pair_lines(pairs: Pairs) -> list[str]:
    both = ((sign, key, value) for key, pair in pairs.items() for sign, value in zip("-+", pair, strict=True))
    return [
        _marked(f"{sign} {key} {_value(value)}".replace("\n", "\\n")) for sign, key, value in both if value is not None
    ]


def _value(value: object) -> str:
    if isinstance(value, dict) and "checksum" in value:
        checksum = f", SHA-256 {value['checksum'][:12]}" if value["checksum"] else ""
        return f"from {value['run']}:{value['match']} (id {value['id']}{checksum})"
    if isinstance(value, dict) and value.keys() == {"version"}:
        return f"version {value['version']}"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _file_lines(change: FileChange) -> list[str]:
    if change.diff:
        return list(map(_marked, change.diff.split("\n")[:-1]))
    return [styled(f"{change.path} was {change.change}: {change.note}".replace("\n", "\\n"), "yellow")]


def _marked(line: str) -> str:
    """A colour code in a user's file is shown, since it may be what differs."""
    return styled(line.replace("\x1b", "\\x1b"), _COLOURS.get(line[:1]))
