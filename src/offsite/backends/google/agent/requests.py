"""Requests to a machine that offsite made: to keep it up, to ready it for a job, and to save its runs."""

import contextlib
import glob
import os
import time
from subprocess import DEVNULL, Popen
from typing import Dict, List, Optional, Set

from offsite.agent.backup import all_runs, pack
from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.requests.server import Session, request
from offsite.agent.requests.tree import send_listing
from offsite.shared import agent_log, files, host, nvidia, processes
from offsite.shared.compat import TypedDict
from offsite.shared.errors import BusyError, OffsiteError, decode_error
from offsite.shared.records import run_folder
from offsite.shared.schema import End, RunRef, RunStatus
from offsite.shared.stores.backups import MachineRecord, Manifest
from offsite.shared.tools import Reply, find_tool, run_tool
from offsite.shared.tree.entries import Row

from . import deadline
from .bucket import Bucket
from .machine_monitor import any_live
from .monitor_files import MonitorFiles, MonitorSettings, SaveAnswer
from .rest import ApiError, Rest, Token

PACKAGE_LOCK = "/var/lib/dpkg/lock-frontend"
UPGRADES = ("apt-daily", "apt-daily-upgrade")  # each is a timer and a service
INSTALL_SECONDS = 900
LOCK_SECONDS = 300
TPU_DEVICES = ("/dev/accel[0-9]*", "/dev/vfio/[0-9]*")
TPU_LOCK = "/tmp/libtpu_lockfile"


class BackupListing(TypedDict):
    manifest: Manifest
    problems: Dict[str, str]


class DockerSetup(TypedDict):
    installed: bool  # just now
    no_buildkit: str  # why not
    needs_sudo: bool


@request
def hold(session: Session) -> bool:
    """Keeps the machine up while this session lives and repeats the request. False if it is already going."""
    return MonitorFiles(session.root).hold()


@request
def visit(session: Session) -> bool:
    """After its last run, the machine waits a little for this session. False if only its saved copies will answer."""
    monitor = MonitorFiles(session.root)
    with contextlib.suppress(OSError):
        monitor.add_session(monitor.visits)
    return not os.path.exists(monitor.closed)


@request
def start_monitor(session: Session, *, settings: MonitorSettings) -> bool:
    """Holds the machine, and makes sure that it has a monitor."""
    session.require_installed()
    monitor = MonitorFiles(session.root)
    if not monitor.hold():
        return False
    if not monitor.is_running():
        files.replace_json(monitor.settings, settings)
        words = host.agent_command("offsite.backends.google.agent.machine_monitor", session.root)
        process = Popen(words, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True, cwd="/")
        files.replace_json(monitor.process, processes.identify(process.pid))
    return True


@request
def waiting_for(session: Session, *, gpus: int) -> Optional[str]:
    """What keeps a job from starting, for now. Raises if the machine could not save it, or end itself afterwards."""
    monitor = MonitorFiles(session.root)
    if not monitor.is_running():
        return "a restart"
    if not os.path.exists(monitor.checked):
        _stop_upgrades()
        _check_rights(monitor.read_settings())
        files.replace_json(monitor.checked, {}, sync=False)
    # At first boot an image may install its driver and updates, and restart.
    if _is_upgrading():
        return "the package manager, which is still busy"
    try:
        found = len(nvidia.read_gpus(30)) if gpus else 0
    except OffsiteError as error:
        return f"the GPU driver: {error.fact} {error.evidence}"
    if found < gpus:
        return f"the GPU driver: nvidia-smi shows {found} of {gpus} GPUs"
    return None


@request
def provide_docker(session: Session, *, for_gpus: bool, for_builds: bool) -> DockerSetup:
    installed = _install_docker(for_gpus)
    no_buildkit = _install_buildx() if for_builds else ""
    # Nobody is in the docker group of a new machine.
    needs_sudo = run_tool(["docker", "info"], 60).status and not run_tool(["sudo", "-n", "docker", "info"], 60).status
    return {"installed": installed, "no_buildkit": no_buildkit, "needs_sudo": bool(needs_sudo)}


