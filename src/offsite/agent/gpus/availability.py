"""Which of this host's GPUs are free, and which suit a job."""

import os
import re
from typing import List, Optional

from offsite.shared import host, nvidia
from offsite.shared.replies import Gpu
from offsite.shared.schema import JobKeys

from .claims import HOST, Claims

# A desktop's own processes are listed beside compute jobs, and must not make its GPU unusable.
_DESKTOP = r"(kwin_\w+|gnome-shell|gnome-remote-desktop-daemon|Xorg|Xwayland|mutter|plasmashell|sway)$"


def read_gpus(timeout: float, busy_percent: float, scope: str = HOST) -> List[Gpu]:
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
    return gpus


def suitable(gpus: List[Gpu], kind: Optional[str], job: JobKeys) -> List[Gpu]:
    """Those that could ever serve the request, best first."""
    # A card sold as 24 GB reports a little less.
    least_mib = (job["gpu_memory"] or 0) / 2**20 * 0.92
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
        return [asked, not gpu["free"], (gpu["memory_used_mib"] or 0) // 256, gpu["index"]]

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
    users = {each["user"] or "an unknown user" for each in gpu["processes"] if not re.search(_DESKTOP, each["name"])}
    if users:
        return "used by " + ", ".join(sorted(users))
    used = gpu["memory_used_mib"] or 0
    return f"{used} MiB in use" if used * 100 >= (gpu["memory_total_mib"] or 0) * busy_percent else None


def _owner(pid: Optional[int]) -> Optional[str]:
    try:
        return host.user_name(os.stat(f"/proc/{pid}").st_uid)
    except OSError:
        return None
