"""Plans a hold, which is an ordinary run of a cluster whose command serves other runs."""

from offsite.channel.reporter import Reporter
from offsite.operations.planning.resolved_job import JobRequest
from offsite.operations.runs import names
from offsite.operations.runs.find import LocatedRun, last_seen_at, runs_named
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import UsageError
from offsite.shared.schema import HOLD_COMMAND, Table

from .launch import Launch, LaunchOptions


def plan_hold(workspace: Workspace, flags: Table, options: LaunchOptions, reporter: Reporter) -> Launch:
    if "command" in flags:
        raise UsageError("A hold has no command of its own.", "", "Launch one in it with `offsite run --on NAME`.")
    name = names.check_name(str(flags.get("name") or "hold-" + names.new_name()))
    if workspace.config.is_target_or_host(name):
        fact = f"{name} is the name of a target or a host, so --on {name} could not mean the hold."
        raise UsageError(fact, "", "Choose another --name.", "name_taken")
    # Before the plan too, since --replace would stop that run.
    _refuse_other_runs(name, runs_named(workspace, name, last_seen_at(workspace, name)).runs)
    request = JobRequest(None, {}, {**flags, "name": name, "command": HOLD_COMMAND}, [])
    launch = Launch(workspace, request, options, reporter).plan()
    _refuse_other_runs(name, launch.earlier)
    return launch


def _refuse_other_runs(name: str, runs: list[LocatedRun]) -> None:
    if not all(run.status["is_hold"] for run in runs):
        fact = f"There is already a run called {name}, and it is no hold."
        raise UsageError(fact, "", "Choose another --name.", "name_taken")
