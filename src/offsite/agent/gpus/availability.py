"""Which of this host's GPUs are free, and which suit a job."""

import contextlib
import os
import re
from typing import List, Optional, Set

from offsite.shared import files, host, nvidia, processes, shares
from offsite.shared.replies import Gpu, GpuProcess
from offsite.shared.schema import JobKeys

from .claims import Claims

# A desktop's own processes are listed beside compute jobs, and must not make its GPU unusable.
_DESKTOP = r"(kwin_\w+|gnome-shell|gnome-remote-desktop-daemon|Xorg|Xwayland|mutter|plasmashell|sway)$"


def read_gpus(timeout: float, busy_percent: float, scope: str, sharer: str) -> List[Gpu]:
    """With who uses and who has claimed each. Raises OffsiteError if the driver is broken or does not answer."""
    gpus, claims = nvidia.read_gpus(timeout), Claims(scope)
    for gpu in gpus:
        for process in gpu["processes"]:
            process["user"] = _owner(process["pid"])
        gpu["claims"], gpu["waiting"] = claims.holders(gpu["uuid"]), len(claims.tickets(gpu["uuid"]))
        if not gpu["fault"] and (not gpu["memory_total_mib"] or gpu["memory_used_mib"] is None):
            gpu["fault"] = "its memory use is unknown"
        gpu["why"] = gpu["fault"] or _why_busy(gpu, busy_percent)
        gpu["free"] = gpu["why"] is None
        if claims.shares(gpu["uuid"]) and not gpu["fault"]:
            _describe_shares(gpu, claims, sharer, busy_percent)
    return gpus


def room_on(gpu: Gpu, fraction: Optional[float]) -> int:
    """How many runs of this size it could take now, if none were waiting."""
    return shares.how_many(fraction, 1.0 if gpu["free"] else gpu.get("share_left", 0.0))


def suitable(gpus: List[Gpu], kind: Optional[str], job: JobKeys, fraction: Optional[float] = None) -> List[Gpu]:
    """Those that could ever serve the request, best first."""
    # A card sold as 24 GB reports a little less.
    least_mib = (job["gpu_memory"] or 0) / 2**20 * 0.92 / (fraction or 1)
    ids = job["gpu_ids"]
    fitting = [
        gpu
        for gpu in filter(nvidia.is_visible, gpus)
        if (job["force"] or not gpu["fault"])
        and (not kind or is_type(gpu["name"], kind))
        and (gpu["memory_total_mib"] or 0) >= least_mib
    ]

    def preference(gpu: Gpu) -> List[int]:
        asked = ids.index(gpu["index"]) if gpu["index"] in ids else len(ids)
        # A share goes to the fullest card that has room, which leaves the others whole.
        left = shares.parts_of(gpu.get("share_left")) if fraction else 0
        return [asked, not room_on(gpu, fraction), left, (gpu["memory_used_mib"] or 0) // 256, gpu["index"]]

    return sorted(fitting, key=preference)


def is_type(name: str, kind: str) -> bool:
    """`a10` is no A100 and `l4` no L40S, while `rtx4090` and `a100-80gb` match however they are spaced."""
    parts = re.findall(r"[a-z]+|\d+", name.lower())
    for wanted in filter(None, re.split(r"[-_ ]", kind.lower())):
        pieces = re.findall(r"[a-z]+|\d+", wanted)
        if not any(parts[start : start + len(pieces)] == pieces for start in range(len(parts))):
            return False
    return True


def _why_busy(gpu: Gpu, busy_percent: float) -> Optional[str]:
    if gpu["claims"]:
        return "claimed by " + ", ".join(gpu["claims"])
    return _why_used(gpu, gpu["processes"], gpu["memory_used_mib"] or 0, busy_percent)


def _why_used(gpu: Gpu, running: List[GpuProcess], used_mib: int, busy_percent: float) -> Optional[str]:
    users = {each["user"] or "an unknown user" for each in running if not re.search(_DESKTOP, each["name"])}
    if users:
        return "used by " + ", ".join(sorted(users))
    return f"{used_mib} MiB in use" if used_mib * 100 >= (gpu["memory_total_mib"] or 0) * busy_percent else None


def _describe_shares(gpu: Gpu, claims: Claims, sharer: str, busy_percent: float) -> None:
    """A shared card has room for more of the same sharer's runs, unless anything else is using it."""
    taken = sum(each.parts for each in claims.shares(gpu["uuid"])) / shares.WHOLE
    gpu["why"], gpu["share_left"] = f"shared ({taken:g}) by {', '.join(gpu['claims'])}", 0.0
    left = claims.parts_left(gpu["uuid"], sharer)
    if not left:
        return
    held = claims.descriptors(gpu["uuid"])
    own = [each for each in gpu["processes"] if _is_of_a_share(each["pid"], held)]
    sizes = [each["memory_mib"] or 0 for each in own]
    # Where the driver does not say whose memory it is, the sharers are taken to use what they were given.
    own_mib = sum(sizes) if sizes and all(sizes) else int((gpu["memory_total_mib"] or 0) * taken)
    strangers = [each for each in gpu["processes"] if each not in own]
    why = _why_used(gpu, strangers, max(0, (gpu["memory_used_mib"] or 0) - own_mib), busy_percent)
    if why:
        gpu["why"] = f"{gpu['why']}, and also {why}"
    else:
        gpu["share_left"] = left / shares.WHOLE


def _is_of_a_share(pid: Optional[int], held: Set[str]) -> bool:
    """A container's processes have no parent that holds the claim, and a trainer may overwrite its variables."""
    process = processes.look_up(pid) if pid else None
    while process and os.access(f"/proc/{process.pid}/fd", os.R_OK):
        folder = f"/proc/{process.pid}"
        if f"\0{shares.VARIABLE}=".encode() in b"\0" + files.bytes_or_empty(folder + "/environ"):
            return True
        with contextlib.suppress(OSError):
            if any(host.read_link(f"{folder}/fd/{name}") in held for name in os.listdir(folder + "/fd")):
                return True
        process = processes.look_up(process.parent)
    return False


def _owner(pid: Optional[int]) -> Optional[str]:
    try:
        return host.user_name(os.stat(f"/proc/{pid}").st_uid)
    except OSError:
        return None
