"""What a run has made, and its copy in the archive."""

import os
import time
from typing import Any, Callable, Dict, List, Optional, Tuple

from ..files import create_json, list_folder, read_cache, replace_json, unique_word
from ..paths import is_inside
from ..placeholders import fill_text
from ..wire import Json
from .disk import Folder
from .entries import FILES, FOLDER, LINK, Entry, Tree, entry_of, glob_matcher, scan
from .layout import EARLIER_NODES, SET_ASIDE, is_data_link, laid_out
from .receiver import Outcome, Receiver, copy, require_all
from .source import Source

OWNER, CONTENTS = ".offsite-run.json", ".offsite-contents.json"
CACHES = frozenset(
    ".git .cache .mypy_cache .pytest_cache .ruff_cache .tox .nox .eggs .pixi .triton node_modules".split()  # noqa: SIM905
)
MARKS_OF_NO_RESULT = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt", ".rustc_info.json")
BUILD_FILES = ("pyproject.toml", "setup.py", "CMakeLists.txt", "Makefile", "Cargo.toml")


def _is_by_product(path: str, location: str) -> bool:
    name = path.rpartition("/")[2]
    if name in CACHES or name.endswith(".egg-info") or path == "build":
        return True
    if name == "build" and any(os.path.exists(os.path.join(location, os.pardir, file)) for file in BUILD_FILES):
        return True
    return any(os.path.lexists(os.path.join(location, mark)) for mark in MARKS_OF_NO_RESULT)


def _matcher(spec: Json, patterns: List[str]) -> Callable[[str], Any]:
    """Patterns count from the work folder, and from where the command starts."""
    names = dict(spec["vars"], name=spec["name"], id=spec["id"], output=spec["output"])
    found = []
    for pattern in (fill_text(pattern, names) for pattern in patterns):
        whole = os.path.normpath(os.path.join(spec["cwd"], pattern))
        if is_inside(whole, spec["output"]):
            found.append("./" + _output_name(spec) + whole[len(spec["output"]) :])
        found += [pattern, "./" + os.path.relpath(whole, spec["work"])]
    return glob_matcher(found)


def _output_name(spec: Json) -> str:
    return "outputs" if _output_is_apart(spec) else os.path.relpath(str(spec["output"]), spec["work"])


def _output_is_apart(spec: Json) -> bool:
    return not is_inside(spec["output"], spec["work"])


def list_results(spec: Json, state_folder: str, resumable: bool = False, everything: bool = False) -> Source:
    """Newest first. `resumable` adds the checkpoints; `everything` also what only `results` leaves out."""
    job, work, output = spec["job"], spec["work"], spec["output"]
    laid = laid_out(state_folder)
    checkpoints = [job["checkpoint"]] if job["checkpoint"] and (resumable or everything) else []
    asked_for = _matcher(spec, [*job["results"], *checkpoints, "/" + SET_ASIDE, "/" + EARLIER_NODES.format("*")])
    is_data = glob_matcher(job["data"] if spec["in_place"] else (), anywhere=False)
    spelled_out = {step for pattern in job["results"] + checkpoints for step in pattern.split("/")}
    by_products: List[str] = []

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        if is_data(path) or (entry.kind == LINK and is_data_link(location)):
            return True
        if entry.kind != FOLDER:
            return False
        name = path.rpartition("/")[2]
        if name == "__pycache__" or location in (spec["root"], spec["archive"]):
            return True
        if is_inside(location, output) or path.startswith(SET_ASIDE) or not _is_by_product(path, location):
            return False
        by_products.append(path + "/")
        return name not in spelled_out

    def is_result(path: str, entry: Entry) -> bool:
        if entry.kind == FOLDER and not everything:
            return False
        by_default = (everything or not job["results"]) and not path.startswith(left_out)
        return bool(by_default or asked_for(path))

    problems: Dict[str, str] = {}
    found = dict(scan(work, problems, leave_out=leave_out))
    left_out = tuple(folder for folder in by_products if folder[:-1].rpartition("/")[2] in spelled_out)
    entries = {
        path: _portable(path, entry, work)
        for path, entry in found.items()
        if is_result(path, entry)
        and (_is_new(work, path, spec) if spec["in_place"] else not laid.is_code(path, work + "/" + path))
    }
    elsewhere: Dict[str, str] = {}
    if _output_is_apart(spec):
        if entries.get("outputs", Entry(FOLDER)).kind == LINK:
            del entries["outputs"]
        for path, entry in scan(output, problems, "outputs/", leave_out):
            if path in entries:
                elsewhere["work-" + path], entries["work-" + path] = work + "/" + path, entries.pop(path)
            if is_result(path, entry):
                inner = path[len("outputs/") :]
                elsewhere[path], entries[path] = output + "/" + inner, _portable(inner, entry, output)
    return Source(newest_first(entries), lambda path: elsewhere.get(path) or work + "/" + path, problems)


