"""`doctor`."""

import click

from offsite.cli.common import command, json_option, on_option, workspace
from offsite.cli.console import plain, print_json, say, styled
from offsite.shared.replies.findings import HostFindings

COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}
INDENT = "\n" + " " * 23


@command("doctor")
@on_option
@json_option
def doctor(on: str | None, as_json: bool) -> int:
    """Check login, Python, scheduler, GPUs, container tools, disk space, quota, and whether a logout kills jobs.

    By default every configured target is checked, or this machine if there is none. Any fault gives exit status 125.
    """
    from offsite.operations.reports.doctor import check_targets

    hosts = []
    for host in check_targets(workspace(), on):
        hosts.append(host)
        if not as_json:
            _print_host(host)
    faulty = [host["host"] or host["target"] for host in hosts if not host["ok"]]
    if as_json:
        print_json(hosts)
    else:
        say(plain(f"There are faults on {', '.join(faulty)}.") if faulty else "No faults.")
    if not on and not workspace().config.target_names:
        say("No target is configured. Check a host with `offsite doctor --on HOST`, or run `offsite init`.")
    return 125 if faulty else 0


def _print_host(host: HostFindings) -> None:
    name = host["host"] or host["target"]
    click.echo(styled(name, bold=True) + ("" if name == host["target"] else plain(f" (target {host['target']})")))
    for check in host["checks"]:
        text = plain(check["detail"] + (f"\nCure: {check['cure']}" if check["cure"] else "")).replace("\n", INDENT)
        status = styled(check["status"].ljust(9), COLOURS.get(check["status"]))
        click.echo(f"  {status}{plain(check['check']):12}{text}")
