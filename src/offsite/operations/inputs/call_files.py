"""The pickled calls of a launch on their way to a host."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from offsite.channel import requests
from offsite.channel.connection import Channel
from offsite.channel.reporter import Reporter
from offsite.config.folders import user_folder
from offsite.shared import calls
from offsite.shared.tree.data import data_version
from offsite.shared.tree.entries import FILE, Entry
from offsite.shared.tree.source import Source

from .data import send_version

KEPT_SECONDS = 30 * 86400


class CallFiles(NamedTuple):
    """They wait in the user's cache. A cloud machine takes its copy with it, so for those they are kept a while."""

    id: str

    @property
    def folder(self) -> Path:
        return user_folder("cache") / "calls" / self.id

    def make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True)
        for other in self.folder.parent.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - other.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(other)

    def add_package(self, package: ModuleType) -> None:
        """For the job to import, as it does cloudpickle."""
        folder = self.folder.joinpath("packages", *package.__name__.split("."))
        shutil.copytree(package.__path__[0], folder, ignore=shutil.ignore_patterns("__pycache__"))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def send(self, channel: Channel, store: str, reporter: Reporter, bwlimit: int | None) -> str:
        """Returns the folder on the host."""
        import cloudpickle

        # A new version takes over the last one's files by name, size and time, so the calls get names of their own.
        files = {f"{self.id}/{path.name}": path for path in self.folder.iterdir() if path.is_file()}
        files |= {path.relative_to(self.folder).as_posix(): path for path in self.folder.glob("packages/**/*.py")}
        files[calls.RUNNER] = Path(calls.__file__).with_name(calls.RUNNER)
        files |= {f"packages/cloudpickle/{path.name}": path for path in Path(cloudpickle.__file__).parent.glob("*.py")}
        entries = {name: Entry(FILE, (at := os.stat(path)).st_size, at.st_mtime_ns) for name, path in files.items()}
        versions = {calls.CALLS: data_version(calls.CALLS, self.id)}
        folder, is_ready = channel.call(requests.tree.find_data(store=store, versions=versions))[calls.CALLS]
        if not is_ready:
            send_version(channel, Source(entries, lambda name: str(files[name])), "calls", folder, reporter, bwlimit)
        return folder
