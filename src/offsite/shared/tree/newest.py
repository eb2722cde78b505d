"""Which of several saved files or folders is the newest whole one. Resuming and `pull --latest` both ask here."""

import itertools
import json
import os
import re
import struct
from typing import IO, Dict, Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple

from .entries import FILES, FOLDER, entry_of, folders_above, scan

COMPARED = 2  # earlier checkpoints, so that an extra file in one of them is not expected of the next
LEAST_SHARE = 0.75  # of the earlier size, for a file whose format does not show its end
LARGEST_JSON = 2**24
_TEMPORARY = re.compile(r"(?:^|/)\.|(?:te?mp|part|partial|incomplete)[^/.]*$")
_DRAFT = re.compile(r"(?i)(?<![a-z])(?:tmp|incomplete)(?![a-z])|\.(?:temp|part|partial)$")


class SavedFile(NamedTuple):
    location: str
    size: int
    mtime: int


class SavedPath(NamedTuple):
    """`parts` are a folder's files by their path in it. A single file is the one part, named ""."""

    path: str
    parts: Dict[str, SavedFile]
    empty_since: int = 0  # a folder without files has only its own time

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def kinds(self) -> Set[str]:
        return set(map(series_of, self.parts))


def series_of(path: str) -> str:
    """The same for step-100 and step-2000."""
    return re.sub(r"\d+", "0", path)


def part_at(location: str) -> Optional[SavedFile]:
    """A link, such as last.ckpt, stands for the file that it leads to."""
    try:
        entry = entry_of(location, os.stat(location))
    except OSError:
        return None  # a dead link, or rotated away
    return SavedFile(os.path.realpath(location), entry.size, entry.mtime) if entry and entry.kind in FILES else None


def saved_at(path: str, location: str) -> Optional[SavedPath]:
    if not os.path.isdir(location):
        part = part_at(location)
        return part and SavedPath(path, {"": part})
    found = ((name, part_at(location + "/" + name)) for name, entry in scan(location, {}) if entry.kind != FOLDER)
    try:
        return SavedPath(path, {name: part for name, part in found if part}, os.stat(location).st_mtime_ns)
    except OSError:
        return None


def innermost(paths: Iterable[str]) -> List[str]:
    """`checkpoint*` matches checkpoints/ too, which only holds the real ones."""
    paths = list(paths)
    holders = folders_above(paths)
    return [path for path in paths if path not in holders]


def newest_first(found: List[SavedPath]) -> List[SavedPath]:
    """A folder is as new as its newest file, since any copy may change the folder's own time.

    Files that others of its series lack do not count: an evaluation may add them long afterwards.
    """
    shared: Dict[str, Set[str]] = {}
    for each in found:
        if each.parts:
            shared.setdefault(series_of(each.path), each.kinds).intersection_update(each.kinds)

    def age(saved: SavedPath) -> Tuple[int, bool, int, str]:
        usual = shared.get(series_of(saved.path), set())
        times = [part.mtime for name, part in saved.parts.items() if not usual or series_of(name) in usual]
        return max(times, default=saved.empty_since), _is_under_own_name(saved), len(saved.path), saved.path

    # A link and what it leads to are one. An empty folder counts only as the beginning of a numbered one.
    unique: Dict[object, SavedPath] = {}
    for each in sorted(found, key=age, reverse=True):
        if each.parts or re.search(r"\d", os.path.basename(each.path)):
            unique.setdefault(frozenset(each.parts.values()) or each.path, each)
    return list(unique.values())


def _is_under_own_name(saved: SavedPath) -> bool:
    return any(os.path.basename(saved.path) in part.location.split("/") for part in saved.parts.values())


def first_whole(
    ordered: List[SavedPath], known_cut: Dict[str, str], doubt_newest: bool
) -> Tuple[Optional[SavedPath], Dict[str, str]]:
    """The newest that was not cut off, and why each newer one is passed over.

    With `doubt_newest` its writer may have been interrupted, so it is compared with those before it. A comparison can
    be wrong, and so can `known_cut`, so neither ever leaves the job with nothing.
    """

    def usable(others: Iterable[SavedPath]) -> Iterator[SavedPath]:
        return (other for other in others if other.path not in known_cut and not _obvious_fault(other))

    passed: Dict[str, str] = {}
    for position, each in enumerate(ordered):
        why = _obvious_fault(each)
        if not why and any(_is_draft_of(each, other) for other in ordered):
            why = "it still has its temporary name"
        if not why and each.path in known_cut and any(usable(ordered[position + 1 :])):
            why = known_cut[each.path]
        if not why and doubt_newest and position == 0:
            alike = usable(other for other in ordered[1:] if _should_resemble(each, other))
            why = _missing_part(each, list(itertools.islice(alike, COMPARED)))
        if not why:
            return each, passed
        passed[each.path] = why
    return None, passed


