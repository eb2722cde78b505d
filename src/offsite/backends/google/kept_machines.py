"""A machine that the user handles by name: what `offsite vm` does."""

from offsite.backends.provider import MachineQuote, MachineStatus
from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.records.endings import make_end

from . import machine_history
from .agent.rest import ApiError
from .compute.machine import Machine
from .requests import cloud
from .saved_runs import SavedRuns


class GoogleKeptMachine:
    def __init__(self, machine: Machine, saved_runs: SavedRuns) -> None:
        self.id = machine.id
        self._machine, self._machines, self._saved_runs = machine, saved_runs.machines, saved_runs

    def status(self) -> MachineStatus:
        machine, settings = self._machine, self._machine.settings
        return {
            "name": machine.name,
            "kind": self._machines.target.kind,
            "target": settings.target,
            "project": machine.project,
            "zone": machine.zone,
            "state": machine.state,
            "status": machine.status,
            "machine_type": settings.shape,
            "workers": machine.workers,
            "spot": settings.spot,
            "kept": settings.keep,
            "archive": settings.archive,
            "started_at": machine.started,
            "deadline": machine.started + settings.lifetime if machine.billing else None,
            "at_deadline": "stop" if machine.stops_at_deadline else settings.at_deadline,
            "price_per_hour": settings.hourly,
            "disk_price_per_month": round(settings.disk_monthly, 2) or None,
            "cost": machine.cost_so_far(),
        }

    def endpoints(self) -> list[Endpoint]:
        self._machines.ask(self._machine, requests.status.hello())  # looks up a host key that has changed
        return self._machines.endpoints(self._machine)

    def quote(self) -> MachineQuote:
        return machine_history.quote(self._machine.settings, self._machines.target.prices)

    def start(self, reporter: Reporter) -> None:
        machine_history.note(self._machine, used_by=self._saved_runs.project)
        was_opaque = self._saved_runs.is_opaque(self._machine)
        machine, _ = self._machines.await_ready(self._machine, reporter)
        if was_opaque:  # no later command could find its runs
            statuses = self._machines.ask(machine, cloud.runs())[0]
            own = [each for each in statuses if each.get("ended") and each["project"] == self._saved_runs.project]
            self._saved_runs.copy_all(machine, own, reporter)
        if not machine.settings.keep:
            reporter.note(f"{machine.name} is not a kept machine, so it stops again unless `offsite pull` needs it.")

    def stop(self, reporter: Reporter) -> None:
        machine = self._machine
        if not machine.settings.can_stop:
            evidence = "Google stops only TPUs that have one worker and are neither spot nor queued."
            raise UsageError(f"{machine.name} cannot stop.", evidence, f"Use `offsite vm delete {machine.name}`.")
        if machine.state != "stopped":
            if trouble := self._stop_runs():
                reporter.note(f"The runs on {machine.name} may not be saved. {trouble}")
            self._machines.stop(machine, reporter)

    def delete(self, reporter: Reporter, force: bool) -> None:
        machine, archive, trouble = self._machine, self._machine.settings.archive, self._stop_runs()
        if archive and not force:
            if machine.state != "running" and machine.settings.can_stop:
                try:
                    names = ", ".join(self._saved_runs.unsaved(machine, archive))
                    trouble = names and f"The upload of {names} to {archive} did not finish."
                except ApiError as error:
                    trouble = f"Google will not say what its disk holds. {error.evidence}"
            if trouble:
                fact = f"{machine.name} may hold the only copy of results, so it stays; {machine.bill()}."
                hint = f"`offsite pull RUN` fetches them. `offsite vm delete --force {machine.name}` gives them up."
                raise OffsiteError(fact, trouble, hint, "unsaved")
        if trouble:
            reporter.note(f"The runs on {machine.name} may not be saved. {trouble}")
        self._machines.delete(machine, reporter)

    def _stop_runs(self) -> str:
        """Before the machine goes, its runs end in order. Returns why they may not be saved."""
        machine, machines = self._machine, self._machines
        try:
            if machine.state == "running":
                machines.hold(machine)
                machines.ask(machine, cloud.stop_all(end=make_end("stopped", f"{machine.name} was shut down.")))
                machines.ask(machine, cloud.save())
        except OffsiteError as error:
            return f"{error.fact} {error.evidence}".strip()
        return ""
