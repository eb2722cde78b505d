"""One run's results as another's input. They are copied into a version of data, so the originals are out of reach."""

import contextlib
import os
from typing import Dict, Optional, Tuple

from offsite.agent.runs.needs import find_needed
from offsite.agent.runs.shared_disk import refresh_results
from offsite.agent.runs.turns import take_turn
from offsite.shared import files
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import ALL_RESULTS, InputCopy, InputMatch, NeededRun
from offsite.shared.text import some_of
from offsite.shared.tree import data
from offsite.shared.tree.disk import Folder
from offsite.shared.tree.entries import FOLDER, LINK, Entry, tree_id
from offsite.shared.tree.layout import WorkFolder, is_data_link
from offsite.shared.tree.receiver import copy, listed, require_all, split_problems
from offsite.shared.tree.source import LEADS_OUT, VANISHED, Source

from .latest import latest_match
from .listing import results_or_archive


def find_input(run: RunFolder, pattern: str) -> Tuple[Source, InputMatch]:
    """What is in the matching folder, or the matching file under its own name."""
    attempt = run.latest()
    if not attempt.end():
        fact = f"{run.name} has been started again, so its results are changing."
        raise OffsiteError(fact, "", "Try again when it has ended.", "input_missing")
    refresh_results(attempt)
    results = results_or_archive(attempt.spec, run.path, everything=pattern != ALL_RESULTS)
    gone, problems = split_problems(split_problems(results.problems, LEADS_OUT)[1], VANISHED)
    if gone:
        hint = "If you have pulled them, send those files with --data."
        raise OffsiteError(f"The results of {run.name} are no longer on its host.", listed(gone), hint, "input_missing")
    require_all(problems, f"the results of {run.name}")
    source, match = (
        (results, ALL_RESULTS) if pattern == ALL_RESULTS else latest_match(results, pattern, False, attempt)[:2]
    )
    if not match:
        names = [path for path, entry in results.entries.items() if entry.kind != FOLDER]
        evidence = f"Its newest results are {some_of(names, 5)}." if names else "It has no results."
        raise OffsiteError(f"No result of {run.name} matches {pattern}.", evidence, "Correct the pattern.", "no_match")
    is_file = match in source.entries
    above = "" if match == ALL_RESULTS else match[: match.rfind("/") + 1] if is_file else match + "/"
    entries = {path[len(above) :]: entry for path, entry in source.entries.items()}
    found: InputMatch = {
        "match": match,
        "is_file": is_file,
        "version": data.input_version(attempt.spec["id"], match, tree_id(entries)),
        "left_out": listed(results.problems if pattern == ALL_RESULTS else _links_left_out(results, source, match)),
    }
    return Source(entries, lambda path: source.locate(above + path)), found


def _links_left_out(results: Source, taken: Source, match: str) -> Dict[str, str]:
    """A link to a file has become that file. One that leads to a folder, or nowhere, has not."""
    links = {path: entry for path, entry in results.entries.items() if entry.kind == LINK and path not in taken.entries}
    return {path: "it leads to " + entry.content for path, entry in links.items() if path.startswith(match + "/")}


def take_input(store: str, project: str, needed: NeededRun, pattern: str) -> InputCopy:
    """From a run whose results this host sees. Of the trials that start at one moment, only one makes the copy."""
    run = find_needed(project, needed)
    if not run:
        raise OffsiteError(f"{needed['name']} has been removed.", code="input_missing")
    source, found = find_input(run, pattern)
    folder = data.version_folder(store, found["version"])
    files.make_private_folder(os.path.dirname(folder))
    with take_turn(folder + ".copying", float("inf")):
        if not data.is_ready(folder):
            require_all(copy(source, data.VersionReceiver(folder)).problems, f"{found['match']} of {run.name}")
        return describe_copy(folder, found)


def describe_copy(folder: str, found: InputMatch) -> InputCopy:
    name = os.path.basename(found["match"]) if found["is_file"] else ""
    checksum, size = data.checksum_of(folder, name)
    location = os.path.join(folder, name) if name else folder
    return {
        "match": found["match"],
        "checksum": checksum,
        "size": size,
        "location": location,
        "left_out": found["left_out"],
    }


def link_inputs(attempt: Attempt) -> None:
    """Each file gets a link of its own, so what the job adds or puts in its place is its result, and nobody else's."""
    spec, work, before = attempt.spec, WorkFolder(attempt.spec["work"], attempt.note), _inputs_before(attempt)
    for path, source in sorted(spec["inputs"].items()):
        folder, name = data.split_location(spec["data"][path]) or ("", "")
        if not data.is_intact(folder, name[1:], source["checksum"]):  # root can write to a read-only file
            fact = f"The copy of the input {path} has been purged, or changed by a job."
            hint = f"`offsite resume {spec['name']}` takes it from {source['run']} again."
            raise OffsiteError(fact, spec["data"][path], hint, "input_missing")
        if before.get(path) != source["checksum"] and work.status(path):
            _clear(work, path)
        entries = data.as_sent(folder).entries
        for inner, entry in entries.items() if entries else [("", Entry(FOLDER))]:
            own = path if name or not inner else f"{path}/{inner}"
            if entry.kind == FOLDER:
                work.make_room_above(own + "/")
            elif not work.status(own) or is_data_link(work.at(own)):
                data.link_into(work, own, Folder(folder).at(inner))
    work.tidy([])


def _clear(work: WorkFolder, path: str) -> None:
    """Takes an earlier input away, and sets aside what the job has put there."""
    top = work.at(path)
    for parent, folders, names in os.walk(top, topdown=False) if not os.path.islink(top) else ():
        for location in (os.path.join(parent, name) for name in folders + names):
            with contextlib.suppress(OSError):
                (os.unlink if is_data_link(location) else os.rmdir)(location)
    work.clear(path)


def _inputs_before(attempt: Attempt) -> Dict[str, Optional[str]]:
    """The checksums of those that the work folder last had."""
    earlier = (Attempt(attempt.run, number) for number in range(attempt.number - 1, 0, -1))
    last = next((each for each in earlier if "keeper" in each.started()), None)
    return {path: source.get("checksum") for path, source in last.spec["inputs"].items()} if last else {}
