"""GPU VMs: the requests of Compute Engine, and which VM a job gets."""

import math
import re
import time
import uuid

import msgspec

from offsite.config.keys import GpuRequest, Job
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import Table

from . import GceTarget
from .agent import notices
from .agent.monitor_files import OwnRequests
from .agent.rest import ApiError
from .compute import catalog
from .compute.fleet import Fleet, WorkerIdentity, accepted, closed_zone, network_failure, other_failure
from .compute.machine import ID_LABEL, Machine, MachineSettings, State, ZoneRefused, read_settings, timestamp
from .compute.machine_request import DAY, MachineRequest, hours, lifetime_of, make_request, network_paths
from .provider import GoogleProvider

STATES: dict[str, State] = {
    "PENDING": "queued",
    "RUNNING": "running",
    "PENDING_STOP": "stopping",
    "STOPPING": "stopping",
    "SUSPENDING": "stopping",
    "DEPROVISIONING": "stopping",
    "STOPPED": "stopped",
    "SUSPENDED": "stopped",
    "TERMINATED": "stopped",  # not deleted
}
OPERATION_WAIT = 130  # Google holds the request for up to two minutes
PREEMPTION_NOTICE = 120  # the most there is; by default the notice comes together with the shutdown
FLEX_START_WAIT = {False: 300, True: 7200}  # by `queued`


