"""The life of one target's machines: made, reached, stopped and deleted, with the ledger kept in step."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.channel.reporter import Reporter
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError
from offsite.shared.stores.backups import MachineRecord, reports_folder
from offsite.shared.wire import Reply, Request

from . import GoogleTarget, ledger, machine_history, ssh_access
from .agent.monitor_files import HOLD_SECONDS, MonitorSettings
from .agent.rest import ApiError
from .compute.fleet import Fleet, polls
from .compute.machine import Machine, MachineSettings, ZoneRefused, region
from .compute.machine_request import MachineRequest
from .gcloud import Login
from .ledger import LedgerEntry
from .requests import cloud

BOOT_SECONDS = 20 * 60
PUBLISH_SECONDS = 5  # for a machine to publish a host key that it has begun to use
IN_FLIGHT_SECONDS = 3600  # for how long a create request that got no answer may still bring a machine

Result = TypeVar("Result")


class KeepAlive:
    """Keeps a machine from ending itself, until it is released or the process ends."""

    def __init__(self, client: Client, endpoint: Endpoint) -> None:
        self._connect = functools.partial(client.connect, endpoint)
        self.channel = self._connect()  # its own, since the usual one may be busy for hours
        self._released = threading.Event()

    def keep_up(self) -> None:
        """From here on, the channel belongs to the thread."""
        threading.Thread(target=self._renew, daemon=True).start()

    def release(self) -> None:
        self._released.set()
        self.channel.close()

    def _renew(self) -> None:
        while not self._released.wait(HOLD_SECONDS / 4):
            with contextlib.suppress(OffsiteError):
                if self.channel.closed:
                    self.channel = self._connect()
                self.channel.call(cloud.hold())


class _KeepAlives(dict[str, list[KeepAlive]]):
    """By machine id. A client has one, since its providers come and go within one command."""


class MachineListing(NamedTuple):
    machines: list[Machine]
    denied: list[tuple[LedgerEntry, ApiError]]  # seen before in the target's project, where Google now refuses a look


class Machines:
    def __init__(self, target: GoogleTarget, fleet_class: type[Fleet], client: Client, login: Login) -> None:
        self.target, self.client, self.login = target, client, login
        self._fleet_class = fleet_class
        self._keep_alives = client.shared(_KeepAlives)

    @functools.cached_property
    def fleet(self) -> Fleet:
        """Of the project in which new machines are made."""
        return self.fleet_in(self.login.project(self.target))

    def fleet_in(self, project: str) -> Fleet:
        """A machine stays in its project when gcloud's or the target's changes."""
        return self._fleet_class(self.login, project)

    def entries(self) -> list[LedgerEntry]:
        return [e for e in ledger.entries() if (e.kind, e.settings.target) == (self.target.kind, self.target.name)]

    def entry_named(self, name: str) -> LedgerEntry | None:
        """Not the note of a request that brought no machine."""
        return next((entry for entry in self.entries() if entry.name == name and entry.seen), None)

    def listing(self) -> MachineListing:
        """This user's machines in the target's project, found by label, and those noted in any other."""
        entries, denied = self.entries(), []
        zones = sorted({*self.login.zones(self.target), *(e.zone for e in entries if e.project == self.fleet.project)})
        known = {entry.settings.id for entry in entries}
        try:
            found = [m for m in self.fleet.machines(zones) if m.owner == self.login.owner() or m.id in known]
        except OffsiteError as error:
            # A project that one launch named by mistake must not trouble every later command.
            if self.target.configured or error.code not in ("permission_denied", "cloud_refused"):
                raise
            found = []
        for entry in entries:
            try:
                # A list can lag, or leave out a zone that does not answer.
                machine = next((m for m in found if m.id == entry.settings.id), None) or self.get(entry)
            except ApiError as error:
                # A zone or a project that has been closed to the user must not block the others.
                if error.status == 401:
                    raise
                if entry.seen:
                    denied += [(entry, error)] if entry.project == self.fleet.project else []
                    continue
                machine = None
            if not machine and (entry.seen or time.time() - entry.written > IN_FLIGHT_SECONDS):
                entry.forget()
            elif machine and machine not in found:
                found.append(machine)
        for machine in found:
            self.entry(machine)
        return MachineListing(sorted(found, key=lambda machine: -machine.started), denied)

    def visible(self, entries: Iterable[LedgerEntry]) -> Iterator[Machine]:
        """Those that exist, where Google will say so."""
        for entry in entries:
            with contextlib.suppress(ApiError):
                if machine := self.get(entry):
                    yield machine

    def named(self, name: str) -> Machine | None:
        entries = self.visible(e for e in self.entries() if (e.name, e.project) == (name, self.fleet.project))
        return next(entries, None) or next((m for m in self.listing().machines if m.name == name), None)

    def entry(self, machine: Machine) -> LedgerEntry:
        """Also notes the machine's state, for the reminders."""
        entry = next((e for e in ledger.entries() if (e.name, e.settings.id) == (machine.name, machine.id)), None)
        entry = entry or self._new_entry(machine.name, machine.project, machine.zone, machine.settings)
        now = (machine.state, machine.workers, max(entry.started, machine.started))
        if (entry.seen, entry.workers, entry.started) != now:
            entry.seen, entry.workers, entry.started = now
            entry.save()
        machine.started = entry.started
        machine_history.note(machine)
        return entry

    def make(self, request: MachineRequest, reporter: Reporter) -> Machine:
        """Tries the zones in order. Whatever is raised, the ledger names all that may exist."""
        for machine in self.visible(e for e in self.entries() if not e.settings.keep or e.name == request.name):
            if machine.state == "preempted":  # a dead TPU keeps its quota
                self.delete(machine, reporter)
        zones = self.login.zones(self.target, required=True)
        entry = self._new_entry(request.name, self.fleet.project, zones[0], request.settings)
        self.login.rest.token.get()  # a missing login is found before anything is noted
        refusals: dict[str, ZoneRefused] = {}
        for zone in zones:
            if any(error.code == "quota" and region(tried) == region(zone) for tried, error in refusals.items()):
                continue
            entry.zone, entry.seen = zone, None
            entry.record_intent()
            reporter.note(f"Creating {request.name} in {zone}.")
            try:
                self.fleet.create(request, zone, ssh_access.key_line(entry))
            except UnreachableError:
                raise  # the outcome is unknown, so no other zone may be tried
            except OffsiteError as error:
                # A create that reports an error can still leave a machine, or a dead one that holds quota.
                # Where the look is refused as well, the zone or the project is wrong, and nothing was made.
                for leftover in self.visible([entry]):
                    self.fleet.delete(leftover)
                entry.forget()
                if not isinstance(error, ZoneRefused):
                    raise
                reporter.note(error.fact)
                refusals[zone] = error
                continue
            return self._require(entry)
        last = list(refusals.values())[-1]
        evidence = "\n".join(f"{zone}: {error.evidence}" for zone, error in refusals.items())
        fact = f"No zone could provide a {request.settings.shape}."
        raise BusyError(fact, evidence, f"{last.hint} More `zones` may help.".strip(), last.code)

    def withdraw(self, request: MachineRequest, reporter: Reporter) -> None:
        """Deletes what an interrupted `make` may have made."""
        for entry in (entry for entry in self.entries() if entry.settings.id == request.settings.id):
            if machine := self.get(entry):
                self.delete(machine, reporter)
            elif not entry.seen:
                reporter.note(f"{entry.name} was asked for, and may still appear. `offsite clean` would delete it.")

    def endpoints(self, machine: Machine) -> list[Endpoint]:
        """One for each worker; none unless it runs and has published its host keys."""
        entry, fleet = self.entry(machine), self.fleet_in(machine.project)
        if machine.state == "running" and ssh_access.exchange_keys(fleet, machine, entry):
            return self.last_endpoints(entry)
        return []

    def last_endpoints(self, entry: LedgerEntry) -> list[Endpoint]:
        """Without asking Google."""
        count = len(entry.workers) if entry.login and entry.seen in ("starting", "running") else 0
        return [ssh_access.endpoint_of(entry, worker, self.target) for worker in range(count)]

    def hold(self, machine: Machine, anew: bool = False) -> list[Endpoint]:
        """Gives each worker a monitor, and keeps them up while this process lives. Raises if it cannot yet."""
        endpoints = self.endpoints(machine)
        if not endpoints:
            raise UnreachableError(f"{machine.name} has not published its host keys.", f"It is {machine.status}.")
        if anew or not self.is_held(machine):
            self.with_current_keys(machine, lambda: self._start_monitors(machine, endpoints))
        return endpoints

    def with_current_keys(self, machine: Machine, connect: Callable[[], Result]) -> Result:
        """Where ssh meets another host key, Google is asked again. It stays the only source of trust."""
        give_up = None
        while True:
            try:
                return connect()
            except UnreachableError as error:
                if error.code not in ssh_access.WRONG_HOST_KEY:
                    raise
                give_up = give_up or time.monotonic() + PUBLISH_SECONDS
                if time.monotonic() > give_up:
                    error.evidence = "ssh is shown a key that the machine has not published through Google."
                    error.hint = "Try again in a minute. If it stays so, something else answers at its address."
                    raise
                ssh_access.renew_host_keys(self.fleet_in(machine.project), machine, self.entry(machine))

    def _start_monitors(self, machine: Machine, endpoints: list[Endpoint]) -> None:
        holds = [KeepAlive(self.client, endpoint) for endpoint in endpoints]

        def start(worker: int) -> None:
            settings: MonitorSettings = {
                "machine": machine_record(self.entry(machine)),
                "worker": worker,
                "workers": len(machine.workers),
                "keep": machine.settings.keep,
                "ending": machine.settings.at_deadline,
                "can_stop": machine.settings.can_stop,
                "requests": self.fleet_in(machine.project).own_requests(machine),
                "archive": machine.settings.archive,
                "storage": self.login.endpoint("storage"),
            }
            if not holds[worker].channel.call(cloud.start_monitor(settings=settings)):
                raise UnreachableError(f"{machine.name} is shutting down.", code="closing")

        try:
            all_of(start, range(len(endpoints)))
        except BaseException:
            for hold in holds:
                hold.release()
            raise
        self.release(machine)
        for hold in self._keep_alives.setdefault(machine.id, holds):
            hold.keep_up()

    def await_ready(self, machine: Machine, reporter: Reporter, for_job: bool = True) -> tuple[Machine, list[Endpoint]]:
        """`hold`, through a boot and its restarts. A stopped machine is started."""
        entry, said, started = self.entry(machine), "", False
        for waited in polls():
            if machine.state == "stopped" and not started:
                reporter.note(f"Starting {machine.name}.")
                self.release(machine)
                self.fleet_in(machine.project).start(machine)
                started = True
                entry = self.entry(machine)
                entry.started = time.time()  # a TPU does not say when it was started
                entry.save()
            elif machine.state in ("stopped", "preempted", "deleting"):
                raise _gone(machine.name, machine.status)
            else:
                try:
                    endpoints = self.hold(machine, anew=True)  # after a restart it needs a new monitor
                    for endpoint in endpoints if started else ():
                        self.client.channel(endpoint).close()  # it may date from before the stop
                    reasons = self.ask(machine, cloud.waiting_for(gpus=machine.settings.gpus)) if for_job else []
                    if not any(reasons):
                        return machine, endpoints
                    raise UnreachableError(f"{machine.name} is waiting for {next(filter(None, reasons))}")
                except UnreachableError as error:
                    if error.code in (*ssh_access.WRONG_HOST_KEY, "no_python") or waited > BOOT_SECONDS:
                        raise
                    if waited > 30 and error.fact != said:
                        reporter.note(f"Waiting. {error.fact}")
                        said = error.fact
            machine = self._require(entry)
        raise AssertionError

    def is_held(self, machine: Machine) -> bool:
        return machine.id in self._keep_alives

    def release(self, machine: Machine) -> None:
        for hold in self._keep_alives.pop(machine.id, []):
            hold.release()

    def ask(self, machine: Machine, request: Request[Reply, object]) -> list[Reply]:
        """Each worker's answer. The first error is raised, with the worker's name."""

        def ask_one(endpoint: Endpoint) -> Reply:
            try:
                return self.client.channel(endpoint).call(request)
            except OffsiteError as error:
                error.fact = error.fact if endpoint.host in error.fact else f"{endpoint.host}: {error.fact}"
                raise

        return self.with_current_keys(machine, lambda: all_of(ask_one, self.endpoints(machine)))

    def stop(self, machine: Machine, reporter: Reporter) -> None:
        self.fleet_in(machine.project).stop(machine)
        self.release(machine)
        machine = self._require(self.entry(machine))
        reporter.note(f"Stopped {machine.name}; {machine.bill()}.")

    def delete(self, machine: Machine, reporter: Reporter) -> None:
        entry, cost = self.entry(machine), machine.cost_so_far()
        self.fleet_in(machine.project).delete(machine)
        self.release(machine)
        entry.forget(has_just_gone=True)
        if machine.settings.archive and len(machine.workers) > 1:
            with contextlib.suppress(OffsiteError):
                self.login.bucket(machine.settings.archive).delete_all(reports_folder(machine.id))
        reporter.note(f"Deleted {machine.name}." + ("" if cost is None else f" It cost about ${cost:.2f}."))

    def _new_entry(self, name: str, project: str, zone: str, settings: MachineSettings) -> LedgerEntry:
        kind = self.target.kind
        return LedgerEntry(name=name, kind=kind, project=project, zone=zone, settings=settings, written=time.time())

    def look_up(self, project: str, zone: str, name: str, identity: str) -> Machine | None:
        """None only if it is gone. Never another's machine of the same name."""
        machine = self.fleet_in(project).get(zone, name)
        return machine if machine and machine.id == identity else None

    def get(self, entry: LedgerEntry) -> Machine | None:
        return self.look_up(entry.project, entry.zone, entry.name, entry.settings.id)

    def refresh(self, entry: LedgerEntry) -> Machine | None:
        """The machine as it is now, with the ledger brought up to date."""
        machine = self.get(entry)
        if machine:
            self.entry(machine)
        else:
            entry.forget()
        return machine

    def _require(self, entry: LedgerEntry) -> Machine:
        if machine := self.refresh(entry):
            return machine
        raise _gone(entry.name, "deleted")


def machine_record(entry: LedgerEntry) -> MachineRecord:
    settings, started = entry.settings, entry.started
    if started + settings.lifetime < time.time():
        started = time.time()  # a TPU that was started from elsewhere does not say when
    return {
        "id": settings.id,
        "name": entry.name,
        "target": settings.target,
        "project": entry.project,
        "zone": entry.zone,
        "shape": settings.shape,
        "spot": settings.spot,
        "lifetime": settings.lifetime,
        "started": started,
        "deadline": started + settings.lifetime,
        "hourly": settings.hourly,
        "disk_monthly": settings.disk_monthly,
        "keep": settings.keep,
        "archive": settings.archive,
    }


def _gone(name: str, status: str) -> OffsiteError:
    hint = "A spot machine can be taken back at any time. Try again."
    return BusyError(f"{name} went away before it could be used.", f"It is {status}.", hint, "machine_gone")
