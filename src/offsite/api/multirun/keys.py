"""Turns `hydra.launcher` into job keys. Each of the submitit launcher's keys is done, named in a notice, or refused."""

import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from offsite.api.arguments import flags_of
from offsite.config.keys import Words
from offsite.config.values import read_value
from offsite.shared.errors import UsageError
from offsite.shared.schema import Table

SBATCH_OPTIONS = ("comment", "constraint", "exclude", "cpus_per_gpu", "mem_per_gpu", "mem_per_cpu")


class LauncherKeys(NamedTuple):
    job: str | None
    detach: bool
    flags: Table
    setup: object  # lines for `activate`
    notices: list[str]


def read_keys(block: dict[Any, Any]) -> LauncherKeys:
    given = {str(key): value for key, value in block.items() if value not in (None, [], {}) and key != "_target_"}
    if "True" in given:  # as YAML reads `on`
        given.setdefault("on", given.pop("True"))
    job, detach, notices = given.pop("job", None), given.pop("detach", False), list[str]()
    if not isinstance(detach, bool):
        raise _bad("detach", detach, "true or false")
    if given.pop("srun_args", None):
        hint = "Remove it. `scheduler_args` has options for sbatch."
        raise UsageError("`srun_args` cannot apply, because srun does not start the job.", "", hint, "unsupported")
    if given.pop("submitit_folder", None):
        notices.append("`submitit_folder` has no effect. `offsite logs` shows what a job has printed.")
    if given.pop("stderr_to_stdout", True) is False:
        notices.append("`stderr_to_stdout` has no effect. A job's two streams always go to one log.")
    if (setup := given.pop("setup", None)) and "activate" in given:
        raise UsageError("`setup` and `activate` are two names for the same lines.", "", "Put them all under one.")
    options = list(_sbatch_options(given))
    for theirs, ours, value in list(_translated(given, options, notices)):
        if ours in given:
            notices.append(f"`{theirs}` has no effect, because `{ours}` is given too.")
        given.setdefault(ours, value)
    if options:
        own = flags_of(given).get("scheduler_args", [])
        given["scheduler_args"] = [*options, *(read_value(own, Words) if isinstance(own, list) else shlex.split(own))]
    return LauncherKeys(str(job) if job else None, detach, flags_of(given), setup, notices)


def _translated(given: Table, options: list[str], notices: list[str]) -> Iterator[tuple[str, str, object]]:
    """Takes submitit's keys out of `given`, and yields each with offsite's key and its value."""
    tasks, asked = _number(given, "tasks_per_node") or 1, dict[str, tuple[int, str | None]]()
    for resource in filter(None, str(given.pop("gres", "")).split(",")):
        if gpu := re.fullmatch(r"gpu(?::(?!\d+$)([^:]+))?(?::(\d+))?", resource):
            asked["gres"] = int(gpu[2] or 1), gpu[1]
        else:
            options.append(f"--gres={resource}")
    for key, times in (("gpus_per_node", 1), ("gpus_per_task", tasks)):
        if (count := _number(given, key)) is not None:
            asked[key] = count * times, None
    if len({count for count, _ in asked.values()}) > 1:
        fact = f"`{min(asked)}` and `{max(asked)}` both ask for GPUs, and their numbers differ."
        raise UsageError(fact, "", "Keep one of them.", "bad_value")
    gpus = None
    for key, (gpus, kind) in list(asked.items())[:1]:
        yield key, "gpus", f"{kind}:{gpus}" if kind else gpus
    if tasks > 1:
        if str(given.get("gpus", gpus)).rpartition(":")[2] != str(tasks):
            fact = f"`tasks_per_node` is {tasks}, but offsite starts either one process on a node or one for each GPU."
            raise UsageError(fact, "", "Make it 1, or ask for as many GPUs.", "unsupported")
        notices.append("torchrun starts the tasks of a node. Each finds its rank in RANK, and not in SLURM_PROCID.")
        yield "tasks_per_node", "launcher", "torchrun"
    if (cpus := _number(given, "cpus_per_task")) is not None:
        yield "cpus_per_task", "cpus", cpus * tasks
    if (memory := _number(given, "mem_gb")) == 0:
        options.append("--mem=0")  # all that the node has
    elif memory:
        yield "mem_gb", "memory", f"{memory}GB"
    if minutes := _number(given, "timeout_min"):
        yield "timeout_min", "time", f"{minutes}m"
    if (seconds := _number(given, "signal_delay_s")) is not None:
        yield "signal_delay_s", "grace", f"{seconds}s"
    if (repeats := _number(given, "max_num_timeout")) is not None:
        yield "max_num_timeout", "attempts", repeats + 1
    if (at_once := _number(given, "array_parallelism")) is not None:
        yield "array_parallelism", "parallel", at_once


def _sbatch_options(given: Table) -> Iterator[str]:
    more = given.pop("additional_parameters", {})
    if not isinstance(more, dict):
        raise _bad("additional_parameters", more, "a table, such as {mail-type: END}")
    for key, value in ({key: given.pop(key) for key in SBATCH_OPTIONS if key in given} | more).items():
        option = "--" + str(key).replace("_", "-")
        if option.startswith("--ntasks") and str(value) != "1":
            fact = f"`additional_parameters` has {key}, but those tasks would not be started."
            raise UsageError(fact, "", "Use `tasks_per_node`.", "unsupported")
        if value is not None and value is not False:
            yield option if value is True else f"{option}={value}"


def _number(given: Table, key: str) -> int | None:
    value = given.pop(key, None)
    if value is not None and not re.fullmatch(r"[0-9]{1,9}(\.0)?", str(value)):
        raise _bad(key, value, "a whole number")
    return None if value is None else int(float(value))


def _bad(key: str, value: object, wanted: str) -> UsageError:
    return UsageError(f"`hydra.launcher.{key}` is {repr(value)[:80]}.", "", f"Give {wanted}.", "bad_value")
