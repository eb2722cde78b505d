"""Checks that a host is ready for runs."""

import contextlib
import glob
import os
import platform
import re
import sys
from collections import Counter
from typing import Dict, Iterator, Optional

from offsite.agent.environments.containers.engines import engine_for
from offsite.agent.schedulers import choose_scheduler, scheduler_named
from offsite.agent.schedulers.detection import refusal_of
from offsite.shared import files, host, nvidia, paths, rented
from offsite.shared.errors import OffsiteError, as_error
from offsite.shared.rented import advice
from offsite.shared.replies import Finding, Severity, fault_from, finding
from offsite.shared.schema import JobKeys, TargetKeys
from offsite.shared.text import format_size
from offsite.shared.tools import find_tool, run_tool

from .server import Session, request

MIB, GIB = 2**20, 2**30
LEAST_BYTES, LITTLE_BYTES = 100 * MIB, 2 * GIB
NEARLY_FULL = 0.9
MORE_ROOM = "Free some space (`offsite clean`, `offsite rm RUN`), or set the target's `{}` to a larger disk."
_QUOTA_ROW = re.compile(r"^\s*(/\S*)\s+(\d+)\*?\s+(\d+)\s+(\d+)\s+\S+\s+(\d+)\*?\s+(\d+)\s+(\d+)", re.MULTILINE)
_LOGIND_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")


@request
def examine(session: Session[Finding], *, target: TargetKeys, job: JobKeys, needs_container: bool) -> None:
    """Streams findings. A check that fails does not keep the others from running."""
    name = choose_scheduler(target)
    is_cluster = scheduler_named(name, target).queues_attempts
    checks = [  # generators, so none has begun
        ("python", _python()),
        ("scheduler", _cluster(name, target)) if is_cluster else ("gpus", _gpus(name, target)),
        ("containers", _containers(job, target, session.root, needs_container, is_cluster)),
        ("rental", _rental(session.host, target, session.root)),
        ("disk", _disk("root", session.root, session.timeout)),
        ("disk", _disk("scratch", target["scratch"], session.timeout)),
        ("disk", _disk("archive", target["archive"], session.timeout)),
        ("disk", _temporary_disk()),
        ("logout", _logout(is_cluster, session.timeout)),
    ]
    for check, findings in checks:
        try:
            for each in findings:
                session.send(each)
        except Exception as error:
            session.send(fault_from(check, as_error(error)))


def _python() -> Iterator[Finding]:
    remark = "" if find_tool("python") else "; outside an environment, write python3: there is no `python`"
    yield finding("python", "ok", f"{platform.python_version()} at {sys.executable}{remark}")
    if not find_tool("bash"):
        yield finding("bash", "fault", "bash is not on the PATH.", "Install it: string commands and set-up need it.")


def _cluster(name: str, target: TargetKeys) -> Iterator[Finding]:
    survey = scheduler_named(name, target).survey()
    partitions = survey.get("partitions") or []
    if survey["error"]:
        cure = "Check the target's `kind` and `host`. If they are right, the scheduler is down: ask its administrator."
        yield finding("scheduler", "fault", survey["error"], cure)
        return
    yield finding("scheduler", "ok", f"{name} answers: " + ", ".join(each["name"] for each in partitions))
    counts = [f"{each['gpus_total']} in {each['name']}" for each in partitions if each["gpus_total"]]
    if all(each["gpus_total"] is None for each in partitions):
        yield finding("gpus", "ok", "you may not list them; a job that waits for some says so")
        return
    cure = "Check that this is the right cluster. Jobs without GPUs will run."
    yield finding("gpus", "ok" if counts else "warning", ", ".join(counts) or "The scheduler lists no GPUs.", cure)


def _gpus(name: str, target: TargetKeys) -> Iterator[Finding]:
    refusal = refusal_of(target)
    if refusal:
        yield fault_from("scheduler", refusal)
    survey = scheduler_named(name, target).survey()
    gpus = survey["gpus"]
    if survey["error"]:
        cure = "Ask the host's administrator to check the driver; after an update it needs a reboot."
        yield finding("gpus", "fault", survey["error"], cure)
    elif not gpus:
        yield finding("gpus", "warning", nvidia.NONE_FOUND, nvidia.INSTALL_HINT)
    else:
        models = ", ".join(f"{count} x {model}" for model, count in Counter(gpu["name"] for gpu in gpus).items())
        yield finding("gpus", "ok", f"{models}; {sum(gpu['free'] for gpu in gpus)} free")
    for gpu in (gpu for gpu in gpus if gpu["fault"]):
        status: Severity = "fault" if str(gpu["fault"]).startswith("broken") else "warning"
        cure = "Runs go to the other GPUs. Tell the host's administrator."
        yield finding("gpus", status, f"GPU {gpu['index']} is skipped: {gpu['fault']}", cure)


def _containers(job: JobKeys, target: TargetKeys, scratch: str, needed: bool, is_cluster: bool) -> Iterator[Finding]:
    if target["runs_images"]:
        return
    keys: JobKeys = {**job, "image": "any"}
    if not needed:
        # Only Docker is tried: it is often there but not allowed, while merely asking Podman leaves a process behind.
        keys["container_tool"] = keys["container_tool"] or "docker"
        installed = [name for name in ("docker", "podman", "apptainer", "singularity") if find_tool(name)]
        if "docker" not in installed:
            yield finding("containers", "ok", "{}; no job needs one".format(", ".join(installed) or "no tool"))
            return
    try:
        yield finding("containers", "ok", engine_for(keys, target, scratch).name)
    except OffsiteError as error:
        if not needed:
            cure = "No job needs it now. To use it, start its service and join the docker group, or use Podman."
            yield finding("containers", "warning", error.evidence, cure)
        else:
            # A cluster's compute nodes, or its modules, may have what the login node lacks.
            yield fault_from("containers", error, "warning" if is_cluster else "fault")


