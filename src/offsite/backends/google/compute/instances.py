"""Compute Engine VMs."""

import math
import re
import time
import uuid

from offsite.agent.backup.upload import NOTICE_BOARD
from offsite.backends.google import gcloud
from offsite.backends.google.agent.rest import ApiError, Rest, with_query
from offsite.backends.google.machine import (
    ID_LABEL,
    OWNER_LABEL,
    TERMS_KEY,
    Identity,
    Machine,
    State,
    Worker,
    ZoneRefused,
    accepted,
    closed_zone,
    read_terms,
    timestamp,
)
from offsite.shared.errors import OffsiteError
from offsite.shared.wire import Json

from . import catalog
from .machine_request import Order, image_path, is_flex_start
from .network import network_failure, network_paths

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


def instance_body(order: Order, project: str, zone: str, key_line: str) -> Json:
    shape, target, terms = order.vm, order.target, order.terms
    assert shape
    flex = is_flex_start(shape, terms.spot)
    scheduling: Json = {
        "provisioningModel": "SPOT" if terms.spot else "FLEX_START" if flex else "STANDARD",
        "automaticRestart": False,  # a restart would count the deadline afresh
        "maxRunDuration": {"seconds": str(math.ceil(terms.lifetime))},
        **_ending(terms.at_deadline, shape.machine_type),
    }
    if shape.gpus or terms.spot or not shape.machine_type.startswith("e2-"):  # an ordinary E2 can only migrate
        scheduling["onHostMaintenance"] = "TERMINATE"
    if terms.spot:
        scheduling["preemptionNoticeDuration"] = {"seconds": str(PREEMPTION_NOTICE)}
    disk = {
        "sourceImage": image_path(target, shape),
        "diskSizeGb": str(order.disk_gib),
        "diskType": f"zones/{zone}/diskTypes/{target.disk_type or shape.disk_type}",
        "labels": order.labels,
    }
    network = network_paths(target, project, zone)
    if not target.iap:
        network["accessConfigs"] = [{"name": "external-nat", "type": "ONE_TO_ONE_NAT"}]
    metadata = order.metadata(key_line) | ({"install-nvidia-driver": "True"} if shape.gpus else {})
    body: Json = {
        "name": order.name,
        "machineType": f"zones/{zone}/machineTypes/{shape.machine_type}",
        "labels": order.labels,
        "scheduling": scheduling,
        "disks": [{"boot": True, "autoDelete": True, "type": "PERSISTENT", "initializeParams": disk}],
        "networkInterfaces": [network],
        "serviceAccounts": [{"email": target.service_account or "default", "scopes": order.scopes}],
        "metadata": {"items": _items(metadata)},
    }
    if shape.accelerator:
        accelerator = f"zones/{zone}/acceleratorTypes/{shape.accelerator}"
        body["guestAccelerators"] = [{"acceleratorType": accelerator, "acceleratorCount": shape.gpus}]
    if flex:
        body["params"] = {"requestValidForDuration": {"seconds": str(FLEX_START_WAIT[target.queued])}}
        body["reservationAffinity"] = {"consumeReservationType": "NO_RESERVATION"}
    return body


