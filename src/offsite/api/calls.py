"""The result of a call, for a process that did not submit it."""

from typing import Any

from offsite.operations.calls.outcomes import fetch_outcomes
from offsite.operations.runs.find import LocatedRun
from offsite.shared.calls import is_call
from offsite.shared.errors import UsageError

from .session import Notices, client


def require_call(run: LocatedRun) -> None:
    if not is_call(run.status.get("_words") or []):
        hint = "`pull()` fetches the files that it has made."
        raise UsageError(f"{run.name} runs a command, and only an Executor's call has a result.", "", hint, "no_call")


def result_of(run: LocatedRun) -> Any:
    with Notices() as notices, client.task("transfer"):
        try:
            (outcome,) = fetch_outcomes([run], notices)
        finally:
            run.provider.release_machines([run], False, notices)
    value, error = outcome.load()
    if error is not None:
        raise error
    return value
