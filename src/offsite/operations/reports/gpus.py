"""Who has which GPU."""

import msgspec

from offsite.channel.connection import open_channel
from offsite.channel.endpoint import Place
from offsite.channel.parallel import all_of
from offsite.operations.runs.workspace import Workspace
from offsite.shared.errors import OffsiteError
from offsite.shared.wire import Json


def gpu_places(workspace: Workspace, on: str | None) -> list[Place]:
    """By default every configured or used host, and this machine if there is no other."""
    places = workspace.places(on) or ([] if on else workspace.places("local"))
    hosts = {
        place.ssh: place for place in reversed(places) if place.ssh or not workspace.provider_of(place).makes_machines
    }
    return [place for place in places if hosts.get(place.ssh) is place]


def survey_host(workspace: Workspace, place: Place) -> Json:
    """One entry of `offsite gpus --json`."""
    target = msgspec.to_builtins(workspace.target_of(place))
    target["defaults"] = {"cluster": target["defaults"].get("cluster")}
    entry = {"host": place.host, "target": place.target, "reachable": True, "error": None, "gpus": []}
    try:
        return {**entry, **open_channel(place).call("status.survey", target=target)}
    except OffsiteError as error:
        return {**entry, "reachable": False, "error": " ".join([error.fact, *error.evidence.splitlines()[-2:]])}


def survey(workspace: Workspace, on: str | None) -> list[Json]:
    return all_of(lambda place: survey_host(workspace, place), gpu_places(workspace, on))
