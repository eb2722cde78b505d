"""The [pipelines.NAME] tables."""

import re

from msgspec import Struct

from offsite.shared.errors import UsageError

from .documents import Table
from .files import backends_for, job_layer, written_keys
from .keys import Words, key_types
from .text import suggestion
from .values import as_table, canonical, read_table, read_value

Item = dict[str, str]  # "item" is its name; a table adds its own keys

# What a step can do, and the keys that go with each.
ACTIONS = {"job": ("on", "options", "args"), "local": (), "push": ("on", "to"), "pull": ("on", "to", "latest")}
MAX_ITEMS = 1000


class Step(Struct, kw_only=True):
    name: str = ""
    each: list[Item] = []
    job: str | None = None
    options: Table = {}
    args: Words = []
    local: str | list[str] | None = None
    push: str | None = None
    pull: str | None = None
    on: str | None = None
    to: str | None = None
    latest: str | None = None


class Pipeline(Struct):
    steps: list[Step]
    vars: dict[str, str] = {}
    lists: dict[str, list[Item]] = {}


def read_pipeline(table: Table, where: str) -> Pipeline:
    table = canonical(table, key_types(Pipeline), where)
    written_steps, written_lists = table.pop("steps", None), as_table(table.pop("lists", {}), f"{where}, `lists`")
    if not isinstance(written_steps, list) or not written_steps:
        raise UsageError(f"{where} has no list of `steps`.", hint='Add steps = [{ job = "train" }].')
    lists = {name: _items(items, f"{where}, lists.{name}") for name, items in written_lists.items()}
    steps = [_step(step, lists, f"{where}, step {number}") for number, step in enumerate(written_steps, 1)]
    _check_unique([step.name for step in steps], f"{where}: two steps are", "Give each its own `name`.")
    return Pipeline(steps, lists=lists, **read_table(table, key_types(Pipeline), where))


def _step(written: object, lists: dict[str, list[Item]], where: str) -> Step:
    table = canonical(written, key_types(Step), where)
    actions = [action for action in ACTIONS if table.get(action)]
    if len(actions) != 1:
        raise UsageError(f"{where} must do exactly one thing.", hint=f"Give one of {', '.join(ACTIONS)}.")
    for key in sorted(table.keys() - {"name", "each", actions[0], *ACTIONS[actions[0]]}):
        raise UsageError(f"{where}: `{key}` does not go with `{actions[0]}`.", hint="Remove it.")
    each = table.pop("each", None)
    if isinstance(each, str) and each not in lists:
        raise UsageError(f"{where}, `each`: There is no lists.{each}.", hint=suggestion(each, lists))
    items = [] if each is None else lists[each] if isinstance(each, str) else _items(each, f"{where}, `each`")
    given = table.pop("options", {})
    options = canonical(given, written_keys(backends_for(given)), f"{where}, `options`")
    job_layer({key: value for key, value in options.items() if "{{" not in str(value)}, f"{where}, `options`")
    step = Step(each=items, options=options, **read_table(table, key_types(Step), where))
    step.name = step.name or step.job or actions[0]
    if not re.fullmatch(r"[\w-]+", step.name):
        raise UsageError(f"{where}: {step.name!r} cannot name a step.", hint="Set `name` to letters, digits, _ and -.")
    return step


def _items(written: object, where: str) -> list[Item]:
    if not isinstance(written, list) or not 0 < len(written) <= MAX_ITEMS:
        raise UsageError(f"{where} must be a list of 1 to {MAX_ITEMS} values or tables.", hint='Write ["a", "b"].')
    try:
        tables = [read_value(each if isinstance(each, dict) and each else {"item": each}, Item) for each in written]
    except UsageError as error:
        raise UsageError(f"{where}: {error.fact}", hint=error.hint) from None
    items = [{"item": next(iter(table.values())), **table} for table in tables]
    _check_unique([item["item"] for item in items], f"{where}: two items are", "An item's first value names it.")
    return items


def _check_unique(names: list[str], subject: str, hint: str) -> None:
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{subject} named `{repeated}`.", hint=hint)
