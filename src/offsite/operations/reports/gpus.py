"""Who has which GPU."""

from msgspec.structs import replace

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.config.targets import target_record
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError
from offsite.shared.replies import HostGpus, Survey
from offsite.shared.schema import HoldRef


def _gpu_endpoints(workspace: Workspace, on: str | None) -> list[Endpoint]:
    """By default every configured or used host, and this machine if there is no other."""
    endpoints = workspace.endpoints(on) or ([] if on else workspace.endpoints("local"))
    hosts = {
        endpoint.transport: endpoint
        for endpoint in reversed(endpoints)
        if not endpoint.is_local or not workspace.provider_of(endpoint).makes_machines
    }
    return [endpoint for endpoint in endpoints if hosts.get(endpoint.transport) is endpoint]


def survey_host(workspace: Workspace, endpoint: Endpoint, hold: HoldRef | None = None) -> HostGpus:
    declared, host = replace(workspace.target_of(endpoint), hold=hold), hold["name"] if hold else endpoint.host
    target = target_record(declared)
    target["defaults"] = {"cluster": declared.defaults.get("cluster")}
    try:
        reply: Survey = workspace.channel(endpoint).call(requests.status.survey(target=target))
    except OffsiteError as error:
        why = " ".join([error.fact, *error.evidence.splitlines()[-2:]])
        return {"host": host, "target": endpoint.target, "reachable": False, "error": why, "gpus": []}
    return {"host": host, "target": endpoint.target, "reachable": True, **reply}


def places_to_survey(workspace: Workspace, on: str | None) -> list[tuple[Endpoint, HoldRef | None]]:
    holds = [target for target in workspace.find_targets(on) if target.hold] if on else []
    held = [(endpoint, target.hold) for target in holds for endpoint in workspace.provider(target).endpoints()]
    names = {target.hold["name"] for target in holds if target.hold}
    others = ",".join(name for name in on.split(",") if name.strip() not in names) if on else None
    hosts = [(endpoint, None) for endpoint in _gpu_endpoints(workspace, others)] if others or not holds else []
    return [*held, *hosts]


def survey(workspace: Workspace, on: str | None) -> list[HostGpus]:
    return all_of(lambda each: survey_host(workspace, *each), places_to_survey(workspace, on))