class Instances(Fleet):
    def body(self, request: MachineRequest, zone: str, key_line: str) -> Table:
        shape, target, settings = request.shape, request.target, request.settings
        assert isinstance(shape, catalog.VmShape)
        flex, labels = shape.is_flex_start(settings.spot), request.labels(self.login.owner())
        scheduling: Table = {
            "provisioningModel": "SPOT" if settings.spot else "FLEX_START" if flex else "STANDARD",
            "automaticRestart": False,  # a restart would count the deadline afresh
            "maxRunDuration": {"seconds": str(math.ceil(settings.lifetime))},
            **_ending(settings.at_deadline, shape.machine_type),
        }
        if shape.gpus or settings.spot or not shape.machine_type.startswith("e2-"):  # an ordinary E2 can only migrate
            scheduling["onHostMaintenance"] = "TERMINATE"
        if settings.spot:
            scheduling["preemptionNoticeDuration"] = {"seconds": str(PREEMPTION_NOTICE)}
        disk = {
            "sourceImage": shape.image,
            "diskSizeGb": str(shape.disk_gib),
            "diskType": f"zones/{zone}/diskTypes/{shape.disk_type}",
            "labels": labels,
        }
        network = network_paths(target, self.project, zone)
        if not target.iap:
            network["accessConfigs"] = [{"name": "external-nat", "type": "ONE_TO_ONE_NAT"}]
        metadata = request.metadata(key_line) | ({"install-nvidia-driver": "True"} if shape.gpus else {})
        body: Table = {
            "name": request.name,
            "machineType": f"zones/{zone}/machineTypes/{shape.machine_type}",
            "labels": labels,
            "scheduling": scheduling,
            "disks": [{"boot": True, "autoDelete": True, "type": "PERSISTENT", "initializeParams": disk}],
            "networkInterfaces": [network],
            "serviceAccounts": [{"email": target.service_account or "default", "scopes": request.scopes}],
            "metadata": {"items": _items(metadata)},
        }
        if shape.accelerator:
            accelerator = f"zones/{zone}/acceleratorTypes/{shape.accelerator}"
            body["guestAccelerators"] = [{"acceleratorType": accelerator, "acceleratorCount": shape.gpus}]
        if flex:
            body["params"] = {"requestValidForDuration": {"seconds": str(FLEX_START_WAIT[target.queued])}}
            body["reservationAffinity"] = {"consumeReservationType": "NO_RESERVATION"}
        return body

    def create(self, request: MachineRequest, zone: str, key_line: str) -> None:
        body = self.body(request, zone, key_line)
        try:
            operation = self._request("POST", f"{self._compute}/zones/{zone}/instances", body)
        except ApiError as error:
            image = body["disks"][0]["initializeParams"]["sourceImage"]
            if error.status in (400, 404) and image.rpartition("/")[2] in error.message:
                hint = "Set `boot_image` to PROJECT/FAMILY; `gcloud compute images list --project PROJECT` shows them."
                fact = "The boot image is retired or misspelt."
                raise OffsiteError(fact, error.evidence, hint, "image_gone") from None
            if error.reason == "quotaExceeded":
                raise _failure(zone, {"code": "QUOTA_EXCEEDED", "message": error.message}) from None
            if error.is_closed_zone:
                raise closed_zone(zone, error) from None
            raise (error.status in (400, 404) and _unavailable(zone, error.message)) or error from None
        with accepted():
            errors = self._outcome(zone, operation)
        for failure in (_failure(zone, error) for error in errors):
            # Google does not document the code for a Flex-start request that has waited in vain.
            if failure.code == "cloud_refused" and body["scheduling"]["provisioningModel"] == "FLEX_START":
                raise ZoneRefused(f"{zone} did not grant the request.", failure.evidence, code="stock_out")
            raise failure

    def get(self, zone: str, name: str) -> Machine | None:
        found = self._rest.find(f"{self._compute}/zones/{zone}/instances/{name}")
        return self._machine(found) if found else None

    def machines(self, zones: list[str]) -> list[Machine]:
        pages = self._rest.pages(f"{self._compute}/aggregated/instances", filter="labels.offsite=true", maxResults=500)
        scopes = (scope for page in pages for scope in page.get("items", {}).values())
        items = (item for scope in scopes for item in scope.get("instances", []))
        return [self._machine(item) for item in items if ID_LABEL in item.get("labels", {})]

    def delete(self, machine: Machine) -> None:
        try:
            self._change("DELETE", machine.zone, self._url(machine))
        except OffsiteError:
            if self.get(machine.zone, machine.name):
                raise

    def stop(self, machine: Machine) -> None:
        self._change("POST", machine.zone, self._stop_url(machine))

    def start(self, machine: Machine) -> None:
        if machine.settings.at_deadline == "delete" and not machine.stops_at_deadline:
            scheduling = machine.raw["scheduling"] | _ending("stop", machine.settings.shape)
            self._change("POST", machine.zone, self._url(machine) + "/setScheduling", scheduling)
        self._change("POST", machine.zone, self._url(machine) + "/start")

    def identities(self, machine: Machine) -> list[WorkerIdentity]:
        keys = [f"{kind} {key}" for kind, key in self._published(machine, "hostkeys").items()]
        return [WorkerIdentity(keys, machine.name)] if keys else []

    def notices(self, machine: Machine) -> str | None:
        return self._published(machine, notices.NAMESPACE).get(notices.KEY)

    def uses_os_login(self, machine: Machine) -> bool:
        effective = machine.raw.get("resourceStatus", {}).get("effectiveInstanceMetadata", {})
        own = machine.metadata.get("enable-oslogin", "")
        return bool(effective.get("enableOsloginMetadataValue")) or own.upper() == "TRUE"

    def set_metadata(self, machine: Machine, key: str, value: str) -> None:
        body = {"fingerprint": machine.raw["metadata"]["fingerprint"], "items": _items(machine.metadata | {key: value})}
        self._change("POST", machine.zone, self._url(machine) + "/setMetadata", body)

    def own_requests(self, machine: Machine) -> OwnRequests:
        needed = {"permissions": ["compute.instances.delete", "compute.instances.stop"]}
        return {
            "delete": ("DELETE", self._url(machine)),
            "stop": ("POST", self._stop_url(machine)),
            "test": ("POST", self._url(machine) + "/testIamPermissions", needed),
            "role": "roles/compute.instanceAdmin.v1",
        }

    def _change(self, method: str, zone: str, url: str, body: Table | None = None) -> None:
        for error in self._outcome(zone, self._request(method, url, body)):
            raise _failure(zone, error)

    def _request(self, method: str, url: str, body: Table | None) -> Table:
        """The request id makes a repeat after a lost reply the same request."""
        return self._rest.call(method, url, body, requestId=str(uuid.uuid4()))

    def _outcome(self, zone: str, operation: Table) -> list[Table]:
        """Waits for an operation, and returns its errors."""
        while operation.get("status") != "DONE":
            asked = time.monotonic()
            wait_url = f"{self._compute}/zones/{zone}/operations/{operation['name']}/wait"
            operation = self._rest.call("POST", wait_url, wait=OPERATION_WAIT)
            if operation.get("status") != "DONE":
                time.sleep(max(0.0, asked + 0.5 - time.monotonic()))
        return list(operation.get("error", {}).get("errors", []))

    def _published(self, machine: Machine, namespace: str) -> dict[str, str]:
        found = self._rest.find(self._url(machine) + "/getGuestAttributes", queryPath=f"{namespace}/") or {}
        return {item["key"]: item["value"] for item in found.get("queryValue", {}).get("items", [])}

    def _url(self, machine: Machine) -> str:
        return f"{self._compute}/zones/{machine.zone}/instances/{machine.name}"

    def _stop_url(self, machine: Machine) -> str:
        url = self._url(machine) + "/stop"
        return url + "?discardLocalSsd=true" if catalog.LOCAL_SSD.fullmatch(machine.settings.shape) else url

    def _machine(self, item: Table) -> Machine:
        labels = item.get("labels", {})
        metadata = {each["key"]: each.get("value", "") for each in item.get("metadata", {}).get("items", [])}
        card = (item.get("networkInterfaces") or [{}])[0]
        access = (card.get("accessConfigs") or [{}])[0]
        return Machine(
            name=item["name"],
            project=self.project,
            zone=item["zone"].rpartition("/")[2],
            state=STATES.get(item["status"], "starting"),
            status=item["status"],
            settings=read_settings(metadata, labels),
            labels=labels,
            started=timestamp(item.get("lastStartTimestamp") or item.get("creationTimestamp")) or time.time(),
            stopped=timestamp(item.get("lastStopTimestamp")),
            workers=[{"internal_ip": card.get("networkIP", ""), "external_ip": access.get("natIP")}],
            stops_at_deadline=item.get("scheduling", {}).get("instanceTerminationAction") == "STOP",
            metadata=metadata,
            raw=item,
        )


