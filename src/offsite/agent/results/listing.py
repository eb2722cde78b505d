"""What a run has made, what of that lies outside its folders, and its copy in the archive."""

import contextlib
import itertools
import os
import stat
import time
from typing import Callable, Dict, Iterable, List, Optional, Tuple, cast

from offsite.shared.calls import OUTCOME
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.compat import NotRequired, TypedDict
from offsite.shared.errors import OffsiteError
from offsite.shared.files import create_json, list_folder, read_cache, replace_json
from offsite.shared.paths import copy_top, is_inside
from offsite.shared.schema import Spec
from offsite.shared.tree.by_products import is_by_product
from offsite.shared.tree.disk import Folder
from offsite.shared.tree.entries import FILES, FOLDER, LINK, OUTPUT_LOCK, Entry, Tree, glob_matcher, parents, scan
from offsite.shared.tree.layout import DATA_FOLDER, EARLIER_NODES, PURGED_AFTER, SET_ASIDE, is_data_link, read_layout
from offsite.shared.tree.receiver import Outcome, Receiver, copy, listed, require_all, split_problems
from offsite.shared.tree.repository import is_ours
from offsite.shared.tree.source import LEADS_OUT, VANISHED, Source

OWNER, CONTENTS = ".offsite-run.json", ".offsite-contents.json"
UNRESTORED = ".unrestored"  # among a run's records: its work folder is new, and has yet to get its results back
MOST_LOOKS = 5000  # a link may lead to a data set of millions of files
MOST_NAMED = 20
NO_RESULTS = frozenset({".cache", DATA_FOLDER, "debug-core.log"})  # W&B links to its own log in every run


class ArchiveOwner(TypedDict, total=False):
    id: str
    project: str
    root: str


class ArchiveContents(TypedDict):
    """The archive also keeps what the job has since deleted."""

    snapshot: Optional[str]
    paths: List[str]  # what is worth bringing back
    restored: NotRequired[bool]  # the job has since had all of those, so it may be the one who deleted them


def _matcher(spec: Spec, patterns: List[str]) -> Callable[[str], object]:
    """Patterns count from the work folder, and from where the command starts."""
    names = dict(spec["vars"], name=spec["name"], id=spec["id"], output=spec["output"])
    found = []
    for pattern in (fill_text(pattern, names) for pattern in patterns):
        whole = os.path.normpath(os.path.join(spec["cwd"], pattern))
        if is_inside(whole, spec["output"]):
            found.append("./" + _output_name(spec) + whole[len(spec["output"]) :])
        found += [pattern, "./" + os.path.relpath(whole, spec["work"])]
    return glob_matcher(found)


def _output_name(spec: Spec) -> str:
    return os.path.relpath(spec["output"], spec["work"]) if is_inside(spec["output"], spec["work"]) else "outputs"


def output_is_apart(spec: Spec) -> bool:
    """Also if a link in the work folder leads there."""
    output, work = spec["output"], spec["work"]
    return not (is_inside(output, work) and is_inside(os.path.realpath(output), os.path.realpath(work)))


