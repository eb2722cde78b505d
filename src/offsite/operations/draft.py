"""From what the user asked for to the plain data that a host is sent. Reads files, and contacts nobody."""

import os
import shlex
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..agent.errors import UsageError
from ..agent.wire import Json
from ..config.flags import merge
from ..config.keys import GpuRequest, Job, Target
from ..config.project import Project
from ..providers.base import Provider
from . import names, torchrun
from .snapshot import Snapshot, take_snapshot
from .workspace import Workspace

LISTED_PATHS = 200


class Request(NamedTuple):
    """A job as it was written. It is stored with the run, so that `resume` can build on it for any target."""

    job_name: str | None
    table: Json  # the named job's keys, or none
    flags: Json  # keys from the command line, `command` among them
    arguments: list[str]  # added to the command
    script: Json | None = None  # for the user's own batch script: its `path`, `text` and `keys`


class Draft(NamedTuple):
    """A request as it applies to one target."""

    request: Request
    job: Job
    target: Target
    provider: Provider
    command: str | list[str]
    gpus: Json | None
    notices: list[str]

    def keys(self) -> Json:
        job = msgspec.structs.replace(self.job, command=None, grid={})  # the spec has them in other forms
        return {"job": msgspec.to_builtins(job), "target": {**msgspec.to_builtins(self.target), "defaults": {}}}


def new_request(workspace: Workspace, job_name: str | None, flags: Json, arguments: list[str]) -> Request:
    table = workspace.config.job_table(job_name) if job_name else {}
    flags = merge({}, flags)
    words = names.split_command(merge(table, flags).get("command") or [])
    return Request(job_name, table, flags, arguments, _batch_script(workspace.project, words[0]) if words else None)


def make_draft(workspace: Workspace, request: Request, target: Target) -> Draft:
    script = request.script
    job, target = workspace.config.build(target, merge(script["keys"] if script else {}, request.table), request.flags)
    if not job.command:
        jobs = "" if request.job_name else ", ".join(workspace.config.job_names)
        hint = "For example: offsite run python train.py" + (f". Or name a job: {jobs}" if jobs else "")
        raise UsageError("There is no command to run.", "", hint, "no_command")
    if job.in_place and job.ref:
        raise UsageError("--in-place sends no code, so --ref has nothing to choose.", "", "Leave out one of the two.")
    command, notices = _command(job.command, request), []
    gpus: Json | None = msgspec.to_builtins(job.gpus)
    processes = torchrun.process_count(command)
    if gpus is None and processes and (processes.isdigit() or target.kind != "local"):
        gpus = {"count": int(processes) if processes.isdigit() else "all", "type": None, "implied": True}
    elif gpus is None and (job.gpu_ids or job.gpu_memory):
        gpus = {"count": len(job.gpu_ids) or 1, "type": None}
    elif gpus and gpus["count"] and processes and processes != str(gpus["count"]):
        command = torchrun.with_gpu_count(command)
        notices.append(f"The command's --nproc_per_node {processes} is changed to match --gpus {gpus['count']}.")
    provider = workspace.provider(target)
    if provider.makes_machines:
        asked = GpuRequest(gpus["count"], gpus["type"]) if gpus else None
        job = provider.adapt(msgspec.structs.replace(job, gpus=asked))
        gpus = msgspec.to_builtins(job.gpus)
    else:
        job = provider.adapt(job)
    return Draft(request, job, target, provider, command, gpus, notices)


def read_secrets(job: Job, project: Project) -> dict[str, str]:
    """Whatever an env file holds is treated as a secret too."""
    secrets: dict[str, str] = {}
    for path in job.env_file:
        from ..config.env_files import read_env_file

        secrets.update(read_env_file(project.find(path)))
    secrets = {name: value for name, value in secrets.items() if name not in job.env}
    for name in [*job.secrets, *_webhook_secret(job)]:
        if name not in os.environ and name not in secrets:
            hint = f"Export {name} in this shell, or put it in a file and pass --env-file."
            raise UsageError(f"The secret {name} is not set here.", "", hint, "missing_secret")
        secrets[name] = os.environ.get(name, secrets.get(name, ""))
    if job.notify:
        from ..agent import notify

        notify.read_address(job.notify, secrets)
    return secrets


