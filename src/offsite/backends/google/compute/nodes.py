"""TPU VMs, made directly or through a queued resource of the same name."""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Iterator
from importlib import resources

from offsite.agent.backup.upload import NOTICE_BOARD
from offsite.backends.google import gcloud
from offsite.backends.google.agent import deadline
from offsite.backends.google.agent.rest import ApiError, Rest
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
    polls,
    read_terms,
    timestamp,
)
from offsite.shared.errors import OffsiteError
from offsite.shared.wire import Json

from .machine_request import Order
from .network import network_failure, network_paths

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


class Nodes:
    def __init__(self, rest: Rest, project: str) -> None:
        self.project = project
        self._rest = rest
        self._api = gcloud.endpoint("tpu") + "v2/"

    def body(self, order: Order, zone: str, key_line: str) -> Json:
        assert order.tpu
        target, terms = order.target, order.terms
        ending = self._requests(zone, order.name, target.queued)[terms.at_deadline]
        script = resources.files("offsite.backends.google.agent").joinpath("deadline.py").read_text(encoding="utf-8")
        metadata = order.metadata(key_line)
        metadata["startup-script"] = "#!/usr/bin/env python3\n" + script
        metadata[deadline.ATTRIBUTE] = _deadline_plan(terms.lifetime, *ending)
        node: Json = {
            "acceleratorType": order.tpu.type,
            "runtimeVersion": target.runtime or order.tpu.runtime,
            "labels": order.labels,
            "metadata": metadata,
            "networkConfig": network_paths(target, self.project, zone) | {"enableExternalIps": not target.iap},
            "serviceAccount": {"scope": order.scopes} | ({"email": email} if (email := target.service_account) else {}),
        }
        if not target.queued:
            return node | {"schedulingConfig": {"spot": terms.spot}}
        spec = {"parent": f"projects/{self.project}/locations/{zone}", "nodeId": order.name, "node": node}
        request: Json = {"tpu": {"nodeSpec": [spec]}, "queueingPolicy": {"validUntilDuration": f"{QUEUE_WAIT}s"}}
        return request | ({"spot": {}} if terms.spot else {})

    def create(self, order: Order, zone: str, key_line: str) -> None:
        if order.target.queued:
            collection, query = "queuedResources", {"queuedResourceId": order.name, "requestId": str(uuid.uuid4())}
        else:
            collection, query = "nodes", {"nodeId": order.name}
        body, operation = self.body(order, zone, key_line), {"done": True}
        try:
            operation = self._rest.call("POST", self._url(zone, collection), body, 0.0, **query)
        except ApiError as error:
            # Nodes take no request id: after a lost reply, the repeat meets the node that the first request made.
            existing = self.get(zone, order.name) if error.status == 409 or error.exhausted else None
            if not existing or existing.terms.id != order.terms.id:
                if error.exhausted:
                    raise _failure(zone, {"code": 8, "message": error.message}) from None
                if error.bars_zone:
                    raise closed_zone(zone, error) from None
                raise (error.status in (400, 404) and _misfit(zone, error.message)) or error from None
        with accepted():
            self._await(zone, operation)
            self._await_node(zone, order.name)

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
        found = self._rest.find(self._url(zone, "nodes", name)) or self._rest.find(
            self._url(zone, "queuedResources", name)
        )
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
                if not error.bars_zone:
                    raise
                closed.append(closed_zone(zone, error))
        if closed and len(closed) == len(zones):
            raise OffsiteError(closed[0].fact, closed[0].evidence, closed[0].hint, "permission_denied")
        return [machine for machine in found.values() if machine.terms.id]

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
        if machine.terms.at_deadline == "delete" and not machine.spared:
            plan = _deadline_plan(machine.terms.lifetime, *self.own_requests(machine)["stop"])
            # A refusal must not bar the way to the results. The caretaker also stops it ahead of its deadline.
            with contextlib.suppress(ApiError):
                self._set_metadata(machine, deadline.ATTRIBUTE, plan)
        self._change("POST", machine.zone, self._url(machine.zone, "nodes", machine.name) + ":start", {})

    def identities(self, machine: Machine) -> list[Identity]:
        found = []
        for values in self._published(machine):
            keys = [f"{key} {value}" for key, value in values.items() if key.startswith(("ssh-", "ecdsa-"))]
            found.append(Identity(keys, values.get("hostname", "")))
        return found if len(found) == len(machine.workers) and all(each.host_keys for each in found) else []

    def notices(self, machine: Machine) -> str | None:
        return next((values.get(NOTICE_BOARD.split("/")[1]) for values in self._published(machine)), None)

    def uses_os_login(self, machine: Machine) -> bool:
        setting = machine.raw.get("metadata", {}).get("enable-oslogin")
        if setting is None:
            try:
                project = self._rest.call("GET", f"{gcloud.endpoint('compute')}projects/{self.project}")
            except ApiError as error:
                if error.status != 403:
                    raise
                return False  # the TPU roles do not include reading the project; off is Google's default
            items = project.get("commonInstanceMetadata", {}).get("items", [])
            setting = next((item["value"] for item in items if item["key"] == "enable-oslogin"), "")
        return bool(setting.upper() == "TRUE")

    def authorize(self, machine: Machine, line: str) -> None:
        metadata = machine.raw.get("metadata", {})
        if line not in metadata.get("ssh-keys", ""):
            self._set_metadata(machine, "ssh-keys", f"{metadata.get('ssh-keys', '')}\n{line}".strip())

    def own_requests(self, machine: Machine) -> Json:
        queued = "queuedResource" in machine.raw or "tpu" in machine.raw
        # TPUs have no call that tests a permission. Deleting a name that nothing has gives 404 if allowed, else 403.
        unused = self._requests(machine.zone, f"offsite-test-{uuid.uuid4().hex}", queued)["delete"]
        return {
            **self._requests(machine.zone, machine.name, queued),
            "test": [*unused, None],
            "role": "roles/tpu.admin",
        }

    def _set_metadata(self, machine: Machine, key: str, value: str) -> None:
        body = {"metadata": machine.raw.get("metadata", {}) | {key: value}}
        self._change("PATCH", machine.zone, self._url(machine.zone, "nodes", machine.name), body, updateMask="metadata")

    def _published(self, machine: Machine) -> list[dict[str, str]]:
        try:
            reply = self._rest.call("POST", self._url(machine.zone, "nodes", machine.name) + ":getGuestAttributes", {})
        except ApiError as error:
            if error.status == 404:
                return []
            raise
        workers = (worker.get("queryValue", {}).get("items", []) for worker in reply.get("guestAttributes", []))
        return [{item["key"]: item["value"] for item in items} for items in workers]

    def _requests(self, zone: str, name: str, queued: bool) -> dict[str, list[str]]:
        node = self._url(zone, "nodes", name)
        delete = self._url(zone, "queuedResources", name) + "?force=true" if queued else node
        return {"delete": ["DELETE", delete], "stop": ["POST", node + ":stop"]}

    def _change(self, method: str, zone: str, url: str, body: Json | None = None, **query: str) -> None:
        self._await(zone, self._rest.call(method, url, body, 0.0, **query))

    def _await(self, zone: str, operation: Json) -> None:
        for _ in polls():
            if not operation.get("done"):
                operation = self._rest.call("GET", self._api + operation["name"])
            if "error" in operation:
                raise _failure(zone, operation["error"])
            if operation.get("done"):
                return

    def _list(self, zone: str, collection: str) -> Iterator[Json]:
        return (item for page in self._rest.pages(self._url(zone, collection)) for item in page.get(collection, []))

    def _url(self, zone: str, *rest: str) -> str:
        return "/".join((f"{self._api}projects/{self.project}/locations/{zone}", *rest))

    def _machine(self, item: Json) -> Machine:
        """From a node, or from a queued resource that has none."""
        if isinstance(item.get("state"), dict):
            node = (item.get("tpu", {}).get("nodeSpec") or [{}])[0].get("node", {})
            status = item["state"].get("state", "")
            state = REQUEST_STATES.get(status, "queued")
        else:
            node, status = item, item.get("state", "")
            state = STATES.get(status, "starting")
        labels = node.get("labels", {})
        endpoints = item.get("networkEndpoints", [])
        return Machine(
            name=item["name"].split("/")[5],
            kind="tpu",
            project=self.project,
            zone=item["name"].split("/")[3],
            state=state,
            status=status,
            terms=read_terms(node.get("metadata", {}).get(TERMS_KEY) if ID_LABEL in labels else None, labels),
            owner=labels.get(OWNER_LABEL, ""),
            started=timestamp(item.get("createTime")) or time.time(),
            workers=[
                Worker(each.get("ipAddress", ""), each.get("accessConfig", {}).get("externalIp")) for each in endpoints
            ],
            spared=":stop" in node.get("metadata", {}).get(deadline.ATTRIBUTE, ""),
            raw=item,
        )


def _deadline_plan(seconds: float, method: str, url: str) -> str:
    return json.dumps({"seconds": seconds, "method": method, "url": url})


def _misfit(zone: str, message: str) -> OffsiteError | None:
    """If the message names a part of the order that is not to be had."""
    if re.search(r"(?i)accelerator.* (not found|not supported|not available|unsupported)", message):
        return ZoneRefused(f"{zone} does not offer this TPU.", message, code="not_offered")
    return network_failure(zone, message)


def _failure(zone: str, error: Json) -> OffsiteError:
    evidence = f"code {error.get('code')}: {error.get('message', '')}"
    if error.get("code") not in TRY_ELSEWHERE:
        return _misfit(zone, evidence) or OffsiteError(
            "Google Cloud could not do it.", evidence, "`offsite vm list` shows what exists.", "cloud_refused"
        )
    if "quota" in evidence.lower():
        code = "quota" if "PerRegion" in evidence else "zone_quota"
        return ZoneRefused(f"The TPU quota in {zone} is used up.", evidence, "Ask for more on the Quotas page.", code)
    return ZoneRefused(f"{zone} is out of stock.", evidence, "Try again later, or set `queued = true`.", "stock_out")
