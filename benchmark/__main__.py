"""Runs the chosen groups of rows, and prints one Markdown table."""

import argparse
import os
import platform
import re
import sys
import time
from pathlib import Path

from . import calling, holding, launching, pruning, sharing, transfers, watching

GROUPS = {
    "pool": launching.pool,
    "slurm": launching.slurm,
    "venv": launching.venv,
    "sweep": launching.sweep,
    "hold": holding.launch,
    "hold-sweep": holding.sweep,
    "map": calling.maps,
    "prune": pruning.early_stopping,
    "files": launching.files,
    "many": launching.many_files,
    "shares": sharing.shares,
    "help": watching.usage,
    "ps": watching.ps,
    "compare": watching.compare,
    "gpus": watching.gpus,
    "follow": watching.follow,
    "print": watching.printing,
    "resident": watching.resident,
    "large": transfers.large_file,
    "far": transfers.far_file,
    "small": transfers.small_files,
}


def main():
    parser = argparse.ArgumentParser("scripts/benchmark", description="Measure offsite beside its alternatives.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"Default: all of {', '.join(GROUPS)}.")
    parser.add_argument("--repeats", type=int, metavar="N", help="Samples for each median. Default: 5, fewer if slow.")
    options = parser.parse_args()
    if unknown := [name for name in options.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}; choose from {', '.join(GROUPS)}")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if os.geteuid():
        parser.error("it needs root, to run Slurm and to delay packets")

    began = time.monotonic()
    print(f"{hardware()}, Python {platform.python_version()}, load {os.getloadavg()[0]:.1f} at the start\n")
    print("| What | offsite | Beside | Ratio | Goal | |\n|---|---|---|---|---|---|", flush=True)
    for name in options.groups or GROUPS:
        for row in GROUPS[name](*filter(None, [options.repeats])):
            print(f"| {' | '.join(row)} |", flush=True)
    print(f"\nThat took {time.monotonic() - began:.0f} s.", file=sys.stderr)


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB"


main()