class GceProvider(GoogleProvider):
    target: GceTarget
    fleet_class = Instances

    def request(self, job: Job, runs: int) -> MachineRequest:
        target = self.target
        if job.tpu:
            raise UsageError(f"Target {target.name!r} makes GPU VMs, not TPUs.", "", 'Use a target with kind = "tpu".')
        shape = catalog.vm_shape(job.gpus, job.gpu_memory, target.machine_type)
        if shape.gpu_type == "v100" and not target.boot_image:
            why = (
                "Its driver serves the newest GPUs, which takes NVIDIA's open kernel modules. Those need a T4 or later."
            )
            hint = (
                "Choose `--gpus t4` or `--gpus l4`, or set `boot_image` to an image with NVIDIA's proprietary driver."
            )
            raise UsageError("The default boot image cannot drive a V100.", why, hint, "gpu_type")
        lifetime, flex = lifetime_of(job, target, runs), shape.is_flex_start(job.spot)
        shortest, longest = (600, 7 * DAY) if flex else (30, 120 * DAY)
        if not shortest <= lifetime <= longest:
            fact = f"This VM can live from {shortest} seconds to {longest // DAY} days."
            raise UsageError(fact, f"The lifetime is {hours(lifetime)}.", "Change `lifetime` or --time.")
        shape = _with_disk(shape, target)
        prices = catalog.PRICES | target.prices
        settings = MachineSettings(
            shape=shape.machine_type,
            gpus=shape.gpus,
            lifetime=lifetime,
            hourly=prices.get(shape.machine_type),
            disk_monthly=prices.get(shape.disk_type, prices["disk"]) * shape.disk_gib,
        )
        model = ", spot" if job.spot else ", Flex-start (not sold on demand)" if flex else ""
        gpus = f" with {shape.gpus} x {shape.gpu_type}" if shape.gpus else ""
        lines = [f"{shape.machine_type}{gpus}{model}"]
        lines.append(f"disk: {shape.disk_gib} GiB {shape.disk_type}, from {shape.image}")
        if target.queued and not flex:
            lines.append("warning: `queued` is ignored, because only a Flex-start VM can wait")
        return make_request(job, target, self.login, shape, settings, lines)

    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        if not (is_new and job.gpus and job.gpus.type):
            return job
        # The type has chosen the machine, whose driver may spell it otherwise.
        return msgspec.structs.replace(job, gpus=GpuRequest(job.gpus.count, None, job.gpus.fraction))