def newest_first(entries: Tree) -> Tree:
    return {path: entries[path] for path in sorted(entries, key=lambda path: -entries[path].mtime)}


def _is_new(work: str, path: str, spec: Json) -> bool:
    try:
        changed = os.lstat(work + "/" + path).st_ctime
    except FileNotFoundError:
        return False
    return bool(changed >= (spec["run_created"] if changed % 1 else int(spec["run_created"])))


def _portable(path: str, entry: Entry, top: str) -> Entry:
    """A link such as last.ckpt often holds an absolute path, which means nothing anywhere else."""
    if entry.kind == LINK and entry.content.startswith("/"):
        for spelling in (top, os.path.realpath(top)):
            if is_inside(os.path.normpath(entry.content), spelling):
                return entry._replace(content=os.path.relpath(entry.content, os.path.dirname(spelling + "/" + path)))
    return entry


def _archive_folder(spec: Json) -> str:
    return os.path.join(spec["archive"], "nodes", str(spec["rank"])) if spec["rank"] else str(spec["archive"])


def _owns_archive(spec: Json) -> bool:
    owner = read_cache(os.path.join(spec["archive"], OWNER)) if spec["archive"] else None
    return bool(owner and owner.get("id") == spec["id"])


class _Archive(Receiver):
    checks_space = False  # the newest files may still fit


def archive(spec: Json, state_folder: str) -> Optional[Outcome]:
    """Copies what is new to spec["archive"], if there is one. Raises if a result could not be copied."""
    source = list_results(spec, state_folder, resumable=True) if spec["archive"] else None
    if not source or not source.entries:
        return None
    top = spec["archive"]
    if not _owns_archive(spec):
        if any(not name.endswith(".tmp") for name in list_folder(top)) and not _owns_archive(spec):
            os.rename(top, "{}.before-{}-{}".format(top, time.strftime("%Y%m%d"), unique_word()[:4]))
        os.makedirs(top, exist_ok=True)
        create_json(os.path.join(top, OWNER), {"id": spec["id"]})
    folder = _archive_folder(spec)
    os.makedirs(folder, exist_ok=True)
    # The archive keeps what the job has since deleted. This list says what is worth bringing back.
    replace_json(os.path.join(folder, CONTENTS), {"snapshot": spec["snapshot"], "paths": list(source.entries)})
    outcome = copy(source, _Archive(folder))
    require_all(outcome.problems, "the results")
    return outcome


def _purged(spec: Json, state_folder: str, present: Tree) -> Source:
    """The results that only the archive still has."""
    if not _owns_archive(spec):
        return Source({}, str)
    folder = Folder(_archive_folder(spec))
    contents = read_cache(folder.at(CONTENTS)) or {"snapshot": None, "paths": []}
    laid = laid_out(state_folder)
    entries = {}
    for path in contents["paths"]:
        is_newer_code = path in laid.code and contents["snapshot"] != laid.snapshot
        status = None if path in present or is_newer_code else folder.status(path)
        entry = status and entry_of(folder.at(path), status)
        if entry:
            entries[path] = entry
    return Source(entries, folder.at)


def results_or_archive(spec: Json, state_folder: str, everything: bool = False) -> Source:
    source = list_results(spec, state_folder, everything=everything)
    if not spec["archive"]:
        return source
    present = source if everything or not spec["job"]["results"] else list_results(spec, state_folder, resumable=True)
    purged = _purged(spec, state_folder, present.entries)
    return Source(
        newest_first({**purged.entries, **source.entries}),
        lambda path: (source if path in source.entries else purged).locate(path),
        source.problems,
    )


def restore(spec: Json, state_folder: str, notice: Callable[[str], None]) -> None:
    """Brings back what a purge took from the work folder. Call it after lay_out."""
    if spec["in_place"] or not _owns_archive(spec):
        return
    purged = _purged(spec, state_folder, list_results(spec, state_folder, everything=True).entries)
    if purged.entries:
        for part, folder in zip(split_by_home(purged, spec), (spec["work"], spec["output"])):
            require_all(copy(part, Receiver(folder)).problems, "the archived results")
        count = sum(entry.kind in FILES for entry in purged.entries.values())
        notice("Restored {} missing result file(s) from {}.".format(count, spec["archive"]))


def split_by_home(source: Source, spec: Json) -> Tuple[Source, Source]:
    """The results that belong in the work folder, and those that belong in the output folder."""
    prefix = _output_name(spec) + "/"
    inner = {path[len(prefix) :]: entry for path, entry in source.entries.items() if path.startswith(prefix)}
    rest = {path: entry for path, entry in source.entries.items() if not path.startswith(prefix)}
    return Source(rest, source.locate, source.problems), Source(inner, lambda path: source.locate(prefix + path))
