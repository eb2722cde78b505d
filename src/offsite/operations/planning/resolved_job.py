"""From what the user asked for to the job as it applies to one target. Reads files, and contacts nobody."""

import functools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from offsite.backends.provider import Provider
from offsite.config.flags import merge
from offsite.config.keys import GpuRequest, Job, Target
from offsite.config.project import Project
from offsite.operations.runs import names
from offsite.operations.runs.workspace import Workspace
from offsite.shared.calls import is_call
from offsite.shared.commands.launchers import as_text, launchers_in
from offsite.shared.commands.placeholders import PLACEHOLDER
from offsite.shared.errors import UsageError
from offsite.shared.schema import HOLD_COMMAND, BatchScript, Command, Gpus, JobKeys, Table

from . import gpu_requests, holds
from .features import refuse_unsupported
from .script_excerpts import read_excerpts


class NewCalls(NamedTuple):
    """Of a Python function."""

    id: str  # of their `CallFiles`
    settings: list[dict[str, str]]
    leave_out: Sequence[str] = ()  # of the code


class JobRequest(NamedTuple):
    """A job as it was written. It is stored with the run, so that `resume` can build on it for any target."""

    job_name: str | None
    table: Table  # the named job's keys, or none
    flags: Table  # keys from the command line, `command` among them
    arguments: list[str]  # added to the command
    script: BatchScript | None = None
    excerpts: dict[str, str] = {}  # noqa: RUF012
    calls: NewCalls | None = None  # which is not stored: the run has them among its data

    @property
    def sweep(self) -> object:
        """The sweep file that is named whatever the target."""
        return merge(self.table, self.flags).get("sweep")


class ResolvedJob(NamedTuple):
    """A request as it applies to one target."""

    request: JobRequest
    job: Job
    target: Target
    provider: Provider
    command: Command
    gpus: Gpus | None
    notices: list[str]

    @property
    def calls_srun(self) -> bool:
        texts = [as_text(self.command), *self.request.excerpts.values()]
        return any(launcher.name == "srun" for text in texts for launcher in launchers_in(text))


def job_record(job: Job) -> JobKeys:
    """Without the command and the grid, which a spec has in other forms."""
    record: JobKeys = msgspec.to_builtins(msgspec.structs.replace(job, command=None, grid={}))
    return record


def new_request(workspace: Workspace, job_name: str | None, flags: Table, arguments: list[str]) -> JobRequest:
    table = workspace.config.job_table(job_name) if job_name else {}
    request = JobRequest(job_name, table, merge({}, flags), arguments)
    return with_scripts(_with_wandb_keys(request, workspace.project), workspace.project)


def _with_wandb_keys(request: JobRequest, project: Project) -> JobRequest:
    """Adds what a W&B sweep file asks for, and the job and the flags leave open."""
    given = merge(request.table, request.flags)
    if not given.get("sweep") or not isinstance(given["sweep"], str):
        return request
    from offsite.config.sweeps.wandb_files import wandb_file
    from offsite.config.sweeps.wandb_jobs import job_keys

    if not (file := wandb_file(project.find(given["sweep"]))):
        return request
    anywhere = functools.reduce(merge, request.table.get("per_target", {}).values(), given)
    keys = job_keys(file, given, "config" in anywhere or "config" in PLACEHOLDER.findall(str([anywhere, request])))
    # As flags they outlast `resume --sync`, which reads the job's table again.
    flags = {key: value for key, value in keys.items() if key not in anywhere}
    flags["env"] = {name: value for name, value in keys["env"].items() if name not in anywhere.get("env", {})}
    return request._replace(table=merge(keys, request.table), flags=merge(flags, request.flags))


def is_bayes(sweep: object, project: Project) -> bool:
    """Whether the key `sweep` names a file with `method: bayes`."""
    if not sweep or not isinstance(sweep, str):
        return False
    from offsite.config.sweeps.wandb_files import wandb_file

    file = wandb_file(project.find(sweep))
    return bool(file and file.method == "bayes")


def with_scripts(request: JobRequest, project: Project) -> JobRequest:
    """Reads what today's files say: the batch script that the command begins with, and the scripts that it names."""
    command = merge(request.table, request.flags).get("command") or []
    words, script = names.split_command(command), None
    if words and os.path.isfile(path := project.find(words[0])):
        from .batch_scripts import read_batch_script

        script = read_batch_script(project, words[0], sent_name(path, project))
    text = " ".join([*map(str, words), *request.arguments])
    return request._replace(script=script, excerpts=read_excerpts(project, text, words[0] if script else None))