def _obvious_fault(saved: SavedPath) -> Optional[str]:
    if not saved.parts:
        return "it is empty"
    return "the file's end is missing" if "" in saved.parts and is_truncated(saved.parts[""].location) else None


def _is_draft_of(saved: SavedPath, other: SavedPath) -> bool:
    """As 20.tmp and tmp-step-20 are beside 10 and step-10. Trainers drop that part of the name when they have saved."""
    name, finished = (series_of(os.path.basename(each.path)) for each in (saved, other))
    if not _DRAFT.search(name) or _DRAFT.search(finished) or _obvious_fault(other):
        return False
    stem = os.path.splitext(finished)[0]
    return name.startswith((finished, stem + ".")) or name.endswith(finished)


def _should_resemble(saved: SavedPath, other: SavedPath) -> bool:
    """An empty file is suspect beside any other, whatever their names."""
    return series_of(other.path) == series_of(saved.path) or (not saved.size and other.kinds == saved.kinds)


def _missing_part(saved: SavedPath, earlier: List[SavedPath]) -> Optional[str]:
    if not earlier:
        return None
    began = min(part.mtime for part in saved.parts.values())
    # What was added to an earlier folder after this one was begun is no part of a checkpoint.
    usual = [{series_of(name) for name, part in other.parts.items() if part.mtime <= began} for other in earlier]
    missing = set.intersection(*usual) - saved.kinds
    novel = saved.kinds.difference(*(other.kinds for other in earlier))
    if missing and all(_TEMPORARY.search(kind) for kind in novel):  # with other files, it is laid out otherwise
        lacked = min(name for name in earlier[0].parts if series_of(name) in missing)
        return f"it lacks {lacked}, which {earlier[0].path} has"
    last = max(saved.parts, key=lambda name: saved.parts[name].mtime)
    for name, part in sorted(saved.parts.items()):
        kind, truncated = series_of(name), is_truncated(part.location)
        if truncated is False or not (truncated or name == last or not part.size):
            continue
        others = [old for other in earlier for key, old in other.parts.items() if series_of(key) == kind]
        if truncated and not any(is_truncated(old.location) for old in others):
            return f"the end of {name} is missing"
        least = min((old.size for old in others), default=0)
        if part.size < least * LEAST_SHARE:
            return "{} has {:,} bytes, and earlier ones have at least {:,}".format(name or "it", part.size, least)
    return None


def is_truncated(location: str) -> Optional[bool]:
    """None if its format does not tell. Nothing in the file is run or unpickled."""
    try:
        with open(location, "rb") as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(9)
            if head.startswith(b"PK\x03\x04"):  # torch.save, Lightning, Keras and NumPy's .npz
                import zipfile

                return not zipfile.is_zipfile(file)
            if location.endswith(".safetensors") and head[8:] == b"{":
                return _safetensors_length(file, struct.unpack("<Q", head[:8])[0], size) > size
            if location.endswith(".json") and head[:1] in (b"{", b"[") and size <= LARGEST_JSON:
                return _json_stops_early((head + file.read()).decode("utf-8", "replace").rstrip())
    except (OSError, ValueError, KeyError, TypeError, IndexError, RecursionError):
        pass
    return None


def _safetensors_length(file: IO[bytes], header_length: int, size: int) -> int:
    if 8 + header_length > size:
        return 8 + header_length
    file.seek(8)
    tensors = json.loads(file.read(min(header_length, LARGEST_JSON)).decode())
    ends = [int(tensor["data_offsets"][1]) for name, tensor in tensors.items() if name != "__metadata__"]
    return 8 + header_length + max(ends, default=0)


def _json_stops_early(text: str) -> Optional[bool]:
    """Trainers also give this suffix to JSON lines and to Python's repr."""
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return error.pos == len(text) or not text.endswith(("}", "]")) or None
    return False
