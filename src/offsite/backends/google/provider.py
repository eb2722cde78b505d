"""What GPU VMs and TPUs have in common: a machine belongs to a launch, and goes once its results are safe."""

import abc
import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence

import msgspec

from offsite.backends.provider import Provider, RunAt
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.shared.errors import OffsiteError, UsageError, as_error
from offsite.shared.schema import RunStatus
from offsite.shared.wire import Json

from . import GoogleTarget, ledger
from .agent.machine_monitor import upload_margin
from .agent.rest import Rest
from .compute.machine_request import Order, bucket_url, check_name, machine_name, zones_to_try
from .machine import Fleet, Machine, MachineSettings
from .machines import Login, Machines, bucket_at, worker_name
from .requests import cloud
from .retention import retention_warnings
from .saved_runs import SavedRuns

FIRST_SAVE_SECONDS = 3.0


class GoogleProvider(Provider, abc.ABC):
    target: GoogleTarget

    def __init__(self, target: GoogleTarget, project: str, client: Client) -> None:
        super().__init__(target, project, client)
        rest = client.shared(Login).rest
        self.machines = Machines(target, self.fleet, client, rest)
        self.saved = SavedRuns(self.machines, project)
        self._impatient = Machines(
            target, self.fleet, client, rest.within(target.timeout)
        )  # for commands that only read
        self._asked = Job()  # the job before `adapt`
        self._order: Order | None = None
        self._machine: Machine | None = None

    @abc.abstractmethod
    def fleet(self, rest: Rest, project: str) -> Fleet: ...

    @abc.abstractmethod
    def order(self, job: Job, runs: int) -> Order:
        """With no runs, for a machine that is to live for exactly `time`."""

    @abc.abstractmethod
    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        """The job as it runs on a machine of that shape."""

    def equip(self, job: Job, machine: Machine, reporter: Reporter) -> None:
        """Completes the job with what only the machine can tell."""
        # torchrun would pass a shutdown's SIGHUP on to its workers, which would die of it before they have saved.
        job.env.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGQUIT")
        if job.container_tool not in (None, "docker", "sudo docker") or not (job.image or job.dockerfile):
            return
        needs = {"for_gpus": bool(machine.terms.gpus), "for_builds": bool(job.dockerfile)}
        workers = self.machines.ask(machine, cloud.provide_docker(**needs))
        if any(worker["installed"] for worker in workers):
            reporter.note("The boot image had no Docker, so it was installed.")
        if why := next((worker["no_buildkit"] for worker in workers if worker["no_buildkit"]), None):
            reporter.note(f"Docker's buildx could not be installed, so a Dockerfile that needs BuildKit fails.\n{why}")
        if any(worker["needs_sudo"] for worker in workers):
            job.container_tool = "sudo docker"

    # A launch.

    def has_machine(self, name: str) -> bool:
        return any(entry.name == name for entry in self.machines.noted())

    def adapt(self, job: Job) -> Job:
        self._asked = job
        terms = self._kept_terms(job)
        return self.fit(job, (terms or self.order(job, 1).terms).shape, is_new=not terms)

    def describe(self, job: Job, runs: int) -> list[str]:
        terms = None if self._order else self._kept_terms(job)
        if not terms:
            return (self._order or self.order(self._asked, runs)).lines
        return [f"{job.vm} ({terms.shape}), kept" + (f", ${terms.hourly:.2f} an hour" if terms.hourly else "")]

    def acquire(self, job: Job, launch: str, names: Sequence[str], reporter: Reporter) -> list[Endpoint]:
        machine = self.machines.named(job.vm) if job.vm else None
        if machine and not (machine.terms.keep and machine.terms.target == self.target.name):
            hint = f"Use --on {machine.terms.target}." if machine.terms.keep else "Make one with `offsite vm create`."
            raise UsageError(f"{job.vm} is not a kept machine of target {self.target.name}.", "", hint, "no_vm")
        if not machine and job.vm and not job.keep:
            raise _no_machine(job.vm)
        if not machine or machine.state == "preempted":
            self._order = (
                self.order(_like(self._asked, machine.terms), 0) if machine else self.order(self._asked, len(names))
            )
            self._order.name = job.vm or machine_name(names[0], self._order.terms.id)
            self._empty_stopped(names, reporter)
            machine = self.create(self._order, reporter)
        self._machine = machine
        self.saved.mirror.remember(machine.terms.archive)
        self._machine, endpoints = self.machines.await_ready(machine, reporter)
        self.equip(job, self._machine, reporter)
        self.machines.entry(machine).hand_over()
        return endpoints

    def create(self, order: Order, reporter: Reporter) -> Machine:
        """A dead TPU keeps its quota, so those go first."""
        noted = [entry for entry in self.machines.noted() if not entry.terms.keep or entry.name == order.name]
        for machine in self.machines.visible(noted):
            if machine.state == "preempted":
                self.machines.delete(machine, reporter)
        return self.machines.make(order, reporter)

    def launched(self, launch: str, runs: Sequence[RunAt], reporter: Reporter) -> None:
        assert self._machine
        with contextlib.suppress(OffsiteError):
            self.client.channel(runs[0].endpoint).call(cloud.visit())
            # So that the runs are found even if the machine goes at once.
            self.machines.ask(self._machine, cloud.save(patience=FIRST_SAVE_SECONDS))
        self.machines.release(self._machine)
        if self._machine.terms.keep and self._order:
            reporter.note(how_to_reach(self._machine))

    def abandon(self, launch: str, reporter: Reporter) -> None:
        """A machine that holds a run is left to its caretaker."""
        machine, order = self._machine, self._order
        if machine:
            has_runs = self.machines.is_held(machine)
            with contextlib.suppress(OffsiteError):
                has_runs = has_runs and bool(self.machines.ask(machine, cloud.runs())[0])
            self.machines.release(machine)
            if has_runs:
                return
        if order:
            self.withdraw(order, reporter)

    def withdraw(self, order: Order, reporter: Reporter) -> None:
        with self._naming_leftovers(order.name, order.terms, reporter):
            self.machines.withdraw(order, reporter)

    # Reading.

    def endpoints(self) -> list[Endpoint]:
        try:
            endpoints = SavedRuns(self._impatient, self.project).endpoints()
            self.trouble = None
            return endpoints
        except (OffsiteError, OSError) as error:
            self.trouble = as_error(error)
            self.trouble.fact += f" {self.trouble.hint}"  # a listing prints no hints
            return self.saved.last_endpoints()

    def add_cloud_status(self, endpoint: Endpoint, status: RunStatus) -> Json:
        if not endpoint.is_local:
            entry = self.machines.entry_named(status["host"])
            facts = entry and self.machines.facts(entry)
        else:
            facts = (self.saved.mirror.manifest(str(status["id"])) or {}).get("machine")
            status["hosts"] = [worker_name(status["host"], worker) for worker in range(len(status["hosts"] or []))]
            if facts and facts["archive"]:
                status["upload_complete"] = self.saved.mirror.is_whole(str(status["id"]))
        if not facts:
            return status
        # A kept machine's other hours are not this run's.
        since = (status["started_at"] or status["created_at"]) if facts["keep"] else facts["started"]
        terms = MachineSettings(hourly=facts["hourly"], disk_monthly=facts["disk_monthly"])
        cost = terms.cost((status["ended_at"] or time.time()) - (since or facts["started"]))
        return {
            **status,
            "zone": facts["zone"],
            "machine_type": facts["shape"],
            "price_per_hour": facts["hourly"],
            "cost": cost,
        }

    def make_readable(self, found: RunAt, reporter: Reporter) -> Endpoint:
        if not found.endpoint.is_local and not found.status["ended"]:
            return found.endpoint  # nobody would settle it, so it must not be held
        run_id, machine = found.status["id"], self._machine_of(found)
        was_there = bool(machine or not found.endpoint.is_local)
        machine = machine and self.saved.hold_or_outlast(machine)
        if was_there and not (machine and machine.state == "running"):
            self.saved.endpoints()  # takes in what it saved last
        if machine and machine.state == "stopped" and not self.saved.has_whole(run_id, found.status["attempt"]):
            machine, _ = self.machines.await_ready(machine, reporter, for_job=False)
        if machine and machine.state == "running":
            statuses = self.machines.ask(machine, cloud.runs())[0]
            if machine.terms.keep or machine.terms.archive or not all(status.get("ended") for status in statuses):
                return self.machines.endpoints(machine)[0]
            try:
                self.saved.copy_all(machine, statuses, reporter)  # it is about to go, so fetch once, for good
            except OffsiteError as error:
                if error.code != "incomplete":
                    raise
                return self.machines.endpoints(machine)[0]  # for what can be had
        self.saved.mirror.fetch(run_id, reporter)
        return self.saved.mirror.endpoint

    # The end.

    def release_machines(self, runs: Sequence[RunAt], results_home: bool, reporter: Reporter) -> None:
        for found in runs:
            self.saved.mirror.publish_move(found.status["id"])
        for found in {found.status["host"]: found for found in runs}.values():
            entry = self.machines.entry_named(found.status["host"])
            with self._naming_leftovers(found.status["host"], entry.terms if entry else None, reporter):
                if machine := entry and self._machine_of(found):
                    self._let_go(machine, results_home, reporter)

    def carries_on(self, found: RunAt) -> bool:
        """After host maintenance, say. Not after its lifetime, which is the limit on the cost."""
        facts = (self.saved.mirror.manifest(found.status["id"]) or {}).get("machine")
        if not facts or time.time() > facts["deadline"] - upload_margin(facts):
            return False
        return bool((facts["archive"] and not facts["keep"]) or self._machine_of(found))

    def forget(self, runs: Sequence[RunAt], reporter: Reporter) -> None:
        machines = {found.status["host"]: self._machine_of(found) for found in runs}
        for found in runs:
            machine = machines[found.status["host"]]
            self.saved.mirror.remove(found.status["id"], machine.terms.archive if machine else None)
            if machine:
                entry = self.machines.entry(machine)
                entry.removed = [*entry.removed, found.status["id"]]
                entry.save()
        for machine in filter(None, machines.values()):
            with self._naming_leftovers(machine.name, machine.terms, reporter):
                self._let_go(machine, False, reporter)

    def clean(self, dry_run: bool, reporter: Reporter) -> list[str]:
        lines = []
        self.saved.endpoints()
        for machine in self.machines.all():
            if self._is_leftover(machine):
                lines.append(f"deleted {machine.name} ({machine.status}; {machine.bill()})")
                if not dry_run:
                    self.machines.delete(machine, Reporter())
            else:
                cure = f"`offsite vm delete {machine.name}` ends it"
                reporter.note(f"{machine.name} ({machine.status}) is left, and {machine.bill()}; {cure}.")
        for folder in self.saved.mirror.downloads():
            lines.append(f"removed {folder}, which the bucket also has")
            if not dry_run:
                shutil.rmtree(folder)
        return lines

    def check(self) -> list[str]:
        machines = self._impatient
        count = sum(machine.project == machines.fleet.project for machine in machines.all())
        lines = [f"logged in; project {machines.fleet.project} answers, and has {count} machine(s) of yours"]
        lines.append(f"zones: {', '.join(zones_to_try(self.target))}")
        if archive := bucket_url(self.target):
            bucket_at(archive, machines.rest).list(".offsite/machines/")
            lines.append(f"{archive} can be read")
        return lines

    def warnings(self) -> list[OffsiteError]:
        archive = bucket_url(self.target)
        return retention_warnings(bucket_at(archive, self._impatient.rest)) if archive else []

    def reminders(self) -> list[str]:
        return list(filter(None, map(ledger.reminder, self.machines.noted())))

    def _empty_stopped(self, names: Sequence[str], reporter: Reporter) -> None:
        """A run that goes on leaves its stopped machine first: the quota may not allow both to run at once."""
        stopped = [entry for entry in self.machines.noted() if entry.seen == "stopped" and not entry.terms.keep]
        for machine in self.machines.visible(stopped):
            copied = [m for m in self.saved.mirror.manifests() if m["machine"]["id"] == machine.terms.id]
            held = (*self.saved.notices(machine), *copied)
            runs = [m for m in held if m["project"] == self.project and m["name"] in names]
            if not all(self.saved.has_whole(manifest["id"], manifest["attempt"]) for manifest in runs):
                machine, _ = self.machines.await_ready(machine, reporter, for_job=False)
                self._let_go(machine, True, reporter)
                self.saved.endpoints()  # takes in what it has just uploaded

    def _let_go(self, machine: Machine, results_home: bool, reporter: Reporter) -> None:
        """Deletes it if nothing would be lost. Otherwise its caretaker stops it."""
        try:
            now = None if machine.terms.keep else self.saved.hold_or_outlast(machine)
            if now and (
                self._is_spent(now) if now.state != "running" else self._make_safe(now, results_home, reporter)
            ):
                self.machines.delete(now, reporter)
        finally:
            self.machines.release(machine)

    def _make_safe(self, machine: Machine, results_home: bool, reporter: Reporter) -> bool:
        statuses = [status for worker in self.machines.ask(machine, cloud.runs()) for status in worker]
        if any(status.get("ended") is False for status in statuses):
            return False
        if machine.terms.archive:
            try:
                self.machines.ask(machine, cloud.save())
                return True
            except OffsiteError as error:
                reporter.note(f"The upload to {machine.terms.archive} is not complete. {error.fact} {error.evidence}")
                if not (results_home and machine.terms.can_stop):
                    reporter.note(f"{machine.name} stays for that reason, and is billed. See `offsite vm list`.")
        if (results_home or not statuses) and machine.terms.can_stop:
            self.saved.copy_all(machine, statuses, reporter)
            return True
        return False

    def _is_spent(self, machine: Machine) -> bool:
        """For one that is not running: whether all that its disk holds is known to be elsewhere, or unwanted."""
        if machine.state != "stopped":
            return machine.state == "preempted"
        manifests, removed = self.saved.notices(machine), self.machines.entry(machine).removed
        return bool(manifests) and all(
            m["id"] in removed or self.saved.has_whole(m["id"], m["attempt"]) for m in manifests
        )

    def _is_leftover(self, machine: Machine) -> bool:
        if machine.state == "preempted" or machine.terms.keep:
            return machine.state == "preempted"
        entry = self.machines.entry(machine)
        if entry.is_abandoned():
            return True
        return machine.terms.target == self.target.name and self._is_spent(machine)

    def _kept_terms(self, job: Job) -> MachineSettings | None:
        """Of the machine that `vm` names. Google is asked only if this laptop has never seen it."""
        if not job.vm:
            return None
        check_name(job.vm)
        entry = self.machines.entry_named(job.vm)
        known = entry or (None if job.keep else self.machines.named(job.vm))
        if not known and not job.keep:
            raise _no_machine(job.vm)
        return known.terms if known else None

    def _machine_of(self, found: RunAt) -> Machine | None:
        """A later machine of the same name is not the run's."""
        entry = self.machines.entry_named(found.status["host"])
        manifest = self.saved.mirror.manifest(found.status["id"]) if found.endpoint.is_local else None
        if not entry or (manifest and manifest["machine"]["id"] != entry.terms.id):
            return None
        return self.machines.own(entry)

    @contextlib.contextmanager
    def _naming_leftovers(self, name: str, terms: MachineSettings | None, reporter: Reporter) -> Iterator[None]:
        """A failed clean-up must not hide the run's own outcome, nor pass in silence."""
        try:
            yield
        except OffsiteError as error:
            price = f" at ${terms.hourly:.2f} an hour" if terms and terms.hourly else ""
            reporter.note(f"{name} may still be running{price}. {error.fact} {error.evidence}\nSee `offsite vm list`.")


def how_to_reach(machine: Machine) -> str:
    name = machine.name
    return (
        f"{name} is kept; {machine.bill()}. Use it with `offsite run --vm {name}` or `offsite vm ssh {name}`,"
        f" and end it with `offsite vm delete {name}`."
    )


def _like(job: Job, terms: MachineSettings) -> Job:
    """For a kept TPU that was preempted, and is made again."""
    return msgspec.structs.replace(job, tpu=terms.shape, spot=terms.spot, time=terms.lifetime, keep=True)


def _no_machine(name: str) -> UsageError:
    hint = "See `offsite vm list`. Add --keep to make it, or `-o vm=` for a machine that lives as long as the run."
    return UsageError(f"There is no machine called {name}.", "", hint, "no_vm")
