"""What the #SBATCH, #PBS or #$ lines of a batch script ask for, as job keys. Each dialect has its own units."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from offsite.shared.commands.grid_options import GPU_RESOURCES, MEMORY_RESOURCES, grid_seconds, requested, slots_in
from offsite.shared.commands.scheduler_options import Option, clock, directives_in, in_units, last_value, long_names
from offsite.shared.errors import UsageError

from .documents import Table
from .units import parse_size

HEAD_BYTES = 64 * 1024
LARGEST_ARRAY = 10_000


def read_script(path: Path) -> Table | None:
    """None for anything but a batch script. Counts and sizes are for one node."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES).decode("utf-8-sig", "replace")
    except (OSError, ValueError):
        return None
    # Slurm and PBS stop reading at the first command.
    comments = re.split(r"(?m)^[ \t]*[^#\s]", head, maxsplit=1)[0]
    marker, translate = ("#SBATCH", _slurm) if re.search(r"(?m)^#SBATCH\s", comments) else ("#PBS", _pbs)
    if not re.search(rf"(?m)^{marker}[ \t]+-", comments):
        if not re.search(r"(?m)^#\$[ \t]*-[A-Za-z]", comments):
            return None
        marker, translate = "#$", _grid_engine
    if "\r" in head.partition("\n")[0]:
        hint = f"Save it with LF line endings, or run: dos2unix {path.name}"
        raise UsageError(f"{path} has Windows line endings (CRLF), which schedulers refuse.", hint=hint, code="crlf")
    try:
        keys = translate(directives_in(head, marker))
    except (ValueError, ZeroDivisionError, UsageError) as error:
        evidence, hint = (error.evidence or error.fact, error.hint) if isinstance(error, UsageError) else (error, "")
        fact = f"{path} has a {marker} line that cannot be read."
        raise UsageError(fact, str(evidence), hint or "Correct it.", "bad_directive") from None
    return {key: value for key, value in keys.items() if value}


class Array(NamedTuple):
    indices: list[int]
    step: int
    at_once: int | None


def array_of(options: list[Option], marker: str) -> str | None:
    """As written. sbatch takes any prefix of an option's name that is unique."""
    array = last_value(options, {"#SBATCH": r"-a|--ar(ra?y?)?", "#PBS": r"-[Jt]", "#$": r"-t"}[marker])
    at_once = re.findall(r"(?:max_run_subjobs=|-tc )(\d+)", " ".join(option.text for option in options))
    return f"{array}%{at_once[-1]}" if array and at_once and "%" not in array else array


def read_array(text: str) -> Array:
    """1-9:2,20%4 is every second index from 1 to 9, and 20, with four at a time."""
    hint = "Write it as 1-10, 0-20:5 or 1,4,7, and add %4 to run four at a time."
    listed, percent, at_once = text.partition("%")
    parts = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", part) for part in listed.split(",")]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1, int(each[3] or 1)) for each in parts if each]
    if not all(parts) or not all(ranges) or (percent and not re.fullmatch(r"\d{1,9}", at_once)):
        raise UsageError(f"The array {text[:80]!r} cannot be read.", hint=hint, code="bad_directive")
    if sum(map(len, ranges)) > LARGEST_ARRAY:
        raise UsageError(f"The array {text[:80]} is over the limit of {LARGEST_ARRAY:,} trials.", hint="Split it.")
    step = ranges[0].step if len(ranges) == 1 else 1
    return Array(sorted({index for each in ranges for index in each}), step, int(at_once or 0) or None)


def folder_of(options: list[Option], marker: str) -> str | None:
    return last_value(options, {"#SBATCH": r"-D|--chdir|--workdir", "#PBS": r"-d", "#$": r"-wd"}[marker])


def variables_of(options: list[Option]) -> tuple[dict[str, str], list[str]]:
    """Those that are given a value, and the names of those that would come from the submitter's shell."""
    lists = [option.value or "" for option in options if option.name in ("--export", "-v")]
    items = [item.partition("=") for listed in lists for item in re.split(r", *(?=[A-Za-z_]\w*(?:[=,]|$))", listed)]
    named = [name for name, equals, _ in items if not equals and name.upper() not in ("", "ALL", "NONE", "NIL")]
    return {name: value for name, equals, value in items if equals}, named


