"""Requests to a machine that offsite made: to keep it up, to ready it for a job, and to save its runs."""

import contextlib
import glob
import os
import time
from subprocess import DEVNULL
from typing import Dict, List, Optional

from offsite.agent.backup import all_runs, pack
from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.requests.server import Session, request
from offsite.agent.requests.tree import send_listing
from offsite.shared import files, host, nvidia, processes
from offsite.shared.compat import TypedDict
from offsite.shared.errors import OffsiteError, decode_error
from offsite.shared.records import run_folder
from offsite.shared.schema import End, RunRef, RunStatus
from offsite.shared.stores.backups import MachineRecord, Manifest
from offsite.shared.tools import run_tool, start_detached
from offsite.shared.tree.entries import Row

from . import readiness
from .machine_monitor import any_live
from .monitor_files import MonitorFiles, MonitorSettings, SaveAnswer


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
        process = start_detached(words, DEVNULL)
        files.replace_json(monitor.process, processes.identify(process.pid))
    return True


@request
def waiting_for(session: Session, *, gpus: int) -> Optional[str]:
    """What keeps a job from starting, for now. Raises if the machine could not save it, or end itself afterwards."""
    monitor = MonitorFiles(session.root)
    if not monitor.is_running():
        return "a restart"
    if not os.path.exists(monitor.checked):
        readiness.stop_upgrades()
        readiness.check_rights(monitor.read_settings())
        files.replace_json(monitor.checked, {}, sync=False)
    # At first boot an image may install its driver and updates, and restart.
    if readiness.is_upgrading():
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
    installed = readiness.install_docker(for_gpus)
    no_buildkit = readiness.install_buildx() if for_builds else ""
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
    devices = {path for pattern in readiness.TPU_DEVICES for path in glob.glob(pattern)}
    if not any_live(run_status.observe(all_runs(session.root))) and devices:
        readiness.check_tpu_is_free(devices)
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
