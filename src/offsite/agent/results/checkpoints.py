"""Which checkpoint an attempt resumes from, and what follows if that one was cut off while it was written."""

import contextlib
import glob
import json
import os
import re
import string
from typing import Dict, List, NamedTuple, Optional, Tuple, cast

from offsite.agent.runs.spec import names_for
from offsite.shared import files
from offsite.shared.commands.placeholders import PLACEHOLDER, fill_text
from offsite.shared.compat import TypedDict
from offsite.shared.logs.lines import last_error_line
from offsite.shared.paths import is_inside
from offsite.shared.records import run_folder
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, Spec
from offsite.shared.tree.entries import Tree, parents
from offsite.shared.tree.layout import EARLIER_NODES, SET_ASIDE, WorkFolder, read_layout
from offsite.shared.tree.newest import SavedPath, first_whole, innermost, is_truncated, newest_first, saved_at

RECORD = "checkpoint.json"
SECOND = 10**9
# What is set aside, what other nodes have left, and a trial's settings.
_OFFSITES_OWN = r"(?:^|/)(?:{}|{}|\.?offsite-trial[-\w]*\.json)(?:/|$)".format(SET_ASIDE, EARLIER_NODES.format(r"\d+"))
# What readers say of a file that stops short.
UNREADABLE = re.compile(
    r"(?i)EOFError|truncat|corrupt|incomplete|unpickl|PytorchStreamReader|BadZipFile|SafetensorError|JSONDecodeError"
    r"|unexpected (?:EOF|end)"
)


class CheckpointRecord(TypedDict, total=False):
    """checkpoint.json. Each path is noted with a stamp, so that the note lapses once the job writes it again."""

    given: Optional[Tuple[str, List[int]]]  # to the attempt
    untried: bool  # whether no job has read that one yet
    cut: Dict[str, Tuple[List[int], str]]  # those that are known to be cut off, and why


class CheckpointChoice(NamedTuple):
    path: Optional[str]
    passed: Dict[str, str]  # the newer ones, and why not those
    ordered: List[SavedPath]
    record: CheckpointRecord
    sent_match: bool  # whether code or data matched too


def checkpoint_to_resume(attempt: Attempt) -> Optional[str]:
    """For the start of an attempt. Records the choice, and tells the user of whatever it passes over."""
    spec = attempt.spec
    shares_work = spec["leader_folder"] or spec["gang"].get("shares_work")
    if attempt.number > 1 and not spec["in_place"] and not shares_work:
        _undo_clock_difference(attempt)
    pattern = spec["job"]["checkpoint"]
    if spec["rank"] or not pattern:
        return None  # every rank is given rank 0's
    choice = _choose(attempt)
    with contextlib.suppress(OSError):  # a full disk
        files.replace_json(attempt.file(RECORD), choice.record, sync=False)
    instead = "the job falls back to " + choice.path if choice.path else "the job starts from the beginning"
    for path, why in choice.passed.items():
        attempt.note(f"The checkpoint {path} seems to have been cut off: {why}. It is kept, and {instead}.")
        if attempt.number > 1 and not _is_told_the_path(spec):
            _set_aside(attempt, path)
    if choice.sent_match and not choice.path:
        text = "What matches {} came with the code or the data and is no checkpoint of this run, so {}."
        attempt.note(text.format(pattern, instead))
    elif attempt.number > 1 and not choice.ordered and _last_that_ran(attempt, attempt.number - 1):
        is_outside = pattern.startswith(("/", "~", "$", "..")) and "OFFSITE_OUTPUT_DIR" not in pattern
        why = " What is saved outside the work folder does not move with a run." if is_outside else ""
        attempt.note(f"Nothing matches {pattern}, so {instead}.{why}")
    return choice.path


def why_not_resumable(attempt: Attempt) -> Optional[str]:
    """For an attempt that has just timed out. None if the next has a checkpoint, or needs none."""
    pattern = attempt.spec["job"]["checkpoint"]
    choice = _choose(attempt) if pattern else None
    if not choice or choice.path:
        return None
    fact = f"Nothing that the job wrote matches {pattern}" if choice.sent_match else f"Nothing matches {pattern}"
    for path, why in list(choice.passed.items())[:1]:
        fact = f"The checkpoint {path} seems to have been cut off ({why}), and no other matches {pattern}"
    return fact + ", so another attempt would start over and overwrite the work."


