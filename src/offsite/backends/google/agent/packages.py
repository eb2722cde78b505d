"""The system's packages on a new machine: no upgrade under a job, and Docker where a job needs it."""

import contextlib
import os
import time

from offsite.shared import agent_log
from offsite.shared.errors import OffsiteError
from offsite.shared.tools import Reply, find_tool, run_tool

PACKAGE_LOCK = "/var/lib/dpkg/lock-frontend"
UPGRADES = ("apt-daily", "apt-daily-upgrade")  # each is a timer and a service
INSTALL_SECONDS = 900
LOCK_SECONDS = 300


def stop_upgrades() -> None:
    """A new NVIDIA library would not match the loaded driver. An upgrade that has begun is left to finish."""
    with agent_log.logged("turning off automatic upgrades"):
        reply = _as_root("systemctl", "mask", "--now", *(name + ".timer" for name in UPGRADES))
        if reply.status:
            raise OffsiteError("systemctl failed.", reply.words)


def is_busy() -> bool:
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


def docker_needs_sudo() -> bool:
    """Nobody is in the docker group of a new machine."""
    return bool(run_tool(["docker", "info"], 60).status) and not run_tool(["sudo", "-n", "docker", "info"], 60).status


def docker_is_root() -> bool:
    reply = run_tool(["docker", "info", "--format", "{{.SecurityOptions}}"], 60)
    return not reply.status and "rootless" not in reply.stdout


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