def _slurm(options: list[Option]) -> Table:
    given = {name.lstrip("-"): value or "" for name, value in long_names(options)}
    nodes = int(given.get("nodes", "1").partition("-")[0])
    tasks = int(given.get("ntasks-per-node") or math.ceil(int(given.get("ntasks", 1)) / nodes))
    gpu_type, gpus = "", 0
    if gres := re.search(r"(?:^|,)(?:gres[:/])?gpu(?::([^,]*))?(?:,|$)", given.get("gres", "")):
        given["gpus-per-node"] = gres[1] or "1"
    for option, times, among in (("gpus", 1, nodes), ("gpus-per-task", tasks, 1), ("gpus-per-node", 1, 1)):
        if option in given:
            gpu_type, _, count = given[option].rpartition(":")
            gpu_type, count = (gpu_type, count) if count.isdigit() else (count, "1")
            gpus = math.ceil(int(count) * times / among)
    cpus = int(given.get("cpus-per-gpu", 0)) * gpus or int(given.get("cpus-per-task", 1)) * tasks
    shares = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}
    memory = max(_bytes(given.get(option, "0"), "m") * times for option, times in shares.items())
    seconds = _slurm_seconds(given.get("time", "0"))
    return {
        "gpus": f"{gpu_type}:{gpus}" if gpu_type else gpus,
        "nodes": nodes if "nodes" in given else None,
        "cpus": cpus if cpus > 1 or "cpus-per-task" in given else None,
        "memory": memory and in_units(memory, "MB", "GB"),
        "time": seconds and clock(seconds),
        **{key: given.get(key) for key in ("partition", "account", "qos")},
    }


def _slurm_seconds(text: str) -> int:
    """MIN, MIN:SEC, H:MIN:SEC, D-H, D-H:MIN or D-H:MIN:SEC."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    days, _, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    weights = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * weight for part, weight in zip(parts, weights, strict=False))


def _pbs(options: list[Option]) -> Table:
    resources = {}
    for request in (request for name, value in options if name == "-l" and value for request in value.split(",")):
        # The first chunk describes a node. A clock is the only value with colons of its own.
        for part in [request] if request.startswith("walltime") else request.partition("+")[0].split(":"):
            name, _, value = part.partition("=")
            resources[name] = value
    nodes = resources.get("nodes") or resources.get("select", "")
    seconds = 0
    for part in resources.get("walltime", "0").split(":"):
        seconds = seconds * 60 + math.ceil(float(part))
    memory = 0
    with suppress(UsageError):  # sites add words, such as mem=all
        memory = _bytes(resources.get("mem", "0"), "b")
    cpus = resources.get("ppn") or resources.get("ncpus", "")
    return {
        "gpus": int(resources.get("gpus") or resources.get("ngpus", "0")),
        "nodes": int(nodes) if nodes.isdigit() else None,
        "cpus": int(cpus) if cpus.isdigit() else None,
        "memory": memory and in_units(memory, "MB", "GB"),
        "time": seconds and clock(seconds),
        "partition": dict(options).get("-q"),
        "account": dict(options).get("-A"),
        "qos": resources.get("qos"),
    }


def _grid_engine(options: list[Option]) -> Table:
    """Memory is for each slot. Whether GPUs are depends on the site, so only a part of one is taken to be."""
    resources, slots = requested(options), slots_in(options)
    amount = next((resources[name] for name in GPU_RESOURCES if name in resources), None)
    if counted := re.search(r"(?:^|:)(\d*\.?\d+)(?:$|\()", amount or ""):  # also v100:2 and 2(v100)
        gpus = float(counted[1])
    elif "gpu" in (last_value(options, "-pe") or "").lower():  # some sites give a GPU for each slot of such a one
        gpus = float(slots)
    else:  # yes, or a type
        gpus = float(amount is not None and amount.lower() != "false")
    sizes = [resources[name] for name in MEMORY_RESOURCES if resources.get(name, "infinity").lower() != "infinity"]
    memory = slots * max((_bytes(size, "b") for size in sizes), default=0)
    limit = resources.get("h_rt") or resources.get("s_rt", "0")
    seconds = grid_seconds(limit)
    if seconds is None and limit.lower() != "infinity":
        raise ValueError(f"{limit} is neither seconds nor HOURS:MINUTES:SECONDS")
    return {
        "gpus": int(gpus) if gpus.is_integer() else math.ceil(round(gpus * slots, 2)),
        "cpus": slots if last_value(options, "-pe") else None,
        "memory": memory and in_units(memory, "MB", "GB"),
        "time": seconds and clock(seconds),
        "partition": last_value(options, "-q"),
        "account": last_value(options, "-P"),
    }


def _bytes(text: str, default_unit: str) -> int:
    return parse_size(text + default_unit if text.isdigit() else text)
