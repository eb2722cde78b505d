"""Turns a run's settings into sbatch's options: only what was asked for, over the script's own directives."""

import math
import re
from typing import List, Optional

from offsite.agent.schedulers.base import count_of
from offsite.agent.schedulers.batch.interface import BatchRequest
from offsite.agent.schedulers.batch.options import asked_keys, joined, left_out, overlay, written_options
from offsite.shared.commands.scheduler_options import Option, clock, in_units, last_value, long_names
from offsite.shared.errors import UsageError
from offsite.shared.schema import Gpus, JobKeys, Spec

from .common import SlurmKeys

_OURS = re.compile(r"--(output|error|open-mode|array|(no-)?requeue|chdir|workdir|wait|wrap|quiet|test-only)$")
# Options that ask for the same thing in different ways, and that Slurm refuses together.
_RIVALS = {
    "gpus": re.compile(r"--gpus(-per-(node|task|socket))?=|--gres=(gres[:/])?gpu\b"),
    "memory": re.compile(r"--mem(-per-(cpu|gpu))?="),
    "cpus": re.compile(r"--cpus-per-(task|gpu)="),
}


def slurm_request(spec: Spec, target: SlurmKeys) -> BatchRequest:
    script, raw = map(long_names, written_options(spec, "#SBATCH", "--gres"))
    # A script's dependency names jobs of the day when it was written.
    unwanted = [option for option in script if _OURS.match(option.name) or option.name == "--dependency"]
    unwanted_raw = [option for option in raw if _OURS.match(option.name)]
    options = [option for option in script if option not in unwanted]
    options = _overlay(options, _from_keys(asked_keys(spec, script), spec["job"]["nodes"], target, options, raw))
    options = _overlay(options, [option for option in raw if option not in unwanted_raw])
    name = last_value(options, "--job-name") or spec["name"].partition("/")[0]
    options = joined([option for option in options if option.name != "--job-name"], "--gres")
    # The client has made a sweep of an array, and has dealt with the script's folder.
    dropped = [o for o in unwanted if o.name not in ("--chdir", "--workdir")] + unwanted_raw
    return BatchRequest(name.replace("|", "-"), options, left_out([o for o in dropped if o.name != "--array"]))


def warning_seconds(spec: Spec) -> Optional[float]:
    """How long before the limit the signal of `--signal` can come: up to a minute earlier than was asked."""
    asked = _signal_option(spec)
    if not asked:
        return None
    lead = asked.partition("@")[2]
    return (float(lead) if lead.isdigit() else 60) + 60


def signal_for_steps(spec: Spec) -> Optional[str]:
    """The signal of a `--signal` that spares the batch script, if the job starts a step that will get it."""
    asked = re.fullmatch(r"(?:R:)?(?:SIG)?(\w+)(?:@\d+)?", (_signal_option(spec) or "").upper())
    has_steps = re.search(r"\bsrun\b", f"{spec['script_text']} {spec['command']}")
    return asked.group(1) if asked and has_steps else None


def _signal_option(spec: Spec) -> Optional[str]:
    script, raw = written_options(spec, "#SBATCH", "--gres")
    return last_value(script + raw, "--signal")


def _from_keys(job: JobKeys, nodes: int, target: SlurmKeys, script: List[Option], raw: List[Option]) -> List[Option]:
    options = [Option("--" + key, job[key]) for key in ("partition", "account", "qos") if job[key]]
    if job["cluster"] and not target["cluster_command"]:
        options.append(Option("--clusters", job["cluster"]))
    script_nodes = int(re.split(r"\D", last_value(script, "--nodes") or "1")[0] or 1)
    source, among = (raw, nodes) if any(o.name.startswith("--ntasks") for o in raw) else (script, script_nodes)
    total_tasks = last_value(source, "--ntasks")
    tasks = int(last_value(source, "--ntasks-per-node") or math.ceil(int(total_tasks or 1) / among))
    if job["nodes"] and nodes != script_nodes:
        options.append(Option("--nodes", str(nodes)))
        name, count = ("--ntasks", tasks * nodes) if total_tasks else ("--ntasks-per-node", tasks)
        options.append(Option(name, str(count)))
    if job["gpus"]:
        options += _gpus(job["gpus"], nodes, target["gpu_flag"])
    if job["cpus"]:
        options.append(Option("--cpus-per-task", str(math.ceil(job["cpus"] / tasks))))
    if job["memory"]:
        options.append(Option("--mem", in_units(job["memory"], "M", "G")))
    if job["time"]:
        options.append(Option("--time", clock(job["time"])))
    return options


def _gpus(gpus: Gpus, nodes: int, flag: Optional[str]) -> List[Option]:
    style = (flag or "gres").lstrip("-")
    if style not in ("gres", "gpus-per-node", "gpus"):
        hint = "Use gres, gpus-per-node or gpus, or ask for GPUs in `scheduler_args`."
        raise UsageError("Slurm has no such `gpu_flag`.", str(flag), hint, "bad_value")
    if not gpus["count"]:
        return [Option("--gpus", "0")]
    amount = (gpus["type"] + ":" if gpus["type"] else "") + str(count_of(gpus) * (nodes if style == "gpus" else 1))
    return [Option("--" + style, "gpu:" + amount if style == "gres" else amount)]


def _overlay(under: List[Option], over: List[Option]) -> List[Option]:
    """`--gpus=0` removes a request for GPUs and is not passed on."""
    return [option for option in overlay(under, over, _family) if option != Option("--gpus", "0")]


def _family(option: Option) -> str:
    return next((family for family, pattern in _RIVALS.items() if pattern.match(option.words[0])), option.name)
