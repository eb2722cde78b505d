"""Where a target's runs can be read: on their machines while those are up, and in the mirror afterwards."""

import contextlib
import os
import time
import zlib

from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.channel.reporter import Reporter
from offsite.channel.transports.local import Local
from offsite.config.folders import user_folder
from offsite.shared import files
from offsite.shared.errors import OffsiteError, UnreachableError
from offsite.shared.schema import RunRef, RunStatus
from offsite.shared.stores.backups import MachineRecord, Manifest, stored_manifest

from .agent.notices import read_notices
from .agent.rest import ApiError
from .compute.fleet import polls
from .compute.machine import Machine
from .compute.machine_request import bucket_url
from .machines import BOOT_SECONDS, Machines, machine_record
from .mirror import MachineMirror
from .requests import cloud

NOTICE_SECONDS = 12.0  # Google allows ten queries a minute for a VM's guest attributes
OFF = ("stopping", "stopped", "preempted", "deleting")


class SavedRuns:
    def __init__(self, machines: Machines, project: str) -> None:
        self.machines, self.project = machines, project
        target = self._target = machines.target
        root = str(user_folder("state") / "mirrors" / project / target.name)
        host = f"{target.name} (saved runs)"
        endpoint = Endpoint(target.name, target.kind, host, root, None, Local(), target.timeout)
        self.mirror = MachineMirror(endpoint, project, machines.login.bucket)

    def endpoints(self) -> list[Endpoint]:
        """The machines are looked at first: one that is gone by then has finished writing to the bucket."""
        listing = self.machines.listing()
        machines = [machine for machine in listing.machines if machine.settings.target == self._target.name]
        visited = all_of(self._visit, machines)
        running = {machine.id for machine, endpoints in zip(machines, visited, strict=True) if endpoints}
        preempted = {machine.id for machine in machines if machine.state == "preempted"}
        archives = {bucket_url(self._target), *self.mirror.archives(), *(m.settings.archive for m in machines)}
        listed = {machine.id: machine for machine in machines}
        unlisted: dict[str, Machine] = {}

        def is_off(record: MachineRecord) -> bool:
            """A listing proves nothing about a machine of another project, zone or person."""
            where = record["project"], record["zone"], record["name"]
            try:
                machine = listed.get(record["id"]) or self.machines.look_up(*where, record["id"])
            except ApiError:
                return time.time() > record["deadline"]
            if machine and machine.id not in listed and machine.owner == self.machines.login.owner():
                unlisted[machine.id] = machine
            return not machine or machine.state in OFF

        for archive in sorted(filter(None, archives)):
            try:
                self.mirror.refresh(archive, running, preempted, is_off)
            except ApiError as error:
                if error.status != 404 and archive == bucket_url(self._target):
                    raise
        visited += all_of(self._visit, list(unlisted.values()))
        for machine in machines:
            if machine.id not in running:
                self._adopt_notices(machine)
        for entry, _ in listing.denied:
            if time.time() < entry.started + entry.settings.lifetime:  # ssh may still reach it
                visited.append(self.machines.last_endpoints(entry))
        saved = [self.mirror.endpoint] if os.path.isdir(self.mirror.endpoint.root + "/projects") else []
        return [endpoint for endpoints in visited for endpoint in endpoints] + saved

    def last_endpoints(self) -> list[Endpoint]:
        """When Google cannot be asked. A failed query is no proof that a machine is gone."""
        known = [endpoint for entry in self.machines.entries() for endpoint in self.machines.last_endpoints(entry)]
        return [*known, self.mirror.endpoint]

    def notices(self, machine: Machine) -> list[Manifest]:
        """The manifests that a machine has left with Google. Empty if they cannot be read."""
        try:
            return self._read_notices(machine)
        except ApiError:
            return []

    def is_opaque(self, machine: Machine) -> bool:
        """Google does not promise that the guest attributes of a stopped machine can be read."""
        settings = machine.settings
        return machine.state == "stopped" and not (settings.archive or settings.keep or self.notices(machine))

    def _adopt_notices(self, machine: Machine) -> None:
        entry, manifests = self.machines.entry(machine), self.notices(machine)
        for manifest in (each for each in manifests if each["id"] not in entry.removed):
            is_over = manifest["ended"] or machine.state in OFF
            if is_over and manifest["project"] == self.project and self.mirror.is_newer(manifest):
                self.mirror.take_in(manifest)
        if entry.is_opaque != (not manifests and self.is_opaque(machine)):
            entry.is_opaque = not entry.is_opaque
            entry.save()

    def _read_notices(self, machine: Machine) -> list[Manifest]:
        if not machine.settings.can_stop:
            return []
        entry = self.machines.entry(machine)
        path, when = str(entry.folder / "notices.json"), [machine.state, entry.started, machine.stopped]
        known = files.read_cache(path) or {}
        is_final = machine.state == "stopped" and machine.stopped and known.get("text")
        try:
            if known.get("when") != when or not (is_final or 0 <= time.time() - known["at"] < NOTICE_SECONDS):
                text = self.machines.fleet_in(machine.project).notices(machine)
                known = {"when": when, "at": time.time(), "text": text}
                with contextlib.suppress(OSError):
                    files.replace_json(path, known, sync=False)
            return read_notices(known["text"]) if known["text"] else []
        except (ValueError, zlib.error):
            return []

    def unsaved(self, machine: Machine, archive: str) -> list[str]:
        """The runs on a stopped machine's disk that neither its bucket nor this laptop has whole.

        Raises ApiError if Google will not say what the disk holds.
        """
        self.endpoints()
        removed = self.machines.entry(machine).removed
        names = set()
        for manifest in (*self._read_notices(machine), *self.copied_from(machine)):
            if manifest["id"] not in removed and not self.has_whole(manifest):
                stored = stored_manifest(self.machines.login.bucket(archive), manifest)
                if not stored or (stored["attempt"], stored["complete"]) < (manifest["attempt"], True):
                    names.add(manifest["name"])
        return sorted(names)

    def hold_or_await_end(self, machine: Machine) -> Machine | None:
        """Holds a machine that runs. If it is on its way down, waits for that. Returns it as it then is."""
        now: Machine | None = machine
        for waited in polls():
            if not now or not now.billing:
                break
            try:
                self.machines.hold(now)
                break
            except UnreachableError as error:
                now = self.machines.refresh(self.machines.entry(now))
                silent = now and now.state == "running" and error.code != "closing"
                if waited > BOOT_SECONDS or (silent and waited > self._target.timeout):
                    raise
        return now

    def copy_all(self, machine: Machine, statuses: list[RunStatus], reporter: Reporter) -> None:
        """Afterwards nothing on a one-worker machine is needed any more."""
        channel = self.machines.client.channel(self.machines.endpoints(machine)[0])
        record = machine_record(self.machines.entry(machine))
        for status in statuses:
            if not self.has_whole(status):
                ref: RunRef = {"project": status["project"], "name": status["name"], "id": status["id"], "rank": 0}
                self.mirror.copy(channel, ref, record, reporter)

    def copied_from(self, machine: Machine) -> list[Manifest]:
        return [manifest for manifest in self.mirror.manifests() if manifest["machine"]["id"] == machine.id]

    def has_whole(self, run: Manifest | RunStatus) -> bool:
        manifest = self.mirror.manifest(run["id"])
        return bool(manifest and manifest["complete"] and manifest["attempt"] >= run["attempt"])

    def _visit(self, machine: Machine) -> list[Endpoint]:
        """Empty for a machine that is about to go."""
        endpoints = self.machines.endpoints(machine)
        if not endpoints:
            # One that Google is repairing or restarting is silent, not gone.
            return self.machines.last_endpoints(self.machines.entry(machine)) if machine.state == "starting" else []
        with contextlib.suppress(OffsiteError):
            stays = self.machines.with_current_keys(
                machine, lambda: self.machines.client.channel(endpoints[0]).call(cloud.visit())
            )
            return endpoints if stays else []
        now = self.machines.refresh(self.machines.entry(machine))
        return endpoints if now and now.state == "running" else []
