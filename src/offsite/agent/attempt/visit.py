"""A look at an ended attempt's work folder, for `exec` and `shell`. Its records stay as they are.

The code is put back for as long as anyone is there. Both that and its removal take the turn that a launch waits for.
"""

import contextlib
import os
import threading
from typing import Dict, Iterator, List, Optional

from offsite.agent.environments import assembly
from offsite.agent.environments.base import Context, Environment, ExecCommand, uses_host_as_it_is
from offsite.agent.environments.containers.container import ContainerBuilder, label_of
from offsite.agent.lifecycle.ending import turn_to_save
from offsite.agent.results.code_removal import remove_code, visit_prefix
from offsite.agent.results.listing import has_vanished
from offsite.agent.runs.shared_disk import refresh_results, start_heartbeat
from offsite.shared import agent_log, files, host, processes
from offsite.shared.errors import BusyError, OffsiteError, as_error
from offsite.shared.nvidia import MASK
from offsite.shared.records.run_folder import Attempt, RunFolder
from offsite.shared.schema import NO_SCHEDULER
from offsite.shared.tree import snapshots
from offsite.shared.tree.disk import Folder
from offsite.shared.tree.entries import FOLDER, folders_above
from offsite.shared.tree.layout import LayoutRecord, read_layout

from .command import rescale, values_for, variables_for

TURN_SECONDS = 120.0


class _Visited(Attempt):
    """The attempt as a visitor has it: nothing is added to its notes."""

    def note(self, text: str) -> None:
        pass


def _require_room(work: Folder, layout: LayoutRecord) -> None:
    """The job may have put a file or a link in the place of one of the code's folders. A launch would set it aside."""
    for folder in sorted(folders_above(layout.code)):
        entry = work.entry(folder)
        if entry and entry.kind != FOLDER:
            raise OffsiteError(f"The result {folder} is in the way. `offsite pull --code` fetches the code.")


