"""From `--gpus` or `--tpu` to a machine and its price. Nothing here asks Google."""

import re
from typing import NamedTuple

from offsite.config.keys import GpuRequest
from offsite.shared.errors import UsageError

GPU_IMAGE = "deeplearning-platform-release/common-cu129-ubuntu-2204-nvidia-580"
PLAIN_IMAGE = "ubuntu-os-cloud/ubuntu-2204-lts"
PLAIN_MACHINE = "e2-standard-4"

PRICES_DATE = "2026-11"
# US dollars, on demand, US regions. By the hour for a machine type, or for one chip of a TPU generation.
PRICES = {
    "g2-standard-8": 0.85,
    **{f"a2-highgpu-{gpus}g": gpus * 3.67 for gpus in (1, 2, 4, 8)},
    **{f"a2-ultragpu-{gpus}g": gpus * 5.07 for gpus in (1, 2, 4, 8)},
    **{f"a3-highgpu-{gpus}g": gpus * 88.49 / 8 for gpus in (1, 2, 4, 8)},
    "v4": 3.22,
    "v5litepod": 1.20,
    "v5p": 4.20,
    "v6e": 2.70,
    "disk": 0.10,  # for one GiB and a month, also while the machine is stopped
    "pd-ssd": 0.17,
}


class GpuFamily(NamedTuple):
    machines: dict[int, str]  # by the number of GPUs
    memory_gib: int
    accelerator: str = ""  # only where the machine type does not bring its GPUs


GPUS = {
    "t4": GpuFamily({1: "n1-standard-8", 2: "n1-standard-16", 4: "n1-standard-32"}, 16, accelerator="nvidia-tesla-t4"),
    "v100": GpuFamily({n: f"n1-standard-{8 * n}" for n in (1, 2, 4, 8)}, 16, accelerator="nvidia-tesla-v100"),
    "l4": GpuFamily({1: "g2-standard-8", 2: "g2-standard-24", 4: "g2-standard-48", 8: "g2-standard-96"}, 24),
    "a100": GpuFamily({n: f"a2-highgpu-{n}g" for n in (1, 2, 4, 8)} | {16: "a2-megagpu-16g"}, 40),
    "a100-80gb": GpuFamily({n: f"a2-ultragpu-{n}g" for n in (1, 2, 4, 8)}, 80),
    "h100": GpuFamily({n: f"a3-highgpu-{n}g" for n in (1, 2, 4, 8)}, 80),
    "h200": GpuFamily({8: "a3-ultragpu-8g"}, 141),
    "b200": GpuFamily({8: "a4-highgpu-8g"}, 180),
    "rtx-pro-6000": GpuFamily({n: f"g4-standard-{48 * n}" for n in (1, 2, 4, 8)}, 96),
}
SPOT_ONLY = re.compile(r"a3-highgpu-[124]g|a3-ultragpu-.*|a4-.*")
HYPERDISK_ONLY = re.compile(r"[a-z][4-9][a-z]*-.*|a3-ultragpu-.*|.*-metal")  # every series from the fourth on
ARM = re.compile(r"(t2a|c4a|n4a)-.*")
LOCAL_SSD = re.compile(r"a2-ultragpu-.*|a[34]-.*|.*-lssd")


class VmShape(NamedTuple):
    machine_type: str
    gpu_type: str = ""
    gpus: int = 0
    accelerator: str = ""
    disk_gib: int = 200
    disk_type: str = ""
    image: str = ""

    def is_flex_start(self, spot: bool) -> bool:
        return not spot and bool(SPOT_ONLY.fullmatch(self.machine_type))


