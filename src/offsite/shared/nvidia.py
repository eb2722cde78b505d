"""What offsite knows of NVIDIA's GPUs: the variables that choose them, nvidia-smi, and what containers need."""

import os
import re
from typing import Dict, Iterable, List, Optional

from .errors import OffsiteError
from .replies import Gpu, GpuProcess
from .tools import abandon_tool, await_tool, run_tool, start_tool, try_tool

MASK, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
TOOL = "nvidia-smi"
NONE_FOUND, INSTALL_HINT = "No NVIDIA GPU was found.", "If it has one, install the driver and nvidia-smi."
DEVICE_FILE = "/dev/nvidiactl"
CDI_KIND, CDI_LISTING = "nvidia.com/gpu", "nvidia-ctk cdi list"  # how Podman names them
RUNTIME_DEVICES = "NVIDIA_VISIBLE_DEVICES"  # for NVIDIA's container runtime: "all", or "void" for none
RUNTIME_CAPABILITIES = {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video,graphics"}
RUNTIME_FAILURE = r"(?i)device driver|CDI|nvidia"
RUNTIME_HINT = "The host needs the NVIDIA Container Toolkit, and for Podman its CDI file. --gpus 0 runs without."
DEVICE_VARIABLES = "CUDA_.*DEVICE"
GPU_FIELDS = "index,uuid,name,memory.total,memory.used,utilization.gpu"
PROCESS_FIELDS = "gpu_uuid,pid,used_memory,process_name"
_BROKEN = ("[Unknown Error]", "[GPU requires reset]", "[GPU is lost]")
_UNIFIED_MEMORY = r"\b(GB10|Orin|Thor)\b"


def mask_for(indices: Iterable[int]) -> Dict[str, str]:
    """The variables that show a job these cards, as nvidia-smi numbers them."""
    return {MASK: ",".join(map(str, indices)), ORDER: "PCI_BUS_ID"}


def short_name(name: str) -> str:
    return re.sub("^(NVIDIA )?(GeForce )?", "", name)


def is_visible(gpu: Gpu) -> bool:
    return MASK not in os.environ or not {str(gpu["index"]), gpu["uuid"]}.isdisjoint(os.environ[MASK].split(","))


def read_gpus(timeout: float) -> List[Gpu]:
    """None is marked as free. Empty without nvidia-smi. Raises OffsiteError if the driver is broken or silent."""
    try:
        queries = [start_tool(_query("gpu", GPU_FIELDS)), start_tool(_query("compute-apps", PROCESS_FIELDS))]
    except FileNotFoundError:
        return []
    try:
        cards, processes = (await_tool(query, TOOL, timeout) for query in queries)
    finally:
        for query in queries:
            abandon_tool(query)
    running = _parse_processes(processes.stdout)
    # A lost GPU leaves an error line among the rows, so a row's position means nothing.
    rows = ([cell.strip() for cell in line.split(",")] for line in cards.stdout.splitlines())
    gpus = [_gpu(cells, running.get(cells[1], [])) for cells in rows if len(cells) >= 6 and cells[0].isdigit()]
    if not gpus and "No devices were found" in cards.words:
        return []
    if not gpus or (processes.status and not cards.status):
        hint = "Ask the host's administrator to check the driver, or pass --gpus 0."
        raise OffsiteError("nvidia-smi failed.", processes.words if gpus else cards.words, hint, "gpu_driver")
    if any(gpu["utilization"] is None for gpu in gpus):
        # Asked apart, because a driver that lacks the field fails the whole query.
        modes = run_tool(_query("gpu", "uuid,mig.mode.current"), timeout).stdout
        for gpu in gpus:
            if f"{gpu['uuid']}, Enabled" in modes:
                gpu["fault"] = "split into MIG slices"
    return gpus


def uuids_of(indices: List[int], timeout: float) -> List[str]:
    """For a container daemon, which is outside the job, where the job's GPU 0 may be another card."""
    listing = try_tool(_query("gpu", "index,uuid"), timeout).stdout
    visible = dict(re.findall(r"(?m)^(\d+), (\S+)$", listing))
    # A job that is confined to its cards sees only those, numbered from 0.
    return list(visible.values()) if len(visible) == len(indices) else [visible.get(str(n), str(n)) for n in indices]


def _gpu(cells: List[str], processes: List[GpuProcess]) -> Gpu:
    name = ", ".join(cells[2:-3])
    total, used, utilization = map(_number, cells[-3:])
    if total is None and re.search(_UNIFIED_MEMORY, name):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
        used = sum(process["memory_mib"] or 0 for process in processes)
    return {
        "index": int(cells[0]),
        "uuid": cells[1],
        "name": name,
        "utilization": utilization,
        "memory_total_mib": total,
        "memory_used_mib": used,
        "fault": next(("broken: " + cell.strip("[]") for cell in cells if cell in _BROKEN), None),
        "processes": processes,
        "free": False,
    }


def _parse_processes(text: str) -> Dict[str, List[GpuProcess]]:
    by_gpu: Dict[str, List[GpuProcess]] = {}
    for line in text.splitlines():
        uuid, pid, memory, name = ([cell.strip() for cell in line.split(",", 3)] + [""] * 3)[:4]
        if uuid.startswith(("GPU-", "MIG-")):
            by_gpu.setdefault(uuid, []).append({"pid": _number(pid), "memory_mib": _number(memory), "name": name})
    return by_gpu


def _query(subject: str, fields: str) -> List[str]:
    return [TOOL, f"--query-{subject}={fields}", "--format=csv,noheader,nounits"]


def _number(cell: str) -> Optional[int]:
    match = re.match(r"\d+", cell)
    return int(match.group()) if match else None
