"""What a new machine must have before a job starts on it: its rights, a free TPU, Docker, and no upgrade under way."""

import contextlib
import glob
import os
import time
from typing import Set

from offsite.shared import agent_log, files, processes
from offsite.shared.errors import BusyError, OffsiteError
from offsite.shared.tools import Reply, find_tool, run_tool

from . import deadline
from .bucket import Bucket
from .monitor_files import MonitorSettings
from .rest import ApiError, Rest, Token

PACKAGE_LOCK = "/var/lib/dpkg/lock-frontend"
UPGRADES = ("apt-daily", "apt-daily-upgrade")  # each is a timer and a service
INSTALL_SECONDS = 900
LOCK_SECONDS = 300
TPU_DEVICES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
TPU_LOCK = "/tmp/libtpu_lockfile"


def check_rights(settings: MonitorSettings) -> None:
    rest, name = Rest(Token(deadline.token)), settings["machine"]["name"]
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


def check_tpu_is_free(devices: Set[str]) -> None:
    """A job that finds it busy falls back to the CPU. Other users' processes cannot be seen from here."""
    for link in glob.glob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            holder = os.readlink(link) in devices and processes.look_up(int(link.split("/")[2]))
            if holder:
                evidence = f"process {holder.pid} ({holder.name}) holds {os.readlink(link)}"
                raise BusyError("The TPU is in use.", evidence, "End that process first.", "tpu_busy")
    with contextlib.suppress(OSError):
        if os.lstat(TPU_LOCK).st_uid == os.getuid():
            files.remove(TPU_LOCK)


def stop_upgrades() -> None:
    """A new NVIDIA library would not match the loaded driver. An upgrade that has begun is left to finish."""
    with agent_log.logged("turning off automatic upgrades"):
        reply = _as_root("systemctl", "mask", "--now", *(name + ".timer" for name in UPGRADES))
        if reply.status:
            raise OffsiteError("systemctl failed.", reply.words)


def is_upgrading() -> bool:
    with contextlib.suppress(OSError), open("/proc/locks", encoding="ascii") as locks:
        lock = os.stat(PACKAGE_LOCK)
        if f" {os.major(lock.st_dev):02x}:{os.minor(lock.st_dev):02x}:{lock.st_ino} " in locks.read():
            return True
    # An upgrade lets go of the lock between its steps.
    states = run_tool(["systemctl", "is-active", *(name + ".service" for name in UPGRADES)], 30)
    return "activating" in states.stdout.split()


def install_docker(for_gpus: bool) -> bool:
    """Whether it had to. Google's GPU images come without it."""
    if find_tool("docker") or find_tool("podman"):
        return False
    _require(_apt("update"))
    _require(_apt("install", "docker.io", *["nvidia-container-toolkit"] * for_gpus))
    if for_gpus:
        _require(_as_root("nvidia-ctk", "runtime", "configure", "--runtime=docker"))
        _require(_as_root("systemctl", "restart", "docker"))
    return True


def install_buildx() -> str:
    """Without it Docker uses its old builder, which many Dockerfiles are too new for. Returns why it failed."""
    if not find_tool("docker") or not run_tool(["docker", "buildx", "version"], 60).status:
        return ""
    _apt("update")
    # Ubuntu's name, and Docker's own. Each would remove the other's Docker.
    failures = []
    for package in ("docker-buildx", "docker-buildx-plugin"):
        reply = _apt("install", "--no-remove", package)
        if not reply.status:
            return ""
        failures.append(reply.words[-400:] or "apt-get failed")
    return failures[0]


def _apt(*words: str) -> Reply:
    """apt-get can wait for dpkg's lock, but not for its own, which a new machine's first update holds."""
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "LC_ALL=C", "apt-get", "-q", "-y"]
    give_up = time.monotonic() + LOCK_SECONDS
    while True:
        reply = _as_root(*apt, "-o", f"DPkg::Lock::Timeout={LOCK_SECONDS}", *words)
        if not reply.status or "Could not get lock" not in reply.words or time.monotonic() > give_up:
            return reply
        time.sleep(2)


def _as_root(*words: str) -> Reply:
    return run_tool(["sudo", "-n", *words], INSTALL_SECONDS)


def _require(reply: Reply) -> None:
    if reply.status:
        hint = "Set `boot_image` to an image that has Docker, or run without a container."
        fact = "The machine has no Docker, and installing it failed."
        raise OffsiteError(fact, reply.words[-800:], hint, "no_docker")
