"""What differed between two runs."""

import difflib
import posixpath
import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from offsite.channel import requests
from offsite.operations.inputs.blanking import BLANK, Blanker
from offsite.operations.inputs.stored_code import StoredCode, with_code
from offsite.operations.reports.settings import command_of, options_of, values_of, variables_of
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.pulled import PulledRun
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.history import Packages
from offsite.shared.records.defaults import load_spec
from offsite.shared.schema import EnvironmentFacts, Input, Spec
from offsite.shared.text import format_size
from offsite.shared.tree.data import split_location
from offsite.shared.tree.entries import FILES, LINK, PROGRAM, Entry

PARTS = ("command", "options", "values", "variables", "inputs", "packages", "code")
LARGEST_SHOWN, ALL_SHOWN, MOST_LINES = 2**20, 32 * 2**20, 2000

Pair = tuple[object, object]  # in the first run and in the second, where None is absence
Pairs = dict[str, Pair]


class FileChange(msgspec.Struct):
    path: str
    change: str  # added, removed or changed
    diff: str | None = None
    note: str | None = None  # what `diff` does not show


class Differences(msgspec.Struct):
    """The keys are those of --json. A part is None if it cannot be compared at all."""

    runs: list[dict[str, object]]
    command: list[str]
    options: Pairs
    values: Pairs
    variables: Pairs
    inputs: Pairs
    packages: Pairs | None = None
    code: list[FileChange] | None = None
    same: list[str] = []  # the parts that are known to be
    not_compared: list[str] = []


class _Side(NamedTuple):
    run: LocatedRun | PulledRun
    spec: Spec
    environment: EnvironmentFacts
    packages: Packages | None


def differences(workspace: Workspace, first: LocatedRun | PulledRun, second: LocatedRun | PulledRun) -> Differences:
    sides = [_side(first), _side(second)]
    a, b = (side.spec for side in sides)
    blanker = Blanker(a, workspace.project, b)
    is_blanked = any(isinstance(side.run, PulledRun) for side in sides)
    if is_blanked:  # both alike, or a run would differ from its own pulled folder
        a, b = blanker.value((a, b))
    tables: dict[str, list[Mapping[str, object]]] = {
        "command": [{"": command_of(spec)} for spec in (a, b)],
        "options": [_options(spec, side.environment) for spec, side in zip((a, b), sides, strict=True)],
        "values": [values_of(a), values_of(b)],
        "variables": [variables_of(spec) | dict.fromkeys(spec["job"]["secrets"], "(secret)") for spec in (a, b)],
    }
    pairs = {part: blanker.value(_pairs(*both)) for part, both in tables.items()}
    found = Differences(
        runs=list(map(_identity, sides)),
        command=list(map(str, pairs["command"].get("", ()))),
        inputs=_inputs(a, b),
        options=pairs["options"],
        values=pairs["values"],
        variables=pairs["variables"],
    )
    unsure = {part for part, both in tables.items() if is_blanked and BLANK in str(both)}
    if all(spec["job"]["secrets"] or spec["job"]["env_file"] for spec in (a, b)):
        unsure.add("variables")
    if unsure:
        found.not_compared.append("The values of secrets and of env files are not recorded.")
    if unknown := _unknown_data(sides):
        found.not_compared += unknown
        unsure.add("inputs")
    _compare_packages(sides, found)
    try:
        found.code = _code_changes(sides, blanker)
    except OffsiteError as error:
        if error.code not in ("in_place", "snapshot_missing"):
            raise
        found.not_compared.append(f"The code is not compared. {error.fact}")
    again = [side.run.name for side in sides if side.spec["first_attempt"] > 1]
    found.not_compared += [f"{name} was launched more than once, and only its last launch counts." for name in again]
    found.not_compared = list(dict.fromkeys(found.not_compared))
    found.same = [part for part in PARTS if getattr(found, part) in ([], {}) and part not in unsure]
    return found


def _side(run: LocatedRun | PulledRun) -> _Side:
    if isinstance(run, PulledRun):
        return _Side(run, run.spec(), run.record["environment"] or {}, run.record["packages"])
    if run.status.get("_cached"):
        fact = f"{run.endpoint.host} does not answer, and {run.name} has not been pulled."
        raise UnreachableError(fact, "", "Try again when it is back, or name a pulled folder.", "no_answer")
    stream = run.require_readable().channel.stream(requests.history.read(refs=[run.ref]))
    histories = [history for history, _ in stream]
    if not histories:
        raise OffsiteError(" ".join(stream.reply.values()), "", "See `offsite ps`.", "no_run")
    history = histories[0]
    return _Side(run, load_spec(history["spec"]), history["environment"] or {}, history["packages"])


def _identity(side: _Side) -> dict[str, object]:
    status, git = side.run.status, side.spec["git"]
    known = {"name": status["name"], "id": status["id"], "host": status["host"], "attempt": status["attempt"]}
    return {
        **known,
        "commit": git and git["commit"],
        "uncommitted": bool(git["changed"]) if git and git["commit"] else None,
    }


def _pairs(first: Mapping[str, object], second: Mapping[str, object]) -> Pairs:
    pairs = {key: (first.get(key), second.get(key)) for key in sorted({*first, *second})}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _options(spec: Spec, environment: EnvironmentFacts) -> dict[str, object]:
    """With where it ran, and what it chose there."""
    chosen = {"environment": environment.get("name"), "folder": spec["subfolder"] or None}
    return {**options_of(spec), **chosen, "on": spec["place"]["target"], "needs": spec["job"]["needs"] or None}


