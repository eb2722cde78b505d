"""TensorBoard on this machine, over copies of the runs' event files that grow as the originals do."""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.channel.reporter import Reporter
from offsite.channel.tunnel import LOOPBACK, listen
from offsite.config.folders import user_folder
from offsite.operations.results.results_folder import local_name
from offsite.operations.runs.find import LocatedRun, make_readable, refresh
from offsite.shared.errors import OffsiteError
from offsite.shared.relay import in_background
from offsite.shared.schema import RunRef
from offsite.shared.tree.entries import FILE, checked, refusal

from .services import announce

USUAL_PORT = 6006
POLL_SECONDS = 2.0
# It goes when its stdin does, and takes the copies along, so nothing is left even if offsite is killed.
_SERVER = """
import os, shutil, sys, threading
folder = sys.argv.pop(1)
def outlive():
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
threading.Thread(target=outlive, daemon=True).start()
from tensorboard.main import run_main
run_main()
"""


class EventFiles:
    """One run's event files. They are appended to, because TensorBoard would not notice a file being replaced."""

    def __init__(self, run: LocatedRun, folder: Path, reporter: Reporter) -> None:
        self.run, self._folder, self._reporter = run, folder, reporter
        self._have: dict[int, dict[str, int]] = {}  # for each rank, the size of each file

    @property
    def is_empty(self) -> bool:
        return not any(self._have.values())

    def begin(self) -> None:
        self._update()
        provider = self.run.provider
        # The files may be only in a bucket. Without one, `make_readable` would start a stopped machine.
        if self.is_empty and self.run.status["ended"] and provider.makes_machines and provider.target.archive:
            self.run = make_readable(self.run, self._reporter)
            self._update()
            provider.release_machines([self.run], False, self._reporter)

    def follow(self) -> None:
        """Also across a resume or a move. A large work folder is looked through less often."""
        pause, is_late = POLL_SECONDS, False
        while True:
            time.sleep(pause)
            began = time.monotonic()
            try:
                self._update()
                is_late = False
            except (OffsiteError, OSError) as error:
                if not is_late:
                    self._reporter.note(f"{self.run.name} is not up to date. {str(error).splitlines()[0]}")
                is_late = True
                with contextlib.suppress(OffsiteError):
                    self.run = refresh(self.run)
            pause = max(POLL_SECONDS * (10 if self.run.status["ended"] else 1), 10 * (time.monotonic() - began))
            pause = min(pause, 120)

    def _update(self) -> None:
        self._copy(self.run.endpoint, self.run.ref)
        with contextlib.suppress(OffsiteError):  # as a rule only rank 0 writes any
            for endpoint, ref in self.run.ranks():
                self._copy(endpoint, ref)

    def _copy(self, endpoint: Endpoint, ref: RunRef) -> None:
        rank = ref["rank"]
        have = self._have.setdefault(rank, {})
        top = self._folder / "nodes" / str(rank) if rank else self._folder
        request = requests.inside.events(ref=ref, have=have)
        for (path, offset), data in self.run.workspace.channel(endpoint).stream(request):
            checked([path, FILE, offset, 0, ""])
            if offset != have.get(path, 0):
                raise refusal([path, offset])
            if not rank or path not in self._have[0]:  # else the ranks share a disk
                copy = top / local_name(path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                with copy.open("r+b" if offset else "wb") as file:
                    file.seek(offset)
                    file.write(data)
            have[path] = offset + len(data)


def serve(runs: Sequence[LocatedRun], port: int | None, reporter: Reporter) -> None:
    """Until Ctrl-C."""
    with (
        listen(port, USUAL_PORT) as listener,
        tempfile.TemporaryDirectory(prefix="offsite-events-", ignore_cleanup_errors=True) as folder,
    ):
        copies = [EventFiles(run, Path(folder, local_name(run.name)), reporter) for run in runs]
        all_of(EventFiles.begin, copies)
        _check_for_events(copies, reporter)
        env = _with_tensorboard(reporter)
        port = listener.getsockname()[1]
        listener.close()
        for each in copies:
            in_background(each.follow)
        _run_server(folder, port, env, reporter)


def _check_for_events(copies: list[EventFiles], reporter: Reporter) -> None:
    empty = [each.run for each in copies if each.is_empty]
    fact = f"There are no TensorBoard event files in {', '.join(run.name for run in empty[:8])}"
    if len(empty) == len(copies) and all(run.status["ended"] for run in empty):
        hint = "The job must write them in its work folder, or under $OFFSITE_OUTPUT_DIR."
        if any(run.provider.makes_machines for run in empty):
            hint += " If they are on a stopped machine, `offsite pull` fetches them."
        raise OffsiteError(f"{fact}.", "", hint, "no_events")
    if empty:
        reporter.note(f"{fact} so far.")


def _run_server(folder: str, port: int, env: dict[str, str], reporter: Reporter) -> None:
    options = [f"--logdir={folder}", f"--host={LOOPBACK}", f"--port={port}", "--reload_interval=2"]
    # With -P, a folder called tensorboard in the project is not taken for the package.
    words = [sys.executable, "-P", "-c", _SERVER, folder, *options, "--reload_multifile=true"]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            words, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        ) as server,
    ):
        is_up = False
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not is_up and probe.connect_ex((LOOPBACK, port)) == 0:
                        is_up = True
                        announce(reporter, port)
                time.sleep(0.5 if is_up else 0.05)
        except KeyboardInterrupt:
            return
        raise OffsiteError("TensorBoard has stopped.", _tail(log), "Check that `tensorboard` runs here.", "tensorboard")


def _with_tensorboard(reporter: Reporter) -> dict[str, str]:
    """The variables under which this Python finds it. A copy of its own goes in the cache, not in the user's venv."""
    if importlib.util.find_spec("tensorboard"):
        return dict(os.environ)
    home = user_folder("cache") / f"tensorboard-{sys.implementation.cache_tag}"
    if not home.is_dir():
        reporter.note(f"TensorBoard is not installed here. Installing it once, into {home}.")
        home.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=home.parent, ignore_cleanup_errors=True) as draft,
            tempfile.TemporaryFile() as log,
        ):
            pip = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--retries=1", "--target", draft]
            if subprocess.call([*pip, "tensorboard"], stdin=subprocess.DEVNULL, stdout=log, stderr=log):
                hint = f"Install it beside offsite: {sys.executable} -m pip install tensorboard"
                raise OffsiteError("TensorBoard could not be installed.", _tail(log), hint, "no_tensorboard")
            with contextlib.suppress(OSError):  # another command was quicker
                os.rename(draft, home)
    return {**os.environ, "PYTHONPATH": str(home)}


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 4096))
    return "\n".join(log.read().decode(errors="replace").splitlines()[-5:])
