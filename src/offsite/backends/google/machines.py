"""The life of one target's machines: made, reached, stopped and deleted, with the ledger kept in step."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from offsite.channel import requests
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of, in_parallel
from offsite.channel.reporter import Reporter
from offsite.channel.transports.ssh import Ssh
from offsite.shared.errors import BusyError, OffsiteError, UnreachableError
from offsite.shared.records.endings import make_end
from offsite.shared.wire import Json, Reply, Request

from . import GoogleTarget, gcloud, ledger, ssh_access
from .agent.bucket import Bucket
from .agent.pod import reports_folder
from .agent.rate_limit import RateLimit
from .agent.rest import ApiError, Rest
from .compute.machine_request import Order, owner, project_of, zones_of, zones_to_try
from .keep_alive import KeepAlive
from .ledger import Entry
from .machine import Fleet, Machine, MachineSettings, ZoneRefused, polls, region
from .requests import cloud

BOOT_SECONDS = 20 * 60
PUBLISH_SECONDS = 5  # for a machine to publish a host key that it has begun to use
IN_FLIGHT_SECONDS = 3600  # for how long a create request that got no answer may still bring a machine

Result = TypeVar("Result")


class Login:
    """What a client's providers share, since they come and go within one command."""

    def __init__(self) -> None:
        self.rest = Rest(gcloud.token)
        self.keep_alives: dict[str, list[KeepAlive]] = {}  # by machine id


def bucket_at(url: str, rest: Rest) -> Bucket:
    return Bucket(rest, gcloud.endpoint("storage"), url)


class Survey(NamedTuple):
    machines: list[Machine]
    denied: list[tuple[Entry, ApiError]]  # seen before in the target's project, where Google now refuses a look