def resolve_job(workspace: Workspace, request: JobRequest, target: Target, held: Gpus | None = None) -> ResolvedJob:
    """`held` is the GPUs of the run's last attempt, which it keeps unless something else is asked for."""
    script = request.script
    job, target = workspace.config.build(target, merge(script["keys"] if script else {}, request.table), request.flags)
    if job.command == HOLD_COMMAND:
        job, target = holds.as_hold(job, target, request.flags, request.arguments)
    holds.check_in_hold(job, target)
    if not job.command:
        jobs = "" if request.job_name else ", ".join(workspace.config.job_names)
        hint = "For example: offsite run python train.py" + (f". Or name a job: {jobs}" if jobs else "")
        raise UsageError("There is no command to run.", "", hint, "no_command")
    if job.in_place and job.ref:
        raise UsageError("--in-place sends no code, so --ref has nothing to choose.", "", "Leave out one of the two.")
    if is_call(job.command) and (request.arguments or job.resume_args):
        hint = "Submit the function again with other arguments."
        raise UsageError("This run is the call of a Python function, so it takes no further words.", "", hint)
    if job.tags or job.note:
        from offsite.shared.records.labels import check_labels

        check_labels(job.tags, job.note)
    command, of_script, of_retries = job.command, list[str](), list[str]()
    if job.retry_on:
        from .retries import check_retry_on

        job, of_retries = check_retry_on(job)
    if script or job.scheduler_args:
        from .batch_scripts import array_as_sweep, script_command

        job, of_script = array_as_sweep(job, script)
        if script:
            command, of_script = script_command(command, script, job), [*script.get("notices", []), *of_script]
    if extra := request.arguments:
        command = f"{command.rstrip()} {shlex.join(extra)}" if isinstance(command, str) else [*command, *extra]
    command, gpus, notices = gpu_requests.reconcile(command, job, request.excerpts, target.kind == "local")
    provider = workspace.provider(target)
    if gpus is None and held and held["count"] and not provider.decides_gpus(job):
        gpus = {"count": held["count"], "type": None, "implied": True}
        if held.get("fraction"):
            gpus["fraction"] = held["fraction"]
    if provider.makes_machines:
        refuse_unsupported(job, target, provider.backend)
        asked = GpuRequest(gpus["count"], gpus["type"], gpus.get("fraction")) if gpus else None
        job, parallel = provider.adapt(msgspec.structs.replace(job, gpus=asked)), job.parallel
        if parallel not in (None, job.parallel):
            notices.append(f"`parallel` is {job.parallel} on {target.name}, whose machine can run no more at once.")
        gpus = msgspec.to_builtins(job.gpus)
    else:
        # A host without tmux is passed over once it is probed, since another of the targets may have it.
        refuse_unsupported(msgspec.structs.replace(job, tmux=False), target, provider.backend)
        job = provider.adapt(job)
    return ResolvedJob(request, job, target, provider, command, gpus, notices + of_script + of_retries)


def read_secrets(job: Job, project: Project) -> dict[str, str]:
    """Whatever an env file holds is treated as a secret too."""
    secrets: dict[str, str] = {}
    for path in job.env_file:
        from offsite.operations.inputs.env_files import read_env_file

        secrets.update(read_env_file(project.find(path)))
    secrets = {name: value for name, value in secrets.items() if name not in job.env}
    required = list(job.secrets)
    if job.notify:
        from offsite.shared import notify

        required += filter(None, [notify.secret_name(job.notify)])
    for name in required:
        if name not in os.environ and name not in secrets:
            hint = f"Export {name} in this shell, or put it in a file and pass --env-file."
            raise UsageError(f"The secret {name} is not set here.", "", hint, "missing_secret")
        secrets[name] = os.environ.get(name, secrets.get(name, ""))
    if job.notify:
        notify.read_address(job.notify, secrets)
    return secrets


def sent_name(path: Path, project: Project) -> str:
    """Where a file that is sent with the code is in the work folder."""
    return under_root(path, project) or f".offsite-sent/{path.name}"


def under_root(path: Path, project: Project) -> str | None:
    whole = Path(os.path.abspath(path))
    return whole.relative_to(project.root).as_posix() if whole.is_relative_to(project.root) else None
