"""What a launch does about an archive in a bucket, before its host takes over."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from offsite.channel.reporter import Reporter
from offsite.config.units import format_duration
from offsite.operations.planning.resolved_job import ResolvedJob
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.workspace import Workspace, bucket_of
from offsite.shared.errors import BusyError, OffsiteError, UsageError


def check_bucket(workspace: Workspace, resolved: ResolvedJob, runs: int) -> list[str]:
    """Raises unless it can be used. Returns notices."""
    keys, job = bucket_of(resolved.target), resolved.job
    assert keys
    bucket = workspace.bucket(keys, resolved.target.timeout)
    access = bucket.access()
    if not workspace.client.options.dry_run:
        bucket.store().check()
    notices = [f"The archive is {bucket.url} at {access['origin']}."]
    cure = "The run would go on, but not its copy. `offsite archive RUN` then brings it fresh ones."
    longest = (job.time or math.inf) * job.attempts * (math.ceil(runs / job.parallel) if job.parallel else runs)
    may_wait = bool(job.needs) or "scheduler" in resolved.provider.backend.supports
    if (expires := access["expires"]) and (may_wait or time.time() + longest > expires):
        left = format_duration(max(0, expires - time.time()))
        notices.append(f"warning: those credentials expire in {left}, which may be before the run ends. {cure}")
    elif not expires and "token" in access["keys"]:
        notices.append(f"warning: those credentials are temporary, and may expire before the run ends. {cure}")
    return notices


@contextlib.contextmanager
def announced(earlier: Sequence[LocatedRun], launch: str, reporter: Reporter) -> Iterator[None]:
    """Wraps the start of further attempts. Their buckets must not go on saying that the runs have ended."""
    with contextlib.ExitStack() as undo:
        for bucket in earlier[0].workspace.buckets():
            own = [run for run in earlier if run.status.get("_bucket") == bucket.url]
            try:
                undo.callback(bucket.announce([run.status for run in own], launch))
            except OffsiteError as error:
                reporter.note(f"{bucket.url} could not be told, so do not resume the run from there. {error.fact}")
        withdrawals = undo.pop_all()
    try:
        yield
    except (BusyError, UsageError):  # after any other error it may have started
        if len(earlier) == 1:
            with contextlib.suppress(OffsiteError):
                withdrawals.close()
        raise