def _rental(name: str, target: TargetKeys, root: str) -> Iterator[Finding]:
    container = rented.container()
    if container:
        kind = f"a container on {container['provider']}" if container["provider"] else "a container"
        scratch = paths.scratch_folder(target, root)
        yield finding("rental", "ok", f"{kind}; files go to {advice.where_files_are(root, scratch)}")
        for fact, cure in advice.warnings(container, name, target, root, scratch):
            yield finding("rental", "warning", fact, cure)


def _disk(key: str, setting: Optional[str], timeout: float) -> Iterator[Finding]:
    if not setting or "://" in setting:
        return
    folder = existing = paths.expand(setting)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    yield _room(key, folder, existing, MORE_ROOM.format(key))
    yield from _quotas(key, existing, timeout)


def _temporary_disk() -> Iterator[Finding]:
    folder = os.environ.get("TMPDIR") or "/tmp"
    room = _room("temporary", folder, folder, "Clear it, or give jobs another with --env TMPDIR=FOLDER.")
    if room["status"] == "fault":
        yield room


def _room(key: str, folder: str, existing: str, cure: str) -> Finding:
    """A real write also meets the quotas that no tool here reports."""
    probe = os.path.join(existing, ".offsite-doctor-" + files.unique_word())
    try:
        files.write_new(probe, os.urandom(MIB))
    except OSError as error:
        is_full = as_error(error).code == "disk_full" or key == "temporary"
        cure = cure if is_full else f"Set the target's `{key}` to a folder of your own."
        return finding("disk", "fault", f"{key} {folder} cannot be written: {error.strerror}", cure)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(probe)
    free = files.free_bytes(existing)
    status: Severity = "ok" if free is None or free >= LITTLE_BYTES else "warning" if free >= LEAST_BYTES else "fault"
    left = "can be written" if free is None else f"has {format_size(free)} free"
    return finding("disk", status, f"{key} {folder} {left}", cure)


def _quotas(key: str, folder: str, timeout: float) -> Iterator[Finding]:
    mount = os.path.realpath(folder)
    while not os.path.ismount(mount):
        mount = os.path.dirname(mount)
    user = host.user_name(os.getuid())
    tools = (["quota", "-w", "-p", "--show-mntpoint", "--hide-device"], ["lfs", "quota", "-q", "-u", user, mount])
    for mounted_at, *numbers in (row for words in tools for row in _QUOTA_ROW.findall(run_tool(words, timeout).stdout)):
        kib, soft_kib, hard_kib, count, soft_count, hard_count = map(int, numbers)
        space = (kib * 1024, (soft_kib or hard_kib) * 1024, format_size)
        for used, limit, worded in (space, (count, soft_count or hard_count, lambda n: f"{n} files")):
            if limit and mounted_at == mount:
                status: Severity = "fault" if used >= limit else "warning" if used >= limit * NEARLY_FULL else "ok"
                detail = f"{worded(used)} of {worded(limit)} used on {mount} ({key})"
                yield finding("quota", status, detail, MORE_ROOM.format(key))


def _logout(is_cluster: bool, timeout: float) -> Iterator[Finding]:
    if is_cluster:
        yield finding("logout", "ok", "jobs belong to the scheduler")
        return
    user, settings = host.user_name(os.getuid()), _logind_settings(timeout)
    only = settings.get("KillOnlyUsers", "").split()
    kills = user in only if only else settings.get("KillUserProcesses", "").lower() in ("yes", "true", "on", "1")
    if not kills or user in settings.get("KillExcludeUsers", "root").split():
        yield finding("logout", "ok", "jobs outlive the login")
        return
    cure = f"Ask the administrator to add KillExcludeUsers={user} to /etc/systemd/logind.conf. Lingering is not enough."
    setting = "KillOnlyUsers" if only else "KillUserProcesses"
    yield finding("logout", "fault", f"Logging out kills your jobs: systemd-logind has {setting} set.", cure)


def _logind_settings(timeout: float) -> Dict[str, str]:
    """The files, and then the running service, which also knows the default that it was built with."""
    mains = [folder + "/logind.conf" for folder in _LOGIND_FOLDERS if os.path.exists(folder + "/logind.conf")]
    drop_ins = (path for folder in _LOGIND_FOLDERS for path in glob.glob(folder + "/logind.conf.d/*.conf"))
    extras = {os.path.basename(path): path for path in drop_ins}
    settings: Dict[str, str] = {}
    for path in [*mains[-1:], *(extras[name] for name in sorted(extras))]:
        for key, value in re.findall(r"(?m)^[ \t]*(Kill\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", files.text_or_empty(path)):
            adds = key.endswith("Users") and value
            settings[key] = settings.get(key, "") + " " + value if adds else value
    if os.path.isdir("/run/systemd/system"):
        service = ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"]
        reply = run_tool(["busctl", "get-property", *service, "KillUserProcesses"], timeout)
        if reply.stdout.startswith("b "):
            settings["KillUserProcesses"] = reply.stdout[2:].strip()
    return settings