def vm_shape(request: GpuRequest | None, memory: int | None, machine_type: str | None) -> VmShape:
    """`machine_type` is the user's own choice; `memory` is the least that one GPU may have, in bytes."""
    if request and request.count == 0:
        return _shape_of(machine_type or PLAIN_MACHINE)
    if not (request and request.type):
        if machine_type:
            shape = _shape_of(machine_type)
            if request and request.count != "all" and 0 < shape.gpus < request.count:
                fact = f"A {machine_type} has only {shape.gpus} GPUs."
                raise UsageError(fact, "", "Ask for fewer, or change `machine_type`.", "never_fits")
            return shape
        if request or memory:
            hint = f"Name one, as in `--gpus l4` or `--gpus a100:4`. Types: {', '.join(GPUS)}."
            raise UsageError("A new VM needs a GPU type.", "", hint, "gpu_type")
        return VmShape(PLAIN_MACHINE)
    name = request.type.lower().removeprefix("nvidia-").removeprefix("tesla-")
    if name not in GPUS:
        hint = f"Choose from: {', '.join(GPUS)}."
        raise UsageError(f"Google Cloud has no GPU type {request.type!r}.", "", hint, "gpu_type")
    memory = memory and round(memory / (request.fraction or 1))  # a share must have that much
    if name == "a100" and (memory or 0) > GPUS[name].memory_gib * 2**30:
        name = "a100-80gb"
    family = GPUS[name]
    if (memory or 0) > family.memory_gib * 2**30:
        raise UsageError(f"One {name} has only {family.memory_gib} GiB.", "", "Choose a larger type.", "gpu_type")
    count = max(family.machines) if request.count == "all" else request.count
    if count not in family.machines:
        hint = f"Choose from: {', '.join(f'{name}:{n}' for n in family.machines)}."
        raise UsageError(f"No Google Cloud VM has {count} {name} GPUs.", "", hint, "gpu_type")
    return VmShape(machine_type or family.machines[count], name, count, family.accelerator)


def _shape_of(machine_type: str) -> VmShape:
    usual = "g2-standard-8" if re.fullmatch(r"g2-standard-(4|12|16|32)", machine_type) else machine_type
    usual = usual.replace("a3-megagpu", "a3-highgpu")
    for name, family in GPUS.items():
        for count, known in family.machines.items():
            if known == usual and not family.accelerator:
                return VmShape(machine_type, name, count)
    return VmShape(machine_type)


class TpuFamily(NamedTuple):
    runtime: str
    sizes: tuple[int, ...] = ()  # empty: 8, 16, or any multiple of 32
    counts_cores: bool = True


TPUS = {
    "v2": TpuFamily("tpu-ubuntu2204-base", (8, 32, 128, 256, 512)),
    "v3": TpuFamily("tpu-ubuntu2204-base", (8, 32, 64, 128, 256, 512, 1024, 2048)),
    "v4": TpuFamily("tpu-ubuntu2204-base"),
    "v5p": TpuFamily("v2-alpha-tpuv5"),
    "v5litepod": TpuFamily("v2-alpha-tpuv5-lite", (1, 4, 8, 16, 32, 64, 128, 256), counts_cores=False),
    "v6e": TpuFamily("v2-alpha-tpuv6e", (1, 4, 8, 16, 32, 64, 128, 256), counts_cores=False),
}


class TpuShape(NamedTuple):
    type: str
    generation: str
    chips: int
    workers: int
    runtime: str


def tpu_shape(text: str) -> TpuShape:
    generation, _, digits = text.lower().replace("v5e-", "v5litepod-").partition("-")
    family = TPUS.get(generation)
    if not family or not re.fullmatch(r"[1-9][0-9]{0,4}", digits):
        hint = f"Write GENERATION-SIZE, as in v4-8. Generations: {', '.join(TPUS)}."
        raise UsageError(f"Google Cloud has no TPU type {text!r}.", "", hint, "tpu_type")
    size = int(digits)
    if not (size in family.sizes if family.sizes else size in (8, 16) or size % 32 == 0):
        sizes = ", ".join(map(str, family.sizes)) or "8, 16, and multiples of 32"
        raise UsageError(f"Google Cloud has no TPU type {text!r}.", "", f"Sizes of {generation}: {sizes}.", "tpu_type")
    chips = size // 2 if family.counts_cores else size
    return TpuShape(f"{generation}-{size}", generation, chips, 1 if size <= 8 else chips // 4, family.runtime)