def list_results(spec: Spec, state_folder: str, resumable: bool = False, everything: bool = False) -> Source:
    """Newest first. `resumable` adds the checkpoints; `everything` also what only `results` leaves out."""
    job, work, output = spec["job"], spec["work"], spec["output"]
    layout = read_layout(state_folder)
    checkpoints = [job["checkpoint"]] if job["checkpoint"] and (resumable or everything) else []
    always = ["/" + SET_ASIDE, "/" + EARLIER_NODES.format("*"), OUTCOME.format(spec["id"])]
    asked_for = _matcher(spec, [*job["results"], *checkpoints, *always])
    is_data = glob_matcher(job["data"] if spec["in_place"] else (), anywhere=False)
    spelled_out = {step for pattern in job["results"] + checkpoints for step in pattern.split("/")}
    by_products: List[str] = []
    own_folders = [spec["root"], *_archive_names(spec)]
    lock = os.path.join(output, OUTPUT_LOCK)

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        if is_data(path) or (entry.kind == LINK and is_data_link(location)):
            return True
        if entry.kind != FOLDER:
            return location.startswith(lock)
        name = path.rpartition("/")[2]
        if name == "__pycache__" or location in own_folders:
            return True
        if name == ".git" and not path.startswith(SET_ASIDE) and is_ours(location):
            return True
        if is_inside(location, output) or path.startswith(SET_ASIDE) or not is_by_product(path, location):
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
        and (_is_new(work, path, spec) if spec["in_place"] else not layout.is_code(path, work + "/" + path))
    }
    elsewhere: Dict[str, str] = {}
    links = {path: work + "/" + path for path, entry in found.items() if entry.kind == LINK}
    if output_is_apart(spec):
        prefix = _output_name(spec) + "/"
        for path in filter(links.__contains__, parents(prefix)):
            entries.pop(path, None)
            del links[path]
        for path, entry in scan(output, problems, prefix, leave_out):
            if path in entries:
                elsewhere["work-" + path], entries["work-" + path] = work + "/" + path, entries.pop(path)
            inner = path[len(prefix) :]
            if entry.kind == LINK:
                links[path] = output + "/" + inner
            if is_result(path, entry):
                elsewhere[path], entries[path] = output + "/" + inner, _portable(inner, entry, output)
    links = {p: at for p, at in links.items() if is_result(p, Entry(LINK)) or p.rpartition("/")[2] in spelled_out}
    own = [work, output, os.path.join(spec["scratch"], "environments")]
    problems.update(_leading_to_results(links, own, spec["run_created"], entries.__contains__))
    if layout.snapshot and (everything or not job["results"]):
        problems.update(_written_above(spec, layout.code))
    return Source(newest_first(entries), lambda path: elsewhere.get(path) or work + "/" + path, problems)


def newest_first(entries: Tree) -> Tree:
    return {path: entries[path] for path in sorted(entries, key=lambda path: -entries[path].mtime)}


def _is_new(work: str, path: str, spec: Spec) -> bool:
    try:
        return _changed_since(os.lstat(work + "/" + path), spec["run_created"])
    except FileNotFoundError:
        return False


def _portable(path: str, entry: Entry, top: str) -> Entry:
    """A link such as last.ckpt often holds an absolute path, which means nothing anywhere else."""
    if entry.kind == LINK and entry.content.startswith("/"):
        for spelling in (top, os.path.realpath(top)):
            if is_inside(os.path.normpath(entry.content), spelling):
                return entry._replace(content=os.path.relpath(entry.content, os.path.dirname(spelling + "/" + path)))
    return entry


def _leading_to_results(
    links: Dict[str, str], own_folders: List[str], since: float, is_new: Callable[[str], bool]
) -> Dict[str, str]:
    """Of links by path and location, those that leave `own_folders` for a file that has changed `since`, and why.

    What is too large to look through counts only if the link itself `is_new`.
    """
    own_folders = [os.path.realpath(folder) for folder in own_folders if links]
    found, looks = {}, 0
    for path, location in sorted(links.items()):
        target = os.path.realpath(location)
        if any(is_inside(target, folder) for folder in own_folders) or os.path.basename(path) in NO_RESULTS:
            continue
        pending = [target] if NO_RESULTS.isdisjoint(target.split("/")) else []
        counts = False
        while pending and not counts:
            current, looks = pending.pop(), looks + 1
            with contextlib.suppress(OSError):
                status = os.lstat(current)
                if stat.S_ISREG(status.st_mode):
                    counts = _changed_since(status, since)
                elif stat.S_ISDIR(status.st_mode) and looks > MOST_LOOKS:
                    pending.append(current)
                elif stat.S_ISDIR(status.st_mode) and current not in own_folders:
                    pending += [current + "/" + name for name in os.listdir(current) if name not in NO_RESULTS]
            if pending and not counts and looks > MOST_LOOKS:
                counts, pending = is_new(path), []
        if counts:
            found[path] = LEADS_OUT + target
    return found


