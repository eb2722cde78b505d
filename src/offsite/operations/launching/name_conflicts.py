"""Finds the runs that already have the name that a launch wants."""

import contextlib
import time
from collections.abc import Sequence

from offsite.channel.connection import Channel
from offsite.channel.endpoint import Place
from offsite.channel.parallel import Pending
from offsite.operations.runs import find
from offsite.operations.runs.find import Found
from offsite.operations.runs.workspace import Workspace
from offsite.shared.wire import Json

from .placement import Pool

# A host that has nothing to do with this launch may hold it up no longer than this.
GLANCE_SECONDS = 2.0


class NameSearch:
    """The launch's own hosts answer in their probes. Where the name was last seen must answer too, and others may."""

    def __init__(self, workspace: Workspace, name: str, pools: Sequence[Pool], with_machines: bool) -> None:
        self.workspace, self.name, self.pools, self.with_machines = workspace, name, pools, with_machines
        self._probed = {place.key for pool in pools for place in pool.places}
        self._deadline = time.monotonic() + GLANCE_SECONDS
        others = [place for place in workspace.standing_places() if place.key not in self._probed]
        self._glances = {place: Pending(self._glance, place) for place in others}

    def holders(self) -> list[Found]:
        workspace = self.workspace
        answers = [(place, answer["existing"]) for pool in self.pools for place, answer in pool.answers()]
        for place, glance in self._glances.items():
            views = glance.outcome() if glance.ends_by(self._deadline) else None
            answers += [(place, views)] if isinstance(views, list) else []
        holders = [found for place, views in answers if views for found in find.accept(workspace, place, views)]
        answered = {place.key for place, _ in answers}
        elsewhere = [*find.last_seen_at(workspace, self.name), *self._machines()]
        holders += find.runs_named(workspace, self.name, [each for each in elsewhere if each.key not in answered]).runs
        return find.arrived(find.distinct(holders))

    def _glance(self, place: Place) -> list[Json]:
        with contextlib.closing(Channel(place)) as channel:
            channel.may_prompt = False
            items = channel.stream("status.named", project=self.workspace.project.name, name=self.name)
            return [view for item, _ in items for view in item["views"]]

    def _machines(self) -> list[Place]:
        workspace = self.workspace
        providers = {each.target.name: each for each in workspace.providers() if each.makes_machines}
        if providers:
            seen_at = {
                view["target"] for view in workspace.index.all_views() if view["name"].split("/")[0] == self.name
            }
            providers = {name: each for name, each in providers.items() if name in seen_at}
        providers |= {pool.draft.target.name: pool.draft.provider for pool in self.pools if not pool.places}
        return [
            place for each in providers.values() if self.with_machines for place in workspace.adopt(each, each.places())
        ]
