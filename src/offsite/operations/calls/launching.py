"""Launches the calls of one function: one as a run, and several as a sweep."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from offsite.channel.reporter import Reporter
from offsite.config.flags import merge
from offsite.config.keys import TRIAL_KEYS
from offsite.config.sweeps.files import MAX_TRIALS
from offsite.operations.inputs.call_files import CallFiles
from offsite.operations.inputs.environments import leaves_it_open
from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.planning.resolved_job import JobRequest, NewCalls, ResolvedJob, resolve_job
from offsite.operations.runs import names
from offsite.operations.runs.workspace import Workspace
from offsite.shared.calls import RUNNER_WORD
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

from .pickling import Call, name_of, write_calls

NOT_FOR_CALLS = ("command", "resume_args", *TRIAL_KEYS)


def request_for(workspace: Workspace, job_name: str | None, flags: Table) -> JobRequest:
    """Of a named job, the calls take the keys that do not describe its command. Bad keys are refused here."""
    flags = merge({}, flags)
    for key in filter(flags.__contains__, NOT_FOR_CALLS):
        raise UsageError(
            f"`{key}` does not go with a function.", "", "Give the values as its arguments.", "unsupported"
        )
    table = _less_command(workspace.config.job_table(job_name)) if job_name else {}
    table["per_target"] = {name: _less_command(keys) for name, keys in table.get("per_target", {}).items()}
    table = merge({"vars": {"call_python": "python3"}}, table)
    request = JobRequest(None, table, {**flags, "command": ["{{call_python}}", RUNNER_WORD], "resume_args": ""}, [])
    # On this machine, and on its cluster, people expect the Python in which they are working.
    for each in resolved_jobs(workspace, request):
        if each.provider.is_here and not each.job.setup and leaves_it_open(each.job):
            own = {"vars": {"call_python": sys.executable}, "requirements": False}
            table["per_target"][each.target.name] = merge(table["per_target"].get(each.target.name, {}), own)
    return request


@contextlib.contextmanager
def planned_calls(
    workspace: Workspace,
    request: JobRequest,
    function: object,
    calls: Sequence[Call],
    is_sweep: bool,
    options: LaunchOptions,
    reporter: Reporter,
    package: ModuleType | None = None,
    leave_out: Sequence[str] = (),
) -> Iterator[Launch]:
    """The block starts the launch. A run that already has the name was another call, so it is set aside.

    `package` travels with the calls, and `leave_out` are paths of the project that are not sent as code.
    """
    if len(calls) > MAX_TRIALS:
        hint = "Each call is a run. Let one call do several pieces of the work."
        raise UsageError(f"There are more than {MAX_TRIALS:,} calls, which is the limit.", "", hint, "too_many")
    files, limit = CallFiles(names.new_id()), resolved_jobs(workspace, request)[0].job.snapshot_limit
    flags = {**request.flags, "command": [*request.flags["command"], "{{call}}", name_of(function)]}
    if is_sweep:
        flags["grid"] = {"call": list(range(len(calls)))}
    request = request._replace(flags=flags, calls=NewCalls(files.id, [call.settings for call in calls], leave_out))
    launch, is_kept = Launch(workspace, request, options._replace(fresh=True), reporter), False
    launch.submission.fresh = False  # which would set a fixed output folder aside too
    files.make_folder()
    try:
        write_calls(files, function, calls, workspace.project.root, limit, package)
        yield launch.plan()
        is_kept = launch.resolved.provider.makes_machines
    finally:
        if not is_kept:
            files.remove()


def _less_command(keys: Table) -> Table:
    return {key: value for key, value in merge({}, keys).items() if key not in NOT_FOR_CALLS}


def resolved_jobs(workspace: Workspace, request: JobRequest) -> list[ResolvedJob]:
    on = merge(request.table, request.flags).get("on")
    return [resolve_job(workspace, request, target) for target in workspace.find_targets(str(on) if on else None)]