def _written_above(spec: Spec, code: Iterable[str]) -> Dict[str, str]:
    """Of a copy that begins above the project, as its repository does. Builds write beside a path dependency's code."""
    top, work = copy_top(spec), spec["work"]
    if top == work:
        return {}

    def leave_out(path: str, location: str, entry: Entry) -> bool:
        is_own = location in (work, spec["output"]) or path.endswith("__pycache__")
        return entry.kind == FOLDER and (is_own or is_by_product(path, location))

    with_code = {os.path.dirname(path) for path in code if path.startswith("../")}
    locations = (top + "/" + path for path, entry in scan(top, {}, leave_out=leave_out) if entry.kind in FILES)
    named = ((os.path.relpath(location, work), LEADS_OUT + location) for location in locations)
    return dict(itertools.islice((row for row in named if os.path.dirname(row[0]) not in with_code), MOST_NAMED))


def _changed_since(status: os.stat_result, moment: float) -> bool:
    return status.st_ctime >= (moment if status.st_ctime % 1 else int(moment))


def _archive_names(spec: Spec, run_id: str = "") -> List[str]:
    """RUN, and where a run's archive is while another has that. Empty without an archive."""
    usual, name = spec["archive"], spec["name"]
    return [usual, f"{usual[: -len(name)]}{name.replace('/', '+')}.{run_id or spec['id']}"] if usual else []


def _owner(top: str) -> ArchiveOwner:
    return cast(ArchiveOwner, read_cache(os.path.join(top, OWNER)) or {})


def _own_archive(spec: Spec) -> Optional[str]:
    return next((top for top in _archive_names(spec) if _owner(top).get("id") == spec["id"]), None)


def _as_owner(spec: Spec) -> ArchiveOwner:
    return {"id": spec["id"], "project": spec["project"], "root": spec["root"]}


def _is_successor(spec: Spec, owner: ArchiveOwner) -> bool:
    """A name has one run at a time in one project's records, so that run has ended. Any other may be writing."""
    return bool(owner.get("id")) and {**owner, "id": spec["id"]} == _as_owner(spec)


def _is_free(spec: Spec, top: str) -> bool:
    is_in_anothers = "/" in spec["name"] and _owner(os.path.dirname(top))
    return not is_in_anothers and all(name.endswith(".tmp") for name in list_folder(top))


def _claim_archive(spec: Spec) -> str:
    usual, other = _archive_names(spec)
    owner = _owner(usual)
    if _is_successor(spec, owner) and owner["id"] != spec["id"]:
        with contextlib.suppress(OSError):
            os.rename(usual, _archive_names(spec, owner["id"])[1])
    for top in (usual, other) if _is_free(spec, usual) else (other,):
        os.makedirs(top, exist_ok=True)
        create_json(os.path.join(top, OWNER), _as_owner(spec))
        if _own_archive(spec):
            break
    return _own_archive(spec) or other


def _contents(top: str) -> ArchiveContents:
    return cast(ArchiveContents, read_cache(os.path.join(top, CONTENTS)) or {"snapshot": None, "paths": []})


def archive(spec: Spec, state_folder: str) -> Optional[Outcome]:
    """Copies what is new to the archive, if there is one. Raises if a result could not be copied."""
    source = list_results(spec, state_folder, resumable=True) if spec["archive"] else None
    if not source or not (source.entries or source.problems):
        return None
    top = _own_archive(spec) or _claim_archive(spec)
    missing = _purged(spec, state_folder, source.entries).entries
    purge_line = (time.time() - PURGED_AFTER) * 10**9
    job_had_all = _contents(top).get("restored")
    deleted = {path for path, entry in missing.items() if job_had_all and entry.mtime > purge_line}
    contents: ArchiveContents = {"snapshot": read_layout(state_folder).snapshot, "paths": [*source.entries, *missing]}
    replace_json(os.path.join(top, CONTENTS), contents)
    outcome = copy(source, Receiver(top, checks_space=False))  # the newest files may still fit
    links, failed = split_problems(outcome.problems, LEADS_OUT)
    require_all(failed, "the results")
    if deleted:  # only now, when what replaces them is safe
        contents["paths"] = [path for path in contents["paths"] if path not in deleted]
        replace_json(os.path.join(top, CONTENTS), contents)
    if links:
        hint = f"Copy that yourself, or have the job write it to its output folder. The rest is in {top}."
        raise OffsiteError("The archive lacks what these links lead to.", listed(links), hint, "incomplete")
    return outcome