@request
def runs_containers_as_root(session: Session, *, tool: Optional[str]) -> bool:
    if tool not in (None, "docker"):
        return str(tool).startswith("sudo ")
    reply = run_tool(["docker", "info", "--format", "{{.SecurityOptions}}"], 60)
    return not reply.status and "rootless" not in reply.stdout


@request
def has_free_tpu(session: Session) -> bool:
    """False if it has no TPU devices. Raises if something other than a run holds them."""
    devices = {path for pattern in TPU_DEVICES for path in glob.glob(pattern)}
    if not any_live(run_status.observe(all_runs(session.root))) and devices:
        _check_tpu_is_free(devices)
    return bool(devices)


@request
def runs(session: Session) -> List[RunStatus]:
    """Of every project."""
    return run_status.observe(all_runs(session.root))


@request
def stop_all(session: Session, *, end: End) -> None:
    stop_runs(all_runs(session.root), end)


@request
def save(session: Session, *, patience: Optional[float] = None) -> None:
    """Returns once the monitor has saved what there is now, or after `patience` seconds."""
    began = time.monotonic()
    monitor, asked = MonitorFiles(session.root), {"word": files.unique_word()}
    files.replace_json(monitor.asked, asked, sync=False)
    while monitor.is_running() and not os.path.exists(monitor.closing):
        saved: Optional[SaveAnswer] = files.read_cache(monitor.saved)
        if saved and saved["asked"] == asked:
            if saved["error"]:
                raise decode_error(saved["error"])
            return
        if patience and time.monotonic() > began + patience:
            return
        session.pause(0.05)
        asked = files.read_cache(monitor.asked) or asked  # a later client's request covers this one
    raise OffsiteError("The machine is going, or has lost its monitor.", "", "See `offsite vm list`.", "untended")


@request
def list_backup(session: Session[List[Row]], *, run: RunRef, machine: MachineRecord) -> BackupListing:
    """For `tree.read`."""
    manifest, source = pack(run_folder.locate(session.root, run), machine)
    return {"problems": send_listing(session, source)["problems"], "manifest": manifest}


# What a new machine must have before a job starts on it.


def _check_rights(settings: MonitorSettings) -> None:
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


def _check_tpu_is_free(devices: Set[str]) -> None:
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


def _stop_upgrades() -> None:
    """A new NVIDIA library would not match the loaded driver. An upgrade that has begun is left to finish."""
    with agent_log.logged("turning off automatic upgrades"):
        reply = _as_root("systemctl", "mask", "--now", *(name + ".timer" for name in UPGRADES))
        if reply.status:
            raise OffsiteError("systemctl failed.", reply.words)


def _is_upgrading() -> bool:
    with contextlib.suppress(OSError), open("/proc/locks", encoding="ascii") as locks:
        lock = os.stat(PACKAGE_LOCK)
        if f" {os.major(lock.st_dev):02x}:{os.minor(lock.st_dev):02x}:{lock.st_ino} " in locks.read():
            return True
    # An upgrade lets go of the lock between its steps.
    states = run_tool(["systemctl", "is-active", *(name + ".service" for name in UPGRADES)], 30)
    return "activating" in states.stdout.split()


def _install_docker(for_gpus: bool) -> bool:
    """Whether it had to. Google's GPU images come without it."""
    if find_tool("docker") or find_tool("podman"):
        return False
    _require(_apt("update"))
    _require(_apt("install", "docker.io", *["nvidia-container-toolkit"] * for_gpus))
    if for_gpus:
        _require(_as_root("nvidia-ctk", "runtime", "configure", "--runtime=docker"))
        _require(_as_root("systemctl", "restart", "docker"))
    return True


def _install_buildx() -> str:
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
