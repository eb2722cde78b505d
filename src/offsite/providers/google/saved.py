"""Where a target's runs can be read: on their machines while those are up, and in the mirror afterwards."""

import contextlib
import os
import zlib

from offsite.agent.cloud.rest import ApiError
from offsite.agent.cloud.saving import read_notices
from offsite.agent.errors import OffsiteError, UnreachableError
from offsite.agent.wire import Json
from offsite.channel.connection import open_channel
from offsite.channel.parallel import all_of
from offsite.channel.place import Place
from offsite.operations.report import Reporter

from . import ledger
from .machine import Machine, polls
from .machines import BOOT_SECONDS, Machines
from .mirror import Mirror
from .order import bucket_url


class SavedRuns:
    def __init__(self, machines: Machines, project: str) -> None:
        self._machines, self._project = machines, project
        target = self._target = machines.target
        root = str(ledger.state_folder() / "mirrors" / project / target.name)
        place = Place(target.name, target.kind, f"{target.name} (saved runs)", root, None, (), target.timeout)
        self.mirror = Mirror(place, project)

    def places(self) -> list[Place]:
        """The machines are looked at first: one that is gone by then has finished writing to the bucket."""
        machines = [machine for machine in self._machines.all() if machine.terms.target == self._target.name]
        visited = all_of(self._visit, machines)
        running = {machine.terms.id for machine, places in zip(machines, visited, strict=True) if places}
        preempted = {machine.terms.id for machine in machines if machine.state == "preempted"}
        archives = {bucket_url(self._target), *self.mirror.archives(), *(m.terms.archive for m in machines)}
        for archive in sorted(filter(None, archives)):
            try:
                self.mirror.refresh(archive, running, preempted)
            except ApiError as error:
                if error.status != 404 and archive == bucket_url(self._target):
                    raise
        for machine in machines:
            if machine.terms.id not in running:
                removed = self._machines.entry(machine).removed
                for manifest in (each for each in self.notices(machine) if each["id"] not in removed):
                    if manifest["project"] == self._project and self.mirror.is_news(manifest):
                        self.mirror.adopt(manifest)
        saved = [self.mirror.place] if os.path.isdir(self.mirror.place.root + "/projects") else []
        return [place for places in visited for place in places] + saved

    def last_places(self) -> list[Place]:
        """When Google cannot be asked. A failed query is no proof that a machine is gone."""
        return [*(p for entry in self._machines.noted() for p in self._machines.last_places(entry)), self.mirror.place]

    def notices(self, machine: Machine) -> list[Json]:
        """The manifests that a machine has left with Google."""
        if not machine.terms.can_stop:
            return []
        try:
            text = self._machines.fleet.notices(machine)
            return read_notices(text) if text else []
        except (ApiError, ValueError, zlib.error):
            return []

    def hold_or_outlast(self, machine: Machine) -> Machine | None:
        """Holds a machine that runs. If it is on its way down, waits for that. Returns it as it then is."""
        now: Machine | None = machine
        for waited in polls():
            if not now or not now.billing:
                break
            try:
                self._machines.hold(now)
                break
            except UnreachableError as error:
                now = self._machines.again(now)
                silent = now and now.state == "running" and error.code != "closing"
                if waited > BOOT_SECONDS or (silent and waited > self._target.timeout):
                    raise
        return now

    def copy_all(self, machine: Machine, views: list[Json], reporter: Reporter) -> None:
        """Afterwards nothing on a one-worker machine is needed any more."""
        channel = open_channel(self._machines.places(machine)[0])
        facts = self._machines.facts(self._machines.entry(machine))
        for view in views:
            if not self.has_whole(view["id"], view["attempt"]):
                ref = {"project": view["project"], "name": view["name"], "id": view["id"], "rank": 0}
                self.mirror.copy(channel, ref, facts, reporter)

    def has_whole(self, run_id: str, attempt: int) -> bool:
        manifest = self.mirror.manifest(run_id)
        return bool(manifest and manifest["complete"] and manifest["attempt"] >= attempt)

    def _visit(self, machine: Machine) -> list[Place]:
        """None of a machine that is about to go."""
        places = self._machines.places(machine)
        if not places:
            return []
        with contextlib.suppress(OffsiteError):
            return places if open_channel(places[0]).call("cloud.visit") else []
        now = self._machines.again(machine)
        return places if now and now.state == "running" else []