def blame_checkpoint(attempt: Attempt, end: End) -> Optional[End]:
    """The end, with `next`, of a job that failed because its checkpoint was cut off. None for the job's own failure."""
    spec, record = attempt.spec, _record(attempt)
    if (end["state"], end["reason"]) != ("failed", "exited") or not record.get("untried") or not record["given"]:
        return None
    path, stamp = record["given"]
    ordered, _ = _own_matches(spec, attempt.number, attempt.run.path)
    known = _still_cut(record, ordered)
    known.pop(path, None)
    given, earlier = (first_whole(ordered, cut, False)[0] for cut in (known, {**known, path: "it failed"}))
    if not given or [given.path, _stamp(given)] != [path, stamp]:
        return None  # it has saved since, so it had read that one
    earlier = None if earlier is given else earlier
    if not _is_to_blame(given, earlier, last_error_line(attempt.log, ())):
        return None
    fact = f"The job could not read the checkpoint {path}, which seems to have been cut off."
    if earlier:
        record["cut"][path] = stamp, f"attempt {attempt.number} could not read it"
        with contextlib.suppress(OSError):
            files.replace_json(attempt.file(RECORD), record)
        cure = f"It is kept. The next attempt, or `offsite resume {spec['name']}`, falls back to {earlier.path}."
    else:
        cure = "There is no earlier one. To start over, launch the run again with --fresh."
    message = "\n".join([fact, end["message"] or "", cure])
    follows = bool(earlier) and attempt.number < spec["last_attempt"]
    return {**end, "reason": "cut_checkpoint", "message": message, "hint": cure, "next": follows}


def _is_to_blame(given: SavedPath, earlier: Optional[SavedPath], error: str) -> bool:
    """It takes two signs of three: the error mentions it, the error is of a file that stops short, it is short."""
    is_named, is_unreadable = os.path.basename(given.path) in error, bool(UNREADABLE.search(error))
    is_missing = bool(re.search("No such file|FileNotFound", error))
    if is_missing and not is_named:
        return False
    if earlier:
        is_short = given.size < 0.99 * earlier.size or len(given.parts) < len(earlier.parts)
    else:
        is_short = is_missing or any(is_truncated(part.location) for part in given.parts.values())
    if is_short:
        return is_named or is_unreadable or bool(re.search("(?i)checkpoint|ckpt", error))
    return is_named and is_unreadable


def newest_checkpoint(spec: Spec, number: int) -> Optional[str]:
    """Whole or not: it may be the one that a live job is writing."""
    state_folder = run_folder.run_named(spec["root"], spec["project"], spec["name"]).path
    ordered, _ = _own_matches(spec, number, state_folder)
    return ordered[0].path if ordered else None


def cut_locations(attempt: Attempt) -> Dict[str, str]:
    """The files of the checkpoints that the run would pass over now, and why."""
    if not attempt.spec["job"]["checkpoint"]:
        return {}
    choice = _choose(attempt)
    cut = (each for each in choice.ordered if each.path in choice.passed)
    return {part.location: choice.passed[each.path] for each in cut for part in each.parts.values()}


def _choose(attempt: Attempt) -> CheckpointChoice:
    """What the job would resume from now. Changes nothing."""
    ordered, sent_match = _own_matches(attempt.spec, attempt.number, attempt.run.path)
    last = next(filter(None, map(_record, _history(attempt, attempt.number))), CheckpointRecord())
    last_given = tuple(last.get("given") or ())
    writer = _last_that_ran(attempt, attempt.number)
    interrupted = writer is not None and not has_succeeded(writer)
    # Only the last thing that an interrupted attempt wrote can have been cut off.
    doubt = interrupted and bool(ordered) and (ordered[0].path, _stamp(ordered[0])) != last_given
    known = _still_cut(last, ordered)
    chosen, passed = first_whole(ordered, known, doubt)
    given = (chosen.path, _stamp(chosen)) if chosen else None
    cut = {**known, **passed}
    record: CheckpointRecord = {
        "given": given,
        "untried": (doubt and not passed)
        or (interrupted and (given or ()) == last_given and bool(last.get("untried"))),
        "cut": {each.path: (_stamp(each), cut[each.path]) for each in ordered if each.path in cut},
    }
    return CheckpointChoice(chosen.path if chosen else None, passed, ordered, record, sent_match)


def has_succeeded(attempt: Attempt) -> bool:
    end = attempt.end()
    return end is not None and end["state"] == "succeeded"


def _record(attempt: Attempt) -> CheckpointRecord:
    return cast(CheckpointRecord, files.read_cache(attempt.file(RECORD)) or {})


def _history(attempt: Attempt, latest: int) -> List[Attempt]:
    return [Attempt(attempt.run, number) for number in range(latest, 0, -1)]


def _last_that_ran(attempt: Attempt, latest: int) -> Optional[Attempt]:
    return next((each for each in _history(attempt, latest) if each.progress().get("running_at")), None)


