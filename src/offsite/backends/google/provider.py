"""What GPU VMs and TPUs have in common: a machine belongs to a launch, and goes once its results are safe."""

import abc
import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from offsite.backends.provider import KeptMachine, MachineProvider, MachineQuote, MachineSpan, NewRecords, RunAt
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.reporter import Reporter
from offsite.config.keys import Job
from offsite.shared.errors import OffsiteError, UsageError, as_error
from offsite.shared.schema import RunStatus
from offsite.shared.stores import package_of
from offsite.shared.stores.backups import MachineRecord

from . import GoogleTarget, ledger, machine_history
from .agent.monitor_files import upload_margin
from .compute.fleet import Fleet
from .compute.machine import Machine, MachineSettings
from .compute.machine_request import MachineRequest, bucket_url, check_name, machine_name
from .gcloud import Login
from .kept_machines import GoogleKeptMachine
from .machines import Machines, machine_record
from .requests import cloud
from .saved_runs import SavedRuns
from .ssh_access import worker_name

FIRST_SAVE_SECONDS = 3.0


class GoogleProvider(MachineProvider):
    target: GoogleTarget
    fleet_class: type[Fleet]

    def __init__(self, target: GoogleTarget, project: str, client: Client) -> None:
        super().__init__(target, project, client)
        self.login = client.shared(Login)
        self.machines = Machines(target, self.fleet_class, client, self.login)
        self.saved_runs = SavedRuns(self.machines, project)
        # For commands that only read.
        self._impatient = Machines(target, self.fleet_class, client, self.login.within(target.timeout))
        self._asked = Job()  # the job before `adapt`
        self._request: MachineRequest | None = None
        self._machine: Machine | None = None
        self._quoted: str | None = None  # the id of the next machine, by which a budget knows it once it is up

    @abc.abstractmethod
    def request(self, job: Job, runs: int) -> MachineRequest:
        """With no runs, for a machine that is to live for exactly `time`."""

    @abc.abstractmethod
    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        """The job as it runs on a machine of that shape."""

    def prepare(self, job: Job, machine: Machine, reporter: Reporter) -> None:
        """Completes the job with what only the machine can tell."""
        # torchrun would pass a shutdown's SIGHUP on to its workers, which would die of it before they have saved.
        job.env.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGQUIT")
        if job.container_tool not in (None, "docker", "sudo docker") or not (job.image or job.dockerfile):
            return
        request = cloud.provide_docker(for_gpus=machine.settings.gpus > 0, for_builds=bool(job.dockerfile))
        workers = self.machines.ask(machine, request)
        if any(worker["installed"] for worker in workers):
            reporter.note("The boot image had no Docker, so it was installed.")
        if why := next((worker["no_buildkit"] for worker in workers if worker["no_buildkit"]), None):
            reporter.note(f"Docker's buildx could not be installed, so a Dockerfile that needs BuildKit fails.\n{why}")
        if any(worker["needs_sudo"] for worker in workers):
            job.container_tool = "sudo docker"

    # A launch.

    def decides_gpus(self, job: Job) -> bool:
        return bool(self.target.backend_keys.get("machine_type") or job.vm or job.tpu)

    def has_machine(self, name: str) -> bool:
        return any(entry.name == name for entry in self.machines.entries())

    def adapt(self, job: Job) -> Job:
        self._asked = job
        settings = self._kept_settings(job)
        return self.fit(job, (settings or self.request(job, 1).settings).shape, is_new=not settings)

    def describe(self, job: Job, runs: int) -> list[str]:
        settings = None if self._request else self._kept_settings(job)
        if not settings:
            return (self._request or self.request(self._asked, runs)).lines
        return [f"{job.vm} ({settings.shape}), kept" + (f", ${settings.hourly:.2f} an hour" if settings.hourly else "")]

    def quote(self, job: Job, runs: int) -> MachineQuote:
        settings = self._kept_settings(job) if runs else None
        if not settings:
            settings = self.request(self._asked if runs else job, runs).settings
            self._quoted = settings.id
        return machine_history.quote(settings, self.target.prices)

    def machine_spans(self) -> list[MachineSpan]:
        saved = self.saved_runs.mirror.manifests()
        return list(machine_history.spans(self.target.name, self.project, saved, self.target.prices))

    def _own_request(self, job: Job, runs: int) -> MachineRequest:
        request = self.request(job, runs)
        identity, self._quoted = self._quoted or request.settings.id, None
        request.settings = msgspec.structs.replace(request.settings, id=identity, made_for=self.project)
        return request

    def acquire(self, job: Job, launch: str, names: Sequence[str], reporter: Reporter) -> list[Endpoint]:
        machine = self.machines.named(job.vm) if job.vm else None
        if machine and not (machine.settings.keep and machine.settings.target == self.target.name):
            other = machine.settings.target
            hint = f"Use --on {other}." if machine.settings.keep else "Make one with `offsite vm create`."
            raise UsageError(f"{job.vm} is not a kept machine of target {self.target.name}.", "", hint, "no_vm")
        if not machine and job.vm and not job.keep:
            raise _no_machine(job.vm)
        if not machine or machine.state == "preempted":
            asked, runs = self._asked, len(names)
            if machine:  # a kept TPU that was preempted is made again as it was
                was, runs = machine.settings, 0
                asked = msgspec.structs.replace(asked, tpu=was.shape, spot=was.spot, time=was.lifetime, keep=True)
            self._request = self._own_request(asked, runs)
            self._request.name = job.vm or machine_name(names[0], self._request.settings.id)
            self._empty_stopped(names, reporter)
            machine = self.machines.make(self._request, reporter)
        self._machine = machine
        machine_history.note(machine, used_by=self.project)
        self.saved_runs.mirror.remember(machine.settings.archive)
        self._machine, endpoints = self.machines.await_ready(machine, reporter)
        self.prepare(job, self._machine, reporter)
        self.machines.entry(machine).hand_over()
        return endpoints

    def launched(self, launch: str, runs: Sequence[RunAt], reporter: Reporter) -> None:
        assert self._machine
        with contextlib.suppress(OffsiteError):
            self.client.channel(runs[0].endpoint).call(cloud.visit())
            # So that the runs are found even if the machine goes at once.
            self.machines.ask(self._machine, cloud.save(patience=FIRST_SAVE_SECONDS))
        self.machines.release(self._machine)
        if self._machine.settings.keep and self._request:
            reporter.note(_how_to_reach(self._machine))

    def abandon(self, launch: str, reporter: Reporter) -> None:
        """A machine that holds a run is left to its monitor."""
        machine, request = self._machine, self._request
        if machine:
            has_runs = self.machines.is_held(machine)
            with contextlib.suppress(OffsiteError):
                has_runs = has_runs and bool(self.machines.ask(machine, cloud.runs())[0])
            self.machines.release(machine)
            if has_runs:
                return
        if request:
            self._withdraw(request, reporter)

    def _withdraw(self, request: MachineRequest, reporter: Reporter) -> None:
        with self._naming_leftovers(request.name, request.settings, reporter):
            self.machines.withdraw(request, reporter)

    # Kept machines.

    def list_machines(self) -> tuple[list[KeptMachine], list[OffsiteError]]:
        (machines, denied), errors = self.machines.listing(), []
        for entry, error in denied:
            fact = f"{entry.name} in {entry.zone} cannot be looked up, and may still be billed."
            hint = f"Look for it in Google's console. If it is gone, remove the folder {entry.folder}."
            errors.append(OffsiteError(fact, error.evidence, hint, error.code))
        return [GoogleKeptMachine(machine, self.saved_runs) for machine in machines], errors

    def plan_machine(self, job: Job) -> list[str]:
        check_name(job.vm or "")
        return self.request(job, 0).lines

    def create_machine(self, job: Job, remember: Callable[[], None], reporter: Reporter) -> KeptMachine:
        request = self._own_request(job, 0)
        existing = self.machines.named(request.name)
        if existing and existing.state != "preempted":
            raise UsageError(f"There already is a machine called {job.vm}.", "", "Choose another name.", "name_taken")
        remember()
        try:
            machine, _ = self.machines.await_ready(self.machines.make(request, reporter), reporter)
        except BaseException:
            self._withdraw(request, reporter)
            raise
        reporter.note(_how_to_reach(machine))
        return GoogleKeptMachine(machine, self.saved_runs)

    # Reading.

    def endpoints(self) -> list[Endpoint]:
        try:
            endpoints = SavedRuns(self._impatient, self.project).endpoints()
            self.trouble = None
            return endpoints
        except (OffsiteError, OSError) as error:
            self.trouble = as_error(error)
            self.trouble.fact += f" {self.trouble.hint}"  # a listing prints no hints
            return self.saved_runs.last_endpoints()

    def add_cloud_status(self, endpoint: Endpoint, status: RunStatus) -> RunStatus:
        if not endpoint.is_local:
            entry = self.machines.entry_named(status["host"])
            record = machine_record(entry) if entry else None
        else:
            record = self._record_of(str(status["id"]))  # a damaged run may have no id
            status["hosts"] = [worker_name(status["host"], worker) for worker in range(len(status["hosts"] or []))]
            if record and record["archive"]:
                status["upload_complete"] = self.saved_runs.mirror.is_whole(status["id"])
        if not record:
            return status
        # A kept machine's other hours are not this run's.
        since = (status["started_at"] or status["created_at"]) if record["keep"] else record["started"]
        prices = MachineSettings(hourly=record["hourly"], disk_monthly=record["disk_monthly"])
        cost = prices.cost((status["ended_at"] or time.time()) - (since or record["started"]))
        zone, shape = record["zone"], record["shape"]
        return {**status, "zone": zone, "machine_type": shape, "price_per_hour": prices.hourly, "cost": cost}

    def make_readable(self, run: RunAt, reporter: Reporter) -> Endpoint:
        if not run.endpoint.is_local and not run.status["ended"]:
            return run.endpoint  # nobody would release it, so it must not be held
        run_id, machine = run.status["id"], self._machine_of(run)
        was_there = bool(machine or not run.endpoint.is_local)
        machine = machine and self.saved_runs.hold_or_await_end(machine)
        if was_there and not (machine and machine.state == "running"):
            self.saved_runs.endpoints()  # takes in what it saved last
        if machine and machine.state == "stopped" and not self.saved_runs.has_whole(run.status):
            machine, _ = self.machines.await_ready(machine, reporter, for_job=False)
        if machine and machine.state == "running":
            statuses = self.machines.ask(machine, cloud.runs())[0]
            if machine.settings.keep or machine.settings.archive or not all(status.get("ended") for status in statuses):
                return self.machines.endpoints(machine)[0]
            try:
                self.saved_runs.copy_all(machine, statuses, reporter)  # it is about to go, so fetch once, for good
            except OffsiteError as error:
                if error.code != "incomplete":
                    raise
                return self.machines.endpoints(machine)[0]  # for what can be had
        self.saved_runs.mirror.fetch(run_id, reporter)
        return self.saved_runs.mirror.endpoint

    def add_records(self, runs: Sequence[RunAt], write: Callable[[Endpoint], NewRecords], reporter: Reporter) -> None:
        name, machine = runs[0].status["name"], self._machine_of(runs[0])
        machine = machine and self.saved_runs.hold_or_await_end(machine)
        if not machine or machine.state == "preempted":
            self.saved_runs.endpoints()  # takes in what it saved last
            if not self.saved_runs.mirror.publish_records(write(self.saved_runs.mirror.endpoint)):
                reporter.note(f"{name} is in no bucket, so the run and this change are known only on this computer.")
            return
        try:
            if not self._takes_changes(machine):
                state = "about to stop" if machine.state == "running" else machine.state
                fact = f"The records of {name} are on {machine.name}, which is {state}, and cannot be changed."
                first = f"vm start {machine.name}" if machine.settings.keep else f"pull {name}"
                raise UsageError(fact, "", f"Run `offsite {first}` first.", "machine_off")
            write(self.machines.endpoints(machine)[0])
            # A live run is saved again and again. An ended one may have had its last upload.
            is_live = not all(run.status["ended"] for run in runs)
            self.machines.ask(machine, cloud.save(patience=FIRST_SAVE_SECONDS if is_live else None))
        finally:
            self.machines.release(machine)

    def _takes_changes(self, machine: Machine) -> bool:
        """With no bucket and no live run, another laptop may be taking the last copy before it deletes the machine."""
        if machine.state != "running" or machine.settings.keep or machine.settings.archive:
            return machine.state == "running"
        return any(status.get("ended") is False for status in self.machines.ask(machine, cloud.runs())[0])

    def require_work_folder(self, run: RunAt) -> None:
        name, machine = run.status["name"], self._machine_of(run)
        if not machine or not machine.settings.keep:
            fact = f"{name} has ended, and a machine of target {self.target.name} goes with its runs unless it is kept."
            hint = f"`offsite pull {name}` fetches its files. Another time, launch with --keep."
            raise UsageError(fact, "", hint, "not_running")
        if run.endpoint.is_local:
            fact = f"{name} has ended, and its folder is on {machine.name}, which is {machine.state}."
            raise UsageError(fact, "", f"Run `offsite vm start {machine.name}` first.", "machine_off")

    # The end.

    def release_machines(self, runs: Sequence[RunAt], results_home: bool, reporter: Reporter) -> None:
        for run in runs:
            self.saved_runs.mirror.publish_move(run.status["id"])
        for run in {run.status["host"]: run for run in runs}.values():
            entry = self.machines.entry_named(run.status["host"])
            with self._naming_leftovers(run.status["host"], entry.settings if entry else None, reporter):
                if machine := entry and self._machine_of(run):
                    self._release(machine, results_home, reporter)

    def carries_on(self, run: RunAt) -> bool:
        """After host maintenance, say. Not after its lifetime, which is the limit on the cost."""
        record = self._record_of(run.status["id"])
        if not record or time.time() > record["deadline"] - upload_margin(record):
            return False
        return bool((record["archive"] and not record["keep"]) or self._machine_of(run))

    def forget(self, runs: Sequence[RunAt], reporter: Reporter) -> None:
        machines = {run.status["host"]: self._machine_of(run) for run in runs}
        for run in runs:
            machine = machines[run.status["host"]]
            self.saved_runs.mirror.remove(run.status["id"], machine.settings.archive if machine else None)
            if machine and run.status["id"]:
                entry = self.machines.entry(machine)
                entry.removed = [*entry.removed, run.status["id"]]
                entry.save()
        for machine in filter(None, machines.values()):
            with self._naming_leftovers(machine.name, machine.settings, reporter):
                self._release(machine, False, reporter)

    def clean(self, dry_run: bool, reporter: Reporter) -> list[str]:
        lines = []
        self.saved_runs.endpoints()
        for machine in self.machines.listing().machines:
            if self._is_leftover(machine):
                lines.append(f"deleted {machine.name} ({machine.status}; {machine.bill()})")
                if not dry_run:
                    self.machines.delete(machine, Reporter())
            else:
                cure = f"`offsite vm delete {machine.name}` ends it"
                reporter.note(f"{machine.name} ({machine.status}) is left, and {machine.bill()}; {cure}.")
        for folder in self.saved_runs.mirror.downloads():
            lines.append(f"removed {folder}, which the bucket also has")
            if not dry_run:
                shutil.rmtree(folder)
        return lines

    def check(self) -> list[str]:
        machines = self._impatient
        count = sum(machine.project == machines.fleet.project for machine in machines.listing().machines)
        lines = [f"logged in; project {machines.fleet.project} answers, and has {count} machine(s) of yours"]
        lines.append(f"zones: {', '.join(self.login.zones(self.target, required=True))}")
        if archive := bucket_url(self.target):
            machines.login.bucket(archive).list(".offsite/machines/")
            lines.append(f"{archive} can be read")
        return lines

    def warnings(self) -> list[OffsiteError]:
        archive = bucket_url(self.target)
        return self._impatient.login.bucket(archive).retention_warnings() if archive else []

    def reminders(self) -> list[str]:
        has_archive = bool(package_of(self.target.archive))
        return list(filter(None, (ledger.reminder(entry, has_archive) for entry in self.machines.entries())))

    def _empty_stopped(self, names: Sequence[str], reporter: Reporter) -> None:
        """A run that goes on leaves its stopped machine first: the quota may not allow both to run at once."""
        stopped = [entry for entry in self.machines.entries() if entry.seen == "stopped" and not entry.settings.keep]
        for machine in self.machines.visible(stopped):
            held = (*self.saved_runs.notices(machine), *self.saved_runs.copied_from(machine))
            runs = [m for m in held if m["project"] == self.project and m["name"] in names]
            if not all(map(self.saved_runs.has_whole, runs)):
                machine, _ = self.machines.await_ready(machine, reporter, for_job=False)
                self._release(machine, True, reporter)
                self.saved_runs.endpoints()  # takes in what it has just uploaded

    def _release(self, machine: Machine, results_home: bool, reporter: Reporter) -> None:
        """Deletes it if nothing would be lost. Otherwise its monitor stops it."""
        try:
            now = None if machine.settings.keep else self.saved_runs.hold_or_await_end(machine)
            if not now:
                return
            if self._make_safe(now, results_home, reporter) if now.state == "running" else self._is_disposable(now):
                self.machines.delete(now, reporter)
        finally:
            self.machines.release(machine)

    def _make_safe(self, machine: Machine, results_home: bool, reporter: Reporter) -> bool:
        statuses = [status for worker in self.machines.ask(machine, cloud.runs()) for status in worker]
        if any(status.get("ended") is False for status in statuses):
            return False
        if archive := machine.settings.archive:
            try:
                self.machines.ask(machine, cloud.save())
                return True
            except OffsiteError as error:
                reporter.note(f"The upload to {archive} is not complete. {error.fact} {error.evidence}")
                if not (results_home and machine.settings.can_stop):
                    reporter.note(f"{machine.name} stays for that reason, and is billed. See `offsite vm list`.")
        if (results_home or not statuses) and machine.settings.can_stop:
            self.saved_runs.copy_all(machine, statuses, reporter)
            return True
        return False

    def _is_disposable(self, machine: Machine) -> bool:
        """For one that is not running: whether all that its disk holds is known to be elsewhere, or unwanted."""
        if machine.state != "stopped":
            return machine.state == "preempted"
        manifests, removed = self.saved_runs.notices(machine), self.machines.entry(machine).removed
        wanted = [manifest for manifest in manifests if manifest["id"] not in removed]
        return bool(manifests) and all(map(self.saved_runs.has_whole, wanted))

    def _is_leftover(self, machine: Machine) -> bool:
        if machine.state == "preempted" or machine.settings.keep:
            return machine.state == "preempted"
        if self.machines.entry(machine).is_abandoned():
            return True
        return machine.settings.target == self.target.name and self._is_disposable(machine)

    def _kept_settings(self, job: Job) -> MachineSettings | None:
        """Of the machine that `vm` names. Google is asked only if this laptop has never seen it."""
        if not job.vm:
            return None
        check_name(job.vm)
        entry = self.machines.entry_named(job.vm)
        known = entry or (None if job.keep else self.machines.named(job.vm))
        if not known and not job.keep:
            raise _no_machine(job.vm)
        return known.settings if known else None

    def _machine_of(self, run: RunAt) -> Machine | None:
        """A later machine of the same name is not the run's."""
        entry = self.machines.entry_named(run.status["host"])
        record = self._record_of(run.status["id"]) if run.endpoint.is_local else None
        return self.machines.get(entry) if entry and (not record or record["id"] == entry.settings.id) else None

    def _record_of(self, run_id: str) -> MachineRecord | None:
        manifest = self.saved_runs.mirror.manifest(run_id)
        return manifest["machine"] if manifest else None

    @contextlib.contextmanager
    def _naming_leftovers(self, name: str, settings: MachineSettings | None, reporter: Reporter) -> Iterator[None]:
        """A failed clean-up must not hide the run's own outcome, nor pass in silence."""
        try:
            yield
        except OffsiteError as error:
            price = f" at ${settings.hourly:.2f} an hour" if settings and settings.hourly else ""
            reporter.note(f"{name} may still be running{price}. {error.fact} {error.evidence}\nSee `offsite vm list`.")


def _how_to_reach(machine: Machine) -> str:
    name = machine.name
    return (
        f"{name} is kept; {machine.bill()}. Use it with `offsite run --vm {name}` or `offsite vm ssh {name}`,"
        f" and end it with `offsite vm delete {name}`."
    )


def _no_machine(name: str) -> UsageError:
    hint = "See `offsite vm list`. Add --keep to make it, or `-o vm=` for a machine that lives as long as the run."
    return UsageError(f"There is no machine called {name}.", "", hint, "no_vm")
