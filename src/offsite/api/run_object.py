"""A run, as a program sees it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from offsite.operations.launching.launch import Launch
from offsite.operations.runs import find
from offsite.shared.errors import UnreachableError
from offsite.shared.schema import Input, RunStatus

from . import logs
from .arguments import Duration, Place, Texts, texts_of
from .launched import Launched
from .session import client
from .values import as_numbers
from .waiting import Tracked, wait_for

if TYPE_CHECKING:
    from offsite.operations.reports.details import RunReport
    from offsite.operations.reports.diagnosis import Diagnosis

    from .comparing import MetricFigures


class Run(Launched, Tracked):
    """A run, wherever it is. `offsite.run` and `offsite.get` return one."""

    def __init__(self, run: find.LocatedRun) -> None:
        self._run = run

    def __repr__(self) -> str:
        """With the state that was last seen: a debugger or a notebook must not wait for a host."""
        status = self._run.status
        code = f", exit code {status['exit_code']}" if status["state"] == "failed" and status["exit_code"] else ""
        return f"<Run {self.name} on {self.host}: {status['state']}{code}>"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Run) and bool(self._run.status["id"]) and self.id == other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def id(self) -> str:
        """What identifies it, even after another run has taken its name."""
        return str(self._run.status["id"])

    @property
    def name(self) -> str:
        """A trial's is SWEEP/NUMBER."""
        return self._run.name

    @property
    def host(self) -> str:
        """Where it was last seen."""
        return str(self._run.status["host"])

    @property
    def settings(self) -> dict[str, Any]:
        """What a sweep gave to this trial, with numbers as numbers."""
        return {key: as_numbers([text])[0] for key, text in (self._run.status.get("settings") or {}).items()}

    @property
    def state(self) -> str:
        """queued, preparing, running, succeeded, failed, stopped, timed_out, preempted or lost. Asks the host."""
        return self._status()["state"]

    @property
    def ended(self) -> bool:
        """Asks the host."""
        return self._status()["ended"]

    @property
    def exit_code(self) -> int | None:
        """The command's own, if it has one. Asks the host."""
        return self._status()["exit_code"]

    def info(self) -> dict[str, Any]:
        """Its fields in `offsite ps --json`, such as `message`, `attempt`, `tags` and `note`."""
        with client.task("ask"):
            return self._now().public()

    def details(self) -> "RunReport":
        """What `offsite show --json` adds to those, as attributes: `command`, `commit`, `gpu_use` and more."""
        from offsite.operations.reports.details import describe

        with client.task("ask"):
            report = describe(self._now())
        if report.details_error:
            raise UnreachableError(report.details_error, "", "Try again when it is back.", "unreachable")
        return report

    def cause(self) -> "Diagnosis | None":
        """Why it went wrong: a `code`, a `summary`, `evidence` and a `cure`. None if it has not."""
        return self.details().cause

    def inputs(self) -> dict[str, Input]:
        """By path: the `run`, `id` and `pattern` of each input, and once it has arrived its `match` and `checksum`."""
        return self.details().inputs or {}

    def wait(self, timeout: Duration | None = None, *, until: str | None = None) -> Self:
        """Returns this run once its last attempt has ended, well or badly. Raises BusyError after `timeout`.

        With `until`, as in "val_loss<0.5", it returns once the metric gets there, and raises if the run ends first.
        """
        wait_for([self], timeout, until=until)
        return self

    def result(self, timeout: Duration | None = None) -> Any:
        """Waits for an Executor's call, and returns what the function returned, or raises what it raised."""
        from .calls import require_call, result_of

        require_call(self._run)
        return result_of(self.wait(timeout)._run)

    def logs(self, attempt: int | None = None, *, tail: int | None = None) -> str:
        """The output so far, of the latest attempt by default. With `tail`, only so many last lines."""
        with client.task("ask"):
            return logs.text_of(self._now(), attempt, tail)

    def follow(self, *, tail: int | None = None) -> Iterator[str]:
        """Yields the lines of its output, with their ends, until it has ended. `tail` is as for `logs`.

        for line in run.follow():
            print(line, end="")
        """
        return logs.lines_of(self, tail)

    def metrics(self, *names: Texts) -> dict[str, "MetricFigures"]:
        """The `last`, `best` and `count` of each metric: "val_loss", "max:accuracy". By default, of those found."""
        from .comparing import figures_of

        return figures_of(self, [name for each in names for name in texts_of(each, "metric")])

    def curve(self, metric: str) -> list[dict[str, float]]:
        """A metric's readings, as in [{"step": 10, "loss": 0.5}, ...]. The axis is "step", "epoch" or "reading"."""
        from .comparing import curve_of

        return curve_of(self, metric)

    def pull(
        self, to: Place | None = None, *, latest: str | None = None, code: bool = False, bwlimit: str | None = None
    ) -> Path:
        """Fetches the results, and returns their folder. With a glob in `latest`, only the newest match and its path.

        `code` fetches the code that it ran instead.
        """
        return self._pull(to, latest, code, bwlimit)

    @classmethod
    def _from_launch(cls, launch: Launch) -> Self:
        return cls(launch.runs[0])._adopt(launch)

    @property
    def _members(self) -> Sequence[Tracked]:
        return [self]

    def _current(self) -> list[find.LocatedRun]:
        self._run = run = find.refresh(self._run)
        return [run]

    def _name_now(self) -> str:
        return self._status()["name"]

    def _status(self) -> RunStatus:
        with client.task("ask"):
            return self._now().status

    def _now(self) -> find.LocatedRun:
        return self._current()[0].require_readable()
