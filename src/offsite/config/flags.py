"""Keys given on the command line, and how layers of keys combine."""

from collections.abc import Iterable
from contextlib import suppress

from offsite.shared.errors import UsageError

from .documents import Table, overlay, parse_toml
from .values import canonical_key


def merge(earlier: Table, later: Table) -> Table:
    """Later wins, and tables merge by key. None is a key that was not given."""
    given = {canonical_key(key): value for key, value in later.items() if value is not None}
    below = {canonical_key(key): value for key, value in earlier.items() if value is not None}
    if "environments" in given:  # an ordered list of choices, though it is held as a table
        below.pop("environments", None)
    return overlay(below, given)


def parse_overrides(pairs: Iterable[str]) -> Table:
    """KEY=VALUE and TABLE.KEY=VALUE. A value is text as written, or a TOML list or table."""
    table: Table = {}
    for pair in pairs:
        path, equals, text = pair.partition("=")
        key, dot, entry = path.strip().partition(".")
        if not equals or not key or (dot and not entry):
            hint = "Write, for example, -o time=2h or -o env.SEED=1."
            raise UsageError(f"{pair[:80]!r} is not KEY=VALUE.", hint=hint)
        value: object = text
        if (not dot or canonical_key(key) == "grid") and text.startswith(("[", "{")):
            with suppress(UsageError):  # then it is text, such as {{name}} or a glob
                value = plain(parse_toml(f"value = {text}", key)["value"])
        table = merge(table, {key: {entry: value} if dot else value})
    return table


def plain(value: object) -> object:
    """A parsed value as JSON can hold it. Numbers with a spelling, times and dates become text."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if isinstance(value, int) else str(value)