class Machines:
    def __init__(self, target: GoogleTarget, api: Callable[[Rest, str], Fleet], client: Client, rest: Rest) -> None:
        self.target = target
        self.client = client
        self._keep_alives = client.shared(Login).keep_alives
        self.rest = rest
        self._api = api

    @functools.cached_property
    def fleet(self) -> Fleet:
        """Of the project in which new machines are made."""
        return self.fleet_in(project_of(self.target))

    def fleet_in(self, project: str) -> Fleet:
        """A machine stays in its project when gcloud's or the target's changes."""
        return self._api(self.rest, project)

    def noted(self) -> list[Entry]:
        return [e for e in ledger.entries() if (e.kind, e.terms.target) == (self.target.kind, self.target.name)]

    def entry_named(self, name: str) -> Entry | None:
        """Not the note of a request that brought no machine."""
        return next((entry for entry in self.noted() if entry.name == name and entry.seen), None)

    def all(self) -> list[Machine]:
        return self.survey().machines

    def survey(self) -> Survey:
        """This user's machines in the target's project, found by label, and those noted in any other."""
        noted, denied = self.noted(), []
        zones = sorted({*zones_of(self.target), *(e.zone for e in noted if e.project == self.fleet.project)})
        known = {entry.terms.id for entry in noted}
        try:
            found = [m for m in self.fleet.machines(zones) if m.owner == owner() or m.terms.id in known]
        except OffsiteError as error:
            # A project that one launch named by mistake must not trouble every later command.
            if self.target.configured or error.code not in ("permission_denied", "cloud_refused"):
                raise
            found = []
        for entry in noted:
            try:
                # A list can lag, or leave out a zone that does not answer.
                machine = next((m for m in found if m.terms.id == entry.terms.id), None) or self.own(entry)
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
        return Survey(sorted(found, key=lambda machine: -machine.started), denied)

    def visible(self, entries: Iterable[Entry]) -> Iterator[Machine]:
        """Those that exist, where Google will say so."""
        for entry in entries:
            with contextlib.suppress(ApiError):
                if machine := self.own(entry):
                    yield machine

    def named(self, name: str) -> Machine | None:
        noted = self.visible(e for e in self.noted() if (e.name, e.project) == (name, self.fleet.project))
        return next(noted, None) or next((m for m in self.all() if m.name == name), None)

    def entry(self, machine: Machine) -> Entry:
        """Also notes the machine's state, for the reminders."""
        entry = next((e for e in ledger.entries() if (e.name, e.terms.id) == (machine.name, machine.terms.id)), None)
        entry = entry or self._intent(machine.name, machine.project, machine.zone, machine.terms)
        now = (machine.state, machine.workers, max(entry.started, machine.started))
        if (entry.seen, entry.workers, entry.started) != now:
            entry.seen, entry.workers, entry.started = now
            entry.save()
        machine.started = entry.started
        return entry

    def make(self, order: Order, reporter: Reporter) -> Machine:
        """Tries the zones in order. Whatever is raised, the ledger names all that may exist."""
        zones = zones_to_try(self.target)
        entry = self._intent(order.name, self.fleet.project, zones[0], order.terms)
        self.rest.log_in()
        refusals: dict[str, ZoneRefused] = {}
        for zone in zones:
            if any(error.code == "quota" and region(tried) == region(zone) for tried, error in refusals.items()):
                continue
            entry.zone, entry.seen = zone, None
            entry.intend()
            reporter.note(f"Creating {order.name} in {zone}.")
            try:
                self.fleet.create(order, zone, ssh_access.key_line(entry))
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
            return self._now(entry)
        last = list(refusals.values())[-1]
        evidence = "\n".join(f"{zone}: {error.evidence}" for zone, error in refusals.items())
        fact = f"No zone could provide a {order.terms.shape}."
        raise BusyError(fact, evidence, f"{last.hint} More `zones` may help.".strip(), last.code)

    def withdraw(self, order: Order, reporter: Reporter) -> None:
        """Deletes what an interrupted `make` may have made."""
        for entry in (entry for entry in self.noted() if entry.terms.id == order.terms.id):
            if machine := self.own(entry):
                self.delete(machine, reporter)
            elif not entry.seen:
                reporter.note(f"{entry.name} was asked for, and may still appear. `offsite clean` would delete it.")

    def endpoints(self, machine: Machine) -> list[Endpoint]:
        """One for each worker; none unless it runs and has published its host keys."""
        entry = self.entry(machine)
        if machine.state != "running" or not ssh_access.introduce(
            self._queries(machine), self.rest, self.fleet_in(machine.project), machine, entry
        ):
            return []
        return self.last_endpoints(entry)

    def checked_endpoints(self, machine: Machine) -> list[Endpoint]:
        """As `places`, for a caller that connects by itself: a changed host key has been looked up."""
        self.ask(machine, requests.status.hello())
        return self.endpoints(machine)

    def last_endpoints(self, entry: Entry) -> list[Endpoint]:
        """Without asking Google."""
        target = self.target
        return [
            Endpoint(
                target=target.name,
                kind=target.kind,
                host=worker_name(entry.name, worker),
                root=entry.terms.root or target.root,
                scratch=target.scratch,
                transport=Ssh(ssh_access.ssh_words(entry, worker, target.iap)),
                timeout=target.timeout + ssh_access.TUNNEL_SECONDS * ssh_access.uses_tunnel(entry, worker, target.iap),
            )
            for worker in range(len(entry.workers) if entry.login and entry.seen in ("starting", "running") else 0)
        ]

    def hold(self, machine: Machine, anew: bool = False) -> list[Endpoint]:
        """Gives each worker a caretaker, and keeps them up while this process lives. Raises if it cannot yet."""
        endpoints = self.endpoints(machine)
        if not endpoints:
            raise UnreachableError(f"{machine.name} has not published its host keys.", f"It is {machine.status}.")
        if machine.terms.id in self._keep_alives and not anew:
            return endpoints
        self.with_current_keys(machine, lambda: self._tend(machine, endpoints))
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
                ssh_access.renew_host_keys(
                    self._queries(machine), self.fleet_in(machine.project), machine, self.entry(machine)
                )

    def _tend(self, machine: Machine, endpoints: list[Endpoint]) -> None:
        holds = [KeepAlive(self.client, endpoint) for endpoint in endpoints]

        def tend(worker: int) -> None:
            channel = holds[worker].channel
            if not channel.call(cloud.tend(orders=self._orders(machine, worker))):
                raise UnreachableError(f"{machine.name} is shutting down.", code="closing")

        try:
            all_of(tend, range(len(endpoints)))
        except BaseException:
            for hold in holds:
                hold.release()
            raise
        self.release(machine)
        for hold in self._keep_alives.setdefault(machine.terms.id, holds):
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
                    endpoints = self.hold(machine, anew=True)  # after a restart it needs a new caretaker
                    for endpoint in endpoints if started else ():
                        self.client.channel(endpoint).close()  # it may date from before the stop
                    reasons = self.ask(machine, cloud.waiting_for(gpus=machine.terms.gpus)) if for_job else []
                    if not any(reasons):
                        return machine, endpoints
                    raise UnreachableError(f"{machine.name} is waiting for {next(filter(None, reasons))}")
                except UnreachableError as error:
                    if error.code in (*ssh_access.WRONG_HOST_KEY, "no_python") or waited > BOOT_SECONDS:
                        raise
                    if waited > 30 and error.fact != said:
                        reporter.note(f"Waiting. {error.fact}")
                        said = error.fact
            machine = self._now(entry)
        raise AssertionError

    def _queries(self, machine: Machine) -> RateLimit:
        return self.client.shared(ssh_access.query_limit, machine.terms.id)

    def is_held(self, machine: Machine) -> bool:
        return machine.terms.id in self._keep_alives

    def again(self, machine: Machine) -> Machine | None:
        """As it is now."""
        entry = self.entry(machine)
        now = self.own(entry)
        if now:
            self.entry(now)
        else:
            entry.forget()
        return now

    def release(self, machine: Machine) -> None:
        for hold in self._keep_alives.pop(machine.terms.id, []):
            hold.release()

    def ask(self, machine: Machine, request: Request[Reply, object]) -> list[Reply]:
        """Each worker's answer. The first error is raised, with the worker's name."""
        return self.with_current_keys(machine, lambda: self._ask(self.endpoints(machine), request))

    def _ask(self, endpoints: list[Endpoint], request: Request[Reply, object]) -> list[Any]:
        answers = in_parallel(lambda endpoint: self.client.channel(endpoint).call(request), endpoints)
        for endpoint, answer in zip(endpoints, answers, strict=True):
            if isinstance(answer, OffsiteError):
                answer.fact = answer.fact if endpoint.host in answer.fact else f"{endpoint.host}: {answer.fact}"
                raise answer
        return answers

    def wind_up(self, machine: Machine) -> str | None:
        """Before the user stops or deletes a machine, its runs end in order. Returns why they may not be saved."""
        if machine.state != "running":
            return None
        try:
            self.hold(machine)
            self.ask(machine, cloud.stop_all(end=make_end("stopped", f"{machine.name} was shut down.")))
            self.ask(machine, cloud.save())
        except OffsiteError as error:
            return f"{error.fact} {error.evidence}".strip()
        return None

    def stop(self, machine: Machine, reporter: Reporter) -> Machine:
        self.fleet_in(machine.project).stop(machine)
        self.release(machine)
        machine = self._now(self.entry(machine))
        reporter.note(f"Stopped {machine.name}; {machine.bill()}.")
        return machine

    def delete(self, machine: Machine, reporter: Reporter) -> None:
        entry, cost = self.entry(machine), machine.cost_so_far()
        self.fleet_in(machine.project).delete(machine)
        self.release(machine)
        entry.forget()
        if machine.terms.archive and len(machine.workers) > 1:
            with contextlib.suppress(OffsiteError):
                bucket_at(machine.terms.archive, self.rest).delete_all(reports_folder(machine.terms.id))
        reporter.note(f"Deleted {machine.name}." + ("" if cost is None else f" It cost about ${cost:.2f}."))

    def facts(self, entry: Entry) -> Json:
        """What a run's copy remembers of its machine."""
        terms, started = entry.terms, entry.started
        if started + terms.lifetime < time.time():
            started = time.time()  # a TPU that was started from elsewhere does not say when
        return {
            "id": terms.id,
            "name": entry.name,
            "target": terms.target,
            "project": entry.project,
            "zone": entry.zone,
            "shape": terms.shape,
            "spot": terms.spot,
            "lifetime": terms.lifetime,
            "started": started,
            "deadline": started + terms.lifetime,
            "hourly": terms.hourly,
            "disk_monthly": terms.disk_monthly,
            "keep": terms.keep,
            "archive": terms.archive,
        }

    def _orders(self, machine: Machine, worker: int) -> Json:
        terms = machine.terms
        return {
            "machine": self.facts(self.entry(machine)),
            "worker": worker,
            "workers": len(machine.workers),
            "keep": terms.keep,
            "ending": terms.at_deadline,
            "can_stop": terms.can_stop,
            "requests": self.fleet_in(machine.project).own_requests(machine),
            "archive": terms.archive,
            "storage": gcloud.endpoint("storage"),
        }

    def _intent(self, name: str, project: str, zone: str, terms: MachineSettings) -> Entry:
        return Entry(name=name, kind=self.target.kind, project=project, zone=zone, terms=terms, written=time.time())

    def own(self, entry: Entry) -> Machine | None:
        """Never another's machine of the same name."""
        machine = self.fleet_in(entry.project).get(entry.zone, entry.name)
        return machine if machine and machine.terms.id == entry.terms.id else None

    def look_up(self, facts: Json) -> Machine | None:
        """The machine that a run's copy names, whoever made it and wherever. None only if it is gone."""
        machine = self.fleet_in(facts.get("project") or self.fleet.project).get(facts["zone"], facts["name"])
        return machine if machine and machine.terms.id == facts["id"] else None

    def _now(self, entry: Entry) -> Machine:
        machine = self.own(entry)
        if not machine:
            entry.forget()
            raise _gone(entry.name, "deleted")
        self.entry(machine)
        return machine


def worker_name(machine: str, worker: int) -> str:
    return f"{machine}.{worker}" if worker else machine


def _gone(name: str, status: str) -> OffsiteError:
    hint = "A spot machine can be taken back at any time. Try again."
    return BusyError(f"{name} went away before it could be used.", f"It is {status}.", hint, "machine_gone")
