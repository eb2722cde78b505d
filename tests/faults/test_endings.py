"""One table says how an attempt can end, and who may start another."""

import ast
import re

import pytest
from lab import REPO

from offsite.shared.records.endings import ENDINGS, who_retries


def reasons_in_source():
    """The first arguments of `make_end`, and of the functions that pass their own on to it."""
    modules = [ast.parse(path.read_text(encoding="utf-8")) for path in (REPO / "src").rglob("*.py")]
    reasons, makers = set(), ["make_end"]
    for maker in makers:
        for module in modules:
            for function in (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)):
                for first in first_arguments(function, maker):
                    reasons.update(strings_in(first))
                    if [ast.unparse(first)] == [each.arg for each in function.args.args[:1]]:
                        makers += {function.name} - set(makers)
                        reasons.update(keys_looked_up(module, function, first.id))
    return reasons


def first_arguments(function, called):
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call) and node.args)
    return [call.args[0] for call in calls if ast.unparse(call.func).rpartition(".")[2] == called]


def strings_in(node):
    """What an expression such as `cause or "cancelled"` can stand for."""
    if isinstance(node, ast.Constant):
        return [node.value]
    parts = [node.body, node.orelse] if isinstance(node, ast.IfExp) else getattr(node, "values", [])
    return [text for part in parts for text in strings_in(part)]


def keys_looked_up(module, function, parameter):
    """A function that looks its reason up in a table, as for a message, can be given any key of that table."""
    for node in module.body:
        is_table = isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict)
        if is_table and f"{ast.unparse(node.targets[0])}[{parameter}]" in ast.unparse(function):
            yield from (key.value for key in node.value.keys)


def test_every_reason_that_the_source_gives_is_in_the_table():
    reasons = reasons_in_source()

    assert reasons - ENDINGS.keys() == set()
    assert {"exited", "root_not_shared", "cancelled"} <= reasons


def test_the_manual_lists_every_reason_under_its_state():
    page = (REPO / "docs/reference/exit-statuses.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?) \| (`.*?) \|.*\|$", page, re.MULTILINE)

    for reason, ending in ENDINGS.items():
        assert any(f"`{ending.state}`" in states and f"`{reason}`" in reasons for states, reasons in rows), reason


@pytest.mark.parametrize(
    ("reason", "attempt", "retriers"),
    [
        ("time_limit", 1, ("host",)),
        ("time_limit", 2, ()),
        ("preempted", 1, ("scheduler", "client")),
        ("exited", 1, ()),
        ("stopped", 1, ()),
        ("disk_full", 1, ()),
        (None, 1, ()),
    ],
)
def test_only_an_interruption_is_retried_and_only_while_attempts_are_left(reason, attempt, retriers):
    assert who_retries(reason, attempt, last_attempt=2) == retriers