def _purged(spec: Spec, state_folder: str, present: Tree) -> Source:
    """The results that only the archive still has."""
    top = _own_archive(spec)
    if not top:
        return Source({}, str)
    folder, contents, layout = Folder(top), _contents(top), read_layout(state_folder)
    entries = {}
    for path in contents["paths"]:
        is_newer_code = path in layout.code and contents["snapshot"] != layout.snapshot
        entry = None if path in present or is_newer_code else folder.entry(path)
        if entry:
            entries[path] = entry
    return Source(entries, folder.at)


def has_vanished(spec: Spec, state_folder: str) -> bool:
    """Whether the work folder was there, and is no more. A purge may leave its empty folders."""
    work, layout = spec["work"], read_layout(state_folder)
    if os.path.exists(os.path.join(state_folder, UNRESTORED)):
        return True
    if layout.removed and not layout.left_files:
        return not os.path.isdir(work)
    if layout.code and layout.snapshot:
        return all(entry.kind == FOLDER or is_data_link(work + "/" + path) for path, entry in scan(work, {}))
    # A copy of a cloud run has no code in it either, and no folder if the run made nothing.
    is_the_original = spec["in_place"] or (layout.snapshot and os.path.basename(copy_top(spec)).startswith(spec["id"]))
    return bool(is_the_original) and not os.path.isdir(work)


def results_or_archive(spec: Spec, state_folder: str, everything: bool = False) -> Source:
    source = list_results(spec, state_folder, everything=everything)
    is_all = everything or not spec["job"]["results"] or not spec["archive"]
    present = source if is_all else list_results(spec, state_folder, resumable=True)
    purged = _purged(spec, state_folder, present.entries)
    is_archived = _own_archive(spec) and (purged.entries or source.entries)
    if not is_archived and has_vanished(spec, state_folder):
        source.problems["the work folder"] = VANISHED + spec["work"]
    if not purged.entries:
        return source
    return Source(
        newest_first({**purged.entries, **source.entries}),
        lambda path: (source if path in source.entries else purged).locate(path),
        source.problems,
    )


def restore(spec: Spec, state_folder: str, notice: Callable[[str], None]) -> None:
    """Brings back what a purge took from the work folder. Call it after lay_out."""
    top = _own_archive(spec)
    if not top:
        usual = spec["archive"]
        if usual and not _is_free(spec, usual) and not _is_successor(spec, _owner(usual)):
            notice("{} is taken, so this run's archive is {}.".format(*_archive_names(spec)))
        return
    if not spec["in_place"]:
        purged = _purged(spec, state_folder, list_results(spec, state_folder, everything=True).entries)
        if purged.entries:
            for part, folder in zip(split_by_folder(purged, spec), (spec["work"], spec["output"])):
                require_all(copy(part, Receiver(os.path.realpath(folder))).problems, "the archived results")
            count = sum(entry.kind in FILES for entry in purged.entries.values())
            notice(f"Restored {count} missing result file(s) from {top}.")
    with contextlib.suppress(OSError):  # a full archive must not keep the job from running
        replace_json(os.path.join(top, CONTENTS), {**_contents(top), "restored": True}, sync=False)


def split_by_folder(source: Source, spec: Spec) -> Tuple[Source, Source]:
    """The results that belong in the work folder, and those that belong in the output folder."""
    prefix = _output_name(spec) + "/"
    inner = {path[len(prefix) :]: entry for path, entry in source.entries.items() if path.startswith(prefix)}
    rest = {path: entry for path, entry in source.entries.items() if not path.startswith(prefix)}
    return Source(rest, source.locate, source.problems), Source(inner, lambda path: source.locate(prefix + path))
