"""What to ask Google for, and what it may cost. Made and checked without a login."""

import getpass
import math
import re
import secrets

import msgspec
from msgspec import Struct

from offsite.backends.google import GoogleTarget, gcloud
from offsite.backends.google.machine import ID_LABEL, OWNER_LABEL, TERMS_KEY, MachineSettings
from offsite.config.keys import Job
from offsite.shared.errors import UsageError

from . import catalog
from .network import check_network

SETUP_ALLOWANCE = 30 * 60  # added to `time`, for booting, building and uploading
DAY = 24 * 3600
DEFAULT_DISK_GIB = 200
TPU_DISK_GIB = 100  # the TPU API has no setting for it
SCOPE_PREFIX = "https://www.googleapis.com/auth/"
NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")


class Order(Struct, kw_only=True):
    name: str
    target: GoogleTarget
    terms: MachineSettings
    lines: list[str]  # the machine, in words
    vm: catalog.VmShape | None = None
    tpu: catalog.TpuShape | None = None

    @property
    def disk_gib(self) -> int:
        return _disk_gib(self.target)

    @property
    def scopes(self) -> list[str]:
        return [scope if "://" in scope else SCOPE_PREFIX + scope for scope in self.target.scopes or ["cloud-platform"]]

    @property
    def labels(self) -> dict[str, str]:
        return {**self.target.labels, "offsite": "true", ID_LABEL: self.terms.id, OWNER_LABEL: owner()}

    def metadata(self, key_line: str) -> dict[str, str]:
        return {
            "ssh-keys": key_line,
            "block-project-ssh-keys": "TRUE",
            "enable-guest-attributes": "TRUE",
            TERMS_KEY: msgspec.json.encode(self.terms).decode(),
        }


def vm_order(job: Job, target: GoogleTarget, runs: int) -> Order:
    if job.tpu:
        raise UsageError(f"Target {target.name!r} makes GPU VMs, not TPUs.", "", 'Use a target with kind = "tpu".')
    if job.nodes > 1:
        raise UsageError("A launch on Compute Engine has one VM.", f"nodes = {job.nodes}", "Ask for more GPUs instead.")
    shape = catalog.vm_shape(job.gpus, job.gpu_memory, target.machine_type)
    if shape.gpu_type == "v100" and not target.boot_image:
        evidence = (
            "Its driver serves the newest GPUs, which takes NVIDIA's open kernel modules. Those need a T4 or later."
        )
        hint = "Choose `--gpus t4` or `--gpus l4`, or set `boot_image` to an image with NVIDIA's proprietary driver."
        raise UsageError("The default boot image cannot drive a V100.", evidence, hint, "gpu_type")
    lifetime = _lifetime(job, target, runs)
    flex = is_flex_start(shape, job.spot)
    shortest, longest = (600, 7 * DAY) if flex else (30, 120 * DAY)
    if not shortest <= lifetime <= longest:
        fact = f"This VM can live from {shortest} seconds to {longest // DAY} days."
        raise UsageError(fact, f"The lifetime is {_span(lifetime)}.", "Change `lifetime` or --time.")
    if _disk_gib(target) < 10:
        raise UsageError("A boot disk has at least 10 GB.", "", 'Set `disk`, as in disk = "200GB".')
    prices = catalog.PRICES | target.prices
    disk_type = target.disk_type or shape.disk_type
    terms = MachineSettings(
        shape=shape.machine_type,
        gpus=shape.gpus,
        lifetime=lifetime,
        hourly=prices.get(shape.machine_type),
        disk_monthly=prices.get(disk_type, prices["disk"]) * _disk_gib(target),
    )
    model = ", spot" if job.spot else ", Flex-start (not sold on demand)" if flex else ""
    gpus = f" with {shape.gpus} x {shape.gpu_type}" if shape.gpus else ""
    lines = [f"{shape.machine_type}{gpus}{model}"]
    lines.append(f"disk: {_disk_gib(target)} GiB {disk_type}, from {image_path(target, shape)}")
    if target.runtime:
        lines.append("warning: `runtime` is ignored, because it is for TPUs; a VM has `boot_image`")
    if target.queued and not flex:
        lines.append("warning: `queued` is ignored, because only a Flex-start VM can wait")
    return msgspec.structs.replace(_order(job, target, terms, lines, shape.machine_type), vm=shape)


