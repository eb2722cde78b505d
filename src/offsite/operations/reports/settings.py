"""What a run was told to do, for its record and for `diff`. What only names the run is left unfilled."""

from offsite.config.units import format_duration, parse_duration, parse_size
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.schema import Spec
from offsite.shared.shares import amount_of
from offsite.shared.text import format_size

from .details import changed_options, command_text


def command_of(spec: Spec) -> str:
    return command_text(spec["command"], spec["vars"], spec["words"])


def values_of(spec: Spec) -> dict[str, str]:
    """Of `--set`, and of a trial."""
    return {**spec["job"]["vars"], **(spec["settings"] or {})}


def variables_of(spec: Spec) -> dict[str, str]:
    return {name: fill_text(value, spec["vars"]) for name, value in spec["job"]["env"].items()}


def options_of(spec: Spec) -> dict[str, object]:
    """The job's keys that differ from their defaults, as a user would write them."""
    job = spec["job"]
    options = changed_options(job)
    options |= {key: _duration(value) for key, value in [("time", job["time"]), ("grace", job["grace"])] if value}
    sizes = [("memory", job["memory"]), ("gpu_memory", job["gpu_memory"])]
    options |= {key: _size(value) for key, value in sizes if value}
    if gpus := spec["gpus"]:
        options["gpus"] = f"{gpus['type']}:{amount_of(gpus)}" if gpus["type"] else amount_of(gpus)
    return options


def _duration(seconds: float) -> str:
    """Like `_size` it is never rounded, or two runs would seem the same."""
    short = format_duration(seconds)
    return short if parse_duration(short) == seconds else f"{seconds:.15g}s"


def _size(size: int) -> str:
    short = format_size(size)
    return short if parse_size(short) == size else f"{size / 2**20:.15g} MB"
