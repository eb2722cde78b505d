"""Where a target's runs can be read: on their machines while those are up, and in the mirror afterwards."""

import contextlib
import os
import time
import zlib

from offsite.agent.backup.upload import read_notices, stored_manifest
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.channel.reporter import Reporter
from offsite.channel.transports.local import Local
from offsite.shared import files
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.schema import RunStatus
from offsite.shared.wire import Json

from . import ledger
from .agent.rest import ApiError
from .compute.machine_request import bucket_url, owner
from .machine import Machine, polls
from .machines import BOOT_SECONDS, Machines, bucket_at
from .mirror import Mirror
from .requests import cloud

NOTICE_SECONDS = 12.0  # Google allows ten queries a minute for a VM's guest attributes
OFF = ("stopping", "stopped", "preempted", "deleting")


class SavedRuns:
    def __init__(self, machines: Machines, project: str) -> None:
        self._machines, self._project = machines, project
        target = self._target = machines.target
        root = str(ledger.state_folder() / "mirrors" / project / target.name)
        endpoint = Endpoint(
            target.name, target.kind, f"{target.name} (saved runs)", root, None, Local(), target.timeout
        )
        self.mirror = Mirror(endpoint, project, machines.rest)

    def endpoints(self) -> list[Endpoint]:
        """The machines are looked at first: one that is gone by then has finished writing to the bucket."""
        survey = self._machines.survey()
        machines = [machine for machine in survey.machines if machine.terms.target == self._target.name]
        visited = all_of(self._visit, machines)
        running = {machine.terms.id for machine, endpoints in zip(machines, visited, strict=True) if endpoints}
        preempted = {machine.terms.id for machine in machines if machine.state == "preempted"}
        archives = {bucket_url(self._target), *self.mirror.archives(), *(m.terms.archive for m in machines)}
        listed = {machine.terms.id: machine for machine in machines}
        unlisted: dict[str, Machine] = {}

        def is_off(facts: Json) -> bool:
            """A listing proves nothing about a machine of another project, zone or person."""
            try:
                machine = listed.get(facts["id"]) or self._machines.look_up(facts)
            except ApiError:
                return bool(time.time() > facts["deadline"])
            if machine and machine.terms.id not in listed and machine.owner == owner():
                unlisted[machine.terms.id] = machine
            return not machine or machine.state in OFF

        for archive in sorted(filter(None, archives)):
            try:
                self.mirror.refresh(archive, running, preempted, is_off)
            except ApiError as error:
                if error.status != 404 and archive == bucket_url(self._target):
                    raise
        visited += all_of(self._visit, list(unlisted.values()))
        for machine in machines:
            if machine.terms.id not in running:
                self._adopt_notices(machine)
        for entry, _ in survey.denied:
            if time.time() < entry.started + entry.terms.lifetime:  # ssh may still reach it
                visited.append(self._machines.last_endpoints(entry))
        saved = [self.mirror.endpoint] if os.path.isdir(self.mirror.endpoint.root + "/projects") else []
        return [endpoint for endpoints in visited for endpoint in endpoints] + saved

    def last_endpoints(self) -> list[Endpoint]:
        """When Google cannot be asked. A failed query is no proof that a machine is gone."""
        return [
            *(p for entry in self._machines.noted() for p in self._machines.last_endpoints(entry)),
            self.mirror.endpoint,
        ]

    def notices(self, machine: Machine) -> list[Json]:
        """The manifests that a machine has left with Google. None if they cannot be read."""
        try:
            return self._read_notices(machine)
        except ApiError:
            return []

    def is_opaque(self, machine: Machine) -> bool:
        """Google does not promise that the guest attributes of a stopped machine can be read."""
        terms = machine.terms
        return machine.state == "stopped" and not (terms.archive or terms.keep or self.notices(machine))

    def _adopt_notices(self, machine: Machine) -> None:
        entry, manifests = self._machines.entry(machine), self.notices(machine)
        for manifest in (each for each in manifests if each["id"] not in entry.removed):
            is_over = manifest["ended"] or machine.state in OFF
            if is_over and manifest["project"] == self._project and self.mirror.is_news(manifest):
                self.mirror.adopt(manifest)
        if entry.is_opaque != (not manifests and self.is_opaque(machine)):
            entry.is_opaque = not entry.is_opaque
            entry.save()

    def _read_notices(self, machine: Machine) -> list[Json]:
        if not machine.terms.can_stop:
            return []
        entry = self._machines.entry(machine)
        path, when = str(entry.folder / "notices.json"), [machine.state, entry.started, machine.stopped]
        known = files.read_cache(path) or {}
        is_final = machine.state == "stopped" and machine.stopped and known.get("text")
        try:
            if known.get("when") != when or not (is_final or 0 <= time.time() - known["at"] < NOTICE_SECONDS):
                text = self._machines.fleet_in(machine.project).notices(machine)
                known = {"when": when, "at": time.time(), "text": text}
                with contextlib.suppress(OSError):
                    files.replace_json(path, known, sync=False)
            return read_notices(known["text"]) if known["text"] else []
        except (ValueError, zlib.error):
            return []

    def unsaved(self, machine: Machine) -> list[str]:
        """The runs on a stopped machine's disk that neither its bucket nor this laptop has whole.

        Raises ApiError if Google will not say what the disk holds.
        """
        assert machine.terms.archive
        self.endpoints()
        bucket = bucket_at(machine.terms.archive, self._machines.rest)
        removed = self._machines.entry(machine).removed
        copied = [each for each in self.mirror.manifests() if each["machine"]["id"] == machine.terms.id]
        names = set()
        for manifest in (*self._read_notices(machine), *copied):
            if manifest["id"] not in removed and not self.has_whole(manifest["id"], manifest["attempt"]):
                stored = stored_manifest(bucket, manifest)
                if (stored.get("attempt", 0), stored.get("complete", False)) < (manifest["attempt"], True):
                    names.add(manifest["name"])
        return sorted(names)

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

    def copy_all(self, machine: Machine, statuses: list[RunStatus], reporter: Reporter) -> None:
        """Afterwards nothing on a one-worker machine is needed any more."""
        channel = self._machines.client.channel(self._machines.endpoints(machine)[0])
        facts = self._machines.facts(self._machines.entry(machine))
        for status in statuses:
            if not self.has_whole(status["id"], status["attempt"]):
                ref = {"project": status["project"], "name": status["name"], "id": status["id"], "rank": 0}
                self.mirror.copy(channel, ref, facts, reporter)

    def has_whole(self, run_id: str, attempt: int) -> bool:
        manifest = self.mirror.manifest(run_id)
        return bool(manifest and manifest["complete"] and manifest["attempt"] >= attempt)

    def _visit(self, machine: Machine) -> list[Endpoint]:
        """None of a machine that is about to go."""
        endpoints = self._machines.endpoints(machine)
        if not endpoints:
            # One that Google is repairing or restarting is silent, not gone.
            return self._machines.last_endpoints(self._machines.entry(machine)) if machine.state == "starting" else []
        with contextlib.suppress(OffsiteError):
            stays = self._machines.with_current_keys(
                machine, lambda: self._machines.client.channel(endpoints[0]).call(cloud.visit())
            )
            return endpoints if stays else []
        now = self._machines.again(machine)
        return endpoints if now and now.state == "running" else []
