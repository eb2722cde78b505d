"""What is printed before and after a launch."""

import contextlib
import itertools
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from offsite.channel import requests
from offsite.config.units import format_duration
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import OffsiteError
from offsite.shared.records.endings import WENT_WELL, outcome_of
from offsite.shared.schema import HOLD_COMMAND, Gpus
from offsite.shared.text import format_size, plain, some_of

from .console import STATE_COLOURS, gpus_held, print_fields, print_json, say, styled, warn

if TYPE_CHECKING:
    from offsite.operations.launching.launch import Launch
    from offsite.operations.runs.find import LocatedRun

Fields = list[tuple[str, object]]
SKIPPED_SHOWN, FILES_SHOWN, TRIALS_SHOWN = 6, 100, 5
LONGEST_COMMAND, LONGEST_TAIL = 4000, 8000


def as_value(runs: Sequence["LocatedRun"], name: str | None = None) -> dict[str, object] | list[dict[str, object]]:
    """For --json: a run is an object, and a sweep a list of them."""
    return [run.public() for run in runs] if is_sweep(runs, name) else runs[0].public()


def failures_first(run: dict[str, Any]) -> tuple[bool, bool]:
    """Which of a sweep's trials --limit keeps."""
    return run["state"] == "succeeded" or run["reason"] == "pruned", not run["ended"]


def is_sweep(runs: Sequence["LocatedRun"], name: str | None) -> bool:
    """`name` is what was asked for, which tells a sweep of one trial from that trial."""
    return len(runs) > 1 or ("/" in runs[0].name and name == runs[0].group)


def print_launched(launch: "Launch") -> None:
    status, name, submission = launch.runs[0].status, launch.name, launch.submission
    hosts = ", ".join(launch.hosts)
    trials = f"{len(launch.runs)} trial{'s' * (len(launch.runs) > 1)}"
    what = trials if is_sweep(launch.runs, name) else f"attempt {status['attempt']}"
    verb = "is queued on" if status["state"] == "queued" and len(launch.runs) == 1 else "on"
    job = f", job {status['job_id']}" if status["job_id"] else ""
    held = f", in the hold {status['hold']}" if status["hold"] else ""
    say(styled(name, bold=True) + plain(f" {verb} {hosts} ({what}{held or job})"))
    gpus = gpus_held(status) if len(launch.runs) == 1 else ""
    sent = f"; sent {len(submission.sent)} ({format_size(sum(submission.sent))})"
    fields = [("GPUs", gpus or _describe_gpus(submission.gpus)), *_fields(launch, sent), ("tmux", status["tmux_name"])]
    # One command a row, each behind its label, so that nothing stops the run by being pasted with the rest.
    if status["is_hold"]:
        fields += [("next", f"offsite run --on {name} COMMAND")]
    else:
        fields += [("next", f"offsite {'attach' if status['tmux_name'] else follow_verb(launch.runs)} {name}")]
        fields += [("to pull", f"offsite pull {name}")]
    print_fields([*fields, ("to stop", f"offsite stop {name}")], to_stderr=True)
    _print_notices(launch)


def follow_verb(runs: Sequence["LocatedRun"]) -> str:
    """`logs` only reads, so it would not carry a waiting run over."""
    return "wait" if any(run.status.get("_waits") for run in runs) else "logs -f"


def print_plan(launch: "Launch", as_json: bool) -> None:
    from offsite.operations.launching.summary import plan_of

    preview = plan_of(launch)
    resolved, job, files, skipped = launch.resolved, launch.resolved.job, preview["files"], preview["skipped"]
    _print_notices(launch)
    if as_json:
        print_json(preview)
        return
    when = "" if preview["starts_now"] else ", after a wait in its queue"
    where = resolved.target.hold["name"] if resolved.target.hold else preview["host"] or resolved.target.name
    click.echo(f"{styled(launch.name, bold=True)} would run on {plain(where)}{when}")
    variables = [*(f"{name}={value}" for name, value in job.env.items()), *(f"{s}=(secret)" for s in job.secrets)]
    fields = [*_commands(launch, preview["gpus"]), ("GPUs", _describe_gpus(preview["gpus"]))]
    fields += [("variables", "\n".join(variables)), ("fills", "\n".join(f"{k}={v}" for k, v in job.vars.items()))]
    fields += [field for field in _fields(launch, "") if field[0] != "skipped"]
    print_fields([*fields, ("files", _listed(files)), ("skipped", _listed(skipped))])
    if preview["script"]:
        click.echo("\n" + plain(preview["script"]))


def print_ends(runs: Sequence["LocatedRun"], with_tail: bool = False) -> None:
    if len(runs) > 1:
        counts = Counter(outcome_of(run.status) for run in runs)
        say(f"{len(runs)} trials: " + ", ".join(f"{count} {plain(state)}" for state, count in counts.items()))
        if failed := next((run for run in runs if run.status["state"] == "failed" and run.status["message"]), None):
            reason = (failed.status["message"] or "").partition("\n")[0]
            say(plain(f"The reason for {failed.name}: {reason}"))
            say(f"`offsite show {failed.name}` says more, and `offsite ps {failed.group}` has each trial's reason.")
        if counts.keys() - {"pruned"} == {"succeeded", "stopped"}:
            say("No trial failed. The exit status is 125 because a stopped trial has not succeeded.")
        if lacking := sum(bool(run.status.get("_unarchived")) for run in runs):
            warn(f"The archive lacks the last results of {lacking} of them. Run `offsite archive {runs[0].group}`.")
        return
    (run,) = runs
    status = run.status
    if with_tail and status["started_at"]:
        with contextlib.suppress(OffsiteError):
            request = requests.status.excerpts(ref=run.ref, attempt=status["attempt"], lines=15, most=LONGEST_TAIL)
            ends = run.channel.call(request)
            for text in filter(None, (ends["notes"]["text"], ends["log"]["text"])):
                say(plain(text.removesuffix("\n")))
    state = styled(status["state"], STATE_COLOURS.get(status["state"], "red"), bold=True)
    say(f"{run.name} {state}" + (f": {plain(status['message'])}" if status["message"] else "."))
    if status["state"] not in ("succeeded", "stopped") and status["ended"]:
        from .report import print_cause

        with contextlib.suppress(OffsiteError):
            print_cause(run)