def _with_disk(shape: catalog.VmShape, target: GceTarget) -> catalog.VmShape:
    gib = math.ceil(target.disk / 2**30) if target.disk else shape.disk_gib
    if gib < 10:
        raise UsageError("A boot disk has at least 10 GB.", "", 'Set `disk`, as in disk = "200GB".')
    usual = "hyperdisk-balanced" if catalog.HYPERDISK_ONLY.fullmatch(shape.machine_type) else "pd-balanced"
    plain = catalog.PLAIN_IMAGE + ("-arm64" if catalog.ARM.fullmatch(shape.machine_type) else "")
    image = _image_path(target.boot_image or (catalog.GPU_IMAGE if shape.gpus else plain))
    return shape._replace(disk_gib=gib, disk_type=target.disk_type or usual, image=image)


def _image_path(image: str) -> str:
    if re.fullmatch(r"projects/[\w.:-]+/global/images/(family/)?[\w-]+", image):
        return image
    if not re.fullmatch(r"([\w.:-]+/)?[\w-]+", image):
        hint = "Write PROJECT/FAMILY, or projects/PROJECT/global/images/NAME."
        raise UsageError(f"{image!r} does not name a boot image.", "", hint)
    project, _, family = image.rpartition("/")
    return f"projects/{project or catalog.GPU_IMAGE.split('/')[0]}/global/images/family/{family}"


def _ending(action: str, machine_type: str) -> Table:
    ending: Table = {"instanceTerminationAction": action.upper()}
    if action == "stop" and catalog.LOCAL_SSD.fullmatch(machine_type):
        ending["onInstanceStopAction"] = {"discardLocalSsd": True}
    return ending


def _unavailable(zone: str, message: str) -> OffsiteError | None:
    """If the message names a part of the request that is not to be had."""
    if re.search(r"does not exist in zone|zones/[^/]+/(accelerator|machine|disk)Types/\S+ was not found", message):
        return ZoneRefused(f"{zone} does not offer this machine.", message, code="not_offered")
    if re.search(r"features are not compatible|disk type cannot be used", message):
        hint = "Check `machine_type`, `disk_type` and --gpus against the message above."
        return OffsiteError("Google Cloud has no machine with these parts together.", message, hint, "cloud_refused")
    return network_failure(zone, message)


def _failure(zone: str, error: Table) -> OffsiteError:
    code = error.get("code", "")
    evidence = f"{code}: {error.get('message', '')}"
    is_short = code.startswith("ZONE_RESOURCE_POOL_EXHAUSTED")
    if not is_short and (unavailable := _unavailable(zone, evidence)):
        return unavailable
    if is_short or code == "UNSUPPORTED_OPERATION":
        return ZoneRefused(f"{zone} is out of stock.", evidence, "Try again later.", "stock_out")
    if code == "QUOTA_EXCEEDED":
        hint = "Ask for more on the project's Quotas page."
        if "GPUS_ALL_REGIONS" in str(error):
            return OffsiteError("The project's GPU quota for all regions is used up.", evidence, hint, "quota")
        return ZoneRefused(f"The quota in {zone} is used up.", evidence, hint, "quota")
    return other_failure(evidence)


def _items(metadata: dict[str, str]) -> list[Table]:
    return [{"key": key, "value": value} for key, value in metadata.items()]
