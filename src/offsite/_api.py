"""The Python API. It prints nothing, and raises OffsiteError."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .agent.errors import BusyError
from .channel.connection import close_local_channels
from .config.flags import plain
from .operations import control, find, follow
from .operations.draft import new_request
from .operations.launch import Launch, Manner
from .operations.report import Reporter
from .operations.survey import survey
from .operations.workspace import Workspace


class Run:
    """A run, wherever it is. `state`, `ended` and `exit_code` ask its host; `info()` has every field of `--json`."""

    def __init__(self, found: find.Found) -> None:
        self._found = found

    def __repr__(self) -> str:
        return f"<Run {self.name} on {self.host}>"

    @property
    def id(self) -> str:
        return str(self._found.view["id"])

    @property
    def name(self) -> str:
        return self._found.name

    @property
    def host(self) -> str:
        return str(self._found.view["host"])

    @property
    def state(self) -> str:
        return str(self.info()["state"])

    @property
    def ended(self) -> bool:
        return bool(self.info()["ended"])

    @property
    def exit_code(self) -> int | None:
        code: int | None = self.info()["exit_code"]
        return code

    def info(self) -> dict[str, Any]:
        return self._now().public()

    def wait(self, timeout: float | None = None) -> "Run":
        """Returns this run once its last attempt has ended. Raises BusyError after `timeout` seconds."""
        (self._found,) = follow.wait([self._now()], Reporter(), timeout)
        if not self._found.view["ended"]:
            raise BusyError(f"{self.name} is still {self._found.view['state']} after {timeout} s.", code="timeout")
        return self

    def logs(self, attempt: int | None = None) -> str:
        """The output so far, of the latest attempt by default."""
        collected = _Collector()
        follow.Follower(self._now(), collected, attempt).read(last=attempt)
        return b"".join(collected.pieces).decode("utf-8", "replace")

    def pull(self, to: str | os.PathLike[str] | None = None, *, latest: str | None = None) -> Path:
        """Returns the folder, or with `latest` the newest file that matches that glob."""
        from .agent.tree.receiver import require_all
        from .operations.results import pull_runs

        found = self._now()
        (pulled,) = pull_runs([found], Reporter(), Path(to) if to else None, latest)
        require_all(pulled.failures(is_live=not found.view["ended"]), "the results")
        return Path(pulled.path or pulled.folder)

    def stop(self) -> "Run":
        (self._found,) = control.stop([self._now()], Reporter())
        return self

    def resume(self, *arguments: str, sync: bool = False, **keys: Any) -> "Run":
        """Starts the next attempt, with any keys changed, and returns once it has started or is queued."""
        from .operations.resume import plan_resume

        close_local_channels()
        (self._found,) = plan_resume([self._now()], _flags(keys), list(arguments), sync, Manner(), Reporter()).start()
        return self

    def _now(self) -> find.Found:
        self._found = find.refresh(self._found).require_readable()
        return self._found


def run(
    command: str | Sequence[str] | None = None,
    *,
    job: str | None = None,
    fresh: bool = False,
    replace: bool = False,
    queue: bool = True,
    **keys: Any,
) -> Run:
    """Launches a command (a string for bash, or exact words) or a named job, with any keys of offsite.toml.

    Returns once it has started or is queued. For a sweep that is the first trial; `runs(name)` has them all.
    """
    close_local_channels()
    workspace = Workspace()
    words = command if command is None or isinstance(command, str) else list(map(os.fspath, command))
    request = new_request(workspace, job, _flags({**keys, "command": words}), [])
    return Run(Launch(workspace, request, Manner(fresh, replace, queue), Reporter()).plan().start()[0])


def get(name: str | None = None, *, on: str | None = None) -> Run:
    """By name, id, unique prefix or W&B run name. By default, the project's latest."""
    return Run(find.select_one(Workspace(), name, on))


def runs(name: str | None = None, *, on: str | None = None, all: bool = False) -> list[Run]:
    """The project's live and recent runs, oldest first, or the trials of the sweep `name`."""
    workspace = Workspace()
    return list(map(Run, find.select(workspace, name, on) if name else find.list_runs(workspace, on, all).runs))


def gpus(on: str | None = None) -> list[dict[str, Any]]:
    """As `offsite gpus --json`."""
    return survey(Workspace(), on)


class _Collector(Reporter):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def output(self, data: bytes) -> None:
        self.pieces.append(data)


def _flags(keys: dict[str, Any]) -> dict[str, Any]:
    return {
        key: plain(list(value) if isinstance(value, tuple) else value)
        for key, value in keys.items()
        if value is not None
    }