def _commands(launch: "Launch", gpus: Gpus | None) -> Fields:
    """As they would run. What only the host knows, such as {{output}}, stays as it is written."""
    from offsite.operations.reports.details import command_text

    job, lines = launch.resolved.job, []
    known = {"gpus": str(gpus["count"])} if gpus and isinstance(gpus["count"], int) else {}
    for run in launch.planned[:TRIALS_SHOWN]:
        own = {"name": run["name"], "attempt": str(run["after"] + 1)}
        values = {key: fill_text(value, own) for key, value in run.get("vars", job.vars).items()} | own | known
        text = _clipped(command_text(launch.resolved.command, values, run.get("words") or {}))
        if "/" not in run["name"]:
            return [("command", text)]
        variables = {name: fill_text(value, values) for name, value in job.env.items()}
        filled = [f"{name}={shlex.quote(value)} " for name, value in variables.items() if value != job.env[name]]
        held = "{{config}}" in text + str(variables) and run.get("config_text")
        config = f"  # {{{{config}}}} holds {_clipped(held.strip())}" if held else ""
        lines.append(f"{run['name']}  {_clipped(''.join(filled))}{text}{config}")
    more = len(launch.planned) - len(lines)
    return [("trials", len(launch.planned)), ("commands", "\n".join(lines + [f"and {more:,} more"] * (more > 0)))]


def _clipped(text: str) -> str:
    return text if len(text) <= LONGEST_COMMAND else text[:LONGEST_COMMAND] + " ..."


def _listed(paths: list[str]) -> str:
    more = len(paths) - FILES_SHOWN
    return "\n".join(paths[:FILES_SHOWN] + [f"and {more:,} more (--json lists all)"] * (more > 0))


def _fields(launch: "Launch", sent: str) -> Fields:
    resolved = launch.resolved
    job, snapshot = resolved.job, launch.submission.snapshot(resolved)
    if job.command == HOLD_COMMAND:
        idle = f"given back after {format_duration(job.idle)} with no live run"
        return [("time", job.time and format_duration(job.time)), ("idle", idle)]
    code, skipped = f"in place, in {job.in_place}" if job.in_place else "the run's own (--sync sends today's)", ""
    original, prerequisites = launch.submission.original, launch.prerequisites
    if original:
        code = f"that of {original['name']}"
    if snapshot:
        commit = f", commit {snapshot.commit[:8]}" if snapshot.commit else ""
        edits = f" with {len(snapshot.changed)} uncommitted" if snapshot.changed and commit else ""
        count = len(snapshot.entries)
        code = f"{count} file{'s' * (count != 1)}, {format_size(snapshot.size)}{commit}{edits}{sent}"
        notable = [path for path in snapshot.skipped if not path.endswith(("offsite-results/", "__pycache__/"))]
        skipped = some_of(notable, SKIPPED_SHOWN) + " (see --dry-run)" * (len(notable) > SKIPPED_SHOWN)
    each = f" for each of {job.attempts} attempts" if job.attempts > 1 else ""
    return [
        ("code", code),
        ("skipped", skipped),
        ("waits for", ", ".join(prerequisites.awaited) if prerequisites else ""),
        ("inputs", "\n".join(f"{path} from {source}" for path, source in job.inputs.items())),
        ("data", some_of(job.data, SKIPPED_SHOWN)),
        ("LF ends", ", ".join(snapshot.mended[:SKIPPED_SHOWN]) if snapshot else ""),
        ("kept in", launch.storage),
        ("env", launch.submission.environment),
        ("time", job.time and format_duration(job.time) + each),
        ("early stop", _describe_early_stop(launch)),
        ("machine", "\n".join(resolved.provider.describe(job, len(launch.planned)))),
    ]


def _print_notices(launch: "Launch") -> None:
    from offsite.operations.launching.summary import notices_of

    for notice in notices_of(launch):
        warn(notice)


def _describe_early_stop(launch: "Launch") -> str:
    job, first = launch.resolved.job, launch.planned[0]
    is_spared = first.get("resumed") and outcome_of(launch.earlier[0].status) in WENT_WELL
    if not job.early_stop or "/" not in first["name"] or is_spared:
        return ""
    from offsite.shared.metrics.halving import rungs

    reports = ", ".join(map(str, itertools.islice(rungs(job.early_stop_after, job.early_stop_factor), 3)))
    by = f"mean {job.metric} over {' and '.join(job.mean_over)}" if job.mean_over else job.metric
    return f"by {by} at report {reports}, ...; 1 in {job.early_stop_factor:g} goes on each time"


def _describe_gpus(gpus: Gpus | None) -> str:
    if gpus is None:
        return "none asked for"
    if gpus.get("fraction"):
        return f"{gpus['fraction']} of one {gpus['type'] or 'GPU'}"
    return f"{gpus['count']} {gpus['type'] or 'of any type'} for each node" if gpus["count"] else "none"
