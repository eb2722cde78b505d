"""A sweep's name that is used again with more values."""

from collections import defaultdict, deque

from offsite.channel.reporter import Reporter
from offsite.operations.runs.find import LocatedRun
from offsite.shared.wire import Json


def keep_succeeded(name: str, holders: list[LocatedRun], entries: list[Json], reporter: Reporter) -> list[LocatedRun]:
    """If `entries` hold every earlier trial and more: leaves in them only the new and the unfinished.

    Earlier trials keep their names, wherever the new values were put. Returns the holders that are to run again.
    """
    earlier = {found.name: found for found in holders}
    if not earlier or len(entries) <= len(earlier) or not all("/" in each for each in earlier):
        return holders
    waiting: defaultdict[object, deque[LocatedRun]] = defaultdict(deque)
    for found in earlier.values():
        waiting[_identity(found.status)].append(found)
    matches = [same.popleft() if (same := waiting[_identity(entry)]) else None for entry in entries]
    if any(waiting.values()):
        return holders
    number = max(int(each.partition("/")[2]) for each in earlier)
    width = min(len(each.partition("/")[2]) for each in earlier)
    for entry, match in zip(entries, matches, strict=True):
        number += match is None
        entry["name"] = match.name if match else f"{name}/{number:0{width}}"
    kept = {each for each, found in earlier.items() if found.status["state"] == "succeeded"}
    new = len(entries) - len(earlier)
    entries[:] = sorted((e for e in entries if e["name"] not in kept), key=lambda e: int(e["name"].partition("/")[2]))
    reporter.note(
        f"{name} gets {new} new trial{'s' * (new != 1)}. Of the earlier ones, {len(earlier) - len(kept)} run again, "
        f"and the {len(kept)} that succeeded stay as they are, even if the code or the command has changed since. "
        "--fresh starts over."
    )
    return [found for found in holders if found.name not in kept]


def _identity(trial: Json) -> object:
    return frozenset((trial.get("settings") or {}).items())
