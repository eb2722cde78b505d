"""Requests to a machine that offsite made."""

import contextlib
import os
import subprocess
import time
from typing import Any, List, Optional

from offsite.agent.backup.run_backup import all_runs, pack
from offsite.agent.lifecycle import run_status
from offsite.agent.lifecycle.stopping import stop_runs
from offsite.agent.requests.server import Session, request
from offsite.agent.requests.tree import offer
from offsite.shared import files, host, processes
from offsite.shared.errors import OffsiteError, decode_error
from offsite.shared.records import run_folder
from offsite.shared.schema import End
from offsite.shared.wire import Json

from . import packages, readiness
from .monitor_files import MonitorFiles


@request
def hold(session: Session[Any]) -> bool:
    """Keeps the machine up while this session lives and repeats the request. False if it is already going."""
    return _hold(session)


def _hold(session: Session[Any]) -> bool:
    desk = MonitorFiles(session.root)
    desk.sign(desk.holds)
    return not os.path.exists(desk.closing)


@request
def visit(session: Session[Any]) -> bool:
    """After its last run, the machine waits a little for this session. False if only its saved copies will answer."""
    desk = MonitorFiles(session.root)
    with contextlib.suppress(OSError):
        desk.sign(desk.visits)
    return not os.path.exists(desk.closed)


@request
def tend(session: Session[Any], *, orders: Json) -> bool:
    """Holds the machine, and makes sure that it has a caretaker."""
    session.require_installed()
    desk = MonitorFiles(session.root)
    if not _hold(session):
        return False
    if not desk.is_tended():
        files.replace_json(desk.orders, orders)
        nowhere = subprocess.DEVNULL
        words = host.agent_command("offsite.backends.google.agent.machine_monitor", session.root)
        process = subprocess.Popen(
            words, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True, cwd="/"
        )
        files.replace_json(desk.caretaker, processes.identify(process.pid))
    return True


@request
def waiting_for(session: Session[Any], *, gpus: int) -> Optional[str]:
    """What keeps a job from starting, for now. Raises if the machine could not save it, or end itself afterwards."""
    desk = MonitorFiles(session.root)
    if not desk.is_tended():
        return "a restart"
    if not os.path.exists(desk.checked):
        packages.stop_upgrades()
        readiness.check_rights(files.read_json(desk.orders) or {})
        files.replace_json(desk.checked, {}, sync=False)
    return readiness.waiting_for(gpus)


@request
def provide_docker(session: Session[Any], *, for_gpus: bool, for_builds: bool) -> Json:
    installed = packages.install_docker(for_gpus)
    no_buildkit = packages.install_buildx() if for_builds else ""
    return {"installed": installed, "no_buildkit": no_buildkit, "needs_sudo": packages.docker_needs_sudo()}


@request
def runs_containers_as_root(session: Session[Any], *, tool: Optional[str]) -> bool:
    return (tool or "").startswith("sudo ") or (tool in (None, "docker") and packages.docker_is_root())


@request
def has_free_tpu(session: Session[Any]) -> bool:
    """False if it has no TPU devices. Raises if something other than a run holds them."""
    if not any(view.get("ended") is False for view in _runs(session)):
        readiness.check_tpu_is_free()
    return bool(readiness.tpu_devices())


@request
def runs(session: Session[Any]) -> List[Json]:
    """The views of every project's runs."""
    return _runs(session)


def _runs(session: Session[Any]) -> List[Json]:
    return run_status.observe(all_runs(session.root))


@request
def stop_all(session: Session[Any], *, end: End) -> None:
    stop_runs(all_runs(session.root), end)


@request
def save(session: Session[Any], *, patience: Optional[float] = None) -> None:
    """Returns once the caretaker has saved what there is now, or after `patience` seconds."""
    began = time.monotonic()
    desk, asked = MonitorFiles(session.root), {"word": files.unique_word()}
    files.replace_json(desk.asked, asked, sync=False)
    while desk.is_tended() and not os.path.exists(desk.closing):
        saved = files.read_cache(desk.saved) or {}
        if saved.get("asked") == asked:
            if saved["error"]:
                raise decode_error(saved["error"])
            return
        if patience and time.monotonic() > began + patience:
            return
        session.pause(0.05)
        asked = files.read_cache(desk.asked) or asked  # a later client's request covers this one
    raise OffsiteError("The machine is going, or has lost its caretaker.", "", "See `offsite vm list`.", "untended")


@request
def list_parcel(session: Session[Any], *, run: Json, machine: Json) -> Json:
    """For `tree.read`."""
    parcel = pack(run_folder.locate(session.root, run), machine)
    return offer(session, parcel.source, manifest=parcel.manifest)
