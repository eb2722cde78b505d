"""A project as one command sees it: its configuration, its index, and the places where its runs may be."""

import contextlib
import os
from pathlib import Path

import msgspec

from offsite.backends import provider_for
from offsite.backends.provider import Provider
from offsite.channel.endpoint import Place
from offsite.config.keys import Target
from offsite.config.load import load
from offsite.shared import paths
from offsite.shared.errors import UsageError
from offsite.shared.wire import Json

from .index import Index


class Workspace:
    def __init__(self, cwd: Path | None = None) -> None:
        self.config = load(cwd)
        self.project = self.config.project
        self.index = Index(self.project.name)
        self._providers: dict[Place, Provider] = {}

    def provider(self, target: Target) -> Provider:
        return provider_for(target, self.project.name)

    def provider_of(self, place: Place) -> Provider:
        if place not in self._providers:
            self._providers[place] = self.provider(self.target_of(place))
        return self._providers[place]

    def adopt(self, provider: Provider, places: list[Place]) -> list[Place]:
        """Notes which provider these places came from."""
        self._providers.update(dict.fromkeys(places, provider))
        return places

    def remember(self, provider: Provider, place: Place | None = None) -> None:
        """Before anything is started there, so that it is found even if this client is killed."""
        if provider.makes_machines:
            self.index.remember_target(msgspec.to_builtins(provider.target))
        elif place:
            self.index.remember_place(place)

    def target_of(self, place: Place) -> Target:
        """Today's keys for the place's target, narrowed to its host."""
        if place in self._providers and self._providers[place].makes_machines:
            return self._providers[place].target
        target = self.config.targets.get(place.target)
        if target is None or target.kind != place.kind:
            kind = {"name": place.target, "kind": place.kind, "configured": place.kind != "ssh"}
            target = msgspec.convert(kind, Target)
            target = msgspec.structs.replace(target, scratch=place.scratch, timeout=place.timeout)
        return msgspec.structs.replace(target, hosts=[place.host] if place.ssh else [], root=place.root)

    def home_target(self, place: Place, recorded: Json) -> Target:
        """As `target_of`, for the target that a run was launched on: several can share one login and root."""
        name = recorded["target"]
        if name != place.target and not self.provider_of(place).makes_machines:
            with contextlib.suppress(UsageError):
                provider = self.provider(self.config.find_targets(name)[0])
                own = [] if provider.makes_machines else provider.places()
                place = next((each for each in own if (each.target, each.key) == (name, place.key)), place)
        return self.target_of(place)

    def providers(self, on: str | None = None) -> list[Provider]:
        """Those that `on` names, else all that are configured or have made machines for this project."""
        if on:
            return [self.provider(target) for target in self.config.find_targets(on)]
        targets = list(self.config.targets.values())
        for keys in self.index.machine_targets():
            used = msgspec.convert({**keys, "configured": False}, Target)  # so a refusal there is no error
            if not any((t.name, t.gcp_project) == (used.name, used.gcp_project) for t in targets):
                targets.append(used)
        return [self.provider(target) for target in targets]

    def places(self, on: str | None = None) -> list[Place]:
        """Each login and root once."""
        places = [place for provider in self.providers(on) for place in self.adopt(provider, provider.places())]
        hosts = {place.ssh for place in places}
        places += [place for place in self.index.places() if not on or place.ssh in hosts]
        return _each_once(places if on else places + self._local_if_used())

    def standing_places(self) -> list[Place]:
        """As `places`, less cloud machines, which it would take a request to list."""
        configured = [place for each in self.providers() if not each.makes_machines for place in each.places()]
        return _each_once([*configured, *self.index.places(), *self._local_if_used()])

    def place_of(self, description: Json) -> Place:
        """The place that a record names. How to reach it is never taken from the record."""
        for candidates in (self._adopted, self.index.places, self.places):
            for place in candidates():
                if (place.host, place.root) == (description["host"], description["root"]):
                    return place
        target = self.config.find_targets(str(description["host"]))[0]
        places = self.provider(target).places()
        if not places:
            raise UsageError(f"{description['host']} is no longer there.", code="no_host")
        return places[0]

    def _adopted(self) -> list[Place]:
        return list(self._providers)

    def _local_if_used(self) -> list[Place]:
        (local,) = self.provider(self.config.find_targets("local")[0]).places()
        return [local] if os.path.isdir(paths.project_folder(os.path.expanduser(local.root), self.project.name)) else []


def _each_once(places: list[Place]) -> list[Place]:
    first: dict[object, Place] = {}
    for place in places:
        first.setdefault(place.key, place)
    return list(first.values())
