"""Cuts a JSON value down to --limit, and says in it what was left out."""

from collections.abc import Callable
from typing import Any

FEWEST_INNER = 50  # so that a small limit leaves a run's hosts or a command's words whole
CHARACTERS_AN_ENTRY = 100
MORE = "Raise --limit for more."


def limited(value: Any, limit: int, urgency: Callable[[Any], Any] | None = None) -> Any:
    """Of a list, the entries that sort first by `urgency` stay, in their order."""
    if not isinstance(value, list):
        return _limited_entry(value, max(limit, FEWEST_INNER))
    order = sorted(range(len(value)), key=lambda at: urgency(value[at]) if urgency else at)
    entries = [_limited_entry(value[at], max(limit, FEWEST_INNER)) for at in sorted(order[:limit])]
    return with_count(entries, len(value))


def with_count(entries: list[dict[str, Any]], total: int) -> list[dict[str, Any]]:
    """A list has no field of its own, so its last entry says that it is cut."""
    if len(entries) < total:
        told = f"This list has {len(entries):,} of {total:,} entries. {MORE}"
        entries[-1] = {**entries[-1], "cut": [*entries[-1].get("cut", []), told]}
    return entries


def _limited_entry(entry: dict[str, Any], most: int) -> dict[str, Any]:
    notes: dict[str, str] = {}

    def cut(value: Any, path: str) -> Any:
        if not isinstance(value, str | list | tuple | dict):
            return value
        length, unit = (most * CHARACTERS_AN_ENTRY, "characters") if isinstance(value, str) else (most, "entries")
        if len(value) > length:
            notes.setdefault(path, f"`{path}` has the first {length:,} of {len(value):,} {unit}. {MORE}")
        if isinstance(value, dict):
            return {key: cut(value[key], f"{path}.{key}") for key in list(value)[:length]}
        return value[:length] if isinstance(value, str) else [cut(each, path + "[]") for each in value[:length]]

    shorter = {key: cut(value, key) for key, value in entry.items()}
    return {**shorter, "cut": list(notes.values())} if notes else shorter
