"""`vm`: kept cloud machines."""

import time
from typing import Any

import click

from offsite.backends.provider import MachineStatus
from offsite.cli.common import command, json_flag, json_option, on_option, workspace
from offsite.cli.console import Console, print_error, print_fields, print_json, print_table, say
from offsite.cli.options import flags_from
from offsite.config.units import format_duration
from offsite.operations.budgets.guard import machine_admitted
from offsite.operations.planning.features import keys_without_effect, refuse_unsupported
from offsite.operations.runs import machines

from .inside import enter

name_argument = click.argument("name")


@command("create")
@name_argument
@click.option("--on", metavar="TARGET", help="Default: the one target of the right kind.")
@click.option("--gpus", metavar="TYPE[:N]", help="As in l4 or a100:4.")
@click.option("--tpu", metavar="TYPE", help="As in v4-32.")
@click.option("--spot", is_flag=True, help="Use a preemptible machine.")
@click.option("--lifetime", "--time", metavar="DURATION", help="How long it runs from each start.")
@click.option("-o", metavar="KEY=VALUE", multiple=True, help="Override any key of the target.")
@click.option("--dry-run", is_flag=True, help="Print the plan and the price, and change nothing.")
@json_option
def create(name: str, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Make a machine for `offsite run --vm NAME`."""
    provider, job = machines.resolve_machine(workspace(), name, flags_from(options))
    refuse_unsupported(job, provider.target, provider.backend)
    lines = [*provider.plan_machine(job), *keys_without_effect(job, provider.target, provider.backend)]
    for line in lines:
        click.echo(line, err=as_json or not dry_run)
    with machine_admitted(workspace(), name, provider.quote(job, 0), dry_run, Console()):
        machine = None if dry_run else provider.create_machine(job, lambda: workspace().remember(provider), Console())
    if as_json:
        print_json(machine.status() if machine else {"name": name, "plan": lines})


@command("list")
@on_option
@json_option
def list_machines(on: str | None, as_json: bool) -> int:
    """List the machines that offsite has made for you, with their cost."""
    listed, errors = machines.list_machines(workspace(), on)
    statuses = [machine.status() for machine in listed]
    if as_json:
        print_json(statuses)
    elif statuses:
        columns = ("name", "state", "type", "zone", "price", "so far", "ends")
        print_table([c.upper() for c in columns], [[_fields(each)[c] for c in columns] for each in statuses])
    elif not errors:
        say("There are no machines.")
    return max(map(print_error, {str(error): error for error in errors}.values()), default=0)


@command("describe")
@name_argument
@on_option
@json_option
def describe(name: str, on: str | None, as_json: bool) -> None:
    """Show one machine."""
    machine = machines.find_machine(workspace(), name, on).status()
    if as_json:
        print_json(machine)
    else:
        print_fields(list(_fields(machine).items()))


@command("start")
@name_argument
@on_option
@json_flag
def start(name: str, on: str | None, as_json: bool) -> None:
    """Start a stopped machine. Its lifetime counts afresh."""
    machine = machines.find_machine(workspace(), name, on)
    with machine_admitted(workspace(), name, machine.quote(), False, Console()):
        machine.start(Console())
    if as_json:
        print_json(machines.find_machine(workspace(), name, on).status())


@command("stop")
@name_argument
@on_option
@json_flag
def stop(name: str, on: str | None, as_json: bool) -> None:
    """Stop a machine and its runs. Its disk stays, and is billed."""
    machines.find_machine(workspace(), name, on).stop(Console())
    if as_json:
        print_json(machines.find_machine(workspace(), name, on).status())


@command("delete")
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--force", is_flag=True, help="Even if an upload to its bucket did not finish.")
@on_option
@json_flag
def delete(names: tuple[str, ...], force: bool, on: str | None, as_json: bool) -> None:
    """Delete machines with their disks. Results that are neither pulled nor in a bucket go with them."""
    for machine in [machines.find_machine(workspace(), name, on) for name in dict.fromkeys(names)]:
        machine.delete(Console(), force)
    if as_json:
        print_json([{"name": name} for name in dict.fromkeys(names)])


@command("ssh")
@name_argument
@click.argument("words", nargs=-1, metavar="[-- COMMAND]")
@click.option("--worker", metavar="N|all", help="Of a pod. Default: 0.")
@on_option
def ssh(name: str, words: tuple[str, ...], worker: str | None, on: str | None) -> int:
    """Open a shell on a machine, or run a command there. A single word goes to bash."""
    return enter(None, name, on, worker, ["bash", "-c", *words] if len(words) == 1 else words)


vm = click.Group(
    "vm",
    [create, list_machines, describe, start, stop, delete, ssh],
    help="Manage kept cloud machines, and find leftovers.",
)


def _fields(machine: MachineStatus) -> dict[str, str]:
    def dollars(amount: float | None, unit: str = "") -> str:
        return "?" if amount is None else f"${amount:.2f}{unit}"

    hourly = machine["price_per_hour"]
    left = machine["deadline"] and format_duration(round(max(0, machine["deadline"] - time.time())))
    return {
        "name": machine["name"],
        "state": machine["state"],
        "type": machine["machine_type"] + ", spot" * machine["spot"],
        "target": machine["target"],
        "project": machine["project"],
        "zone": machine["zone"],
        "workers": ", ".join(each["external_ip"] or each["internal_ip"] for each in machine["workers"]),
        "archive": machine["archive"] or "",
        "price": dollars(hourly, "/h") if left else dollars(machine["disk_price_per_month"], "/month"),
        "so far": dollars(machine["cost"]),
        "ends": f"{machine['at_deadline']} in {left}" if left else "",
    }
