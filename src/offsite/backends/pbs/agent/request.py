"""Turns a run's settings into qsub's options, in the words of one of PBS's three forms."""

import re
from typing import Dict, List, Optional, Sequence

from offsite.agent.schedulers.batch.interface import BatchRequest
from offsite.agent.schedulers.batch.options import asked_keys, joined, left_out, overlay, written_options
from offsite.shared.commands.scheduler_options import Option, clock, in_units, last_value
from offsite.shared.errors import UsageError
from offsite.shared.schema import JobKeys, Spec

PRO, TORQUE, OVER_SLURM = "pro", "torque", "slurm"
_OURS = ("-o", "-e", "-j", "-k", "-J", "-t", "-r", "-d", "-w", "-V", "-S", "-I", "-z")
_OF_A_CHUNK = tuple("-l " + name for name in ("ncpus", "ngpus", "mem", "vmem", "mpiprocs", "ompthreads", "host"))
Resources = Dict[str, Optional[str]]


def pbs_request(spec: Spec, form: str, gpu_flag: Optional[str]) -> BatchRequest:
    script, raw = written_options(spec, "#PBS", "-l")
    unwanted = [option for option in script if option.name in _OURS or is_dependency(option)]
    unwanted_raw = [option for option in raw if option.name in _OURS]
    options = [option for option in script if option not in unwanted]
    foreign = ("-l nodes", "-l gpus") if form == PRO else ("-l select", "-l place")
    job = asked_keys(spec, script)
    if any(_subject(option) in foreign for option in options):
        # Written for another form, so its sizes are said anew.
        lists_cores = any("ppn=" in (option.value or "") for option in options if _subject(option) in foreign)
        options = [option for option in options if _subject(option) not in (*foreign, "-l mem")]
        job = asked_keys(spec, script, said_anew=("nodes", "cpus", "gpus", "memory"))
        if lists_cores and job["cpus"]:
            # Such a script counts on a line of the node file for each core.
            options.append(Option("-l", "mpiprocs={}".format(job["cpus"])))
    options = _from_keys(job, spec["job"]["nodes"], options, form, gpu_flag)
    options = overlay(options, [option for option in raw if option not in unwanted_raw], _subject)
    # The client has made a sweep of the script's array, and has dealt with its folder.
    notices = left_out([option for option in unwanted if option.name not in ("-J", "-t", "-d")] + unwanted_raw)
    if job["gpus"] and job["gpus"]["type"] and "{type}" not in (gpu_flag or ""):
        notices.append("PBS has no common word for a GPU's type. Choose it by `partition`, `cluster` or `gpu_flag`.")
    for option in options if form == OVER_SLURM else ():
        # Slurm's own qsub pastes values into a shell command.
        if re.search(r"[^\w@%+=:,./-]", option.value or ""):
            hint = "Use letters, digits and plain punctuation."
            raise UsageError("This qsub cannot pass on such a value.", option.text, hint, "bad_value")
    name = re.sub(r"[^A-Za-z0-9_-]", "_", last_value(options, "-N") or spec["name"].partition("/")[0])[:40]
    options = joined([option for option in options if option.name != "-N"], "-l")
    return BatchRequest(name if name[0].isalpha() else "run" + name, options, notices)


def is_dependency(option: Option) -> bool:
    return _subject(option) == "-W depend"


def as_ranges(ids: Sequence[str]) -> List[str]:
    """Neighbouring elements become one id, such as 7[2-5].server. Jobs keep the order of their first mention."""
    arrays: Dict[str, List[int]] = {}
    for job_id in ids:
        arrays.setdefault(re.sub(r"\[\d+\]", "[]", job_id), []).extend(map(int, re.findall(r"\[(\d+)\]", job_id)))
    spans = []
    for job_id, indices in arrays.items():
        known = set(indices)
        firsts, lasts = (sorted(n for n in known if n + step not in known) for step in (-1, 1))
        texts = [f"[{first}]" if first == last else f"[{first}-{last}]" for first, last in zip(firsts, lasts)]
        spans += [job_id.replace("[]", text) for text in texts] or [job_id]
    return spans


def _from_keys(job: JobKeys, nodes: int, script: List[Option], form: str, gpu_flag: Optional[str]) -> List[Option]:
    """A node's sizes are in `select` for PBS Pro and in `nodes` for the others. The script's are edited in place."""
    word = "select" if form == PRO else "nodes"
    written = next((option.value or "" for option in reversed(script) if _subject(option) == "-l " + word), "")
    first, plus, other_chunks = written.partition("=")[2].partition("+")
    count, *parts = first.split(":") if first and "=" not in first.split(":")[0] else ["1", *first.split(":")]
    chunk = _resources(parts)
    before = (count, dict(chunk))
    whole: Resources = {}
    if job["nodes"] and (count.isdigit() or nodes > 1):
        count = str(nodes)
    if job["cpus"]:
        chunk["ncpus" if form == PRO else "ppn"] = str(job["cpus"])
    gpus = job["gpus"]
    if gpus:
        template = gpu_flag or ("ngpus" if form == PRO else "gpus")
        template = template if "=" in template else template + "={count}"
        items = [item for item in template.split(":") if gpus["type"] or "{type}" not in item]
        text = ":".join(items).replace("{count}", str(gpus["count"])).replace("{type}", gpus["type"] or "")
        wanted = _resources(text.split(":"))
        chunk = {name: value for name, value in chunk.items() if name not in ("gpus", "ngpus", *wanted)}
        chunk.update(wanted if gpus["count"] else {})
        script = [option for option in script if _subject(option) not in ("-l gpus", "-l ngpus")]
    if job["memory"]:
        # Torque counts memory for the whole job.
        size = in_units(job["memory"] * (nodes if form == TORQUE else 1), "mb", "gb")
        (chunk if form == PRO else whole)["mem"] = size
        script = [option for option in script if _subject(option) not in ("-l mem", "-l pmem")]
    if (count, dict(chunk)) != before:
        if form == PRO:
            # PBS Pro refuses these beside `select`.
            loose = [option for option in script if _subject(option) in _OF_A_CHUNK]
            chunk = dict(_resources([option.value or "" for option in loose]), **chunk)
            script = [option for option in script if option not in loose]
        whole[word] = ":".join([count, *_words(chunk)]) + plus + other_chunks
        if form == PRO and nodes > 1 and "-l place" not in map(_subject, script):
            whole["place"] = "scatter"
    if job["time"]:
        whole["walltime"] = clock(job["time"])
    if job["qos"]:
        whole["qos"] = job["qos"]
    named = [option for option in (Option("-q", job["partition"]), Option("-A", job["account"])) if option.value]
    return overlay(script, named + [Option("-l", item) for item in _words(whole)], _subject)


def _subject(option: Option) -> str:
    return option.name + (" " + (option.value or "").partition("=")[0] if option.name in ("-l", "-W") else "")


def _resources(items: Sequence[str]) -> Resources:
    parts = (item.partition("=") for item in items if item)
    return {name: value if equals else None for name, equals, value in parts}


def _words(resources: Resources) -> List[str]:
    return [name if value is None else name + "=" + value for name, value in resources.items()]
