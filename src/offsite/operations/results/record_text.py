"""The parts of a pulled folder's record that people read."""

import json
import posixpath
import re
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence

from offsite.config.units import format_duration
from offsite.operations.inputs.stored_code import ARCHIVE, Contents
from offsite.operations.metrics.ranking import TrialResult, in_order
from offsite.operations.metrics.spreadsheet import csv_text
from offsite.operations.reports.settings import command_of, options_of, values_of, variables_of
from offsite.operations.runs.pulled import RECORD, RECORD_FOLDER, TRIALS, PulledRecord, PulledRun, Reading
from offsite.shared.history import Packages
from offsite.shared.metrics.readings import split_metric
from offsite.shared.records.defaults import load_spec
from offsite.shared.schema import Spec
from offsite.shared.text import format_size, plain

from .record_code import PATCH

README, PACKAGES = "README.md", "packages.txt"
_NO_READING = Reading(value=None, not_finite=None, seconds=None)


def packages_text(packages: Packages) -> str:
    """As `pip freeze` has them. What pip cannot install is a comment."""
    lines = [f"# Of {packages['python']}"]
    for name, version in sorted(packages["versions"].items(), key=lambda item: (item[0] != "python", item[0])):
        lines.append(f"# {name} {version}" if name == "python" or ":" in name else f"{name}=={version}")
    return plain("\n".join(lines)) + "\n"


def run_readme(record: PulledRecord, code: Contents | None) -> str:
    status, spec = record["status"], load_spec(record["spec"])
    started, ended, git = status["started_at"], status["ended_at"], spec["git"]
    state = status["state"] + ("" if status["ended"] else ", when it was pulled")
    facts = {
        "State": " ".join(filter(None, [state + ".", status["message"]])),
        "Note": status.get("note"),
        "Tags": ", ".join(status.get("tags") or []),
        "Host": f"{', '.join(status['hosts'])} (target {status['target']})",
        "GPUs": status.get("gpu_fraction") or len(status["gpu_ids"] or []),
        "Launched": _moment(status["launched_at"]),
        "Started": _moment(started),
        "Ended": _moment(ended) + (f", after {format_duration(ended - started)}" if started and ended else ""),
        "Commit": git and git["commit"],
        "Repeats": spec["original"] and "{name} (id {id})".format(**spec["original"]),
        "W&B run": status["wandb_run_name"],
        "Project": status["project"],
        "Id": status["id"],
    }
    ran = next(
        (
            each["command"]
            for each in reversed(record["attempts"])
            if each["attempt"] >= spec["first_attempt"] and each["command"]
        ),
        None,
    )
    where = f"It starts in the project's folder {spec['subfolder']}." if spec["subfolder"] else ""
    secrets = dict.fromkeys(spec["job"]["secrets"], "(secret)")
    sections = {
        "Command": _paragraphs(_block(_typed(ran) if ran else command_of(spec)), plain(where)),
        "Settings": _table(["Name", "Value"], values_of(spec).items()),
        "Variables": _table(["Name", "Value"], (variables_of(spec) | secrets).items()),
        "Options": _table(["Key", "Value"], options_of(spec).items()),
        "Inputs": _inputs(spec),
        "Attempts": _attempts(record),
        "Code": _code(record, spec, code),
        "Packages": _packages(record),
        "To repeat it": _repeating(record, spec, code),
    }
    listing = "\n".join(f"- {name}: {_cell(value)}" for name, value in facts.items() if value)
    intro = f"offsite wrote this record when it pulled the run. `{RECORD}` has the same facts for programs."
    return _page(status["name"], _paragraphs(intro, listing), sections)


def sweep_files(trials: Sequence[PulledRun]) -> dict[str, str]:
    """From the trials' own records, so that the table keeps those that were pulled earlier."""
    named = {trial.name: trial.record["spec"]["job"]["metric"] or "" for trial in trials}
    metric = next(filter(None, reversed(named.values())), "")
    shown, goal = split_metric(metric)
    mean_over = max(trials, key=lambda trial: trial.status["launched_at"]).spec()["job"]["mean_over"]

    def result_of(trial: PulledRun) -> TrialResult:
        """A sweep may have grown with another metric."""
        reading = trial.record.get("reading", _NO_READING)
        if split_metric(named[trial.name])[0] != shown:
            return TrialResult(trial.status, seconds=reading["seconds"])
        return TrialResult(trial.status, reading["value"], reading["not_finite"], reading["seconds"])

    header, *rows = in_order(list(map(result_of, trials)), metric, mean_over).rows()
    intro = f"offsite wrote this record when it pulled the sweep. Each trial has its own, in `NN/{RECORD_FOLDER}/`."
    ranking = f"They are ranked by {_cell(shown)}, {'highest' if goal == 'max' else 'lowest'} first." if metric else ""
    about = f"These are the trials that have been pulled, as `{TRIALS}` also has them. {ranking}".strip()
    page = _page(
        trials[0].name.partition("/")[0], intro, {"Trials": _paragraphs(about, _table(list(map(str, header)), rows))}
    )
    return {README: page, TRIALS: csv_text([header, *rows])}