class Instances:
    def __init__(self, rest: Rest, project: str) -> None:
        self.project = project
        self._rest = rest
        self._base = f"{gcloud.endpoint('compute')}projects/{project}"

    def create(self, order: Order, zone: str, key_line: str) -> None:
        body = instance_body(order, self.project, zone, key_line)
        try:
            operation = self._request("POST", f"{self._base}/zones/{zone}/instances", body)
        except ApiError as error:
            image = body["disks"][0]["initializeParams"]["sourceImage"]
            if error.status in (400, 404) and image.rpartition("/")[2] in error.message:
                hint = "Set `boot_image` to PROJECT/FAMILY; `gcloud compute images list --project PROJECT` shows them."
                raise OffsiteError(
                    "The boot image is retired or misspelt.", error.evidence, hint, "image_gone"
                ) from None
            if error.reason == "quotaExceeded":
                raise _failure(zone, {"code": "QUOTA_EXCEEDED", "message": error.message}) from None
            if error.bars_zone:
                raise closed_zone(zone, error) from None
            raise (error.status in (400, 404) and _misfit(zone, error.message)) or error from None
        with accepted():
            errors = self._outcome(zone, operation)
        for failure in (_failure(zone, error) for error in errors):
            # Google does not document the code for a Flex-start request that has waited in vain.
            if failure.code == "cloud_refused" and body["scheduling"]["provisioningModel"] == "FLEX_START":
                raise ZoneRefused(f"{zone} did not grant the request.", failure.evidence, code="stock_out")
            raise failure

    def get(self, zone: str, name: str) -> Machine | None:
        found = self._rest.find(f"{self._base}/zones/{zone}/instances/{name}")
        return self._machine(found) if found else None

    def machines(self, zones: list[str]) -> list[Machine]:
        pages = self._rest.pages(f"{self._base}/aggregated/instances", filter="labels.offsite=true", maxResults=500)
        found = (
            item for page in pages for scope in page.get("items", {}).values() for item in scope.get("instances", [])
        )
        return [self._machine(item) for item in found if ID_LABEL in item.get("labels", {})]

    def delete(self, machine: Machine) -> None:
        try:
            self._change("DELETE", machine.zone, self._url(machine))
        except OffsiteError:
            if self.get(machine.zone, machine.name):
                raise

    def stop(self, machine: Machine) -> None:
        self._change("POST", machine.zone, self._stop_url(machine))

    def start(self, machine: Machine) -> None:
        if machine.terms.at_deadline == "delete" and not machine.spared:
            scheduling = machine.raw["scheduling"] | _ending("stop", machine.terms.shape)
            self._change("POST", machine.zone, self._url(machine) + "/setScheduling", scheduling)
        self._change("POST", machine.zone, self._url(machine) + "/start")

    def identities(self, machine: Machine) -> list[Identity]:
        keys = [f"{kind} {key}" for kind, key in self._published(machine, "hostkeys").items()]
        return [Identity(keys, machine.name)] if keys else []

    def notices(self, machine: Machine) -> str | None:
        namespace, key = NOTICE_BOARD.split("/")
        return self._published(machine, namespace).get(key)

    def uses_os_login(self, machine: Machine) -> bool:
        effective = machine.raw.get("resourceStatus", {}).get("effectiveInstanceMetadata", {})
        own = _metadata(machine.raw).get("enable-oslogin", "")
        return bool(effective.get("enableOsloginMetadataValue")) or own.upper() == "TRUE"

    def authorize(self, machine: Machine, line: str) -> None:
        metadata = _metadata(machine.raw)
        if line not in metadata.get("ssh-keys", ""):
            metadata["ssh-keys"] = f"{metadata.get('ssh-keys', '')}\n{line}".strip()
            body = {"fingerprint": machine.raw["metadata"]["fingerprint"], "items": _items(metadata)}
            self._change("POST", machine.zone, self._url(machine) + "/setMetadata", body)

    def own_requests(self, machine: Machine) -> Json:
        needed = {"permissions": ["compute.instances.delete", "compute.instances.stop"]}
        return {
            "delete": ["DELETE", self._url(machine)],
            "stop": ["POST", self._stop_url(machine)],
            "test": ["POST", self._url(machine) + "/testIamPermissions", needed],
            "role": "roles/compute.instanceAdmin.v1",
        }

    def _change(self, method: str, zone: str, url: str, body: Json | None = None) -> None:
        for error in self._outcome(zone, self._request(method, url, body)):
            raise _failure(zone, error)

    def _request(self, method: str, url: str, body: Json | None) -> Json:
        """The request id makes a repeat after a lost reply the same request."""
        return self._rest.call(method, url, body, requestId=str(uuid.uuid4()))

    def _outcome(self, zone: str, operation: Json) -> list[Json]:
        """Waits for an operation, and returns its errors."""
        while operation.get("status") != "DONE":
            asked = time.monotonic()
            wait_url = f"{self._base}/zones/{zone}/operations/{operation['name']}/wait"
            operation = self._rest.call("POST", wait_url, wait=OPERATION_WAIT)
            if operation.get("status") != "DONE":
                time.sleep(max(0.0, asked + 0.5 - time.monotonic()))
        return list(operation.get("error", {}).get("errors", []))

    def _published(self, machine: Machine, namespace: str) -> dict[str, str]:
        found = self._rest.find(self._url(machine) + "/getGuestAttributes", queryPath=f"{namespace}/") or {}
        return {item["key"]: item["value"] for item in found.get("queryValue", {}).get("items", [])}

    def _url(self, machine: Machine) -> str:
        return f"{self._base}/zones/{machine.zone}/instances/{machine.name}"

    def _stop_url(self, machine: Machine) -> str:
        url = self._url(machine) + "/stop"
        return with_query(url, discardLocalSsd=True) if catalog.LOCAL_SSD.fullmatch(machine.terms.shape) else url

    def _machine(self, item: Json) -> Machine:
        labels = item.get("labels", {})
        card = (item.get("networkInterfaces") or [{}])[0]
        return Machine(
            name=item["name"],
            kind="gce",
            project=self.project,
            zone=item["zone"].rpartition("/")[2],
            state=STATES.get(item["status"], "starting"),
            status=item["status"],
            terms=read_terms(_metadata(item).get(TERMS_KEY), labels),
            owner=labels.get(OWNER_LABEL, ""),
            started=timestamp(item.get("lastStartTimestamp") or item.get("creationTimestamp")) or time.time(),
            stopped=timestamp(item.get("lastStopTimestamp")),
            workers=[Worker(card.get("networkIP", ""), (card.get("accessConfigs") or [{}])[0].get("natIP"))],
            spared=item.get("scheduling", {}).get("instanceTerminationAction") == "STOP",
            raw=item,
        )


