"""From what the user asked for to the plain data that a host is sent. Reads files, and contacts nobody."""

import functools
import os
import shlex
from pathlib import Path
from typing import NamedTuple

import msgspec

from offsite.backends.provider import Provider
from offsite.config.flags import merge
from offsite.config.keys import GpuRequest, Job, Target
from offsite.config.project import Project
from offsite.config.targets import target_record
from offsite.operations.inputs.snapshot import Snapshot, take_snapshot
from offsite.operations.runs import names
from offsite.operations.runs.workspace import Workspace
from offsite.shared.commands.launchers import as_text, launchers_in
from offsite.shared.errors import UsageError
from offsite.shared.schema import BatchScript, Gpus
from offsite.shared.wire import Json

from . import gpu_requests
from .features import refuse_unsupported
from .script_excerpts import read_excerpts

LISTED_PATHS = 200


class Request(NamedTuple):
    """A job as it was written. It is stored with the run, so that `resume` can build on it for any target."""

    job_name: str | None
    table: Json  # the named job's keys, or none
    flags: Json  # keys from the command line, `command` among them
    arguments: list[str]  # added to the command
    script: BatchScript | None = None  # for the user's own batch script: its `path`, `text` and `keys`
    excerpts: dict[str, str] = {}  # noqa: RUF012


class ResolvedJob(NamedTuple):
    """A request as it applies to one target."""

    request: Request
    job: Job
    target: Target
    provider: Provider
    command: str | list[str]
    gpus: Gpus | None
    notices: list[str]

    @property
    def calls_srun(self) -> bool:
        texts = [as_text(self.command), *self.request.excerpts.values()]
        return any(launcher.name == "srun" for text in texts for launcher in launchers_in(text))

    def keys(self) -> Json:
        job = msgspec.structs.replace(self.job, command=None, grid={})  # the spec has them in other forms
        return {"job": msgspec.to_builtins(job), "target": target_record(self.target)}


def new_request(workspace: Workspace, job_name: str | None, flags: Json, arguments: list[str]) -> Request:
    table = workspace.config.job_table(job_name) if job_name else {}
    flags = merge({}, flags)
    return with_scripts(Request(job_name, table, flags, arguments), workspace.project)


def with_scripts(request: Request, project: Project) -> Request:
    """Reads what today's files say: the batch script that the command begins with, and the scripts that it names."""
    command = merge(request.table, request.flags).get("command") or []
    words, script = names.split_command(command), None
    if words and os.path.isfile(path := project.find(words[0])):
        from .batch_scripts import read_batch_script

        script = read_batch_script(project, words[0], _under_root(path, project) or f".offsite-sent/{path.name}")
    text = " ".join([*map(str, words), *request.arguments])
    return request._replace(script=script, excerpts=read_excerpts(project, text, words[0] if script else None))


def resolve_job(workspace: Workspace, request: Request, target: Target, held: Json | None = None) -> ResolvedJob:
    """`held` is the GPUs of the run's last attempt, which it keeps unless something else is asked for."""
    script = request.script
    job, target = workspace.config.build(target, merge(script["keys"] if script else {}, request.table), request.flags)
    if not job.command:
        jobs = "" if request.job_name else ", ".join(workspace.config.job_names)
        hint = "For example: offsite run python train.py" + (f". Or name a job: {jobs}" if jobs else "")
        raise UsageError("There is no command to run.", "", hint, "no_command")
    if job.in_place and job.ref:
        raise UsageError("--in-place sends no code, so --ref has nothing to choose.", "", "Leave out one of the two.")
    command, gpus, notices = gpu_requests.agree(_command(job, request), job, request.excerpts, target.kind == "local")
    if script or job.scheduler_args:
        from .batch_scripts import array_as_sweep

        job, of_array = array_as_sweep(job, script)
        notices += [*(script or {}).get("notices", []), *of_array]
    if gpus is None and held and held["count"] and not (target.backend_keys.get("machine_type") or job.vm or job.tpu):
        gpus = {"count": held["count"], "type": None, "implied": True}
    provider = workspace.provider(target)
    refuse_unsupported(job, target, provider.backend)
    if provider.makes_machines:
        asked = GpuRequest(gpus["count"], gpus["type"]) if gpus else None
        job = provider.adapt(msgspec.structs.replace(job, gpus=asked))
        gpus = msgspec.to_builtins(job.gpus)
    else:
        job = provider.adapt(job)
    return ResolvedJob(request, job, target, provider, command, gpus, notices)


