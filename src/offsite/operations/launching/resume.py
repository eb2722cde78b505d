"""Plans the next attempt of ended runs."""

from collections.abc import Sequence

import msgspec

from offsite.channel.reporter import Reporter
from offsite.config.flags import merge
from offsite.config.keys import Target
from offsite.operations.planning.resolved_job import Request, with_scripts
from offsite.operations.runs.find import LocatedRun
from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.wire import Json

from .launch import Launch, LaunchOptions

# These were meant for one launch, and are not carried into the next.
ONE_TIME_FLAGS = ("attempts", "force", "on", "name")


def plan_resume(
    runs: Sequence[LocatedRun],
    flags: Json,
    arguments: list[str],
    sync: bool,
    options: LaunchOptions,
    reporter: Reporter,
) -> Launch:
    """Of a sweep, only the trials that have ended without success."""
    workspace = runs[0].workspace
    name = runs[0].name if len(runs) == 1 else runs[0].name.partition("/")[0]
    runs = [_ready(found, reporter, options) for found in _unfinished(runs)]
    spec = runs[0].spec()
    stored = Request(**spec["request"], excerpts=spec.get("excerpts", {}))
    flags = merge({}, flags)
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
    targets = workspace.config.find_targets(flags["on"]) if flags.get("on") else _own_targets(runs)
    return Launch(workspace, request, options, reporter).plan_resume(name, runs, targets, spec, sync)


def _unfinished(runs: Sequence[LocatedRun]) -> list[LocatedRun]:
    if len(runs) == 1:
        return list(runs)
    again = [found for found in runs if found.status["ended"] and found.status["state"] != "succeeded"]
    if not again:
        raise UsageError("Every trial has succeeded or is still live.", "", "To run one again, resume it by its name.")
    return again


def _ready(found: LocatedRun, reporter: Reporter, options: LaunchOptions) -> LocatedRun:
    status = found.require_readable().status
    if not status["reachable"]:
        fact = f"{found.name} is on {status['host']}, which does not answer."
        raise UnreachableError(fact, status["message"] or "", "Try again when it is back.", "unreachable")
    if not status["ended"]:
        hint = f"Follow it with `offsite logs -f {found.name}`, or stop it first."
        raise UsageError(f"{found.name} is still {status['state']}.", "", hint, "live")
    if status.get("_moved") and not options.dry_run:
        from offsite.operations.results.move import finish_move

        return finish_move(found, reporter)
    return found


def _own_targets(runs: Sequence[LocatedRun]) -> list[Target]:
    """The hosts that the runs are on, their other ranks' hosts, and for more ranks the rest of the target."""
    workspace = runs[0].workspace
    targets: dict[str, Target] = {}
    for found in runs:
        target = workspace.home_target(found.endpoint, found.status["_place"])
        target = targets.setdefault(target.name, target)
        if target.hosts:
            pool = workspace.config.targets.get(target.name) if found.status.get("_ranks") else None
            hosts = [
                found.endpoint.host,
                *(endpoint.host for endpoint, _ in found.ranks()),
                *(pool.hosts if pool else []),
            ]
            targets[target.name] = msgspec.structs.replace(target, hosts=list(dict.fromkeys([*target.hosts, *hosts])))
    return list(targets.values())
