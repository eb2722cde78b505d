"""A run, as a program sees it."""

import os
import time
from pathlib import Path
from typing import Any

from offsite.channel.reporter import Reporter
from offsite.operations.launching.carry_over import carry_over, wait_for
from offsite.operations.launching.launch import LaunchOptions
from offsite.operations.launching.resume import plan_resume
from offsite.operations.results.pull import Pull
from offsite.operations.runs import control, find, follow
from offsite.shared.errors import BusyError
from offsite.shared.schema import RunStatus
from offsite.shared.tree.receiver import require_all

from .arguments import Named, Word, flags_of, words_of
from .session import Collector, client, warn_of

# How often a wait asks when other threads have all the turns to watch. A batch scheduler is a shared resource.
POLL_SECONDS, SCHEDULER_POLL_SECONDS = 2.0, 15.0


class Run(Named):
    """A run, wherever it is. `state`, `ended` and `exit_code` ask its host; `info()` has every field of `--json`."""

    def __init__(self, run: find.LocatedRun) -> None:
        self._run = run

    def __repr__(self) -> str:
        """With the state that was last seen: a debugger or a notebook must not wait for a host."""
        status = self._run.status
        code = f", exit code {status['exit_code']}" if status["state"] == "failed" and status["exit_code"] else ""
        return f"<Run {self.name} on {self.host}: {status['state']}{code}>"

    @property
    def id(self) -> str:
        return str(self._run.status["id"])

    @property
    def name(self) -> str:
        return self._run.name

    @property
    def host(self) -> str:
        return str(self._run.status["host"])

    @property
    def state(self) -> str:
        return self._status()["state"]

    @property
    def ended(self) -> bool:
        return self._status()["ended"]

    @property
    def exit_code(self) -> int | None:
        return self._status()["exit_code"]

    def info(self) -> dict[str, Any]:
        with client.task("ask"):
            return self._now().public()

    def wait(self, timeout: float | None = None) -> "Run":
        """Returns this run once its last attempt has ended. Raises BusyError after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        pause = 0.25
        while not (status := self._status())["ended"]:
            left = _left_until(deadline)
            if left == 0:
                raise BusyError(f"{self.name} is still {status['state']} after {timeout} s.", code="timeout")
            pause = min(2 * pause, SCHEDULER_POLL_SECONDS if status["job_id"] else POLL_SECONDS)
            if status.get("_waits"):  # which must not depend on getting a turn to watch
                with client.task("transfer"):
                    (self._run,) = carry_over([self._run], Reporter(), seconds=0)
            with client.task("wait", patience=min(pause, left or pause)) as has_turn:
                if has_turn:
                    (run,) = wait_for([self._run], Reporter(), _left_until(deadline))
                    self._run = run
                    if run.status["ended"]:
                        break
                    raise BusyError(f"{self.name} is still {run.status['state']} after {timeout} s.", code="timeout")
        return self

    def result(self, timeout: float | None = None) -> Any:
        """Waits for an Executor's call, and returns what the function returned, or raises what it raised."""
        from .calls import require_call, result_of

        require_call(self._run)
        return result_of(self.wait(timeout)._run)

    def logs(self, attempt: int | None = None) -> str:
        """The output so far, of the latest attempt by default."""
        collected = Collector()
        with client.task("ask"):
            follow.OutputFollower(self._now(), collected, attempt).read(last=attempt)
        return b"".join(collected.pieces).decode("utf-8", "replace")

    def pull(self, to: str | os.PathLike[str] | None = None, *, latest: str | None = None) -> Path:
        """Returns the folder, or with `latest` the newest file that matches that glob."""
        with client.lock("folder", os.path.realpath(to) if to else self._run.group), client.task("transfer"):
            run = self._now()
            (pulled,) = Pull(Reporter(), Path(to) if to else None, latest).runs([run])
        require_all(pulled.failures(is_live=not run.status["ended"]), "the results")
        return Path(pulled.path or pulled.folder)

    def stop(self) -> "Run":
        with client.task("stop"):
            (self._run,) = control.stop([self._now()], Reporter())
        return self

    def resume(self, *arguments: Word, sync: bool = False, **keys: Any) -> "Run":
        """Starts the next attempt, with any keys changed, and returns once it has started or is queued."""
        with client.lock("name", self.name), client.task("transfer", launches=True):
            launch = plan_resume([self._now()], flags_of(keys), words_of(arguments), sync, LaunchOptions(), Reporter())
            (self._run,) = launch.start()
        warn_of(launch)
        return self

    def _status(self) -> RunStatus:
        with client.task("ask"):
            return self._now().status

    def _now(self) -> find.LocatedRun:
        self._run = run = find.refresh(self._run).require_readable()
        return run


def _left_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())
