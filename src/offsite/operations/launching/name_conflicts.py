"""Finds the runs that already have the name that a launch wants."""

import contextlib
import time
from collections.abc import Sequence

from offsite.channel import requests
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import Pending
from offsite.operations.runs import find
from offsite.operations.runs.find import LocatedRun
from offsite.operations.runs.workspace import Workspace
from offsite.shared.wire import Json

from .placement import Pool

# A host that has nothing to do with this launch may hold it up no longer than this.
GLANCE_SECONDS = 2.0


class NameSearch:
    """The launch's own hosts answer in their probes. Where the name was last seen must answer too, and others may."""

    def __init__(self, workspace: Workspace, name: str, pools: Sequence[Pool], with_machines: bool) -> None:
        self.workspace, self.name, self.pools, self.with_machines = workspace, name, pools, with_machines
        self._probed = {endpoint.key for pool in pools for endpoint in pool.endpoints}
        self._deadline = time.monotonic() + GLANCE_SECONDS
        others = [endpoint for endpoint in workspace.fixed_endpoints() if endpoint.key not in self._probed]
        self._glances = {endpoint: Pending(self._glance, endpoint) for endpoint in others}

    def holders(self) -> list[LocatedRun]:
        workspace = self.workspace
        answers = [(endpoint, answer["existing"]) for pool in self.pools for endpoint, answer in pool.answers()]
        for endpoint, glance in self._glances.items():
            statuses = glance.outcome() if glance.ends_by(self._deadline) else None
            answers += [(endpoint, statuses)] if isinstance(statuses, list) else []
        holders = [
            found for endpoint, statuses in answers if statuses for found in find.accept(workspace, endpoint, statuses)
        ]
        answered = {endpoint.key for endpoint, _ in answers}
        elsewhere = [*find.last_seen_at(workspace, self.name), *self._machines()]
        holders += find.runs_named(workspace, self.name, [each for each in elsewhere if each.key not in answered]).runs
        return find.arrived(find.distinct(holders))

    def _glance(self, endpoint: Endpoint) -> list[Json]:
        with contextlib.closing(self.workspace.client.connect(endpoint)) as channel:
            channel.may_prompt = False
            items = channel.stream(requests.status.named(project=self.workspace.project.name, name=self.name))
            return [status for item, _ in items for status in item["views"]]

    def _machines(self) -> list[Endpoint]:
        workspace = self.workspace
        providers = {each.target.name: each for each in workspace.providers() if each.makes_machines}
        if providers:
            seen_at = {
                status["target"]
                for status in workspace.index.all_statuses()
                if status["name"].split("/")[0] == self.name
            }
            providers = {name: each for name, each in providers.items() if name in seen_at}
        providers |= {pool.resolved.target.name: pool.resolved.provider for pool in self.pools if not pool.endpoints}
        return [
            endpoint
            for each in providers.values()
            if self.with_machines
            for endpoint in workspace.adopt(each, each.endpoints())
        ]
