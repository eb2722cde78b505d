"""The machines that the user handles by name, across providers."""

from offsite.backends.provider import KeptMachine, MachineProvider, Provider
from offsite.channel.endpoint import Endpoint
from offsite.channel.parallel import in_parallel
from offsite.config.backends import built_in
from offsite.config.keys import Job
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.schema import Table

from .workspace import Workspace


def list_machines(workspace: Workspace, on: str | None) -> tuple[list[KeptMachine], list[OffsiteError]]:
    """Also what could not be listed."""
    known = [] if on else [provider for provider in workspace.providers() if isinstance(provider, MachineProvider)]
    providers = known or [_checked(provider) for provider in workspace.providers(on or ",".join(_kinds()))]
    machines: dict[str, KeptMachine] = {}
    errors = []
    for provider, answer in zip(providers, in_parallel(lambda each: each.list_machines(), providers), strict=True):
        listed, failures = ([], [answer]) if isinstance(answer, OffsiteError) else answer
        errors += failures
        for machine in listed:
            if machine.id not in machines or machine.status()["target"] == provider.target.name:
                machines[machine.id] = machine
    return list(machines.values()), errors


def find_machine(workspace: Workspace, name: str, on: str | None) -> KeptMachine:
    machines, errors = list_machines(workspace, on)
    named = [machine for machine in machines if machine.status()["name"] == name]
    if len(named) > 1:
        where = ", ".join("{target} in {zone}".format_map(machine.status()) for machine in named)
        raise UsageError(f"Several machines are called {name}.", where, "Add --on.", "ambiguous")
    if not named:
        hint = "`offsite vm list` shows those that offsite has made for you."
        raise errors[0] if errors else UsageError(f"There is no machine called {name}.", "", hint, "no_vm")
    return named[0]


def machine_endpoints(workspace: Workspace, name: str, on: str | None) -> list[Endpoint]:
    """One for each worker."""
    machine = find_machine(workspace, name, on)
    if endpoints := machine.endpoints():
        return endpoints
    raise UsageError(f"{name} is {machine.status()['state']}.", "", f"Try `offsite vm start {name}`.", "not_running")


def resolve_machine(workspace: Workspace, name: str, flags: Table) -> tuple[MachineProvider, Job]:
    """Who is to make a kept machine, and the job that asks for it."""
    config, wants_tpu = workspace.config, bool(flags.get("tpu"))
    kinds = [kind for kind in _kinds() if ("tpus" in built_in()[kind].supports) == wants_tpu]
    configured = [target.name for target in config.targets.values() if target.kind in kinds]
    if len(configured) > 1 and not flags.get("on"):
        raise UsageError("Several targets could make it.", ", ".join(configured), "Choose one with --on.")
    target = config.find_targets(flags.get("on") or (*configured, *kinds)[0])[0]
    job, target = config.build(target, {}, {**flags, "vm": name, "keep": True})
    return _checked(workspace.provider(target)), job


def _kinds() -> list[str]:
    return [backend.kind for backend in built_in().values() if "machines" in backend.supports]


def _checked(provider: Provider) -> MachineProvider:
    if not isinstance(provider, MachineProvider):
        kinds = " or ".join(f'"{kind}"' for kind in _kinds())
        raise UsageError("That target makes no machines.", "", f"Choose one whose kind is {kinds}.")
    return provider