def _stamp(saved: SavedPath) -> List[int]:
    """In whole seconds, which every disk keeps."""
    return [len(saved.parts), saved.size, max((part.mtime for part in saved.parts.values()), default=0) // SECOND]


def _still_cut(record: CheckpointRecord, ordered: List[SavedPath]) -> Dict[str, str]:
    cut = record.get("cut", {})
    return {each.path: cut[each.path][1] for each in ordered if each.path in cut and cut[each.path][0] == _stamp(each)}


def _is_told_the_path(spec: Spec) -> bool:
    texts = [spec["command"], spec["job"]["resume_args"], spec["job"]["env"]]
    return "checkpoint" in PLACEHOLDER.findall(json.dumps(texts))


def _set_aside(attempt: Attempt, path: str) -> None:
    """A trainer that finds the newest by itself would take it."""
    spec = attempt.spec
    location = os.path.normpath(os.path.join(spec["cwd"], path))
    above = os.path.dirname(location)
    top = next((folder for folder in (spec["work"], spec["output"]) if is_inside(above, folder)), above)
    inner = os.path.relpath(location, top)
    work = WorkFolder(top, attempt.note)
    try:
        work.put(location, work.aside(inner))
    except OSError as error:
        attempt.note(f"The job finds its checkpoint by itself, and may take {path} all the same: {error}")
    else:
        text = "The job finds its checkpoint by itself, so {} is now {}."
        attempt.note(text.format(path, os.path.relpath(work.at(work.aside(inner)), spec["cwd"])))


def _own_matches(spec: Spec, number: int, state_folder: str) -> Tuple[List[SavedPath], bool]:
    """Newest first, and whether code or data matches too.

    Paths are as the command would name them: relative to its folder, unless the pattern is absolute.
    """
    if not spec["job"]["checkpoint"]:
        return [], False
    pattern = _expand(spec["job"]["checkpoint"], spec, number)
    locations = glob.glob(os.path.join(glob.escape(spec["cwd"]), pattern), recursive=True)
    if not locations:
        return [], False
    sent, own, sent_match = _SentFiles(spec, state_folder), [], False
    for location in innermost({location.rstrip("/") for location in locations}):
        relative = os.path.relpath(location, spec["cwd"])
        saved = saved_at(location if os.path.isabs(pattern) else relative, location)
        if not saved or re.search(_OFFSITES_OWN, relative) or (not saved.parts and number == 1):
            continue
        if sent.include(saved):
            sent_match = True
        else:
            own.append(saved)
    return newest_first(own), sent_match


def _expand(pattern: str, spec: Spec, number: int) -> str:
    names = {name: glob.escape(value) for name, value in names_for(spec, number).items()}
    variables = dict(os.environ, OFFSITE_OUTPUT_DIR=names["output"], OFFSITE_RUN=names["name"])
    variables.update((name, fill_text(value, names)) for name, value in spec["job"]["env"].items())
    return os.path.expanduser(string.Template(fill_text(pattern, names)).safe_substitute(variables))


class _SentFiles:
    """The files that travelled as code or as data, and are still as they came."""

    def __init__(self, spec: Spec, state_folder: str) -> None:
        self._work = os.path.realpath(spec["work"])
        self._layout = None if spec["in_place"] else read_layout(state_folder)
        self._versions: Dict[str, Tree] = {}

    def include(self, saved: SavedPath) -> bool:
        """Also a numbered folder to which the job has only added a little, such as a score."""
        sizes = [part.size for part in saved.parts.values() if self._holds(part.location)]
        if len(sizes) == len(saved.parts):
            return bool(sizes)
        return 2 * sum(sizes) > saved.size and bool(re.search(r"\d", os.path.basename(saved.path)))

    def _holds(self, location: str) -> bool:
        """`location` has no links in it."""
        from offsite.shared.tree.data import as_sent, split_location

        if self._layout and is_inside(location, self._work):
            return self._layout.is_code(os.path.relpath(location, self._work), location)
        version, below = split_location(location) or ("", "")
        if version and version not in self._versions:
            self._versions[version] = as_sent(version).entries
        return below[1:] in self._versions.get(version, ())


def _undo_clock_difference(attempt: Attempt) -> None:
    """Results from a host whose clock is ahead would pass for newer than all that the job writes next.

    They are dated back to just before now, in the same order, since trainers may go by times too.
    """
    import tempfile

    from .listing import list_results

    spec = attempt.spec
    try:
        with tempfile.TemporaryFile(dir=spec["work"]) as probe:  # a file server has its own clock
            now = os.fstat(probe.fileno()).st_mtime_ns
    except OSError:
        return
    source = list_results(spec, attempt.run.path, everything=True)
    ahead = max((entry.mtime for entry in source.entries.values()), default=0) - now
    if ahead <= 0:
        return
    locations = {source.locate(path) for path in source.entries}
    tops = (spec["work"] + "/", spec["output"] + "/")
    locations.update([folder for location in locations for folder in parents(location) if folder.startswith(tops)])
    dated: List[Tuple[int, str]] = []
    for location in locations:
        with contextlib.suppress(OSError):
            dated.append((os.lstat(location).st_mtime_ns, location))
    later, limit = now + ahead + SECOND, now
    for mtime, location in sorted(dated, reverse=True):
        limit -= max(0, min(later - mtime, SECOND))
        if mtime <= limit:
            break
        with contextlib.suppress(OSError):
            os.utime(location, ns=(limit, limit), follow_symlinks=False)
        later = mtime
    if ahead > SECOND:
        fact = f"Some results were dated up to {ahead // SECOND:,} s ahead of this host's clock."
        attempt.note(fact + " They are dated back, in the same order.")