def _ending(action: str, machine_type: str) -> Json:
    ending: Json = {"instanceTerminationAction": action.upper()}
    if action == "stop" and catalog.LOCAL_SSD.fullmatch(machine_type):
        ending["onInstanceStopAction"] = {"discardLocalSsd": True}
    return ending


def _misfit(zone: str, message: str) -> OffsiteError | None:
    """If the message names a part of the order that is not to be had."""
    if re.search(r"does not exist in zone|zones/[^/]+/(accelerator|machine|disk)Types/\S+ was not found", message):
        return ZoneRefused(f"{zone} does not offer this machine.", message, code="not_offered")
    if re.search(r"features are not compatible|disk type cannot be used", message):
        hint = "Check `machine_type`, `disk_type` and --gpus against the message above."
        return OffsiteError("Google Cloud has no machine with these parts together.", message, hint, "cloud_refused")
    return network_failure(zone, message)


def _failure(zone: str, error: Json) -> OffsiteError:
    code = error.get("code", "")
    evidence = f"{code}: {error.get('message', '')}"
    is_short = code.startswith("ZONE_RESOURCE_POOL_EXHAUSTED")
    if not is_short and (misfit := _misfit(zone, evidence)):
        return misfit
    if is_short or code == "UNSUPPORTED_OPERATION":
        return ZoneRefused(f"{zone} is out of stock.", evidence, "Try again later.", "stock_out")
    if code == "QUOTA_EXCEEDED":
        hint = "Ask for more on the project's Quotas page."
        if "GPUS_ALL_REGIONS" in str(error):
            return OffsiteError("The project's GPU quota for all regions is used up.", evidence, hint, "quota")
        return ZoneRefused(f"The quota in {zone} is used up.", evidence, hint, "quota")
    return OffsiteError(
        "Google Cloud could not do it.", evidence, "`offsite vm list` shows what exists.", "cloud_refused"
    )


def _metadata(item: Json) -> dict[str, str]:
    return {entry["key"]: entry.get("value", "") for entry in item.get("metadata", {}).get("items", [])}


def _items(metadata: dict[str, str]) -> list[Json]:
    return [{"key": key, "value": value} for key, value in metadata.items()]
