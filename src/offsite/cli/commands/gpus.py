"""`gpus`."""

import click

from offsite.cli.common import command, json_option, on_option, workspace
from offsite.cli.console import Cell, print_json, print_table, why_busy
from offsite.config.units import format_duration
from offsite.shared.replies import HostGpus, PartitionSummary


@command("gpus")
@on_option
@json_option
def gpus(on: str | None, as_json: bool) -> None:
    """Show each host's GPUs and who uses them, and each cluster's free GPUs and queue by partition."""
    from offsite.operations.reports.gpus import survey

    hosts = survey(workspace(), on)
    if as_json:
        print_json(hosts)
        return
    rows = [row for host in hosts if not host.get("partitions") for row in _gpu_rows(host)]
    partitions = [_partition_row(host, partition) for host in hosts for partition in host.get("partitions") or []]
    if rows:
        print_table(["HOST", "GPU", "NAME", "MEMORY (MiB)", "USE", "STATUS"], rows)
    if rows and partitions:
        click.echo()
    if partitions:
        print_table(["CLUSTER", "PARTITION", "GPU", "FREE", "NODES", "RUNNING", "WAITING", "LIMIT"], partitions)


def _gpu_rows(host: HostGpus) -> list[list[Cell]]:
    if not host["gpus"]:
        return [[host["host"], "-", "-", "-", "-", (host["error"], "red") if host["error"] else "no GPUs"]]
    return [
        [
            host["host"],
            str(gpu["index"]),
            gpu["name"],
            f"{_known(gpu['memory_used_mib'])} / {_known(gpu['memory_total_mib'])}",
            f"{_known(gpu.get('utilization'))}%",
            ("free", "green") if gpu["free"] else why_busy(gpu),
        ]
        for gpu in host["gpus"]
    ]


def _partition_row(host: HostGpus, partition: PartitionSummary) -> list[Cell]:
    free = f"{_known(partition['gpus_free'])} / {_known(partition['gpus_total'])}"
    counts = map(_known, (partition["nodes"], partition["running"], partition["pending"]))
    limit = "-" if partition["time_limit"] is None else format_duration(partition["time_limit"])
    return [host["host"], partition["name"], partition["gpu_type"] or "-", free, *counts, limit]


def _known(value: int | None) -> str:
    return "?" if value is None else str(value)
