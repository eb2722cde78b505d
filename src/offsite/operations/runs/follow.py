"""Stays with runs until they end, through dropped connections."""

import time
from collections.abc import Callable, Iterator, Sequence

from offsite.channel import requests
from offsite.channel.parallel import all_of
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError
from offsite.shared.records.needs import failures
from offsite.shared.replies import OutputPosition

from .find import (
    LocatedRun,
    accept,
    after_relocation,
    by_endpoint,
    is_on_own_host,
    is_pooled,
    may_pass,
    refresh,
    retry_pause,
)

OWN_EXITS = ("exited", "cut_checkpoint", "command_not_found", "not_executable")  # reasons with the job's own status


class OutputFollower:
    """Remembers how far the output has been read, so that it can go on without a gap or a repeat."""

    def __init__(self, run: LocatedRun, reporter: Reporter, attempt: int | None = None, offset: int = 0) -> None:
        self.run, self.reporter = run, reporter
        self.position: OutputPosition = {"attempt": attempt or run.status["attempt"], "notes": 0, "log": offset}

    def read(self, last: int | None = None) -> None:
        """What is there now, up to attempt `last`."""
        for _ in self._stream(last, live=False, patience=None):
            pass

    def follow(
        self, last: int | None = None, seconds: float | None = None, until: Callable[[LocatedRun], bool] | None = None
    ) -> LocatedRun:
        """Until the run or attempt `last` ends, `seconds` have passed, or `until` holds."""
        connection = _Reconnector(self.reporter, seconds)
        while True:
            try:
                for _ in self._stream(last, live=True, patience=connection.patience):
                    connection.is_up()
                    if until and until(self.run):
                        break
                return self.run
            except OffsiteError as error:
                (self.run,) = connection.recover([self.run], error)
                if connection.patience == 0:
                    return self.run

    def _stream(self, last: int | None, live: bool, patience: float | None) -> Iterator[None]:
        run = self.run
        request = requests.status.follow(ref=run.ref, position=self.position, last=last, live=live, patience=patience)
        for item, data in run.channel.stream(request):
            if "views" in item:
                (now,) = accept(run.workspace, run.endpoint, item["views"])
                if (
                    is_pooled(now)
                    and self.run.status["state"] == "queued" != now.status["state"]
                    and not is_on_own_host(now)
                ):
                    raise OffsiteError(f"{run.name} has started on {now.status['host']}.", code="no_run")
                self.reporter.changed(self.run.status, _require_current(now).status)
                self.run = now
            else:
                (self.reporter.output if item["stream"] == "log" else self.reporter.notes)(data)
                self.position = item["position"]
            yield


def wait(runs: Sequence[LocatedRun], reporter: Reporter, seconds: float | None = None) -> list[LocatedRun]:
    """The runs once all have ended, or as they are when `seconds` have passed."""
    if any(run.status.get("_pool") for run in runs):
        from .follow_pool import PoolFollower

        return PoolFollower(runs, reporter).wait(seconds)

    def wait_at(group: list[LocatedRun]) -> list[LocatedRun]:
        connection = _Reconnector(reporter, seconds)
        known = {run.status["id"]: run for run in group}
        while live := [run for run in known.values() if run.status["ended"] is False]:
            first = live[0]
            try:
                refs = [run.ref for run in live if run.endpoint == first.endpoint]
                with first.workspace.client.borrow(first.endpoint) as channel:
                    for item, _ in channel.stream(requests.status.watch(refs=refs, patience=connection.patience)):
                        connection.is_up()
                        for run in map(_require_current, accept(first.workspace, first.endpoint, item["views"])):
                            reporter.changed(known[run.status["id"]].status, run.status)
                            known[run.status["id"]] = run
            except OffsiteError as error:
                known.update((run.status["id"], run) for run in connection.recover(live, error))
            if connection.patience == 0:
                break
        return list(known.values())

    groups = by_endpoint(runs)
    # In this thread where that will do, so that Ctrl-C ends the waiting too.
    waited = [wait_at(groups[0])] if len(groups) == 1 else all_of(wait_at, groups)
    now = {run.status["id"]: run for group in waited for run in group}
    return [now[run.status["id"]] for run in runs]


def exit_status(runs: Sequence[LocatedRun], sweep: Sequence[LocatedRun] = ()) -> int:
    """The job's own where it ended by itself. For a sweep, that of the first trial that failed it.

    `sweep` has all the trials, if `runs` are only some.
    """
    if any(run.status["ended"] is False for run in runs):
        return 75
    own = {run.name for run in runs}
    status = next((each for each in failures([run.status for run in sweep or runs]) if each["name"] in own), None)
    if status is None:
        return 0
    if status["state"] == "failed" and status["exit_code"] and status["reason"] in OWN_EXITS:
        return status["exit_code"]
    return 124 if status["state"] == "timed_out" else 125


def _require_current(run: LocatedRun) -> LocatedRun:
    """Neither a record that is being removed nor a relocation is the run's end."""
    if run.require_readable().status["reason"] == "relocated":
        raise OffsiteError(f"{run.name} is moving to another host.", code="no_run")
    if run.status.get("_from_bucket") and not run.status["ended"]:
        raise OffsiteError(f"{run.name} cannot be followed.", run.status["message"] or "", code="unreachable")
    return run


class _Reconnector:
    """Tries again, more and more slowly, and tells the user once."""

    def __init__(self, reporter: Reporter, seconds: float | None) -> None:
        self._reporter = reporter
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._failures = 0

    @property
    def patience(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def is_up(self) -> None:
        if self._failures:
            self._reporter.note("Connected again.")
        self._failures = 0

    def recover(self, runs: list[LocatedRun], error: OffsiteError) -> list[LocatedRun]:
        if error.code in ("no_run", "damaged_record") and len(runs) == 1 and runs[0].status["state"] == "queued":
            return [after_relocation(runs[0]).require_readable()]
        if not may_pass(error):
            raise error
        if not self._failures:
            self._reporter.note(f"{error.fact} The run does not depend on it. Trying again.")
        pause = retry_pause(self._failures)
        time.sleep(pause if self.patience is None else min(pause, self.patience))
        self._failures += 1
        if runs[0].provider.makes_machines or is_pooled(runs[0]):
            return [refresh(run) for run in runs]  # the machine may have gone, leaving its records elsewhere
        return [run.unreached(error) for run in runs]
