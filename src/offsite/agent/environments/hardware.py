"""What about this machine decides whether a build made elsewhere runs on it, and which CPUs are near each other."""

import contextlib
import os
import re
from typing import List, Set

from offsite.shared import files, host
from offsite.shared.errors import OffsiteError

NUMA_FOLDER = "/sys/devices/system/node"


def _fields(path: str, pattern: str) -> List[str]:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return sorted(set(re.findall(pattern, file.read(4096), re.MULTILINE)))
    return []


def system() -> List[str]:
    return [os.uname().sysname, os.uname().machine, *_fields("/etc/os-release", r"^(?:ID|VERSION_ID)=.*")]


def processor() -> List[str]:
    return _fields("/proc/cpuinfo", r"^(?:vendor_id|cpu family|model|CPU implementer|CPU part)\s*:.*")


def pin_to_numa_node(node: int) -> Set[int]:
    """Pins this process, and so what it starts, to those of its CPUs that are on the node. Returns those it had."""
    listed = host.read_line(f"{NUMA_FOLDER}/node{node}/cpulist")
    if not listed:
        nodes = sorted(name[4:] for name in files.list_folder(NUMA_FOLDER) if re.fullmatch(r"node\d+", name))
        fact = f"{host.hostname()} has no NUMA node {node} with CPUs."
        raise OffsiteError(fact, "its nodes: " + (", ".join(nodes) or "none"), "Change `numa_node`.", "no_numa_node")
    spans = [[int(end) for end in span.split("-")] for span in listed.split(",")]
    before = os.sched_getaffinity(0)
    cpus = {cpu for span in spans for cpu in range(span[0], span[-1] + 1)} & before
    if not cpus:
        fact = f"The job was given no CPU of NUMA node {node}."
        raise OffsiteError(fact, "its CPUs: " + listed, "Ask for a whole node, or unset `numa_node`.", "no_numa_node")
    os.sched_setaffinity(0, cpus)
    return before
