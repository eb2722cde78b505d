"""Machines that the user handles by name: what `offsite vm` does."""

from typing import TYPE_CHECKING, NamedTuple

import msgspec

from offsite.channel.parallel import in_parallel
from offsite.channel.reporter import Reporter
from offsite.shared.errors import OffsiteError, UsageError
from offsite.shared.wire import Json

from . import GCE, TPU
from .agent.rest import ApiError
from .compute.machine_request import Order, check_name
from .machine import Machine
from .provider import GoogleProvider, how_to_reach
from .requests import cloud

if TYPE_CHECKING:
    from offsite.operations.runs.workspace import Workspace


class Owned(NamedTuple):
    provider: GoogleProvider
    machine: Machine

    def public(self) -> Json:
        machine, terms = self.machine, self.machine.terms
        return {
            "name": machine.name,
            "kind": machine.kind,
            "target": terms.target,
            "project": machine.project,
            "zone": machine.zone,
            "state": machine.state,
            "status": machine.status,
            "machine_type": terms.shape,
            "workers": [msgspec.to_builtins(worker) for worker in machine.workers],
            "spot": terms.spot,
            "kept": terms.keep,
            "archive": terms.archive,
            "started_at": machine.started,
            "deadline": machine.started + terms.lifetime if machine.billing else None,
            "at_deadline": "stop" if machine.spared else terms.at_deadline,
            "price_per_hour": terms.hourly,
            "disk_price_per_month": round(terms.disk_monthly, 2) or None,
            "cost": machine.cost_so_far(),
        }

    def start(self, reporter: Reporter) -> "Owned":
        provider = self.provider
        was_opaque = provider.saved.is_opaque(self.machine)
        machine, _ = provider.machines.await_ready(self.machine, reporter)
        if was_opaque:  # no later command could find its runs
            statuses = provider.machines.ask(machine, cloud.runs())[0]
            own = [status for status in statuses if status.get("ended") and status["project"] == provider.project]
            provider.saved.copy_all(machine, own, reporter)
        if not machine.terms.keep:
            reporter.note(f"{machine.name} is not a kept machine, so it stops again unless `offsite pull` needs it.")
        return self._replace(machine=machine)

    def stop(self, reporter: Reporter) -> "Owned":
        machine, machines = self.machine, self.provider.machines
        if not machine.terms.can_stop:
            evidence = "Google stops only TPUs that have one worker and are neither spot nor queued."
            raise UsageError(f"{machine.name} cannot stop.", evidence, f"Use `offsite vm delete {machine.name}`.")
        if machine.state == "stopped":
            return self
        if trouble := machines.wind_up(machine):
            reporter.note(f"The runs on {machine.name} may not be saved. {trouble}")
        return self._replace(machine=machines.stop(machine, reporter))

    def delete(self, reporter: Reporter, force: bool) -> None:
        """Whoever has a bucket counts on it, so losing what it lacks takes `force`."""
        machine, machines = self.machine, self.provider.machines
        trouble = machines.wind_up(machine)
        if machine.terms.archive and not force:
            if machine.state != "running" and machine.terms.can_stop:
                try:
                    names = ", ".join(self.provider.saved.unsaved(machine))
                    trouble = names and f"The upload of {names} to {machine.terms.archive} did not finish."
                except ApiError as error:
                    trouble = f"Google will not say what its disk holds. {error.evidence}"
            if trouble:
                fact = f"{machine.name} may hold the only copy of results, so it stays; {machine.bill()}."
                hint = f"`offsite pull RUN` fetches them. `offsite vm delete --force {machine.name}` gives them up."
                raise OffsiteError(fact, trouble, hint, "unsaved")
        if trouble:
            reporter.note(f"The runs on {machine.name} may not be saved. {trouble}")
        machines.delete(machine, reporter)


def find_all(workspace: "Workspace", on: str | None) -> tuple[list[Owned], list[OffsiteError]]:
    """Also what could not be listed."""
    providers = _providers(workspace, on)
    answers = in_parallel(lambda provider: provider.machines.survey(), providers)
    found: dict[str, Owned] = {}
    errors = []
    for provider, answer in zip(providers, answers, strict=True):
        if isinstance(answer, OffsiteError):
            errors.append(answer)
            continue
        for entry, error in answer.denied:
            fact = f"{entry.name} in {entry.zone} cannot be looked up, and may still be billed."
            hint = f"Look for it in Google's console. If it is gone, remove the folder {entry.folder}."
            errors.append(OffsiteError(fact, error.evidence, hint, error.code))
        for machine in answer.machines:
            if machine.terms.id not in found or machine.terms.target == provider.target.name:
                found[machine.terms.id] = Owned(provider, machine)
    return list(found.values()), errors


def find_named(workspace: "Workspace", name: str, on: str | None) -> Owned:
    everything, errors = find_all(workspace, on)
    found = [owned for owned in everything if owned.machine.name == name]
    if len(found) > 1:
        where = ", ".join(f"{owned.machine.terms.target} in {owned.machine.zone}" for owned in found)
        raise UsageError(f"Several machines are called {name}.", where, "Add --on.", "ambiguous")
    if not found:
        hint = "`offsite vm list` shows those that offsite has made for you."
        raise errors[0] if errors else UsageError(f"There is no machine called {name}.", "", hint, "no_vm")
    return found[0]


def plan(workspace: "Workspace", name: str, flags: Json) -> tuple[GoogleProvider, Order]:
    check_name(name)
    config, kind = workspace.config, "tpu" if flags.get("tpu") else "gce"
    configured = [target.name for target in config.targets.values() if target.kind == kind]
    if len(configured) > 1 and not flags.get("on"):
        raise UsageError("Several targets could make it.", ", ".join(configured), "Choose one with --on.")
    target = config.find_targets(flags.get("on") or (*configured, kind)[0])[0]
    job, target = config.build(target, {}, {**flags, "vm": name, "keep": True})
    provider = _google(workspace.provider(target))
    return provider, provider.order(job, 0)


def create(workspace: "Workspace", provider: GoogleProvider, order: Order, reporter: Reporter) -> Owned:
    existing = provider.machines.named(order.name)
    if existing and existing.state != "preempted":
        raise UsageError(f"There already is a machine called {order.name}.", "", "Choose another name.", "name_taken")
    workspace.remember(provider)
    try:
        machine, _ = provider.machines.await_ready(provider.create(order, reporter), reporter)
    except BaseException:
        provider.withdraw(order, reporter)
        raise
    reporter.note(how_to_reach(machine))
    return Owned(provider, machine)


def _providers(workspace: "Workspace", on: str | None) -> list[GoogleProvider]:
    if on:
        return [_google(provider) for provider in workspace.providers(on)]
    known = [provider for provider in workspace.providers() if isinstance(provider, GoogleProvider)]
    return known or _providers(workspace, ",".join((GCE.kind, TPU.kind)))


def _google(provider: object) -> GoogleProvider:
    if not isinstance(provider, GoogleProvider):
        raise UsageError("That target makes no machines.", "", 'Choose one whose kind is "gce" or "tpu".')
    return provider
