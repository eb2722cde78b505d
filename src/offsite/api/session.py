"""The one client that all calls share, and where their notices go."""

import atexit
import contextlib
import inspect
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Self

from offsite.channel.client import Client
from offsite.channel.reporter import Reporter
from offsite.config.load import load
from offsite.operations.launching.launch import Launch
from offsite.operations.launching.summary import notices_of
from offsite.operations.runs.find import LocatedRun

client = Client()
atexit.register(client.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=client.reset)


class Collector(Reporter):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.said: list[str] = []

    def note(self, text: str) -> None:
        self.said.append(text)

    def output(self, data: bytes) -> None:
        self.pieces.append(data)


class Notices(Collector):
    """Its notes become warnings after the block, so that a filter which raises them cannot cut the work short."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        warn(*self.said)


def warn(*notices: str) -> None:
    """At the caller's own line, however deep in offsite this is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("offsite."):
        frame, level = frame.f_back, level + 1
    for notice in notices:
        warnings.warn(notice.removeprefix("warning: "), stacklevel=level)


@contextlib.contextmanager
def turn_to_launch(name: object) -> Iterator[None]:
    """Threads that launch under one name take turns. Without a name, there is nobody to wait for."""
    with client.lock("name", str(name) if name else object()), client.task("transfer", launches=True):
        yield


def reread_config(runs: Sequence[LocatedRun]) -> None:
    """Before runs are launched again. Their objects may be days old, and the budget or a target may have changed."""
    for workspace in {run.workspace for run in runs}:
        workspace.config = load(workspace.project.root)


def start(launch: Launch, reporter: Collector) -> None:
    """What was said while it was planned, such as which earlier results it may overwrite, joins its notices."""
    launch.submission.notices += reporter.said
    launch.start()


def warn_of(launch: Launch) -> None:
    warn(*notices_of(launch), *launch.resolved.provider.reminders())