def _inputs(spec: Spec) -> str:
    rows = [
        [
            path,
            each["run"],
            each["id"],
            each.get("match", each["pattern"]),
            each.get("checksum"),
            _size(each.get("size")),
        ]
        for path, each in spec["inputs"].items()
    ]
    needs = ", ".join(spec["job"]["needs"])
    table = _table(["Path", "From run", "Its id", "Its result", "SHA-256", "Size"], rows)
    return _paragraphs(table, needs and f"It waited for {_cell(needs)}.")


def _attempts(record: PulledRecord) -> str:
    attempts = record["attempts"]
    differ = len({json.dumps(each["command"]) for each in attempts if each["command"]}) > 1
    logs = dict(zip((each["attempt"] for each in attempts if each["log"]), record["logs"], strict=True))
    rows = [
        [
            *(each["attempt"], each["state"], each["host"], _moment(each["started_at"]), _moment(each["ended_at"])),
            logs.get(each["attempt"]),
            None if each["snapshot"] == record["spec"]["snapshot"] else "other than below",
            _typed(each["command"]) if differ and each["command"] else None,
        ]
        for each in attempts
    ]
    return _table(["Attempt", "State", "Host", "Started", "Ended", "Log", "Code", "Command"], rows)


def _code(record: PulledRecord, spec: Spec, code: Contents | None) -> str:
    if not spec["snapshot"]:
        return f"It ran in place, in {_cell(spec['work'])}, so offsite has no copy of its code."
    if not code:
        return "The code could not be fetched. Pull the run again while its host has it."
    lines = [f"`{_beside(record, ARCHIVE)}` has the code as it was sent."]
    if code["has_patch"]:
        lines.append(f"`{_beside(record, PATCH)}` has what was not committed, new files included.")
    elif not (spec["git"] and spec["git"]["commit"]):
        lines.append("It belonged to no git commit.")
    elif not code["patch_lacks"]:
        lines.append("There were no uncommitted edits.")
    return "\n".join([*lines, *map(_cell, code["patch_lacks"] + code["archive_lacks"])])


def _packages(record: PulledRecord) -> str:
    packages, image = record["packages"], (record["environment"] or {}).get("image")
    inside = f"It ran in the image {_cell(image)}. " if image else ""
    if not packages:
        return inside + "The installed packages were not recorded."
    doubt = " The command may have used another Python." if packages["guessed"] else ""
    return f"{inside}`{PACKAGES}` lists those of {_cell(packages['python'])}.{doubt}"


def _repeating(record: PulledRecord, spec: Spec, code: Contents | None) -> str:
    parts = ["While its host has the run:", _block(f"offsite rerun {record['status']['name']}")]
    commit, again = spec["git"] and spec["git"]["commit"], "Then run the command above, with the same options."
    if commit and code and (not code["patch_lacks"] or (code["has_patch"] and code["archive_lacks"])):
        applying = f"\ngit apply THIS_FOLDER/{_beside(record, PATCH)}" * code["has_patch"]
        parts += [
            "Otherwise restore the code at the top of a clean clone:",
            _block(f"git checkout {commit}{applying}"),
            again,
        ]
    elif code:
        parts += ["Otherwise restore the code:", _block("offsite pull THIS_FOLDER/.. --code --to code"), again]
    return _paragraphs(*parts)


def _beside(record: PulledRecord, name: str) -> str:
    return posixpath.normpath(f"{record['code']}/{name}")


def _typed(words: list[str]) -> str:
    """A command that was written for the shell is shown as it was written."""
    return words[2].strip() if len(words) == 3 and words[:2] == ["bash", "-c"] else shlex.join(words)


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size)


def _moment(at: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at)) if at else ""


def _page(title: str, intro: str, sections: Mapping[str, str]) -> str:
    return _paragraphs(f"# {title}", intro, *(f"## {name}\n\n{text}" for name, text in sections.items() if text)) + "\n"


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _block(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}sh\n{plain(text)}\n{fence}"


def _cell(value: object) -> str:
    """Users' text stays text: on one line, and with no tag, link or column of its own."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r"[|`]|<(?=[A-Za-z/!?])|\](?=\()", r"\\\g<0>", " ".join(plain(text).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Without its empty columns."""
    cells = [list(map(_cell, row)) for row in rows]
    used = [column for column in range(len(header)) if any(row[column] for row in cells)]
    lines = [list(map(_cell, header)), ["---"] * len(header), *cells] if cells else []
    return "\n".join("| " + " | ".join(line[column] for column in used) + " |" for line in lines)
