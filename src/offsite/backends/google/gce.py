"""GPU VMs."""

import math
import re

import msgspec

from offsite.config.keys import GpuRequest, Job
from offsite.shared.errors import UsageError

from . import GceTarget
from .compute import catalog
from .compute.instances import Instances
from .compute.machine import MachineSettings
from .compute.machine_request import DAY, MachineRequest, hours, lifetime_of, make_request
from .provider import GoogleProvider


class GceProvider(GoogleProvider):
    target: GceTarget
    fleet_class = Instances

    def request(self, job: Job, runs: int) -> MachineRequest:
        target = self.target
        if job.tpu:
            raise UsageError(f"Target {target.name!r} makes GPU VMs, not TPUs.", "", 'Use a target with kind = "tpu".')
        shape = catalog.vm_shape(job.gpus, job.gpu_memory, target.machine_type)
        if shape.gpu_type == "v100" and not target.boot_image:
            why = (
                "Its driver serves the newest GPUs, which takes NVIDIA's open kernel modules. Those need a T4 or later."
            )
            hint = (
                "Choose `--gpus t4` or `--gpus l4`, or set `boot_image` to an image with NVIDIA's proprietary driver."
            )
            raise UsageError("The default boot image cannot drive a V100.", why, hint, "gpu_type")
        lifetime, flex = lifetime_of(job, target, runs), shape.is_flex_start(job.spot)
        shortest, longest = (600, 7 * DAY) if flex else (30, 120 * DAY)
        if not shortest <= lifetime <= longest:
            fact = f"This VM can live from {shortest} seconds to {longest // DAY} days."
            raise UsageError(fact, f"The lifetime is {hours(lifetime)}.", "Change `lifetime` or --time.")
        shape = _with_disk(shape, target)
        prices = catalog.PRICES | target.prices
        settings = MachineSettings(
            shape=shape.machine_type,
            gpus=shape.gpus,
            lifetime=lifetime,
            hourly=prices.get(shape.machine_type),
            disk_monthly=prices.get(shape.disk_type, prices["disk"]) * shape.disk_gib,
        )
        model = ", spot" if job.spot else ", Flex-start (not sold on demand)" if flex else ""
        gpus = f" with {shape.gpus} x {shape.gpu_type}" if shape.gpus else ""
        lines = [f"{shape.machine_type}{gpus}{model}"]
        lines.append(f"disk: {shape.disk_gib} GiB {shape.disk_type}, from {shape.image}")
        if target.queued and not flex:
            lines.append("warning: `queued` is ignored, because only a Flex-start VM can wait")
        return make_request(job, target, self.login, shape, settings, lines)

    def fit(self, job: Job, shape: str, is_new: bool) -> Job:
        if not (is_new and job.gpus and job.gpus.type):
            return job
        # The type has chosen the machine, whose driver may spell it otherwise.
        return msgspec.structs.replace(job, gpus=GpuRequest(job.gpus.count))


def _with_disk(shape: catalog.VmShape, target: GceTarget) -> catalog.VmShape:
    gib = math.ceil(target.disk / 2**30) if target.disk else shape.disk_gib
    if gib < 10:
        raise UsageError("A boot disk has at least 10 GB.", "", 'Set `disk`, as in disk = "200GB".')
    usual = "hyperdisk-balanced" if catalog.HYPERDISK_ONLY.fullmatch(shape.machine_type) else "pd-balanced"
    plain = catalog.PLAIN_IMAGE + ("-arm64" if catalog.ARM.fullmatch(shape.machine_type) else "")
    image = _image_path(target.boot_image or (catalog.GPU_IMAGE if shape.gpus else plain))
    return shape._replace(disk_gib=gib, disk_type=target.disk_type or usual, image=image)


def _image_path(image: str) -> str:
    if re.fullmatch(r"projects/[\w.:-]+/global/images/(family/)?[\w-]+", image):
        return image
    if not re.fullmatch(r"([\w.:-]+/)?[\w-]+", image):
        hint = "Write PROJECT/FAMILY, or projects/PROJECT/global/images/NAME."
        raise UsageError(f"{image!r} does not name a boot image.", "", hint)
    project, _, family = image.rpartition("/")
    return f"projects/{project or catalog.GPU_IMAGE.split('/')[0]}/global/images/family/{family}"