def tpu_order(job: Job, target: GoogleTarget, runs: int) -> Order:
    if not job.tpu:
        raise UsageError(f"Target {target.name!r} needs a TPU type.", "", "Add one, as in `--tpu v4-8`.", "tpu_type")
    shape = catalog.tpu_shape(job.tpu)
    if job.gpus and job.gpus.count:
        raise UsageError("A TPU has no GPUs.", "", "Leave out `gpus`, or give `--gpus 0`.")
    if fixed := [key for key in ("machine_type", "boot_image", "disk", "disk_type") if getattr(target, key)]:
        evidence = f"Its machine comes with its type, its disk has {TPU_DISK_GIB} GiB, and `runtime` chooses its image."
        hint = f"Remove {' and '.join(f'`{key}`' for key in fixed)} from target {target.name!r}."
        raise UsageError(f"A TPU takes no `{fixed[0]}`.", evidence, hint)
    if job.nodes not in (1, shape.workers):
        raise UsageError(f"A {shape.type} has {shape.workers} workers.", f"nodes = {job.nodes}", "Leave out `nodes`.")
    lifetime = _lifetime(job, target, runs)
    can_stop = shape.workers == 1 and not job.spot and not target.queued
    if not (can_stop or job.keep or bucket_url(target)):
        evidence = "Pods, spot TPUs and queued TPUs cannot stop, so their disks go when they end."
        raise UsageError(
            "This TPU needs a bucket for its results.", evidence, 'Set archive = "gs://BUCKET".', "no_bucket"
        )
    prices = catalog.PRICES | target.prices
    chip = prices.get(shape.generation)
    hourly = prices.get(shape.type, None if chip is None else chip * shape.chips)
    terms = MachineSettings(shape=shape.type, lifetime=lifetime, hourly=hourly, can_stop=can_stop)
    options = ", spot" * job.spot + ", queued" * target.queued
    lines = [f"TPU {shape.type}, {shape.workers} worker(s), runtime {target.runtime or shape.runtime}{options}"]
    lines.append(f"disk: {TPU_DISK_GIB} GiB on each worker")
    return msgspec.structs.replace(_order(job, target, terms, lines, shape.generation), tpu=shape)


def is_flex_start(shape: catalog.VmShape, spot: bool) -> bool:
    return not spot and bool(catalog.SPOT_ONLY.fullmatch(shape.machine_type))


def image_path(target: GoogleTarget, shape: catalog.VmShape) -> str:
    plain = catalog.PLAIN_IMAGE + ("-arm64" if catalog.ARM.fullmatch(shape.machine_type) else "")
    image = target.boot_image or (catalog.GPU_IMAGE if shape.gpus else plain)
    if re.fullmatch(r"projects/[\w.:-]+/global/images/(family/)?[\w-]+", image):
        return image
    if not re.fullmatch(r"([\w.:-]+/)?[\w-]+", image):
        hint = "Write PROJECT/FAMILY, or projects/PROJECT/global/images/NAME."
        raise UsageError(f"{image!r} does not name a boot image.", "", hint)
    project, _, family = image.rpartition("/")
    return f"projects/{project or catalog.GPU_IMAGE.split('/')[0]}/global/images/family/{family}"


def bucket_url(target: GoogleTarget) -> str | None:
    if target.archive and not re.fullmatch(r"gs://[a-z0-9][-\w.]{1,220}[a-z0-9](/.*)?", target.archive):
        raise UsageError(
            "A cloud target's archive is a bucket.", f"archive = {target.archive!r}", "Write gs://BUCKET/FOLDER."
        )
    return target.archive.rstrip("/") if target.archive else None


def project_of(target: GoogleTarget) -> str:
    project = target.gcp_project or gcloud.setting("core", "project")
    if not re.fullmatch(r"[a-z0-9][-a-z0-9.:]*", project):
        fact = f"{project!r} is not a Google Cloud project id." if project else "No Google Cloud project is chosen."
        raise UsageError(
            fact, "", f"Set `gcp_project` for target {target.name!r}, or run `gcloud config set project ID`."
        )
    return project


def zones_of(target: GoogleTarget) -> list[str]:
    zones = target.zones or gcloud.setting("compute", "zone").split()
    for zone in zones:
        if not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", zone):
            raise UsageError(f"{zone!r} is not a zone.", "", "Write it as in us-central1-a.")
    return zones


