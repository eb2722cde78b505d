"""The words and the variables that an attempt's job is started with."""

import errno
import math
import os
import re
import shlex
from typing import Dict, List, Optional

from offsite.agent.gpus.limits import share_variables
from offsite.agent.runs.spec import DEFAULT_GRACE, grace_of, marker_of, names_for, starts_own_tasks
from offsite.shared.calls import CALLS, RUNNER, RUNNER_WORD
from offsite.shared.commands import launchers
from offsite.shared.commands.launchers import shell_under_torchrun, words_under_torchrun
from offsite.shared.commands.placeholders import fill_shell, fill_text, fill_words
from offsite.shared.commands.scheduler_options import unset_in_script
from offsite.shared.errors import OffsiteError
from offsite.shared.nvidia import MASK
from offsite.shared.paths import copy_top
from offsite.shared.records.run_folder import Attempt, read_secrets
from offsite.shared.schema import JobStart, Spec

RESUME_ARGS = "{{resume_args}}"
# After SIGTERM, torchrun kills its workers in 30 s unless this says otherwise.
SHUTDOWN_TIMEOUT = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_SUBMIT_FOLDER = re.compile(r"_SUBMIT_DIR|_O_WORKDIR|_SUBCWD")


def values_for(spec: Spec, number: int, gpu_count: int) -> Dict[str, str]:
    values = {**names_for(spec, number), "gpus": str(gpu_count), "checkpoint": ""}
    if config_path(spec):
        values["config"] = config_path(spec)
    if CALLS in spec["data"]:
        values[RUNNER_WORD.strip("{}")] = os.path.join(spec["data"][CALLS], RUNNER)
    return values


def config_path(spec: Spec) -> str:
    if spec["config_text"] is not None:
        is_shared = spec["in_place"] and not spec["fixed_output"]  # by all the trials, with no lock
        return os.path.join(spec["output"], f".offsite-trial-{spec['id']}.json" if is_shared else "offsite-trial.json")
    return os.path.join(spec["work"], spec["config"]) if spec["config"] else ""


def variables_for(attempt: Attempt, values: Dict[str, str], start: Optional[JobStart] = None) -> Dict[str, str]:
    """offsite's variables, then the user's. `start` is None until every rank is ready."""
    spec, job = attempt.spec, attempt.spec["job"]
    variables = dict(
        marker_of(spec, attempt.number),
        OFFSITE_RUN=spec["name"],
        OFFSITE_ATTEMPT=str(attempt.number),
        OFFSITE_OUTPUT_DIR=spec["output"],
        OFFSITE_GPUS=values["gpus"],
        OFFSITE_NODES=str(job["nodes"]),
        OFFSITE_NODE_RANK=str(spec["rank"]),
        PYTHONUNBUFFERED="1",
        **_git_variables(spec),
    )
    if CALLS in spec["data"]:
        variables["OFFSITE_WORK_DIR"] = spec["work"]
    if start:
        variables.update(_distributed_variables(attempt, int(values["gpus"]), start))
    if grace_of(job) > DEFAULT_GRACE and SHUTDOWN_TIMEOUT not in os.environ:
        variables[SHUTDOWN_TIMEOUT] = str(math.ceil(grace_of(job)))
    if spec["script"] or _SUBMIT_FOLDER.search(str([spec["command"], spec["excerpts"]])):
        from . import batch_variables

        variables.update(batch_variables.variables(attempt, int(values["gpus"])))
        # Only the first call, before the ranks are ready, so that it is said once.
        unset = [] if start else unset_in_script(spec, {**os.environ, **variables, **job["env"]})
        if unset:
            attempt.note(f"The script reads {', '.join(unset)}, which this target does not set.")
    own = {**{name: fill_text(value, values) for name, value in job["env"].items()}, **read_secrets(attempt)}
    if spec["gpus"] is not None:
        own.pop(MASK, None)  # it would point at GPUs that others have claimed
    resumable = job["checkpoint"] or job["resume_args"] or spec["last_attempt"] > spec["first_attempt"]
    if resumable and start and attempt.number > 1 and spec["rank"] == 0:
        from . import wandb_runs

        variables.update(wandb_runs.variables(attempt, {**os.environ, **own}))
    return {**variables, **share_variables(spec, own), **own}


def _git_variables(spec: Spec) -> Dict[str, str]:
    if spec["in_place"]:
        return {}
    # Or git would answer for a repository that the host happens to have further up, such as one of dotfiles.
    ceilings = [spec["scratch"], os.path.dirname(copy_top(spec)), os.environ.get("GIT_CEILING_DIRECTORIES")]
    commit = spec["git"]["commit"] if spec["git"] else None
    return dict({"OFFSITE_COMMIT": commit} if commit else {}, GIT_CEILING_DIRECTORIES=":".join(filter(None, ceilings)))