def _inputs(a: Spec, b: Spec) -> Pairs:
    """A path of the `data` key is known by the version that the host has of it."""

    def own(each: Input) -> dict[str, object]:
        return {
            "run": each["run"],
            "id": each["id"],
            "match": each.get("match", each["pattern"]),
            "checksum": each.get("checksum"),
        }

    def table(spec: Spec) -> dict[str, object]:
        data = {path: {"version": _data_version(folder)} for path, folder in spec["data"].items()}
        return {**data, **{path: own(each) for path, each in spec["inputs"].items()}}

    return _pairs(table(a), table(b))


def _data_version(location: str) -> str:
    parts = split_location(location)
    return posixpath.basename(parts[0]) if parts else location


def _unknown_data(sides: list[_Side]) -> list[str]:
    waiting = [
        (side.run.name, path) for side in sides for path, each in side.spec["inputs"].items() if "checksum" not in each
    ]
    # A run in place reads them where they are.
    unsent = [path for side in sides if side.spec["in_place"] for path in side.spec["job"]["data"]]
    return [
        *(f"{name} has not received its input {path}." for name, path in waiting),
        *(
            f"What {path} held is not recorded."
            for path in unsent
            if not all(path in side.spec["data"] for side in sides)
        ),
    ]


def _compare_packages(sides: list[_Side], found: Differences) -> None:
    first, second = (side.packages for side in sides)
    if first and second:
        found.packages = _pairs(first["versions"], second["versions"])
        for side, packages in zip(sides, (first, second), strict=True):
            if packages["guessed"]:
                found.not_compared.append(f"{side.run.name} may have used another Python than {packages['python']}.")
    else:
        names = " or ".join(dict.fromkeys(side.run.name for side in sides if not side.packages))
        found.not_compared.append(f"The packages are not compared, since none are recorded for {names}.")


def _code_changes(sides: list[_Side], blanker: Blanker) -> list[FileChange]:
    a, b = sides
    if a.spec["snapshot"] and a.spec["snapshot"] == b.spec["snapshot"]:
        return []
    return with_code(a.run, a.spec, lambda old: with_code(b.run, b.spec, lambda new: _changes([old, new], blanker)))


def _changes(codes: list[StoredCode], blanker: Blanker) -> list[FileChange]:
    old, new = (code.entries for code in codes)
    paths = [path for path in sorted({*old, *new}) if old.get(path) != new.get(path)]
    shown, room = set(), ALL_SHOWN
    for path in paths:
        size = max(entries[path].size for entries in (old, new) if path in entries)
        if size <= min(LARGEST_SHOWN, room):
            shown.add(path)
            room -= size
    contents = [
        dict(code.read([path for path in paths if path in shown and code.entries.get(path, Entry("")).kind in FILES]))
        for code in codes
    ]
    changes = []
    for path in paths:
        entries = [old.get(path), new.get(path)]
        change = FileChange(path, "changed" if all(entries) else "removed" if entries[0] else "added")
        texts = [_content(entry, own.get(path)) for entry, own in zip(entries, contents, strict=True)]
        sizes = " and ".join(format_size(entry.size) for entry in entries if entry)
        if (
            entries[0]
            and entries[1]
            and entries[0].content == entries[1].content
            and LINK not in (entries[0].kind, entries[1].kind)
        ):
            change.note = "it is executable now" if entries[1].kind == PROGRAM else "it is no longer executable"
        elif path not in shown:
            change.note = f"too large to show ({sizes})"
        elif texts[0] is None or texts[1] is None:
            change.note = f"its pulled folder has only its checksum ({sizes})"
        elif any(b"\0" in text for text in texts if text):
            change.note = f"binary ({sizes})"
        else:
            before, after = (blanker.code(text or b"") for text in texts)
            _add_lines(change, before, after)
        changes.append(change)
    return changes


def _content(entry: Entry | None, data: bytes | None) -> bytes | None:
    if entry and entry.kind == LINK:
        return f"a link to {entry.content}\n".encode("utf-8", "surrogateescape")
    return data if entry else b""


def _add_lines(change: FileChange, before: bytes, after: bytes) -> None:
    old, new = (re.findall(r".*\n|.+", text.decode("utf-8", "backslashreplace")) for text in (before, after))
    if max(len(old), len(new)) > 10 * MOST_LINES:  # difflib can take minutes
        change.note = f"too large to show ({len(old):,} and {len(new):,} lines)"
        return
    path = change.path.replace("\n", "\\n")
    names = (
        "/dev/null" if change.change == "added" else f"a/{path}",
        "/dev/null" if change.change == "removed" else f"b/{path}",
    )
    lines = list(difflib.unified_diff(old, new, *names))
    if len(lines) > MOST_LINES or any(len(line) > 10_000 for line in lines):
        change.note = f"too large to show ({len(lines):,} lines, {format_size(sum(map(len, lines)))})"
    elif lines:
        change.diff = "".join(
            line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines
        )
        if before.replace(b"\r\n", b"\n") == after.replace(b"\r\n", b"\n"):
            change.diff, change.note = None, "only its line ends differ"
    else:
        change.note = "only a secret in it differs" if change.change == "changed" else "empty"
