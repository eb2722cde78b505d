"""Plans the next attempt of ended runs, and says what its user may not expect of it."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.config.documents import flatten
from offsite.config.flags import merge
from offsite.config.keys import TRIAL_KEYS, Target
from offsite.operations.planning.resolved_job import JobRequest, with_scripts
from offsite.operations.runs.copies import give_way
from offsite.operations.runs.find import LocatedRun, home_of, under_new_name
from offsite.shared.errors import OffsiteError, UnreachableError, UsageError
from offsite.shared.records.endings import WENT_WELL, outcome_of
from offsite.shared.schema import Spec, Table
from offsite.shared.text import some_of
from offsite.shared.tree.entries import read_tree
from offsite.shared.tree.snapshots import code_of

from .launch import Launch, LaunchOptions
from .submission import snapshot_for

# These were meant for one launch, and are not carried into the next.
ONE_TIME_FLAGS = ("attempts", "force", "on", "name", "tags", "note")
NAMES_SHOWN = 6


def plan_resume(
    runs: list[LocatedRun], flags: Table, arguments: list[str], sync: bool, options: LaunchOptions, reporter: Reporter
) -> Launch:
    """Of a sweep, only the trials that have ended without success, and were not pruned."""
    workspace, was_at = runs[0].workspace, runs[0].endpoint
    runs = under_new_name(runs, flags["on"]) if flags.get("on") else runs
    is_renamed = runs[0].endpoint != was_at
    name = runs[0].name if len(runs) == 1 else runs[0].group
    if len(runs) > 1:
        pruned = ", was pruned" if _pruned(runs) else ""
        if not any(run.status["ended"] and outcome_of(run.status) not in WENT_WELL for run in runs):
            for run in runs:
                _require_ended(run)
        runs = [run for run in runs if run.status["ended"] and outcome_of(run.status) not in WENT_WELL]
        if not runs:
            hint = "To run one again, resume it by its name."
            raise UsageError(f"Every trial has succeeded{pruned} or is still live.", "", hint)
    if not flags.get("on") and (silent := next((run for run in runs if run.copy), None)):
        _require_ended(silent)
        fact = f"{silent.name} is on {silent.endpoint.host}, which does not answer."
        hint = f"`offsite resume {name} --on TARGET` carries it on elsewhere, from its bucket."
        raise UnreachableError(fact, "", hint, "unreachable")
    runs = [_ready(run, reporter, options) for run in runs]
    spec = runs[0].spec()
    if is_renamed:  # its data is still there
        spec["place"] = runs[0].endpoint.location()
    stored = JobRequest(**spec["request"], excerpts=spec["excerpts"])
    flags = merge({}, flags)
    for key in filter(flags.__contains__, TRIAL_KEYS):
        hint = f"To add trials, repeat the `offsite run` command with --name {runs[0].group}."
        raise UsageError(f"`{key}` does not go with resume.", "", hint)
    kept = {key: value for key, value in stored.flags.items() if key not in ONE_TIME_FLAGS}
    # --sync means today's files, so the job's table is read again too.
    table = stored.table
    if sync and stored.job_name in workspace.config.job_names:
        table = workspace.config.job_table(stored.job_name)
    for key in ("config", "ref", "in_place"):
        if key in flags and not sync:
            raise UsageError(f"--{key.replace('_', '-')} changes the run's code.", "", "Add --sync to allow that.")
    request = stored._replace(table=table, flags=merge(kept, flags), arguments=[*stored.arguments, *arguments])
    if sync and (not stored.script or workspace.project.find(stored.script["given"]).is_file()):
        request = with_scripts(request, workspace.project)
    targets = workspace.find_targets(flags["on"]) if flags.get("on") else own_targets(runs)
    launch = Launch(workspace, request, options, reporter)
    launch.submission.earlier = less_asked_anew(spec, flags)
    for planned in launch.plan_resume(name, runs, targets, spec, sync).planned:
        planned["resumed"] = True
    return launch


def less_asked_anew(spec: Spec, flags: Table) -> Spec:
    """A run keeps what it has waited for and what it has got, but for the needs and inputs that are typed again."""
    job, typed = spec["job"], flatten(flags.get("inputs") or {})
    inputs = {path: source for path, source in job["inputs"].items() if path not in typed}
    return {**spec, "job": {**job, "needs": [] if "needs" in flags else job["needs"], "inputs": inputs}}


def resume_notices(launch: Launch, asked_for: Sequence[LocatedRun]) -> Iterator[str]:
    is_sweep, pruned = len(asked_for) > 1, _pruned(asked_for)
    if edited := _edited_since(launch):
        yield (
            f"warning: {some_of(edited, NAMES_SHOWN)} {'has' if len(edited) == 1 else 'have'} changed since "
            f"{launch.name} was sent. It resumes with its own, earlier code; add --sync to send today's."
        )
    if is_sweep and (stopped := [run.name for run in launch.earlier if run.status["state"] == "stopped"]):
        names = some_of(stopped, NAMES_SHOWN)
        yield f"The trials that were stopped run again too: {names}. To avoid that, resume others by name."
    if pruned and is_sweep:
        names = some_of(pruned, NAMES_SHOWN)
        yield f"The trials that were pruned stay as they are: {names}. To carry one on, resume it by its name."
    elif pruned:
        yield f"{launch.name} was pruned. It now runs to its end, and --early-stop does not judge it again."


def _pruned(runs: Sequence[LocatedRun]) -> list[str]:
    return [run.name for run in runs if run.status["reason"] == "pruned"]


def _ready(run: LocatedRun, reporter: Reporter, options: LaunchOptions) -> LocatedRun:
    if run.in_bucket:
        _require_ended(run)
        run = run.in_bucket[1]
        if run.spec()["job"]["in_place"]:
            hint = f"`offsite pull {run.name}` fetches its results. Launch it anew with those."
            raise UsageError("A run that uses --in-place cannot move.", "Its code is in no bucket.", hint, "in_place")
        if not run.status.get("upload_complete"):
            reporter.note(f"{run.name} goes on from what its bucket has, which may lack the last of its work.")
    elif not options.dry_run:
        with contextlib.suppress(OffsiteError):  # a launch needs its own bucket, and says if it lacks an earlier one
            run = give_way(run)
    status = run.require_readable().require_reachable().status
    if not status["ended"]:
        hint = f"Follow it with `offsite logs -f {run.name}`, or stop it first."
        raise UsageError(f"{run.name} is still {status['state']}.", "", hint, "live")
    if status.get("_moved") and not options.dry_run:
        from offsite.operations.results.move import finish_move

        return finish_move(run, reporter)
    return run


def _require_ended(run: LocatedRun) -> None:
    if run.in_bucket and not (status := run.in_bucket[1].status)["ended"]:
        fact = f"{run.name} may still be running on {status['host']}, and two attempts must not overlap."
        hint = f"If that host is gone for good, run `offsite stop {run.name} --force`, and then resume it again."
        raise UnreachableError(fact, "Its bucket has no record of its end.", hint, "unreachable")


def own_targets(runs: Sequence[LocatedRun], whole_pool: bool = False) -> list[Target]:
    """The hosts of the runs and of their other ranks. With more ranks or `whole_pool`, the target's others too."""
    workspace = runs[0].workspace
    targets: dict[str, Target] = {}
    for run in runs:
        target = targets.get(run.status["_place"]["target"]) or home_of(run)
        target = targets.setdefault(target.name, target)
        if target.hosts and not run.in_bucket:
            pool = workspace.config.targets.get(target.name) if whole_pool or run.status.get("_ranks") else None
            hosts = [run.endpoint.host, *(endpoint.host for endpoint, _ in run.ranks()), *(pool.hosts if pool else [])]
            hosts += [place["host"] for place in run.status.get("_pool") or [] if len(runs) > 1]
            targets[target.name] = msgspec.structs.replace(target, hosts=list(dict.fromkeys([*target.hosts, *hosts])))
    return list(targets.values())


def _edited_since(launch: Launch) -> list[str]:
    """For a `resume` that keeps the run's code: the changed files, then the new and the deleted. Empty if unknown."""
    spec, resolved = launch.submission.kept, launch.resolved
    if not spec or not spec["snapshot"] or resolved.job.ref:
        return []
    with contextlib.suppress(OffsiteError):  # neither today's files nor this answer are needed to resume
        today = snapshot_for(resolved.job, launch.workspace.project, resolved.request.script)
        if today and today.id != spec["snapshot"]:
            request = requests.tree.snapshot_entries(store=spec["store"], snapshot=spec["snapshot"])
            then, now = code_of(read_tree(launch.earlier[0].channel.stream(request))), today.entries
            changed = [path for path in now if path in then and then[path].content != now[path].content]
            return [*sorted(changed), *sorted(now.keys() ^ then.keys())]
    return []