def _webhook_secret(job: Job) -> list[str]:
    if not job.notify:
        return []
    from ..agent import notify

    return list(filter(None, [notify.secret_name(job.notify)]))


def snapshot_for(job: Job, project: Project, script: Json | None) -> Snapshot | None:
    from .data import data_paths

    extra = {config_name(job, project): project.find(job.config)} if job.config else {}
    for path in extra.values():
        if not path.is_file() and not job.in_place:
            raise UsageError("The file for --config does not exist.", str(path), "Check the path.", "no_file")
    if job.in_place:
        return None
    if script and not job.ref:
        extra[script["path"]] = project.find(script["given"])
    private = [_under_root(project.find(path), project) for path in job.env_file]
    leave_out = [*data_paths(job, project.root), *filter(None, private)]
    return take_snapshot(project.root, ref=job.ref, limit=job.snapshot_limit, leave_out=leave_out, extra=extra)


def config_name(job: Job, project: Project) -> str:
    """Where the file for {{config}} is in the work folder."""
    assert job.config
    path = project.find(job.config)
    return job.config if job.in_place else _under_root(path, project) or f".offsite-sent/{path.name}"


def code_fields(job: Job, project: Project, snapshot: Snapshot | None) -> Json:
    """The part of a spec that `resume` keeps unless it is told to --sync."""
    return {
        "snapshot": snapshot and snapshot.id,
        "git": snapshot and {"commit": snapshot.commit, "changed": snapshot.changed[:LISTED_PATHS]},
        "skipped": snapshot.skipped[:LISTED_PATHS] if snapshot else [],
        "subfolder": project.subfolder,
        "config": config_name(job, project) if job.config else None,
    }


def common_fields(draft: Draft, project: Project) -> Json:
    request, script = draft.request, draft.request.script
    overridden = merge(
        merge(request.table, request.table.get("per_target", {}).get(draft.target.name, {})), request.flags
    )
    return {
        **draft.keys(),
        "project": project.name,
        "request": request._replace(table=_less_grid(request.table), flags=_less_grid(request.flags))._asdict(),
        "command": draft.command,
        "command_name": os.path.basename(script["path"]) if script else names.command_name(draft.command),
        "script": script and script["path"],
        "script_text": script and script["text"],
        "from_script": [key for key in script["keys"] if key not in overridden] if script else [],
        "vars": draft.job.vars,
        "words": {},
        "config_text": None,
        "data": {},
        "rank": 0,
        "gang": {},
    }


def _less_grid(keys: Json) -> Json:
    """Each trial has its own settings. With the whole grid in each, records would grow quadratically."""
    return {key: value for key, value in keys.items() if key != "grid"}


def _command(command: str | list[str], request: Request) -> str | list[str]:
    start = request.script["start"] if request.script else None
    if not isinstance(command, str):
        return [*(start or command[:1]), *command[1:], *request.arguments]
    if start:
        command = " ".join([shlex.join(start), *command.split(None, 1)[1:]])
    return f"{command.rstrip()} {shlex.join(request.arguments)}" if request.arguments else command


def _batch_script(project: Project, word: str) -> Json | None:
    path = project.find(word)
    if not os.path.isfile(path):
        return None
    from ..config.directives import read_script
    from ..config.text import read_text

    keys = read_script(path)
    if keys is None:
        return None
    text = read_text(path, errors="replace")
    name = _under_root(path, project) or f".offsite-sent/{path.name}"
    interpreter = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
    from_start = Path(os.path.relpath(project.root / name, project.root / project.subfolder)).as_posix()
    return {"given": word, "path": name, "text": text, "keys": keys, "start": [*(interpreter or ["bash"]), from_start]}


def _under_root(path: Path, project: Project) -> str | None:
    whole = Path(os.path.abspath(path))
    return whole.relative_to(project.root).as_posix() if whole.is_relative_to(project.root) else None
