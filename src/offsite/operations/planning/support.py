"""Names or refuses whatever a job asks for that its target cannot do, so that nothing is dropped in silence."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from offsite.config.backends import Backend, backend_of
from offsite.config.keys import Job
from offsite.config.project import Project
from offsite.operations.runs import names
from offsite.shared.commands.launchers import as_text, launchers_in
from offsite.shared.errors import UsageError
from offsite.shared.replies import Probe
from offsite.shared.schema import HOLD_COMMAND, IN_HOLD, NO_SCHEDULER, Gpus, PlannedRun, Spec

from . import gpu_requests, holds
from .features import keys_without_effect, refuse_unsupported
from .resolved_job import ResolvedJob
from .script_excerpts import ARRAY_INDEX

QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
HIGHER_IS_BETTER = (
    r"(?i)(?<![a-z])(acc|accuracy|reward|return|f1|auc|auroc|map|m?iou|bleu|rouge\w*|psnr|ssim|recall)\d*$"
)


def backend_at(resolved: ResolvedJob, scheduler: str) -> Backend:
    """A host whose kind was not given may turn out to be a cluster's login node."""
    if scheduler == IN_HOLD:  # holds.py has what a hold lacks
        backend = resolved.provider.backend
        return backend._replace(supports=frozenset(("scheduler", "limits", "gpu_claims")))
    return resolved.provider.backend if scheduler == NO_SCHEDULER else backend_of(scheduler)


def check(resolved: ResolvedJob, probe: Probe) -> None:
    """Raises if the host that answered the probe would do something other than what was asked."""
    job, script, name = resolved.job, resolved.request.script, resolved.target.name
    refuse_unsupported(job, resolved.target, backend_at(resolved, probe["scheduler"]))
    if job.command == HOLD_COMMAND and not probe["is_cluster"]:
        raise holds.no_cluster(resolved.target)
    if script and job.nodes > 1 and not probe["is_cluster"]:
        from .batch_scripts import check_several_nodes

        check_several_nodes(script, job, resolved.request.excerpts, name)


def notices(resolved: ResolvedJob, scheduler: str, is_cluster: bool, gpus: Gpus | None) -> Iterator[str]:
    """For the target that was chosen."""
    job, script, name = resolved.job, resolved.request.script, resolved.target.name
    if job.scheduler_args and not is_cluster:
        from .batch_scripts import is_only_an_array

        if is_only_an_array(job.scheduler_args):  # which is a sweep on any target
            job = msgspec.structs.replace(job, scheduler_args=[])
    backend = backend_at(resolved, scheduler)
    yield from keys_without_effect(job, resolved.target, backend)
    yield from holds.notices_in_hold(job, resolved.target)
    if "idle" in resolved.request.flags and job.command != HOLD_COMMAND:
        yield "`idle` has no effect on a run. It is for `offsite hold`."
    runs_once = is_cluster and (script or resolved.calls_srun)
    yield from gpu_requests.conflicts(resolved.command, resolved.request.excerpts, gpus, 1 if runs_once else job.nodes)
    if script:
        from .batch_scripts import check_several_nodes, unapplied_directives

        yield from unapplied_directives(script, job, backend, name)
        if job.nodes > 1 and not is_cluster:
            yield check_several_nodes(script, job, resolved.request.excerpts, name)
    yield from _unread_scripts(resolved)


def unexpanded_variables(job: Job, project: Project) -> Iterator[str]:
    """By name only, since a value may be a secret. Hydra's ${oc.env:X} and the like are no shell's references."""
    names = [name for name, value in job.env.items() if re.search(r"\$\{?[A-Z_]+\b|\$\(|^~/", value)]
    for path in job.env_file:
        from offsite.operations.inputs.env_files import names_with_references

        names += [name for name in names_with_references(project.find(path)) if name not in job.env]
    if names:
        yield (
            f"The values of {', '.join(dict.fromkeys(names))} reach the job as they are written: $NAME and ~ are not "
            "expanded. To expand one on the host, set it in `activate`, as in: -o 'activate=export CACHE=$HOME/cache'"
        )


def check_resume_args(resolved: ResolvedJob) -> Iterator[str]:
    """Without {{resume_args}} they go to the end of a shell string. A trainer that misses them would start over."""
    command = resolved.command
    if resolved.job.resume_args and isinstance(command, str) and "{{resume_args}}" not in command:
        operators = re.findall(r"&&|\|\||[|;\n]", QUOTED.sub("", command).strip())
        hint = "Write {{resume_args}} where they belong."
        if operators[-1:] == ["|"]:
            raise UsageError("resume_args would go to the last program of a pipe.", command, hint, "resume_args")
        if operators:
            yield f"resume_args go to the last of the job's commands. If that is not the trainer: {hint}"


def check_sweep_keys(job: Job, planned: Sequence[PlannedRun], earlier: Spec | None) -> Iterator[str]:
    if job.early_stop or job.mean_over:
        from .early_stopping import check_early_stopping

        yield from check_early_stopping(job, planned, earlier)
    if job.early_stop and job.metric and ":" not in job.metric and re.search(HIGHER_IS_BETTER, job.metric):
        yield (
            f"warning: --early-stop keeps the trials with the lowest {job.metric}. To keep those with the highest, "
            f"write --metric max:{job.metric}."
        )
    given = [key for key in ("early_stop_after", "early_stop_factor") if getattr(job, key) != getattr(Job(), key)]
    if given and not job.early_stop and "/" in planned[0]["name"]:
        yield f"Without --early-stop no trial is stopped early, whatever `{given[0]}` says."


def _unread_scripts(resolved: ResolvedJob) -> Iterator[str]:
    request = resolved.request
    for word, text in request.excerpts.items():
        marker = re.search(r"(?m)^#(SBATCH|PBS|BSUB|\$)\s", text)
        if marker and not (request.script and word == request.script["given"]):
            cure = f" They apply when the command begins with {word}." if marker[1] != "BSUB" else ""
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
