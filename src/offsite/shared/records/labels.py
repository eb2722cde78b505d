"""A run's tags and note: what its launches gave it, and the changes that were made afterwards.

Each change is a file of its own, labels/ATTEMPT/N-WORD.json, so no writer can undo another's and none needs a lock.
"""

import os
from typing import Dict, List, Optional, Sequence, Set, Tuple

from offsite.shared import files
from offsite.shared.compat import TypedDict
from offsite.shared.errors import UsageError
from offsite.shared.schema import Spec
from offsite.shared.text import plain

from .run_folder import Attempt, RunFolder

FOLDER = "labels"
MOST_TAGS, LONGEST_TAG, LONGEST_NOTE = 50, 100, 2000


class Labels(TypedDict):
    tags: List[str]
    note: Optional[str]


class Change(TypedDict, total=False):
    add: List[str]
    remove: List[str]
    note: Optional[str]


def check_labels(tags: Sequence[str], note: Optional[str]) -> None:
    for tag in tags:
        fact = f"{tag[:80]!r} cannot be a tag."
        if "," in tag:
            raise UsageError(fact, "It has a comma.", "Give each tag by itself.", "bad_label")
        if not 0 < len(tag) <= LONGEST_TAG or tag != " ".join(plain(tag).split()):
            hint = f"Use 1 to {LONGEST_TAG} printable characters, with single spaces between words."
            raise UsageError(fact, "", hint + " Longer text can go in the note.", "bad_label")
    if len(set(tags)) > MOST_TAGS:
        fact = f"A run can have {MOST_TAGS} tags, and this would make {len(set(tags))}."
        raise UsageError(fact, "", "Use fewer, or remove some with `offsite tag RUN TAG --remove`.", "bad_label")
    if note and len(note) > LONGEST_NOTE:
        fact = f"A note can have {LONGEST_NOTE:,} characters, and this one has {len(note):,}."
        raise UsageError(fact, "", "Shorten it.", "bad_label")


def changes_of(run: RunFolder) -> List[str]:
    """Their paths in the run's folder, oldest first."""
    top = run.path + os.sep + FOLDER
    if not os.access(top, os.F_OK):  # most runs have none, and a listing asks about thousands
        return []
    attempts = filter(str.isdigit, files.list_folder(top))
    paths = (f"{FOLDER}/{number}/{name}" for number in attempts for name in files.list_folder(top + os.sep + number))
    return sorted((path for path in paths if path.endswith(".json")), key=lambda path: (_attempt_of(path), path))


def labels_of(latest: Attempt) -> Labels:
    """A launch comes before the changes that were made during its attempts."""
    run = latest.run
    stored = [(_attempt_of(path), files.read_cache(run.path + os.sep + path) or Change()) for path in changes_of(run)]
    labels = Labels(tags=[], note=None)
    for _, change in sorted(_launches(latest) + stored, key=lambda each: each[0]):
        labels = changed(labels, change)
    return labels


def changed(labels: Labels, change: Change) -> Labels:
    tags = dict.fromkeys(labels["tags"] + change.get("add", []))
    kept = [tag for tag in tags if tag not in change.get("remove", ())]
    return {"tags": kept, "note": change.get("note", labels["note"])}


def record_change(latest: Attempt, change: Change) -> Dict[str, str]:
    """Returns the new file's path in the run's folder, and its text."""
    run, data = latest.run, files.json_bytes(change)
    path = f"{FOLDER}/{latest.number}/{len(changes_of(run)) + 1:06}-{files.unique_word()}.json"
    for folder in (FOLDER, os.path.dirname(path)):  # one by one, so as not to make a run's folder that has just gone
        try:
            os.mkdir(os.path.join(run.path, folder), 0o700)
        except FileExistsError:
            continue
        files.sync_folder(os.path.dirname(os.path.join(run.path, folder)))
    files.replace_bytes(os.path.join(run.path, path), data)
    return {path: data.decode("ascii")}


def _attempt_of(path: str) -> int:
    return int(path.split("/")[1])


def _launches(latest: Attempt) -> List[Tuple[int, Change]]:
    """Flags always count. The job's own keys count only once, so that what was removed stays away."""
    specs: List[Spec] = [latest.spec]
    while specs[0]["first_attempt"] > 1:
        earlier: Optional[Spec] = files.read_cache(Attempt(latest.run, specs[0]["first_attempt"] - 1).file("spec.json"))
        if not earlier:
            break
        specs.insert(0, earlier)
    launches = []
    tags_seen: Set[str] = set()
    notes_seen: Set[Optional[str]] = {None}
    for spec in specs:
        tags, note, flags = spec["job"].get("tags", []), spec["job"].get("note"), spec["request"]["flags"]
        change: Change = {"add": [tag for tag in tags if "tags" in flags or tag not in tags_seen]}
        if "note" in flags or note not in notes_seen:
            change["note"] = note
        launches.append((spec["first_attempt"], change))
        tags_seen.update(tags)
        notes_seen.add(note)
    return launches
