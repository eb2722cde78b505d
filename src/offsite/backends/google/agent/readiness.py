"""What a new machine must have before a job starts on it."""

import contextlib
import glob
import os
from typing import List, Optional

from offsite.shared import files, nvidia, processes
from offsite.shared.errors import BusyError, OffsiteError

from . import deadline, packages
from .bucket import Bucket
from .monitor_files import MonitorSettings
from .rest import ApiError, Rest

TPU_DEVICES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
TPU_LOCK = "/tmp/libtpu_lockfile"


def waiting_for(gpu_count: int) -> Optional[str]:
    """At first boot an image may install its driver and updates, and restart."""
    if packages.is_busy():
        return "the package manager, which is still busy"
    try:
        found = len(nvidia.read_gpus(30)) if gpu_count else 0
    except OffsiteError as error:
        return f"the GPU driver: {error.fact} {error.evidence}"
    if found < gpu_count:
        return f"the GPU driver: nvidia-smi shows {found} of {gpu_count} GPUs"
    return None


def check_rights(settings: MonitorSettings) -> None:
    rest, name = Rest(deadline.token), settings["machine"]["name"]
    method, url, needed = settings["requests"]["test"]
    try:
        held = rest.call(method, url, needed).get("permissions", [])
        evidence = ", ".join(sorted(set(needed["permissions"]) - set(held))) if needed else ""
    except OffsiteError as error:
        evidence = "" if isinstance(error, ApiError) and error.status == 404 and not needed else error.evidence
    except OSError as error:
        evidence = f"it gets no token from the metadata server: {error}"
    if evidence:
        hint = "Give its service account {}, keep cloud-platform among its `scopes`, or set another `service_account`."
        fact = f"{name} would not be able to delete itself, so nothing was started."
        raise OffsiteError(fact, evidence, hint.format(settings["requests"]["role"]), "cannot_self_delete")
    if not settings["archive"]:
        return
    bucket = Bucket(rest, settings["storage"], settings["archive"])
    probe = f".offsite/machines/{settings['machine']['id']}.{settings['worker']}"
    try:
        bucket.write(probe, b"")
        bucket.delete(probe)  # replacing an object takes this right too
    except ApiError as error:
        hint = "Check `archive`, and give its service account roles/storage.objectAdmin on the bucket."
        fact = f"{name} cannot write to {settings['archive']}, so nothing was started."
        raise OffsiteError(fact, error.evidence, hint, "bucket_denied") from None


def tpu_devices() -> List[str]:
    return [path for pattern in TPU_DEVICES for path in glob.glob(pattern)]


def check_tpu_is_free() -> None:
    """A job that finds it busy falls back to the CPU. Other users' processes cannot be seen from here."""
    devices = set(tpu_devices())
    for link in glob.glob("/proc/[0-9]*/fd/*") if devices else ():
        with contextlib.suppress(OSError):
            holder = os.readlink(link) in devices and processes.look_up(int(link.split("/")[2]))
            if holder:
                evidence = f"process {holder.pid} ({holder.name}) holds {os.readlink(link)}"
                raise BusyError("The TPU is in use.", evidence, "End that process first.", "tpu_busy")
    with contextlib.suppress(OSError):
        if devices and os.lstat(TPU_LOCK).st_uid == os.getuid():
            files.remove(TPU_LOCK)
