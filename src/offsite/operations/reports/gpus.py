"""Who has which GPU."""

import msgspec

from offsite.channel.connection import open_channel
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import all_of
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError
from offsite.shared.wire import Json


def gpu_endpoints(workspace: Workspace, on: str | None) -> list[Endpoint]:
    """By default every configured or used host, and this machine if there is no other."""
    endpoints = workspace.endpoints(on) or ([] if on else workspace.endpoints("local"))
    hosts = {
        endpoint.ssh: endpoint
        for endpoint in reversed(endpoints)
        if endpoint.ssh or not workspace.provider_of(endpoint).makes_machines
    }
    return [endpoint for endpoint in endpoints if hosts.get(endpoint.ssh) is endpoint]


def survey_host(workspace: Workspace, endpoint: Endpoint) -> Json:
    """One entry of `offsite gpus --json`."""
    target = msgspec.to_builtins(workspace.target_of(endpoint))
    target["defaults"] = {"cluster": target["defaults"].get("cluster")}
    entry = {"host": endpoint.host, "target": endpoint.target, "reachable": True, "error": None, "gpus": []}
    try:
        return {**entry, **open_channel(endpoint).call("status.survey", target=target)}
    except OffsiteError as error:
        return {**entry, "reachable": False, "error": " ".join([error.fact, *error.evidence.splitlines()[-2:]])}


def survey(workspace: Workspace, on: str | None) -> list[Json]:
    return all_of(lambda endpoint: survey_host(workspace, endpoint), gpu_endpoints(workspace, on))