def _distributed_variables(attempt: Attempt, gpu_count: int, start: JobStart) -> Dict[str, str]:
    """Where the job's processes find each other. torchrun takes its defaults from PET_*, and ignores MASTER_PORT."""
    spec, nodes = attempt.spec, attempt.spec["job"]["nodes"]
    hosts = attempt.started().get("hosts") or []
    runs_once = starts_own_tasks(spec) and len(hosts) > 1
    address, port = hosts[0] if runs_once else start["address"], str(start["port"])
    variables = {"MASTER_ADDR": address, "MASTER_PORT": port}
    if nodes > 1 and not runs_once:
        variables["NODE_RANK"] = str(spec["rank"])  # Lightning's
    if spec["script"]:
        return variables
    # The tasks of one srun all get the same variables, so torchrun has to hand out the ranks itself.
    ranking = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": address + ":" + port}
    return dict(
        variables,
        PET_NPROC_PER_NODE=str(max(1, gpu_count)),
        PET_NNODES=str(nodes),
        PET_MASTER_ADDR=address,
        PET_MASTER_PORT=port,
        PET_RDZV_ID=f"{spec['id']}-{attempt.number}",
        **(ranking if runs_once else {"PET_NODE_RANK": str(spec["rank"])}),
    )


def rescale(attempt: Attempt, gpu_count: int) -> List[str]:
    """Multiplies `scale_with_gpus` by how many times more GPUs there are than at first. Edits the spec in memory."""
    spec, job = attempt.spec, attempt.spec["job"]
    total = max(1, gpu_count) * job["nodes"]
    earlier = (Attempt(attempt.run, number).progress().get("gpu_total") for number in attempt.run.numbers())
    original = next(filter(None, earlier), total)
    notices = []
    for name in job["scale_with_gpus"] if total != original else ():
        for table in (table for table in (job["env"], spec["vars"]) if name in table):
            before, table[name] = table[name], _multiply(name, table[name], total / original)
            notices.append(f"On {total} GPUs, not {original}: {name} is {table[name]}, not {before}.")
    return notices


def with_srun_if_called(spec: Spec, words: List[str]) -> List[str]:
    script_lines = "\n".join(spec["excerpts"].values()) if spec["script"] else ""
    if spec["calls_srun"] or (script_lines and re.search(r"\b(srun|scontrol)\b", script_lines)):
        from .local_srun import with_srun

        return with_srun(spec, words)
    return words


def cannot_run(program: str, env: Dict[str, str], error: OSError, hint_if_missing: str) -> OffsiteError:
    if error.errno != errno.ENOENT:
        hint = "Give it a #! line and chmod +x, or start it through its interpreter."
        return OffsiteError(f"{program} cannot be run.", error.strerror or "", hint, "not_executable")
    hint = "Give the command as separate words, or as: bash -c 'COMMAND'." if " " in program else hint_if_missing
    return OffsiteError(f"{program}: command not found.", "PATH is " + env.get("PATH", ""), hint, "command_not_found")


def words_for(spec: Spec, values: Dict[str, str], start: Optional[JobStart] = None) -> List[str]:
    job = spec["job"]
    allocated = None if spec["gpus"] is None else int(values["gpus"])
    command = launchers.fitted(spec["command"], allocated, start["port"] if start else None)
    resumes = values["checkpoint"] if job["checkpoint"] else values["attempt"] != "1"
    resume_args = job["resume_args"] if resumes else None
    spread = job["launcher"] == "torchrun" and (int(values["gpus"]) > 1 or job["nodes"] > 1)
    if isinstance(command, str):
        more = resume_args if isinstance(resume_args, str) else " ".join(map(shlex.quote, resume_args or []))
        command = command.replace(RESUME_ARGS, more) if RESUME_ARGS in command else f"{command.rstrip()} {more}"
        if spread:
            command = shell_under_torchrun(command)
        return ["bash", "-c", fill_shell(command, values, spec["words"])]
    more_words = shlex.split(resume_args) if isinstance(resume_args, str) else resume_args or []
    lists = dict(spec["words"], resume_args=fill_words(more_words, values, spec["words"]))
    is_placed = any(RESUME_ARGS in word for word in command)
    words = fill_words(command if is_placed else [*command, RESUME_ARGS], values, lists)
    return words_under_torchrun(words) if spread else words


def _multiply(name: str, text: str, factor: float) -> str:
    def scaled(cell: str) -> str:
        value = round(float(cell) * factor, 12)
        return str(int(value)) if cell.strip().isdigit() and value.is_integer() else repr(value)

    try:
        return ",".join(map(scaled, text.split(",")))
    except ValueError:
        hint = "scale_with_gpus takes variables that hold a number, or numbers with commas between."
        raise OffsiteError(f"{name} cannot be scaled.", "its value is " + text, hint, "bad_scale") from None
