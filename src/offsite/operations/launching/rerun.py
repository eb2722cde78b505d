"""Plans a new run with the code, options and inputs of an earlier one, and says what cannot be the same."""

from collections.abc import Iterator

import msgspec

from offsite.channel import requests
from offsite.channel.reporter import Reporter
from offsite.config.flags import merge
from offsite.config.keys import TRIAL_KEYS, Job, Target
from offsite.operations.metrics.settings import option_text
from offsite.operations.planning.resolved_job import JobRequest, ResolvedJob, job_record, resolve_job
from offsite.operations.runs import names
from offsite.operations.runs.copies import or_its_copy
from offsite.operations.runs.find import LocatedRun, make_readable
from offsite.operations.runs.workspace import Workspace
from offsite.shared.commands.launchers import as_text
from offsite.shared.commands.placeholders import PLACEHOLDER, fill_text
from offsite.shared.errors import UnreachableError, UsageError
from offsite.shared.schema import Original, PlannedRun, Spec, Table
from offsite.shared.text import some_of

from .launch import Launch, LaunchOptions
from .planned_runs import planned_run, trial_fields_of
from .resume import less_asked_anew, own_targets

# These belong to the earlier run, or to the moment of its launch.
NOT_REPEATED = ("name", "on", "force", "note", "tags")
PER_HOST = ("requirements", "parallel")  # offsite fills these in on the way to a host
NAMES_SHOWN = 6


def plan_rerun(
    runs: list[LocatedRun],
    is_sweep: bool,
    flags: Table,
    arguments: list[str],
    options: LaunchOptions,
    reporter: Reporter,
) -> Launch:
    workspace, flags = runs[0].workspace, merge({}, flags)
    for key in ("config", "ref", "in_place", *TRIAL_KEYS):
        if key in flags:
            raise UsageError(f"--{key.replace('_', '-')} does not go with rerun.", "", "Use `offsite run`.")
    runs = [_readable(run, reporter, options.dry_run) for run in runs]
    spec = runs[0].spec()
    if runs[0].status["is_hold"]:
        raise UsageError(f"{runs[0].name} is a hold.", "", f"`offsite resume {runs[0].name} -d` queues it again.")
    if not spec["snapshot"]:
        fact = f"{runs[0].name} ran in place, so its code was not kept."
        raise UsageError(fact, spec["work"], "Use `offsite run` with the code that is there now.", "in_place")
    name = names.check_name(str(flags["name"])) if flags.get("name") else names.new_name()
    if name == runs[0].group:
        raise UsageError(f"A rerun of {name} needs a name of its own.", "", "Choose another, or leave out --name.")
    stored = JobRequest(**spec["request"], excerpts=spec["excerpts"])
    kept = {key: value for key, value in stored.flags.items() if key not in NOT_REPEATED}
    had: Table = {**spec["job"], "tags": runs[0].status.get("tags") or []}  # the tags as they are now
    kept["tags"] = had["tags"]
    for key in ("data", "secrets", "env_file", "tags"):  # whose options add one at a time
        if isinstance(flags.get(key), list):
            flags[key] = list(dict.fromkeys([*had[key], *flags[key]]))
    request = stored._replace(flags=merge(kept, flags), arguments=[*stored.arguments, *arguments])
    targets = workspace.find_targets(flags["on"]) if flags.get("on") else own_targets(runs, whole_pool=True)
    launch = Launch(workspace, request, options, reporter)
    launch.submission.repeat(runs[0], less_asked_anew(spec, flags), _original(runs[0]))
    choices = [_resolve_as_then(workspace, request, target, spec, flags) for target in targets]
    _refuse_same_output(choices[0].job, spec)
    launch.plan_like(name, choices, _planned(runs, name, is_sweep, choices[0].job.vars, flags, spec))
    launch.submission.notices += _differences(launch, runs, spec, flags)
    return launch


def _resolve_as_then(
    workspace: Workspace, request: JobRequest, target: Target, spec: Spec, flags: Table
) -> ResolvedJob:
    """What the target gave as defaults is among the run's options, whatever its table says today."""
    if target.name != spec["target"]["name"]:
        return resolve_job(workspace, request, target, spec["gpus"])
    then = {key: value for key, value in spec["job"].items() if key not in PER_HOST and key not in NOT_REPEATED}
    # These also decide what becomes of the command.
    shaping = {key: option_text(key, then[key]) if then[key] else "" for key in ("gpus", "gpu_memory", "nodes")}
    defaults = merge(target.defaults, {**shaping, "gpu_ids": then["gpu_ids"]})
    resolved = resolve_job(workspace, request, msgspec.structs.replace(target, defaults=defaults), spec["gpus"])
    now = dict(job_record(resolved.job))
    for key, value in then.items():
        today = now.get(key)
        if key not in flags:
            now[key] = value
        elif isinstance(value, dict) and isinstance(today, dict) and key in ("env", "vars"):
            now[key] = today | value | {name: today[name] for name in flags[key] if name in today}
    job = msgspec.convert(now | {"command": resolved.job.command}, Job)
    # The host's own default may have been used, and a pool's other hosts may have another.
    is_same = not {"gpus", "gpu_ids", "gpu_memory"} & flags.keys()
    return resolved._replace(job=job, gpus=spec["gpus"] if is_same else resolved.gpus)


