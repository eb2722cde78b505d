"""One run's results as another's input. They are copied into a version of data, so the originals are out of reach."""

import os
from typing import Tuple

from offsite.agent.runs.shared_disk import refresh_results
from offsite.agent.runs.turns import take_turn
from offsite.shared import files
from offsite.shared.errors import OffsiteError
from offsite.shared.records.run_folder import RunFolder
from offsite.shared.schema import ALL_RESULTS, InputCopy, InputMatch
from offsite.shared.text import some_of
from offsite.shared.tree import data
from offsite.shared.tree.entries import FOLDER, tree_id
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
        "left_out": listed(results.problems) if pattern == ALL_RESULTS else "",
    }
    return Source(entries, lambda path: source.locate(above + path)), found


def take_input(store: str, run: RunFolder, pattern: str) -> InputCopy:
    """From a run whose results this host sees. Of the trials that start at one moment, only one makes the copy."""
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