class Visit:
    def __init__(self, path: str, number: int) -> None:
        spec, self._word = Attempt(RunFolder(path), number).spec, files.unique_word()
        # With an id of its own, its container is told from those of other visitors.
        self.attempt = _Visited(RunFolder(path), number, {**spec, "id": f"{spec['id']}-{self._word}"})
        self._environment: Optional[Environment] = None
        # A rank that worked in rank 0's folder has no code of its own.
        self._owner = Attempt(RunFolder(spec["gang"]["folder"] if spec["gang"].get("shares_work") else path), number)
        self._identity = self._owner.run.identity()
        is_login_node = spec["scheduler"] != NO_SCHEDULER and not spec["target"]["runs_images"]
        where = "on " + "the login node " * is_login_node + host.hostname()
        self.notices = [f"{spec['name']} has ended. This is its folder {where}, with no GPUs visible."]

    @contextlib.contextmanager
    def staying(self) -> Iterator[None]:
        owner, left = self._owner, threading.Event()
        self._require_folder()
        mark = visit_prefix(owner) + self._word
        try:
            with self._saying_if_it_fails("Its code could not be put back."), self._turn():
                files.replace_json(mark, processes.identify(), sync=False)
                start_heartbeat(mark, left)
                self._put_code_back()
            yield
        finally:
            environment, label = self._environment, label_of(self.attempt)
            failure = isinstance(environment, ContainerBuilder) and environment.engine.remove_containers(label)
            left.set()
            files.remove(mark)
            with agent_log.logged("removing the code after a visit"), contextlib.suppress(BusyError), self._turn():
                remove_code(owner)
        if failure:
            fact = f"The container {label} may be left on {host.hostname()}."
            raise OffsiteError(fact, failure, "Remove it with your container tool.", "container_left")

    def command(self, words: List[str], more: Dict[str, str], terminal: bool) -> ExecCommand:
        """Also changes to the job's folder."""
        attempt, spec, job = self.attempt, self.attempt.spec, self.attempt.spec["job"]
        folder = spec["cwd"] if os.path.isdir(spec["cwd"]) else spec["work"]
        os.chdir(folder)
        os.environ.update({"PWD": folder, MASK: ""})
        given, facts = attempt.given(), attempt.progress().get("environment") or {}
        values = given["values"] if given else values_for(self._owner.spec, attempt.number, 0)
        if given:
            rescale(attempt, int(values["gpus"]))
        variables = {**variables_for(attempt, values), "OFFSITE_GPUS": "0", MASK: "", **more}
        if job["secrets"] or job["env_file"]:
            lost = ", ".join([*job["secrets"], *(f"those of {path}" for path in job["env_file"])])
            self.notices.append(f"Its secrets were deleted when it ended, and are not set: {lost}.")
        self._environment = Environment(spec, dict(os.environ))
        with self._saying_if_it_fails("Its environment cannot be entered here, so you have the host's own."):
            if not uses_host_as_it_is(spec):
                self._environment = assembly.join(Context(attempt, dict(os.environ), [], []), variables)
            if facts.get("own_packages") and not os.path.isdir(facts["own_packages"]):
                self.notices.append("The project's own package can be imported, but lacks its commands and metadata.")
        return self._environment.wrap(words, variables, terminal)

    def is_over(self) -> bool:
        run = self._owner.run
        return run.identity_if_sound() != self._identity or run.numbers()[-1:] != [self._owner.number]

    def why_over(self) -> Optional[OffsiteError]:
        return self._changed() if self.is_over() else None

    def _changed(self) -> OffsiteError:
        name = self.attempt.spec["name"]
        fact = f"{name} has been resumed, moved or removed meanwhile, which ends a look at its folder."
        return BusyError(fact, "", f"See `offsite show {name}`, and enter it again.", "run_changed")

    def _require_folder(self) -> None:
        spec, name = self._owner.spec, self.attempt.spec["name"]
        refresh_results(self._owner)
        if has_vanished(spec, self._owner.run.path):
            hint = f"`offsite pull {name}` fetches its archive." if spec["archive"] else f"`offsite logs {name}` works."
            fact = f"The work folder of {name} is no longer on {host.hostname()}."
            raise OffsiteError(
                fact, spec["work"], "It may have been purged, or lie on a node's own disk. " + hint, "gone"
            )
        if not os.path.isdir(spec["work"]):
            fact = f"{name} ended before it had a work folder."
            raise OffsiteError(fact, "", f"`offsite show {name}` says why.", "no_folder")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self.is_over():
            raise self._changed()
        with turn_to_save(self._owner, TURN_SECONDS) as is_ours:
            if not is_ours:
                raise BusyError("Another command is changing the run's folder.", "", "Try again.", "not_ready")
            if self.is_over():  # a launch that takes the next slot after this look waits for the turn
                raise self._changed()
            yield

    def _put_code_back(self) -> None:
        """The code that the folder last had. That of an attempt which never began could push results aside."""
        spec, state = self._owner.spec, self._owner.run.path
        layout = read_layout(state)
        snapshot = layout.snapshot or spec["snapshot"]  # none is on record after a kill in the middle of this
        if snapshot and (layout.removed or not layout.snapshot):
            _require_room(Folder(spec["work"]), layout)
            snapshots.lay_out(spec["store"], snapshot, spec["work"], state, self.notices.append)
        if snapshot != spec["snapshot"]:
            self.notices.append(f"Attempt {self._owner.number} never began, so this is the code from before it.")

    @contextlib.contextmanager
    def _saying_if_it_fails(self, consequence: str) -> Iterator[None]:
        """The results are worth a look all the same, and on a full disk most of all."""
        try:
            yield
        except BusyError:
            raise
        except (OffsiteError, OSError) as error:
            problem = as_error(error)
            self.notices.append(" ".join([consequence, problem.fact, *problem.evidence.splitlines()[-1:]])[:500])
