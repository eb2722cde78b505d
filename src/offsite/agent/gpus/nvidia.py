"""Reads this host's GPUs from nvidia-smi, and judges which are free."""

import os
import re
from typing import Dict, List, Optional

from offsite.shared import host
from offsite.shared.errors import OffsiteError
from offsite.shared.schema import Gpus, JobKeys
from offsite.shared.tools import abandon_tool, await_tool, run_tool, start_tool
from offsite.shared.wire import Json

from . import claims

GPU_FIELDS = "index,uuid,name,memory.total,memory.used,utilization.gpu"
PROCESS_FIELDS = "gpu_uuid,pid,used_memory,process_name"
BROKEN = ("[Unknown Error]", "[GPU requires reset]", "[GPU is lost]")
# A desktop's own processes are listed beside compute jobs, and must not make its GPU unusable.
DESKTOP = re.compile(r"(kwin_\w+|gnome-shell|gnome-remote-desktop-daemon|Xorg|Xwayland|mutter|plasmashell|sway)$")
UNIFIED_MEMORY = re.compile(r"\b(GB10|Orin|Thor)\b")


def read_gpus(timeout: float, busy_percent: float) -> List[Json]:
    """Empty without nvidia-smi. Raises OffsiteError if the driver is broken or does not answer."""
    try:
        queries = [start_tool(_query("gpu", GPU_FIELDS)), start_tool(_query("compute-apps", PROCESS_FIELDS))]
    except FileNotFoundError:
        return []
    try:
        cards, processes = (await_tool(query, "nvidia-smi", timeout) for query in queries)
    finally:
        for query in queries:
            abandon_tool(query)
    gpus = parse_gpus(cards.stdout)
    if not gpus and "No devices were found" in cards.words:
        return []
    if not gpus or (processes.status and not cards.status):
        hint = "Ask the host's administrator to check the driver, or pass --gpus 0."
        raise OffsiteError("nvidia-smi failed.", processes.words if gpus else cards.words, hint, "gpu_driver")
    if any(gpu["utilization"] is None for gpu in gpus):
        # Asked apart, because a driver that lacks the field fails the whole query.
        modes = run_tool(_query("gpu", "uuid,mig.mode.current"), timeout).stdout
        for gpu in gpus:
            if "{}, Enabled".format(gpu["uuid"]) in modes:
                gpu["fault"] = "split into MIG slices"
    running, held = parse_processes(processes.stdout), claims.listing()
    for gpu in gpus:
        gpu["processes"] = [dict(row, user=_owner(row["pid"])) for row in running.get(gpu["uuid"], [])]
        gpu["claims"] = held.holders(gpu["uuid"])
        gpu["waiting"] = len(held.tickets(gpu["uuid"]))
        judge(gpu, busy_percent)
    return gpus


def parse_gpus(text: str) -> List[Json]:
    """A lost GPU leaves an error line among the rows, so a row's position means nothing."""
    gpus = []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) >= 6 and cells[0].isdigit():
            total, used, utilization = map(_number, cells[-3:])
            gpu = {"index": int(cells[0]), "uuid": cells[1], "name": ", ".join(cells[2:-3]), "utilization": utilization}
            fault = next(("broken: " + cell.strip("[]") for cell in cells if cell in BROKEN), None)
            gpus.append(dict(gpu, memory_total_mib=total, memory_used_mib=used, fault=fault))
    return gpus


def parse_processes(text: str) -> Dict[str, List[Json]]:
    found: Dict[str, List[Json]] = {}
    for line in text.splitlines():
        uuid, pid, memory, name = ([cell.strip() for cell in line.split(",", 3)] + [""] * 3)[:4]
        if uuid.startswith(("GPU-", "MIG-")):
            found.setdefault(uuid, []).append({"pid": _number(pid), "memory_mib": _number(memory), "name": name})
    return found


def judge(gpu: Json, busy_percent: float) -> None:
    """Sets `free`, and `why` it is not. `fault` is set if it never will be."""
    if gpu["memory_total_mib"] is None and UNIFIED_MEMORY.search(gpu["name"]):
        gpu["memory_total_mib"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
        gpu["memory_used_mib"] = sum(process["memory_mib"] or 0 for process in gpu["processes"])
    total, used = gpu["memory_total_mib"], gpu["memory_used_mib"]
    if not gpu["fault"] and (not total or used is None):
        gpu["fault"] = "its memory use is unknown"
    jobs = [process for process in gpu["processes"] if not DESKTOP.search(process["name"])]
    if gpu["fault"]:
        gpu["why"] = gpu["fault"]
    elif gpu["claims"]:
        gpu["why"] = "claimed by " + ", ".join(gpu["claims"])
    elif jobs:
        gpu["why"] = "used by " + ", ".join(sorted({job.get("user") or "an unknown user" for job in jobs}))
    elif used * 100 >= total * busy_percent:
        gpu["why"] = f"{used} MiB in use"
    else:
        gpu["why"] = None
    gpu["free"] = gpu["why"] is None


def suitable(gpus: List[Gpus], kind: Optional[str], job: JobKeys) -> List[Json]:
    """Those that could ever serve the request, best first."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A card sold as 24 GB reports a little less.
    least_mib = (job["gpu_memory"] or 0) / 2**20 * 0.92
    ids = job["gpu_ids"]
    found = [
        gpu
        for gpu in gpus
        if (job["force"] or not gpu["fault"])
        and (not kind or is_type(gpu["name"], kind))
        and (gpu["memory_total_mib"] or 0) >= least_mib
        and (mask is None or {str(gpu["index"]), gpu["uuid"]}.intersection(mask.split(",")))
    ]

    def preference(gpu: Json) -> List[int]:
        asked = ids.index(gpu["index"]) if gpu["index"] in ids else len(ids)
        return [asked, not gpu["free"], (gpu["memory_used_mib"] or 0) // 256, gpu["index"]]

    return sorted(found, key=preference)


def is_type(name: str, kind: str) -> bool:
    """`a10` is no A100 and `l4` no L40S, while `rtx4090` and `a100-80gb` match however they are spaced."""
    parts = re.findall(r"[a-z]+|\d+", name.lower())
    for wanted in filter(None, re.split(r"[-_ ]", kind.lower())):
        pieces = re.findall(r"[a-z]+|\d+", wanted)
        if not any(parts[start : start + len(pieces)] == pieces for start in range(len(parts))):
            return False
    return True


def _query(subject: str, fields: str) -> List[str]:
    return ["nvidia-smi", f"--query-{subject}={fields}", "--format=csv,noheader,nounits"]


def _number(cell: str) -> Optional[int]:
    match = re.match(r"\d+", cell)
    return int(match.group()) if match else None


def _owner(pid: Optional[int]) -> Optional[str]:
    try:
        return host.user_name(os.stat(f"/proc/{pid}").st_uid)
    except OSError:
        return None