def read_secrets(job: Job, project: Project) -> dict[str, str]:
    """Whatever an env file holds is treated as a secret too."""
    secrets: dict[str, str] = {}
    for path in job.env_file:
        from offsite.config.env_files import read_env_file

        secrets.update(read_env_file(project.find(path)))
    secrets = {name: value for name, value in secrets.items() if name not in job.env}
    for name in [*job.secrets, *_webhook_secret(job)]:
        if name not in os.environ and name not in secrets:
            hint = f"Export {name} in this shell, or put it in a file and pass --env-file."
            raise UsageError(f"The secret {name} is not set here.", "", hint, "missing_secret")
        secrets[name] = os.environ.get(name, secrets.get(name, ""))
    if job.notify:
        from offsite.shared import notify

        notify.read_address(job.notify, secrets)
    return secrets


def _webhook_secret(job: Job) -> list[str]:
    if not job.notify:
        return []
    from offsite.shared import notify

    return list(filter(None, [notify.secret_name(job.notify)]))


def snapshot_for(job: Job, project: Project, script: BatchScript | None) -> Snapshot | None:
    from offsite.operations.inputs.data import data_paths
    from offsite.operations.inputs.environments import paths_beside

    extra = {config_name(job, project): project.find(job.config)} if job.config else {}
    for path in extra.values():
        if not path.is_file() and not job.in_place:
            raise UsageError("The file for --config does not exist.", str(path), "Check the path.", "no_file")
    if job.in_place:
        return None
    if script and not job.ref:
        extra[script["path"]] = project.find(script["given"])
    private = [_under_root(project.find(path), project) or str(project.find(path)) for path in job.env_file]
    leave_out = [*data_paths(job, project.root), *private]
    beside = functools.partial(paths_beside, job, project)
    return take_snapshot(
        project.root, ref=job.ref, limit=job.snapshot_limit, leave_out=leave_out, extra=extra, beside=beside
    )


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


def common_fields(resolved: ResolvedJob, project: Project) -> Json:
    request, script = resolved.request, resolved.request.script
    overridden = merge(
        merge(request.table, request.table.get("per_target", {}).get(resolved.target.name, {})), request.flags
    )
    stored = request._replace(table=_less_grid(request.table), flags=_less_grid(request.flags))._asdict()
    return {
        **resolved.keys(),
        "project": project.name,
        "request": stored,
        "excerpts": stored.pop("excerpts"),
        "calls_srun": resolved.calls_srun,
        "command": resolved.command,
        "command_name": os.path.basename(script["path"]) if script else names.command_name(resolved.command),
        "script": script and script["path"],
        "script_text": script and script["text"],
        "from_script": [key for key in script["keys"] if key not in overridden] if script else [],
        "vars": resolved.job.vars,
        "words": {},
        "config_text": None,
        "data": {},
        "rank": 0,
        "gang": {},
    }


def _less_grid(keys: Json) -> Json:
    """Each trial has its own settings. With the whole grid in each, records would grow quadratically."""
    return {key: value for key, value in keys.items() if key != "grid"}


def _command(job: Job, request: Request) -> str | list[str]:
    command, start = job.command or "", None
    if request.script:
        from .batch_scripts import start_words

        start = start_words(request.script, job)
    if not isinstance(command, str):
        return [*(start or command[:1]), *command[1:], *request.arguments]
    if start:
        command = " ".join([shlex.join(start), *command.split(None, 1)[1:]])
    return f"{command.rstrip()} {shlex.join(request.arguments)}" if request.arguments else command


def _under_root(path: Path, project: Project) -> str | None:
    whole = Path(os.path.abspath(path))
    return whole.relative_to(project.root).as_posix() if whole.is_relative_to(project.root) else None
