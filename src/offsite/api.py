"""The Python API, which any number of threads may call. It raises OffsiteError, and its notices are warnings."""

import atexit
import numbers
import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from offsite.channel.client import Client
from offsite.channel.reporter import Reporter
from offsite.config.flags import plain
from offsite.operations.launching.carry_over import carry_over, wait_for
from offsite.operations.launching.launch import Launch, LaunchOptions
from offsite.operations.launching.resume import plan_resume
from offsite.operations.planning.resolved_job import is_bayes, new_request
from offsite.operations.reports.gpus import survey
from offsite.operations.results.pull import Pull
from offsite.operations.runs import control, find, follow
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import BusyError, UsageError
from offsite.shared.schema import RunStatus, Table
from offsite.shared.tree.receiver import require_all

Word = str | os.PathLike[str] | float
# How often a wait asks when other threads have all the turns to watch. A batch scheduler is a shared resource.
POLL_SECONDS, SCHEDULER_POLL_SECONDS = 2.0, 15.0

_client = Client()
atexit.register(_client.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_client.reset)


class Run:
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
        with _client.task("ask"):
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
                with _client.task("transfer"):
                    (self._run,) = carry_over([self._run], Reporter(), seconds=0)
            with _client.task("wait", patience=min(pause, left or pause)) as has_turn:
                if has_turn:
                    (run,) = wait_for([self._run], Reporter(), _left_until(deadline))
                    self._run = run
                    if run.status["ended"]:
                        break
                    raise BusyError(f"{self.name} is still {run.status['state']} after {timeout} s.", code="timeout")
        return self

    def logs(self, attempt: int | None = None) -> str:
        """The output so far, of the latest attempt by default."""
        collected = _Collector()
        with _client.task("ask"):
            follow.OutputFollower(self._now(), collected, attempt).read(last=attempt)
        return b"".join(collected.pieces).decode("utf-8", "replace")

    def pull(self, to: str | os.PathLike[str] | None = None, *, latest: str | None = None) -> Path:
        """Returns the folder, or with `latest` the newest file that matches that glob."""
        with _client.lock("folder", os.path.realpath(to) if to else self._run.group), _client.task("transfer"):
            run = self._now()
            (pulled,) = Pull(Reporter(), Path(to) if to else None, latest).runs([run])
        require_all(pulled.failures(is_live=not run.status["ended"]), "the results")
        return Path(pulled.path or pulled.folder)

    def stop(self) -> "Run":
        with _client.task("stop"):
            (self._run,) = control.stop([self._now()], Reporter())
        return self

    def resume(self, *arguments: Word, sync: bool = False, **keys: Any) -> "Run":
        """Starts the next attempt, with any keys changed, and returns once it has started or is queued."""
        with _client.lock("name", self.name), _client.task("transfer", launches=True):
            launch = plan_resume([self._now()], _flags(keys), _words(arguments), sync, LaunchOptions(), Reporter())
            (self._run,) = launch.start()
        _warn_of(launch)
        return self

    def _status(self) -> RunStatus:
        with _client.task("ask"):
            return self._now().status

    def _now(self) -> find.LocatedRun:
        self._run = run = find.refresh(self._run).require_readable()
        return run


def run(
    command: str | os.PathLike[str] | Sequence[Word] | None = None,
    *,
    job: str | None = None,
    fresh: bool = False,
    replace: bool = False,
    queue: bool = True,
    **keys: Any,
) -> Run:
    """Launches a command (a string for bash, or exact words) or a named job, with any keys of offsite.toml.

    Returns once it has started or is queued. For a sweep that is the first trial; `runs(name)` has them all.
    A sweep with `method: bayes` needs its client, so the call returns only once the last trial has been launched.
    """
    workspace = Workspace(_client)
    words = command if command is None or isinstance(command, str) else _words(command)
    request = new_request(workspace, job, _flags({**keys, "command": words}), [])
    name = request.flags.get("name") or request.table.get("name")
    options, reporter, bayes = LaunchOptions(fresh, replace, queue), _Collector(), None
    if is_bayes(request.sweep, workspace.project):
        from offsite.operations.launching.bayes_launch import BayesLaunch

        bayes = BayesLaunch(workspace, request, options, reporter)
    launch = bayes or Launch(workspace, request, options, reporter)
    with _client.lock("name", str(name) if name else object()), _client.task("transfer", launches=True):
        if launch.plan().resolved.job.is_sweep:  # which of its earlier trials run again, and which do not
            launch.submission.notices += reporter.said
        launch.start()
    _warn_of(launch)
    if bayes:
        with _client.task("wait", launches=True):
            bayes.follow(to_the_end=False)
        if bayes.failure:
            raise bayes.failure
    first, *others = launch.runs
    if others:
        warnings.warn(
            f"{launch.name} is a sweep of {len(others) + 1} trials, and offsite.run returns only the first, "
            f"{first.name}. Its wait() and pull() cover that trial alone. offsite.runs({launch.name!r}) returns all.",
            stacklevel=2,
        )
    return Run(first)


def get(name: str | None = None, *, on: str | None = None) -> Run:
    """By name, id, unique prefix or W&B run name. By default, the project's latest."""
    with _client.task("ask"):
        first, *others = find.select(Workspace(_client), name, on)
    if others:
        hint = f"offsite.runs({first.group!r}) returns all of them, and offsite.get({first.name!r}) returns one."
        raise UsageError(f"{first.group} is a sweep of {len(others) + 1} trials.", "", hint, "ambiguous")
    return Run(first.require_readable())


def runs(name: str | None = None, *, on: str | None = None, all: bool = False) -> list[Run]:
    """The project's live and recent runs, oldest first, or the trials of the sweep `name`."""
    workspace = Workspace(_client)
    with _client.task("ask"):
        return list(map(Run, find.select(workspace, name, on) if name else find.list_runs(workspace, on, all).runs))


def gpus(on: str | None = None) -> list[dict[str, Any]]:
    """As `offsite gpus --json`."""
    with _client.task("ask"):
        return [dict(host) for host in survey(Workspace(_client), on)]


class _Collector(Reporter):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.said: list[str] = []

    def note(self, text: str) -> None:
        self.said.append(text)

    def output(self, data: bytes) -> None:
        self.pieces.append(data)


def _left_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())


def _warn_of(launch: Launch) -> None:
    for notice in launch.notices:
        warnings.warn(notice, stacklevel=3)


def _words(command: object) -> list[str]:
    hint = "Give a string for bash, or a list of strings, numbers and paths."
    given = [command] if isinstance(command, os.PathLike) else command
    if not isinstance(given, Iterable) or isinstance(given, Set | Mapping | bytes):
        raise UsageError(f"A {type(command).__name__} is not a command.", "", hint, "bad_command")
    words = []
    for position, word in enumerate(given, 1):
        if not isinstance(word, str | bytes | os.PathLike | numbers.Number):
            raise UsageError(f"Word {position} of the command is {repr(word)[:80]}.", "", hint, "bad_command")
        words.append(str(word) if isinstance(word, numbers.Number) else os.fsdecode(word))
    return words


def _flags(keys: Table) -> Table:
    return {key: plain(_with_lists(value)) for key, value in keys.items() if value is not None}


def _with_lists(value: object) -> object:
    """A tuple, a range or an array stands for its items, at any depth, and not for its own description."""
    if isinstance(value, Run):  # as in needs=[pretraining]
        return value.name
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", None) != 0:
        return [_with_lists(item) for item in (sorted(value, key=str) if isinstance(value, Set) else value)]
    return value