def zones_to_try(target: GoogleTarget) -> list[str]:
    if not (zones := zones_of(target)):
        hint = f"Set `zones` for target {target.name!r}, or run `gcloud config set compute/zone ZONE`."
        raise UsageError("No Google Cloud zone is chosen.", "", hint)
    return zones


def owner() -> str:
    """Tells one person's machines from a colleague's in the same project."""
    return re.sub(r"[^a-z0-9_-]", "_", (gcloud.setting("core", "account") or getpass.getuser()).lower())[:63]


def machine_name(run: str, identity: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", run.partition("/")[0].lower())[:40].strip("-")
    return f"{words if words[:1].isalpha() else 'offsite'}-{identity}"


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        hint = "Use up to 63 lower-case letters, digits and hyphens, starting with a letter."
        raise UsageError(f"{name!r} cannot name a cloud machine.", "", hint)


def _order(job: Job, target: GoogleTarget, terms: MachineSettings, lines: list[str], price_key: str) -> Order:
    identity = secrets.token_hex(4)
    _check_labels(target.labels)
    check_network(target)
    terms = msgspec.structs.replace(
        terms,
        id=identity,
        target=target.name,
        spot=job.spot,
        keep=job.keep,
        archive=bucket_url(target),
        root=target.root,
    )
    project = target.gcp_project or gcloud.setting("core", "project") or "not chosen"
    lines.append(f"project: {project}; zones: {', '.join(zones_of(target)) or 'not chosen'}")
    if target.network or target.subnetwork:
        lines.append("; ".join(f"{key}: {name}" for key in ("network", "subnetwork") if (name := getattr(target, key))))
    ending = "is deleted" if terms.at_deadline == "delete" else "stops"
    lines.append(f"lifetime: at most {_span(terms.lifetime)}, then it {ending}")
    if not terms.archive and not terms.can_stop:
        lines.append("warning: there is no bucket, so results that are not pulled by then are lost")
    return Order(
        name=job.vm or machine_name(job.name or "", identity),
        target=target,
        terms=terms,
        lines=[*lines, _price_line(terms, target, price_key)],
    )


def _price_line(terms: MachineSettings, target: GoogleTarget, price_key: str) -> str:
    most = terms.cost(terms.lifetime)
    cure = f'prices = {{ "{price_key}" = DOLLARS_AN_HOUR }}'
    if most is None:
        if target.max_cost is not None:
            fact = f"`max_cost` cannot be checked: the price of {terms.shape} is not known."
            raise UsageError(fact, "", f"Add {cure} to the target.", "max_cost")
        return f"price: not known; set {cure}"
    own = price_key in target.prices or terms.shape in target.prices
    source = "your `prices`" if own else f"on-demand list prices of {catalog.PRICES_DATE}"
    line = f"${terms.hourly:.2f} an hour, at most ${most:.2f} in {_span(terms.lifetime)} ({source})"
    if target.max_cost is not None and most > target.max_cost:
        hint = "Shorten --time or `lifetime`, choose a smaller machine, or raise `max_cost`."
        raise UsageError(f"This could cost more than max_cost = {target.max_cost:g}.", line, hint, "max_cost")
    return f"price: {line}"


def _lifetime(job: Job, target: GoogleTarget, runs: int) -> float:
    if target.lifetime:
        return target.lifetime
    if not job.time:
        hint = "Give --time, or set `lifetime` for the target."
        raise UsageError("A cloud machine needs a time limit.", "Without one it could bill for ever.", hint, "no_limit")
    # How many trials fit side by side is known only on the machine, so count them one after another.
    return job.time * job.attempts * runs + SETUP_ALLOWANCE if runs else job.time


def _check_labels(labels: dict[str, str]) -> None:
    for key, value in labels.items():
        if not (re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) and re.fullmatch(r"[a-z0-9_-]{0,63}", value)):
            hint = "Use up to 63 lower-case letters, digits, _ and -; a key starts with a letter."
            raise UsageError("Google Cloud would refuse a label.", f"{key} = {value!r}", hint)


def _disk_gib(target: GoogleTarget) -> int:
    return math.ceil(target.disk / 2**30) if target.disk else DEFAULT_DISK_GIB


def _span(seconds: float) -> str:
    return f"{seconds / 3600:.3g}h"
