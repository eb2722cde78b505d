"""Holds as targets: `--on dev` is the cluster on which dev is held, with the hold's name beside it."""

import contextlib
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from offsite.channel import requests
from offsite.channel.client import Client
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.config.keys import Target
from offsite.shared.schema import RunStatus


def inside(target: Target, hold: RunStatus) -> Target:
    return replace(target, hold={"project": hold["project"], "name": hold["name"]})


def best_hold(name: str, seen: Iterable[tuple[Endpoint, RunStatus]]) -> tuple[Endpoint, RunStatus] | None:
    holds = [(endpoint, status) for endpoint, status in seen if status["name"] == name and status.get("is_hold")]
    return max(holds, key=lambda each: (not each[1]["ended"], each[1]["launched_at"]), default=None)


def ask_for(name: str, project: str, client: Client, endpoints: Sequence[Endpoint]) -> list[tuple[Endpoint, RunStatus]]:
    """For a hold that was made from another machine. The name may as well be a host's, so nobody is prompted."""

    def ask(endpoint: Endpoint) -> list[tuple[Endpoint, RunStatus]]:
        with contextlib.closing(client.connect(endpoint)) as channel:
            channel.may_prompt = False
            updates = channel.stream(requests.status.named(project=project, name=name))
            return [(endpoint, status) for update, _ in updates for status in update["views"]]

    return [each for answer in in_parallel(ask, endpoints) if isinstance(answer, list) for each in answer]
