"""A project as one command sees it: its configuration, its index, and the hosts where its runs may be."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from offsite.backends.hosts import SSH
from offsite.backends.provider import Provider, provider_for
from offsite.channel.client import Client
from offsite.channel.connection import Channel
from offsite.channel.endpoint import Endpoint
from offsite.config.backends import backend_of
from offsite.config.keys import Target
from offsite.config.load import load
from offsite.config.targets import keys_of, with_keys
from offsite.shared import paths
from offsite.shared.errors import UsageError
from offsite.shared.schema import Location, Table

from .index import Index
from .names import NAME

if TYPE_CHECKING:
    from offsite.backends.bucket_runs import BucketRuns

BucketKeys = tuple[str, str | None]  # `archive` and `s3_endpoint`


class Workspace:
    def __init__(self, client: Client, cwd: Path | None = None) -> None:
        self.client = client
        self.config = load(cwd)
        self.project = self.config.project
        self.index = Index(self.project.name, client.lock("index"))
        self._providers: dict[Endpoint, Provider] = {}
        self._buckets: dict[BucketKeys, BucketRuns] = {}

    def channel(self, endpoint: Endpoint) -> Channel:
        return self.client.channel(endpoint)

    def provider(self, target: Target) -> Provider:
        provider = provider_for(target, self.project.name, self.client)
        provider.find_file = self.config.find_file
        return provider

    def provider_of(self, endpoint: Endpoint) -> Provider:
        if endpoint not in self._providers:
            self._providers[endpoint] = self.provider(self.target_of(endpoint))
        return self._providers[endpoint]

    def adopt(self, provider: Provider, endpoints: list[Endpoint]) -> list[Endpoint]:
        """Notes which provider these endpoints came from."""
        self._providers.update(dict.fromkeys(endpoints, provider))
        return endpoints

    def bucket(self, keys: BucketKeys, timeout: float = 10.0) -> "BucketRuns":
        from offsite.backends.bucket_runs import BucketRuns

        if keys not in self._buckets:
            self._buckets[keys] = bucket = BucketRuns(*keys, timeout, self.project.name, self.client)
            self.adopt(bucket, [bucket.local])
        return self._buckets[keys]

    def buckets(self, url: str | None = None, on: str | None = None) -> "list[BucketRuns]":
        """Those that the configuration names, or a launch from here has used. A record never adds one."""
        targets = list(self.config.targets.values())
        for table in self._tables_with_archive():
            for target in self.config.targets.values():
                with contextlib.suppress(UsageError):
                    targets.append(self.config.build(target, table, {})[1])
        named = {keys: target.timeout for target in targets if (keys := bucket_of(target))}
        named |= {keys: 10.0 for keys in self.index.buckets() if keys not in named}
        if on and named:  # the others may be slow to answer
            asked = self.find_targets(on)
            places = {place for target in asked for place in (target.name, *target.hosts)}
            there = (target for target in targets if not places.isdisjoint([target.name, *target.hosts]))
            urls = {keys[0] for target in there if (keys := bucket_of(target))}
            seen = self.index.all_statuses()
            urls |= {each.get("_bucket", "") for each in seen if not places.isdisjoint([each["target"], each["host"]])}
            named = {keys: timeout for keys, timeout in named.items() if keys[0] in urls}
        return [self.bucket(keys, timeout) for keys, timeout in named.items() if url in (None, keys[0])]

    def _tables_with_archive(self) -> list[Table]:
        tables = []
        for name in self.config.job_names:
            with contextlib.suppress(UsageError):
                table = self.config.job_table(name)
                tables += [table] * any("archive" in each for each in (table, *table.get("per_target", {}).values()))
        return tables

    def remember(self, provider: Provider, endpoint: Endpoint | None = None) -> None:
        """Before anything is started there, so that it is found even if this client is killed."""
        if provider.makes_machines:
            self.index.remember_target(_identity(provider.target), msgspec.to_builtins(keys_of(provider.target)))
        elif endpoint:
            self.index.remember_endpoint(endpoint)

    def target_of(self, endpoint: Endpoint) -> Target:
        """Today's keys for the endpoint's target, narrowed to its host."""
        if endpoint in self._providers and self._providers[endpoint].makes_machines:
            return self._providers[endpoint].target
        target = self.config.targets.get(endpoint.target)
        if target is None or target.kind != endpoint.kind:
            is_bare = endpoint.kind == SSH.kind  # and so may turn out to have a scheduler
            target = Target(name=endpoint.target, kind=endpoint.kind, configured=not is_bare)
            target.scratch, target.timeout = endpoint.scratch, endpoint.timeout
        return msgspec.structs.replace(target, hosts=[] if endpoint.is_local else [endpoint.host], root=endpoint.root)

    def home_target(self, endpoint: Endpoint, recorded: Location) -> Target:
        """As `target_of`, for the target that a run was launched on: several can share one login and root."""
        name = recorded["target"]
        if name != endpoint.target and not self.provider_of(endpoint).makes_machines:
            with contextlib.suppress(UsageError):
                provider = self.provider(self.config.find_targets(name)[0])
                own = [] if provider.makes_machines else provider.endpoints()
                endpoint = next((each for each in own if (each.target, each.key) == (name, endpoint.key)), endpoint)
        return self.target_of(endpoint)

    def find_targets(self, on: str | None) -> list[Target]:
        """As the configuration finds them, but a name may also be that of a hold."""
        return self.config.find_targets(on, self._hold_named)

    def _hold_named(self, name: str) -> Target | None:
        from . import holds

        used = self.index.endpoints()
        seen = [(endpoint, status) for endpoint in used for status in self.index.statuses(endpoint)]
        found = holds.best_hold(name, seen)
        if not found and self._may_be_unseen_hold(name, used):
            targets = [each for each in self.config.targets.values() if "scheduler" in backend_of(each.kind).supports]
            clusters = _each_once([endpoint for each in targets for endpoint in self.provider(each).endpoints()])
            found = holds.best_hold(name, holds.ask_for(name, self.project.name, self.client, clusters))
        return holds.inside(self.home_target(found[0], found[1]["_place"]), found[1]) if found else None

    def _may_be_unseen_hold(self, name: str, used: list[Endpoint]) -> bool:
        """Not if it has served as a host, or is the ending of one."""
        if not NAME.fullmatch(name) or any(endpoint.host == name for endpoint in used):
            return False
        try:
            return self.config.find_targets(name)[0].hosts == [name]
        except UsageError:
            return True

    def providers(self, on: str | None = None) -> list[Provider]:
        """Those that `on` names, else all that are configured or have made machines for this project."""
        if on:
            return [self.provider(target) for target in self.find_targets(on)]
        targets = list(self.config.targets.values())
        for keys in self.index.machine_targets():
            # Not configured, so that a refusal there is no error.
            used = with_keys(Target(name="", kind=""), {**keys, "configured": False})
            if _identity(used) not in map(_identity, targets):
                targets.append(used)
        return [self.unnamed(self.provider(target)) for target in targets]

    def unnamed(self, provider: Provider) -> Provider:
        """For a command with no --on. Looking around in a stranger's project must not run the stranger's image."""
        if self.config.project_chooses_image(provider.target):
            provider.may_run_image = any(each.target == provider.target.name for each in self.index.endpoints())
        return provider

    def endpoints(self, on: str | None = None) -> list[Endpoint]:
        """Each login and root once."""
        endpoints = [endpoint for each in self.providers(on) for endpoint in self.adopt(each, each.endpoints())]
        hosts = {endpoint.transport for endpoint in endpoints}
        endpoints += [endpoint for endpoint in self.index.endpoints() if not on or endpoint.transport in hosts]
        return _each_once(endpoints if on else endpoints + self._local_if_used())

    def fixed_endpoints(self) -> list[Endpoint]:
        """As `endpoints`, less cloud machines, which it would take a request to list."""
        configured = [endpoint for each in self.providers() if not each.makes_machines for endpoint in each.endpoints()]
        return _each_once([*configured, *self.index.endpoints(), *self._local_if_used()])

    def endpoint_of(self, location: Location) -> Endpoint:
        """The endpoint that a record names. How to reach it is never taken from the record."""
        for candidates in (self._providers.copy, self.index.endpoints, self.endpoints):
            for endpoint in candidates():
                if (endpoint.host, endpoint.root) == (location["host"], location["root"]):
                    return endpoint
        target = self.config.find_targets(location["host"])[0]
        endpoints = self.provider(target).endpoints()
        if not endpoints:
            raise UsageError(f"{location['host']} is no longer there.", code="no_host")
        return endpoints[0]

    def _local_if_used(self) -> list[Endpoint]:
        (local,) = self.provider(self.config.find_targets("local")[0]).endpoints()
        return [local] if os.path.isdir(paths.project_folder(os.path.expanduser(local.root), self.project.name)) else []


def bucket_of(target: Target) -> BucketKeys | None:
    """If its archive is in one of the stores that serve every kind of target."""
    if not target.archive or "://" not in target.archive:
        return None
    from offsite.shared.stores import package_of

    return (target.archive.rstrip("/"), target.s3_endpoint) if package_of(target.archive) else None


def _identity(target: Target) -> tuple[str, object]:
    return target.name, target.backend_keys.get(backend_of(target.kind).account_key or "")


def _each_once(endpoints: list[Endpoint]) -> list[Endpoint]:
    """One with another package's scheduler goes before the others, whose agents could not ask that scheduler."""
    first: dict[object, Endpoint] = {}
    for endpoint in endpoints:
        if endpoint.key not in first or (endpoint.agent_package and not first[endpoint.key].agent_package):
            first[endpoint.key] = endpoint
    return list(first.values())
