"""Who has which GPU."""

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.config.targets import target_record
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError
from offsite.shared.replies import HostGpus, Survey


def gpu_endpoints(workspace: Workspace, on: str | None) -> list[Endpoint]:
    """By default every configured or used host, and this machine if there is no other."""
    endpoints = workspace.endpoints(on) or ([] if on else workspace.endpoints("local"))
    hosts = {
        endpoint.transport: endpoint
        for endpoint in reversed(endpoints)
        if not endpoint.is_local or not workspace.provider_of(endpoint).makes_machines
    }
    return [endpoint for endpoint in endpoints if hosts.get(endpoint.transport) is endpoint]


def survey_host(workspace: Workspace, endpoint: Endpoint) -> HostGpus:
    declared = workspace.target_of(endpoint)
    target = target_record(declared)
    target["defaults"] = {"cluster": declared.defaults.get("cluster")}
    try:
        reply: Survey = workspace.channel(endpoint).call(requests.status.survey(target=target))
    except OffsiteError as error:
        why = " ".join([error.fact, *error.evidence.splitlines()[-2:]])
        return {"host": endpoint.host, "target": endpoint.target, "reachable": False, "error": why, "gpus": []}
    return {"host": endpoint.host, "target": endpoint.target, "reachable": True, **reply}


def survey(workspace: Workspace, on: str | None) -> list[HostGpus]:
    return all_of(lambda endpoint: survey_host(workspace, endpoint), gpu_endpoints(workspace, on))
