"""What Grid Engine's options ask for. Each site names its resources itself, so these are only the usual names."""

import re
from typing import Dict, Optional, Sequence

from .scheduler_options import Option, last_value

GPU_RESOURCES = ("gpu", "gpus", "ngpus", "gpu_card", "num_gpu", "num_gpus", "cuda")
# Those that limit address space come last, since they can break CUDA.
MEMORY_RESOURCES = ("m_mem_free", "mem_free", "mem", "tmem", "rmem", "h_rss", "virtual_free", "vf", "h_data", "h_vmem")


def requested(options: Sequence[Option]) -> Dict[str, str]:
    """The resources of -l, by name."""
    items = (item for name, value in options if name == "-l" for item in re.split(r"[,\s]+", value or ""))
    return {name: value for name, _, value in (item.partition("=") for item in items if item)}


def slots_in(options: Sequence[Option]) -> int:
    """Of a range, as in `-pe smp 4-8`, the least."""
    least = re.search(r" (\d+)", last_value(options, "-pe") or "")
    return max(1, int(least.group(1))) if least else 1


def grid_seconds(text: str) -> Optional[float]:
    """Of S, or of [D:]H:M:S, where a part may be empty. None for anything else, such as INFINITY."""
    if not re.fullmatch(r"\d+(\.\d*)?|\d*(:\d*){2,3}", text):
        return None
    return sum(float(part or 0) * unit for part, unit in zip(text.split(":")[::-1], (1, 60, 3600, 86400)))
