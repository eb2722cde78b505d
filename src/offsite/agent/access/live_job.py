"""What the exec server needs of a live attempt, on its node: its variables, its folder, its end and its lease."""

import os
import signal
import time
from typing import Dict, List

from offsite.agent import environments
from offsite.agent.attempt import command
from offsite.shared import files, host, processes
from offsite.shared.errors import BusyError, OffsiteError
from offsite.shared.records.endings import make_end
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import HOLD_VARIABLE


def is_ending(attempt: Attempt) -> bool:
    return bool(attempt.end() or attempt.stop_requested() or os.path.exists(attempt.file("outcome.json")))


def has_ended(attempt: Attempt) -> OffsiteError:
    name = attempt.spec["name"]
    fact = f"Attempt {attempt.number} of {name} has ended."
    return OffsiteError(fact, "", f"`offsite show {name}` says why.", "run_ended")


class LiveJob:
    """`node` counts the nodes of a scheduler's allocation. On plain hosts each rank has records of its own."""

    def __init__(self, path: str, number: int, node: int) -> None:
        attempt = Attempt(RunFolder(path), number)
        # A user's batch script has no part of offsite on its other nodes.
        borrows = bool(node and attempt.spec["script"])
        if node and not borrows:
            attempt = Attempt(RunFolder(attempt.file(os.path.join("ranks", str(node)))), number)
        self.attempt = attempt
        self._keeper = attempt.started().get("keeper")
        self._given = files.read_cache(attempt.file("given.json")) or {}
        if self.is_over():
            raise has_ended(attempt)
        if not self._given:
            raise BusyError(f"The job has not started on {host.hostname()} yet.", "", "Try again.", "not_ready")
        if not borrows:
            self._inherit()

    def command(self, words: List[str], more: Dict[str, str], terminal: bool) -> environments.ExecCommand:
        """Also changes to the job's folder."""
        attempt, values = self.attempt, self._given["values"]
        os.chdir(attempt.spec["cwd"])
        os.environ["PWD"] = attempt.spec["cwd"]
        command.rescale(attempt, int(values["gpus"]))
        variables = {**command.variables_for(attempt, values, self._given["meeting"]), **more}
        image = (attempt.progress().get("environment") or {}).get("image")
        if image:
            variables["OFFSITE_IMAGE"] = image
        return environments.enter(attempt, words, variables, terminal)

    def is_over(self) -> bool:
        return bool(self.attempt.end() or (self._keeper and processes.is_alive(self._keeper) is False))

    def keep_holding(self) -> None:
        """For a run that only holds an allocation. The supervisor passes the signal on, also into a container."""
        time.sleep(1)
        while True:
            processes.signal_if_alive(self.attempt.progress()["supervisor"], signal.SIGUSR1)
            time.sleep(max(0.5, float(self.attempt.spec["job"]["env"][HOLD_VARIABLE]) / 10))

    def release(self) -> None:
        self.attempt.request_stop(make_end("released", "The session was closed."))
        if self._keeper:
            processes.signal_if_alive(self._keeper, signal.SIGUSR2)

    def _inherit(self) -> None:
        """The job got its variables from the keeper, which may have had a login shell and a scheduler behind it."""
        if not self._keeper or not processes.is_alive(self._keeper):
            fact = f"The run is on {self._keeper['machine'].split()[0] if self._keeper else '?'}, and not on this host."
            raise OffsiteError(fact, "", "Try again when that host answers.", "unreachable")
        try:
            with open(f"/proc/{self._keeper['pid']}/environ", "rb") as file:
                pairs = [entry.partition(b"=") for entry in file.read().split(b"\0")]
        except OSError:
            pass  # without /proc, the host's own will do
        else:
            os.environ.clear()
            os.environb.update({name: value for name, _, value in pairs if name})
            host.restore_variables()
        for name, value in self._given["adjusted"].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
