"""Names or refuses whatever a job asks for that its target cannot do, so that nothing is dropped in silence."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from offsite.config.keys import Job, Target
from offsite.config.project import Project
from offsite.operations.runs import names
from offsite.shared.commands.launchers import as_text, launchers_in
from offsite.shared.errors import UsageError
from offsite.shared.wire import Json

from . import gpu_requests
from .resolved_job import ResolvedJob
from .script_excerpts import ARRAY_INDEX

FOR_CLUSTERS = ("partition", "account", "qos", "cluster", "scheduler_args", "cluster_command", "gpu_flag", "pbs_form")
LIMITS = ("cpus", "memory")
FOR_CLAIMS = ("gpu_ids", "gpu_memory", "force", "gpu_busy_percent")
FOR_CLOUDS = (
    *("spot", "keep", "gcp_project", "zones", "machine_type", "boot_image", "disk", "disk_type", "labels", "network"),
    *("subnetwork", "service_account", "scopes", "iap", "runtime", "queued", "lifetime", "max_cost", "prices"),
)
_DEFAULTS = (Job(), Target(name="", kind="local"))


def check(resolved: ResolvedJob, probe: Json) -> None:
    """Raises if the host that answered the probe would do something other than what was asked."""
    job, script, name = resolved.job, resolved.request.script, resolved.target.name
    if job.tmux and probe["spreads"]:
        hint = "Leave it out (-o tmux=false). `offsite shell RUN` gives you a terminal inside the running job."
        raise UsageError(f"--tmux does not work on {name}, which is a cluster.", "", hint, "unsupported")
    if script and job.nodes > 1 and not probe["spreads"]:
        from .batch_scripts import check_several_nodes

        check_several_nodes(script, job, resolved.request.excerpts, name)


def notices(resolved: ResolvedJob, scheduler: str, is_cluster: bool, gpus: Json | None) -> Iterator[str]:
    """For the target that was chosen. A job is shared between targets, so most of these are no mistake."""
    job, script, name = resolved.job, resolved.request.script, resolved.target.name
    if is_cluster:
        yield from _without_effect(resolved, FOR_CLAIMS, "where the scheduler chooses the GPUs")
    else:
        yield from _without_effect(_less_array(resolved), FOR_CLUSTERS, "which is no cluster")
        yield from _without_effect(resolved, LIMITS, "which does not limit a run's share of the machine")
    if not resolved.provider.makes_machines:
        yield from _without_effect(resolved, FOR_CLOUDS, "which makes no cloud machines")
    runs_once = is_cluster and (script or resolved.calls_srun)
    yield from gpu_requests.conflicts(resolved.command, resolved.request.excerpts, gpus, 1 if runs_once else job.nodes)
    if script:
        from . import batch_scripts

        yield from batch_scripts.unapplied_directives(script, job, scheduler, name)
        if job.nodes > 1 and not is_cluster:
            yield batch_scripts.check_several_nodes(script, job, resolved.request.excerpts, name)
    yield from _unread_scripts(resolved)


def unexpanded_variables(job: Job, project: Project) -> Iterator[str]:
    """By name only, since a value may be a secret. Hydra's ${oc.env:X} and the like are no shell's references."""
    names = [name for name, value in job.env.items() if re.search(r"\$\{?[A-Z_]+\b|\$\(|^~/", value)]
    for path in job.env_file:
        from offsite.config.env_files import names_with_references

        names += [name for name in names_with_references(project.find(path)) if name not in job.env]
    if names:
        yield (
            f"The values of {', '.join(dict.fromkeys(names))} reach the job as they are written: $NAME and ~ are not "
            "expanded. To expand one on the host, set it in `activate`, as in: -o 'activate=export CACHE=$HOME/cache'"
        )


def _less_array(resolved: ResolvedJob) -> ResolvedJob:
    """An array in `scheduler_args` is a sweep on any target."""
    if not resolved.job.scheduler_args:
        return resolved
    from .batch_scripts import has_more_than_an_array

    if has_more_than_an_array(resolved.job.scheduler_args):
        return resolved
    return resolved._replace(job=msgspec.structs.replace(resolved.job, scheduler_args=[]))


def _without_effect(resolved: ResolvedJob, keys: Sequence[str], why: str) -> Iterator[str]:
    owners = list(zip((resolved.job, resolved.target), _DEFAULTS, strict=True))
    given = [f"`{key}`" for key in keys for own, plain in owners if getattr(own, key, 0) != getattr(plain, key, 0)]
    if given:
        yield f"{', '.join(given)} {'has' if len(given) == 1 else 'have'} no effect on {resolved.target.name}, {why}."


def _unread_scripts(resolved: ResolvedJob) -> Iterator[str]:
    request = resolved.request
    for word, text in request.excerpts.items():
        marker = re.search(r"(?m)^#(SBATCH|PBS|BSUB|\$)\s", text)
        if marker and not (request.script and word == request.script["given"]):
            cure = f" They apply when the command begins with {word}." if marker[1] in ("SBATCH", "PBS") else ""
            if cure and not request.script and names.split_command(resolved.command)[:1] == [word]:
                cure = " They apply only if they come before its first command."
            yield f"The #{marker[1]} lines of {word} are not read.{cure}"
        index = re.search(rf"\$\{{?({ARRAY_INDEX})\b(?!:?[-=+])", text)
        if index and index[1] not in resolved.job.env and index[1] + "=" not in text:
            yield (
                f"warning: {word} reads an array's index, {index[1]}, but runs once and without one. To run it for "
                f"each index, add --grid i=1,2,3 --env '{index[1]}={{{{i}}}}'"
            )
    if any(each.name == "sbatch" for each in launchers_in(as_text(resolved.command))):
        yield (
            "The command only queues another job, which offsite does not follow. Make the script itself the command, "
            "and give the scheduler's options with -o scheduler_args='OPTIONS'."
        )
