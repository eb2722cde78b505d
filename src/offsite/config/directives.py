"""What the #SBATCH or #PBS lines of a batch script ask for, as job keys. Each dialect has its own units."""

import math
import re
import shlex
from contextlib import suppress
from pathlib import Path

from offsite.agent.errors import UsageError
from offsite.agent.schedulers.options import clock, in_units
from offsite.config.documents import Table
from offsite.config.units import parse_size

HEAD_BYTES = 64 * 1024
_SLURM_LETTERS = {
    "A": "account",
    "c": "cpus-per-task",
    "G": "gpus",
    "N": "nodes",
    "n": "ntasks",
    "p": "partition",
    "q": "qos",
    "t": "time",
}


def read_script(path: Path) -> Table | None:
    """None for anything but a batch script. Counts and sizes are for one node."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES).decode("utf-8-sig", "replace")
    except (OSError, ValueError):
        return None
    # Both schedulers stop reading at the first command.
    comments = re.split(r"(?m)^[ \t]*[^#\s]", head, maxsplit=1)[0]
    marker, translate = ("#SBATCH", _slurm) if re.search(r"(?m)^#SBATCH\s", comments) else ("#PBS", _pbs)
    lines = re.findall(rf"(?m)^{marker}[ \t]+(.*)", comments)
    if not lines:
        return None
    if "\r" in head.partition("\n")[0]:
        hint = f"Save it with LF line endings, or run: dos2unix {path.name}"
        raise UsageError(f"{path} has Windows line endings (CRLF), which schedulers refuse.", hint=hint, code="crlf")
    try:
        keys = translate([word for line in lines for word in shlex.split(line, comments=True)])
    except (ValueError, ZeroDivisionError, UsageError) as error:
        raise UsageError(f"{path} has a {marker} line that cannot be read.", str(error), "Correct it.") from None
    return {key: value for key, value in keys.items() if value}


def _options(words: list[str]) -> list[tuple[str, str]]:
    """--name=value, --name value, -x value and -xvalue."""
    options = []
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word.startswith("-"):
            name, _, value = word[2:].partition("=") if word.startswith("--") else (word[1:2], "", word[2:])
            options.append((name, value or ("" if following.startswith("-") else following)))
    return options


def _slurm(words: list[str]) -> Table:
    given = {_SLURM_LETTERS.get(name, name): value for name, value in _options(words)}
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
    return {
        "gpus": f"{gpu_type}:{gpus}" if gpu_type else gpus,
        "nodes": nodes if "nodes" in given else None,
        "cpus": cpus if cpus > 1 or "cpus-per-task" in given else None,
        "memory": _size(memory),
        "time": _clock(_slurm_seconds(given.get("time", "0"))),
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


def _pbs(words: list[str]) -> Table:
    options = _options(words)
    resources = {}
    for request in (request for name, value in options if name == "l" for request in value.split(",")):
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
        "memory": _size(memory),
        "time": _clock(seconds),
        "partition": dict(options).get("q"),
        "account": dict(options).get("A"),
        "qos": resources.get("qos"),
    }


def _bytes(text: str, default_unit: str) -> int:
    return parse_size(text + default_unit if text.isdigit() else text)


def _size(size: int) -> str | None:
    return in_units(size, "MB", "GB") if size else None


def _clock(seconds: int) -> str | None:
    return clock(seconds) if seconds else None