def _readable(run: LocatedRun, reporter: Reporter, dry_run: bool) -> LocatedRun:
    run = or_its_copy(run)
    if run.require_readable().status.get("_cached"):
        fact = f"The code of {run.name} is on {run.status['host']}, which does not answer."
        raise UnreachableError(fact, run.status["message"] or "", "Try again when it is back.", "unreachable")
    return run if dry_run else make_readable(run, reporter)


def _original(run: LocatedRun) -> Original:
    packages = run.channel.call(requests.history.packages(ref=run.ref))
    return {"name": run.name, "id": run.status["id"], "packages": packages}


def _planned(
    runs: list[LocatedRun], name: str, is_sweep: bool, job_vars: dict[str, str], flags: Table, spec: Spec
) -> list[PlannedRun]:
    planned, given = [], {key: job_vars[key] for key in flags.get("vars", {}) if key in job_vars}
    used = set(PLACEHOLDER.findall(str([spec["command"], spec["job"]["env"], spec["job"]["resume_args"]])))
    for run, fields in zip(runs, trial_fields_of(runs, job_vars), strict=True):
        settings = fields.get("settings") or {}
        if changed := sorted(given.keys() & settings.keys()):
            if is_sweep or used & {*fields["words"], "config"}:
                fact = f"--set {changed[0]} cannot change a setting that the sweep gave to {run.name}."
                raise UsageError(fact, "", "Add the new value after --, or launch it with `offsite run`.")
            fields = {
                **fields,
                "settings": settings | {key: given[key] for key in changed},
                "vars": fields["vars"] | given,
            }
        own = name + run.name.removeprefix(run.group) if is_sweep else name
        planned.append(planned_run(own, names.new_id(), 0, fields))
    return planned


def _refuse_same_output(job: Job, spec: Spec) -> None:
    now, then = fill_text(job.output or "", job.vars), fill_text(spec["job"]["output"] or "", spec["job"]["vars"])
    if spec["fixed_output"] and now == then and {"name", "id"}.isdisjoint(PLACEHOLDER.findall(now)):
        fact = f"The rerun would write to {spec['output']}, and so perhaps over the results of {spec['name']}."
        raise UsageError(fact, "", "Give it a folder of its own with -o output=PATH.", "output_taken")


def _differences(launch: Launch, runs: list[LocatedRun], spec: Spec, flags: Table) -> Iterator[str]:
    """Packages that resolve differently are named by the run itself, once its environment is there."""
    name, then, now = spec["name"].partition("/")[0], spec["job"], job_record(launch.resolved.job)
    passed = {*flags, *NOT_REPEATED, *PER_HOST}
    if changed := [key for key, value in now.items() if key not in passed and then.get(key, value) != value]:
        yield f"These options are not those of {name}, because of the target: {some_of(changed, NAMES_SHOWN)}."
    command, before = (as_text(each).replace("\0", " ") for each in (launch.resolved.command, spec["command"]))
    if not {"command", "gpus"} & flags.keys() and not f"{command} ".startswith(f"{before.rstrip()} "):
        yield f"The command is not that of {name}, because of the target. It was: {before[:300]}"
    if any(run.status["attempt"] > 1 for run in runs) and spec["first_attempt"] > 1:
        yield f"{name} was launched more than once. This runs the code and options of its last launch, from the start."
    if len({run.status["_launch"] for run in runs}) > 1:
        yield f"The trials of {name} were launched at different times. All get the code and options of {runs[0].name}."
    if launch.submission.original and launch.submission.original["packages"] is None:
        yield f"The packages of {name} were not recorded, so offsite cannot tell whether they are the same now."
    if secrets := [*now["secrets"], *now["env_file"]]:
        yield f"Secrets are never recorded, so these are read again: {some_of(secrets, NAMES_SHOWN)}."
    if now["image"] and "@sha256:" not in now["image"]:
        yield f"The image {now['image']} is named by a tag or a path, which may lead to another image than it did."
