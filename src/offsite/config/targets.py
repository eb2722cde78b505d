"""From what follows --on to targets."""

import re
from collections.abc import Mapping

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from offsite.shared.errors import UsageError
from offsite.shared.schema import TargetKeys

from .backends import backend_of, built_in
from .documents import Table
from .files import backends_for, target_keys
from .keys import Target
from .ssh_hosts import expand, is_pattern, ssh_config_path
from .text import suggestion
from .values import host_name, read_table


def make_target(name: str, table: Table, where: str) -> Target:
    """A configured target, its host patterns not yet expanded."""
    keys = target_keys(backends_for(table))
    own = read_table({key: value for key, value in table.items() if key in keys}, keys, where)
    configured = "kind" in own or name in built_in()
    kind = own.setdefault("kind", name if name in built_in() else "ssh")
    if kind == "ssh" and not own.get("hosts"):
        own["hosts"] = [host_name(name)]
    if own.get("hosts") and not backend_of(kind).takes_hosts:
        raise UsageError(f"{where}: a target of kind {kind} takes no `hosts`.", hint='Remove it, or set kind = "ssh".')
    defaults = {key: value for key, value in table.items() if key not in keys}
    return with_keys(Target(name=name, kind=kind, configured=configured, defaults=defaults), own)


def with_keys(target: Target, keys: Mapping[str, object]) -> Target:
    common = {key: value for key, value in keys.items() if key in Target.__struct_fields__}
    others = {key: value for key, value in keys.items() if key not in common}
    return replace(target, **common | {"backend_keys": target.backend_keys | others})


def keys_of(target: Target) -> Table:
    """Every key in one table, with the defaults of the built-in back ends and of its own."""
    keys: Table = {}
    for backend in (*built_in().values(), backend_of(target.kind)):
        keys |= asdict(backend.target(name="", kind=""))
    keys |= target.backend_keys | asdict(target)
    del keys["backend_keys"]
    return keys


def target_record(target: Target) -> TargetKeys:
    """What a host is told. The job's keys are complete without the target's defaults for them."""
    record: TargetKeys = to_builtins(keys_of(target) | {"defaults": {}})
    record["machine_class"] = backend_of(target.kind).machine_class
    record["runs_images"] = backend_of(target.kind).runs_images
    return record


def with_hosts(target: Target, aliases: list[str]) -> Target:
    hosts = expand(target.hosts, aliases)
    if target.hosts and not hosts:  # no hosts at all would mean this machine
        known = f"It names: {', '.join(aliases[:20])}" if aliases else "It names no host."
        fact = f"No host in {ssh_config_path()} matches {', '.join(target.hosts)}."
        raise UsageError(fact, known, "Add a `Host` entry there, or give the host's full name.")
    return replace(target, hosts=hosts)


def find_host(name: str, targets: dict[str, Target], aliases: list[str]) -> Target:
    """The target for a name that no configured target has."""
    known = list(dict.fromkeys([*aliases, *(host for target in targets.values() for host in target.hosts)]))
    if name in built_in() and name != "ssh" and name not in known:
        return make_target(name, {}, name)
    if is_pattern(host_name(name)):
        bare = with_hosts(Target(name=name, kind="ssh", hosts=[name], configured=False), known)
    else:
        host = _full_name(name, known)
        bare = Target(name=host, kind="ssh", hosts=[host], configured=False)
    owners = [target for target in targets.values() if set(bare.hosts) <= set(target.hosts)]
    if not owners:
        return bare
    return replace(owners[0], hosts=[host for host in owners[0].hosts if host in bare.hosts])


def _full_name(name: str, known: list[str]) -> str:
    if name in known:
        return name
    user, at, ending = name.rpartition("@")
    endings = [host for host in known if host.lower().endswith(ending.lower())]
    # `1` means gpu-1 rather than gpu-11.
    whole = [host for host in endings if not re.search(r"\d\d$|[a-z][a-z]$", host.lower()[: -len(ending)] + ending[0])]
    matches = [host for host in endings if host.lower() == ending.lower()] or whole or endings
    if len(matches) > 1:
        raise UsageError(f"Several hosts end in {ending}.", ", ".join(matches), "Give more of the name.")
    if matches:
        return user + at + matches[0].rpartition("@")[2] if at else matches[0]
    if ending.isdigit():  # ssh would read it as an address
        raise UsageError(f"No host in {ssh_config_path()} ends in {ending}.", hint=suggestion(ending, known[:20]))
    return name
