"""TPU VMs and pods, made directly or through a queued resource of the same name."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Iterator
from importlib import resources

import msgspec

from offsite.backends.provider import WorkerAddresses
from offsite.channel.reporter import Reporter
from offsite.config.keys import GpuRequest, Job
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import Table

from . import GCE, TPU, TpuTarget
from .agent import deadline, notices
from .agent.monitor_files import OwnRequests
from .agent.rest import ApiError, ignoring
from .compute import catalog
from .compute.fleet import Fleet, WorkerIdentity, accepted, closed_zone, network_failure, other_failure, polls
from .compute.machine import ID_LABEL, Machine, MachineSettings, State, ZoneRefused, read_settings, timestamp
from .compute.machine_request import MachineRequest, bucket_url, lifetime_of, make_request, network_paths
from .provider import GoogleProvider
from .requests import cloud

DISK_GIB = 100  # the TPU API has no setting for it
STATES: dict[str, State] = {
    "READY": "running",
    "STOPPING": "stopping",
    "STOPPED": "stopped",
    "DELETING": "deleting",
    # A preempted node is not always shown as PREEMPTED.
    **dict.fromkeys(("PREEMPTED", "TERMINATED", "HIDING", "HIDDEN"), "preempted"),
}
REQUEST_STATES: dict[str, State] = {
    "PROVISIONING": "starting",
    "ACTIVE": "starting",
    "DELETING": "deleting",
    **dict.fromkeys(("SUSPENDING", "SUSPENDED", "FAILED"), "preempted"),
}
QUEUE_WAIT = 6 * 3600  # without a bound, a node could appear unattended days later
DELETE_WAIT = 30 * 60
TRY_ELSEWHERE = (8, 9, 13)  # no capacity or quota, no reservation, internal


class Nodes(Fleet):
    def body(self, request: MachineRequest, zone: str, key_line: str) -> Table:
        shape, target, settings = request.shape, request.target, request.settings
        assert isinstance(shape, catalog.TpuShape)
        ending = self._requests(zone, request.name, target.queued)[settings.at_deadline]
        script = resources.files("offsite.backends.google.agent").joinpath("deadline.py").read_text(encoding="utf-8")
        metadata = request.metadata(key_line)
        metadata["startup-script"] = "#!/usr/bin/env python3\n" + script
        metadata[deadline.ATTRIBUTE] = _deadline_plan(settings.lifetime, *ending)
        email = target.service_account
        node: Table = {
            "acceleratorType": shape.type,
            "runtimeVersion": shape.runtime,
            "labels": request.labels(self.login.owner()),
            "metadata": metadata,
            "networkConfig": network_paths(target, self.project, zone) | {"enableExternalIps": not target.iap},
            "serviceAccount": {"scope": request.scopes} | ({"email": email} if email else {}),
        }
        if not target.queued:
            return node | {"schedulingConfig": {"spot": settings.spot}}
        spec = {"parent": f"projects/{self.project}/locations/{zone}", "nodeId": request.name, "node": node}
        queued: Table = {"tpu": {"nodeSpec": [spec]}, "queueingPolicy": {"validUntilDuration": f"{QUEUE_WAIT}s"}}
        return queued | ({"spot": {}} if settings.spot else {})

    def create(self, request: MachineRequest, zone: str, key_line: str) -> None:
        if request.target.queued:
            collection, query = "queuedResources", {"queuedResourceId": request.name, "requestId": str(uuid.uuid4())}
        else:
            collection, query = "nodes", {"nodeId": request.name}
        body, operation = self.body(request, zone, key_line), {"done": True}
        try:
            operation = self._rest.call("POST", self._url(zone, collection), body, 0.0, **query)
        except ApiError as error:
            # Nodes take no request id: after a lost reply, the repeat meets the node that the first request made.
            existing = self.get(zone, request.name) if error.status == 409 or error.is_exhausted else None
            if not existing or existing.id != request.settings.id:
                if error.is_exhausted:
                    raise _failure(zone, {"code": 8, "message": error.message}) from None
                if error.is_closed_zone:
                    raise closed_zone(zone, error) from None
                raise (error.status in (400, 404) and _unavailable(zone, error.message)) or error from None
        with accepted():
            self._await(zone, operation)
            self._await_node(zone, request.name)

    def _await_node(self, zone: str, name: str) -> None:
        for _ in polls():
            machine = self.get(zone, name)
            if machine and machine.state == "running":
                return
            if not machine or machine.state not in ("queued", "starting"):
                state = machine.raw.get("state") if machine else None
                failure = state.get("failedData", {}).get("error") if isinstance(state, dict) else None
                raise _failure(zone, failure or {"code": 8, "message": "the TPU went away before it was ready"})

    def get(self, zone: str, name: str) -> Machine | None:
        find = self._rest.find
        found = find(self._url(zone, "nodes", name)) or find(self._url(zone, "queuedResources", name))
        return self._machine(found) if found else None

    def machines(self, zones: list[str]) -> list[Machine]:
        found: dict[tuple[str, str], Machine] = {}
        closed = []
        for zone in zones:
            try:
                for item in (*self._list(zone, "queuedResources"), *self._list(zone, "nodes")):
                    machine = self._machine(item)
                    found[zone, machine.name] = machine
            except ApiError as error:
                if not error.is_closed_zone:
                    raise
                closed.append(closed_zone(zone, error))
        if closed and len(closed) == len(zones):
            raise OffsiteError(closed[0].fact, closed[0].evidence, closed[0].hint, "permission_denied")
        return [machine for machine in found.values() if machine.id]

    def delete(self, machine: Machine) -> None:
        method, url = self.own_requests(machine)["delete"]
        for waited in polls():
            try:
                return self._change(method, machine.zone, url)
            except OffsiteError as error:
                now = self.get(machine.zone, machine.name)
                if not now:
                    return None
                # A node that is being made or deleted refuses for a while.
                if error.code != "cloud_refused" or now.state not in ("starting", "deleting") or waited > DELETE_WAIT:
                    raise
        return None

    def stop(self, machine: Machine) -> None:
        self._change("POST", machine.zone, self._url(machine.zone, "nodes", machine.name) + ":stop", {})

    def start(self, machine: Machine) -> None:
        if machine.settings.at_deadline == "delete" and not machine.stops_at_deadline:
            plan = _deadline_plan(machine.settings.lifetime, *self.own_requests(machine)["stop"])
            # A refusal must not bar the way to the results. The monitor also stops it ahead of its deadline.
            with contextlib.suppress(ApiError):
                self.set_metadata(machine, deadline.ATTRIBUTE, plan)
        self._change("POST", machine.zone, self._url(machine.zone, "nodes", machine.name) + ":start", {})

    def identities(self, machine: Machine) -> list[WorkerIdentity]:
        found = []
        for values in self._published(machine):
            keys = [f"{key} {value}" for key, value in values.items() if key.startswith(("ssh-", "ecdsa-"))]
            found.append(WorkerIdentity(keys, values.get("hostname", "")))
        return found if len(found) == len(machine.workers) and all(each.host_keys for each in found) else []

    def notices(self, machine: Machine) -> str | None:
        return next((values.get(notices.KEY) for values in self._published(machine)), None)

    def uses_os_login(self, machine: Machine) -> bool:
        setting = machine.metadata.get("enable-oslogin")
        if setting is None:
            with ignoring(403):  # the TPU roles do not include reading the project; off is Google's default
                items = self._rest.call("GET", self._compute).get("commonInstanceMetadata", {}).get("items", [])
                setting = next((item["value"] for item in items if item["key"] == "enable-oslogin"), "")
        return (setting or "").upper() == "TRUE"

    def set_metadata(self, machine: Machine, key: str, value: str) -> None:
        body = {"metadata": machine.metadata | {key: value}}
        self._change("PATCH", machine.zone, self._url(machine.zone, "nodes", machine.name), body, updateMask="metadata")

    def own_requests(self, machine: Machine) -> OwnRequests:
        queued = "queuedResource" in machine.raw or "tpu" in machine.raw
        return self._requests(machine.zone, machine.name, queued)

    def _published(self, machine: Machine) -> list[dict[str, str]]:
        with ignoring(404):
            reply = self._rest.call("POST", self._url(machine.zone, "nodes", machine.name) + ":getGuestAttributes", {})
            workers = (worker.get("queryValue", {}).get("items", []) for worker in reply.get("guestAttributes", []))
            return [{item["key"]: item["value"] for item in items} for items in workers]
        return []

    def _requests(self, zone: str, name: str, queued: bool) -> OwnRequests:
        delete = self._url(zone, "queuedResources/{}?force=true" if queued else "nodes/{}")
        return {
            "delete": ("DELETE", delete.replace("{}", name)),
            "stop": ("POST", self._url(zone, "nodes", name) + ":stop"),
            # No call tests a permission. Deleting a name that nothing has gives 404 if allowed, else 403.
            "test": ("DELETE", delete.replace("{}", f"offsite-test-{uuid.uuid4().hex}"), None),
            "role": "roles/tpu.admin",
        }

    def _change(self, method: str, zone: str, url: str, body: Table | None = None, **query: str) -> None:
        self._await(zone, self._rest.call(method, url, body, 0.0, **query))

    def _await(self, zone: str, operation: Table) -> None:
        for _ in polls():
            if not operation.get("done"):
                operation = self._rest.call("GET", f"{self.login.endpoint('tpu')}v2/{operation['name']}")
            if "error" in operation:
                raise _failure(zone, operation["error"])
            if operation.get("done"):
                return

    def _list(self, zone: str, collection: str) -> Iterator[Table]:
        return (item for page in self._rest.pages(self._url(zone, collection)) for item in page.get(collection, []))

    def _url(self, zone: str, *rest: str) -> str:
        return "/".join((f"{self.login.endpoint('tpu')}v2/projects/{self.project}/locations/{zone}", *rest))

    def _machine(self, item: Table) -> Machine:
        """From a node, or from a queued resource that has none."""
        if isinstance(item.get("state"), dict):
            node = (item.get("tpu", {}).get("nodeSpec") or [{}])[0].get("node", {})
            status = item["state"].get("state", "")
            state = REQUEST_STATES.get(status, "queued")
        else:
            node, status = item, item.get("state", "")
            state = STATES.get(status, "starting")
        labels, metadata = node.get("labels", {}), node.get("metadata", {})
        return Machine(
            name=item["name"].split("/")[5],
            project=self.project,
            zone=item["name"].split("/")[3],
            state=state,
            status=status,
            settings=read_settings(metadata if ID_LABEL in labels else {}, labels),
            labels=labels,
            started=timestamp(item.get("createTime")) or time.time(),
            workers=[_addresses(each) for each in item.get("networkEndpoints", [])],
            stops_at_deadline=":stop" in metadata.get(deadline.ATTRIBUTE, ""),
            metadata=item.get("metadata", {}),
            raw=item,
        )


class TpuProvider(GoogleProvider):
    target: TpuTarget
    fleet_class = Nodes

    def request(self, job: Job, runs: int) -> MachineRequest:
        target = self.target
        if not job.tpu:
            hint = "Add one, as in `--tpu v4-8`."
            raise UsageError(f"Target {target.name!r} needs a TPU type.", "", hint, "tpu_type")
        shape = catalog.tpu_shape(job.tpu)
        shape = shape._replace(runtime=target.runtime or shape.runtime)
        if job.gpus and job.gpus.count:
            raise UsageError("A TPU has no GPUs.", "", "Leave out `gpus`, or give `--gpus 0`.")
        if fixed := [key for key in GCE.keys if key not in TPU.keys and target.backend_keys.get(key)]:
            evidence = f"Its machine comes with its type, its disk has {DISK_GIB} GiB, and `runtime` chooses its image."
            hint = f"Remove {' and '.join(f'`{key}`' for key in fixed)} from target {target.name!r}."
            raise UsageError(f"A TPU takes no `{fixed[0]}`.", evidence, hint)
        if job.nodes not in (1, shape.workers):
            fact = f"A {shape.type} has {shape.workers} workers."
            raise UsageError(fact, f"nodes = {job.nodes}", "Leave out `nodes`.")
        lifetime = lifetime_of(job, target, runs)
        can_stop = shape.workers == 1 and not job.spot and not target.queued
        if not (can_stop or job.keep or bucket_url(target)):
            evidence = "Pods, spot TPUs and queued TPUs cannot stop, so their disks go when they end."
            hint = (
                'Set archive = "gs://BUCKET". Its workers agree through that on when they may go, which S3 cannot do.'
            )
            raise UsageError("This TPU needs a bucket for its results.", evidence, hint, "no_bucket")
        prices = catalog.PRICES | target.prices
        chip = prices.get(shape.generation)
        hourly = prices.get(shape.type, None if chip is None else chip * shape.chips)
        settings = MachineSettings(shape=shape.type, lifetime=lifetime, hourly=hourly, can_stop=can_stop)
        options = ", spot" * job.spot + ", queued" * target.queued
        lines = [f"TPU {shape.type}, {shape.workers} worker(s), runtime {shape.runtime}{options}"]
        lines.append(f"disk: {DISK_GIB} GiB on each worker")
        return make_request(job, target, self.login, shape, settings, lines)

    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        workers = catalog.tpu_shape(shape).workers
        if workers > 1 and job.is_sweep:
            raise UsageError("A sweep cannot run on a pod.", f"A {shape} has {workers} workers.", "Use a TPU with one.")
        # One process at a time can open a TPU, and a container reaches it only when privileged.
        arguments = ["--privileged", *job.container_args]
        return msgspec.structs.replace(job, nodes=workers, gpus=GpuRequest(0), parallel=1, container_args=arguments)

    def prepare(self, job: Job, machine: Machine, reporter: Reporter) -> None:
        super().prepare(job, machine, reporter)
        # The driver pins memory, and the job is not root. A tool without root cannot raise the limit, and would fail.
        lacks_limit = (job.image or job.dockerfile) and not any("memlock" in word for word in job.container_args)
        if lacks_limit and all(self.machines.ask(machine, cloud.runs_containers_as_root(tool=job.container_tool))):
            job.container_args = [*job.container_args, "--ulimit=memlock=-1:-1"]
        if all(self.machines.ask(machine, cloud.has_free_tpu())):
            job.env.setdefault("JAX_PLATFORMS", "tpu,cpu")  # or JAX would fall back to the CPU with a mere warning


def _addresses(worker: Table) -> WorkerAddresses:
    return {"internal_ip": worker.get("ipAddress", ""), "external_ip": worker.get("accessConfig", {}).get("externalIp")}


def _deadline_plan(seconds: float, method: str, url: str) -> str:
    return json.dumps({"seconds": seconds, "method": method, "url": url})


def _unavailable(zone: str, message: str) -> OffsiteError | None:
    """If the message names a part of the request that is not to be had."""
    if re.search(r"(?i)accelerator.* (not found|not supported|not available|unsupported)", message):
        return ZoneRefused(f"{zone} does not offer this TPU.", message, code="not_offered")
    return network_failure(zone, message)


def _failure(zone: str, error: Table) -> OffsiteError:
    evidence = f"code {error.get('code')}: {error.get('message', '')}"
    if error.get("code") not in TRY_ELSEWHERE:
        return _unavailable(zone, evidence) or other_failure(evidence)
    if "quota" in evidence.lower():
        code = "quota" if "PerRegion" in evidence else "zone_quota"
        return ZoneRefused(f"The TPU quota in {zone} is used up.", evidence, "Ask for more on the Quotas page.", code)
    return ZoneRefused(f"{zone} is out of stock.", evidence, "Try again later, or set `queued = true`.", "stock_out")
