"""An interactive allocation: an ordinary run whose command only waits, for as long as somebody is inside."""

import contextlib
from collections.abc import Callable, Iterator

from offsite.channel.reporter import Reporter
from offsite.config.flags import merge
from offsite.config.keys import TRIAL_KEYS, UNJUDGED
from offsite.operations.launching.carry_over import carry_over
from offsite.operations.launching.follow_launch import bring_home
from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.planning.resolved_job import JobRequest, new_request
from offsite.operations.runs import names
from offsite.operations.runs.control import stop
from offsite.operations.runs.find import LocatedRun, runs_named
from offsite.operations.runs.follow import OutputFollower
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import HOLD_VARIABLE, Table

from .commands import WorkerHandle, workers_of_run

# A shared disk may hide the start from the login node for a minute.
HOLD_SECONDS = 90
# The exec server sends USR1 now and then. Only a failure of rank 0 ends the other ranks.
_HOLD = f"""
trap : USR1
while :; do
    sleep "${HOLD_VARIABLE}" &
    if wait $! && [ "$OFFSITE_NODE_RANK" = 0 ]; then
        echo "Nobody was inside for ${HOLD_VARIABLE} s, so the allocation is given back."
        exit $((OFFSITE_NODES > 1))
    fi
    kill $! 2>/dev/null
done
"""
# These belong to the job's command, or would take its name or its output folder.
_NOT_INHERITED = ("command", "name", "output", *TRIAL_KEYS, "checkpoint", "resume_args", "notify", "metric")
_FIXED = {"command": ["sh", "-c", _HOLD], "tmux": False, **UNJUDGED}


@contextlib.contextmanager
def allocation(
    workspace: Workspace,
    job_name: str | None,
    flags: Table,
    purpose: str,
    may_queue: bool,
    reporter: Reporter,
    on_launch: Callable[[Launch], None],
) -> Iterator[WorkerHandle]:
    """Afterwards it is released, and what was made in it is brought home like any run's results."""
    request = _request(workspace, job_name, flags, purpose)
    launch = Launch(workspace, request, LaunchOptions(queue=may_queue), reporter).plan()
    seconds = launch.resolved.job.env[HOLD_VARIABLE]
    if not (seconds.isascii() and seconds.isdigit() and len(seconds) < 9 and int(seconds) >= 2):
        raise UsageError(f"{HOLD_VARIABLE} is {seconds[:40]!r}.", "", "Give a whole number of seconds, from 2.")
    try:
        (run,) = launch.start()
        on_launch(launch)
        (run,) = carry_over([run], reporter)
        run = OutputFollower(run, reporter).follow(until=lambda now: now.status["state"] == "running")
        if run.status["ended"]:
            fact, hint = f"{run.name} ended before it was ready.", f"See `offsite show {run.name}`."
            raise OffsiteError(fact, run.status["message"] or "", hint, run.status["reason"] or "")
        # Following has closed the channel. A machine waits for the pull only if it has been asked over an open one.
        launch.resolved.provider.endpoints()
        yield workers_of_run(run)[0]._replace(holds=True)
    finally:
        _release(launch, reporter)


def _request(workspace: Workspace, job_name: str | None, flags: Table, purpose: str) -> JobRequest:
    for key in ("command", *TRIAL_KEYS, *UNJUDGED, "tmux", "checkpoint", "resume_args", "parallel"):
        if key in flags:
            raise UsageError(f"`{purpose}` has no use for {key}.", "", "Leave it out, or use `offsite run`.")

    def inherited(table: Table) -> Table:
        return {key: value for key, value in table.items() if key not in _NOT_INHERITED}

    job = new_request(workspace, job_name, {**flags, "sweep": ""}, [])
    table = inherited(merge(job.script["keys"] if job.script else {}, job.table))
    if "per_target" in table:
        table["per_target"] = {target: inherited(keys) for target, keys in table["per_target"].items()}
    table = merge({"env": {HOLD_VARIABLE: str(HOLD_SECONDS)}}, table)
    return JobRequest(job_name, table, merge({"name": f"{purpose}-{names.new_name()}", **flags}, _FIXED), [])


def _release(launch: Launch, reporter: Reporter) -> None:
    job = launch.resolved.job
    try:
        runs = stop(launch.runs or _started_unseen(launch), reporter, release=False)
    except OffsiteError as error:
        reporter.note(f"{error.fact} {launch.name} ends by itself within {job.env[HOLD_VARIABLE]} s, once it runs.")
        return
    if runs:
        reporter.note(f"{launch.name} is released.")
        bring_home(runs, reporter, job.pull and not job.in_place)


def _started_unseen(launch: Launch) -> list[LocatedRun]:
    """A launch that was interrupted may have got through."""
    endpoints = [endpoint for pool in launch.pools for endpoint in pool.endpoints]
    listing = runs_named(launch.workspace, launch.name, endpoints)
    return [run for run in listing.runs if run.status.get("_launch") == launch.submission.launch]
