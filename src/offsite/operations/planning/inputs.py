"""The `inputs` key, as it was written."""

import posixpath
from typing import NamedTuple

from offsite.config.keys import Job
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.errors import UsageError

MOST_NEEDS = 1000
_EXAMPLE = "For example: --input init.pt=pretrain:outputs/last.pt"


class WantedInput(NamedTuple):
    run: str
    pattern: str


def wanted_inputs(job: Job) -> dict[str, WantedInput]:
    """By their paths in the work folder."""
    if len(job.inputs) + len(job.needs) > MOST_NEEDS:
        raise UsageError(f"A job can have at most {MOST_NEEDS:,} needs and inputs.", hint="Name a sweep instead.")
    if job.inputs and job.in_place:
        hint = "Use --needs, and give the command the file's path on the target."
        raise UsageError("--input does not work with --in-place, which puts nothing in that folder.", "", hint)
    taken, wanted = {posixpath.normpath(path) for path in job.data}, {}
    for written, source in job.inputs.items():
        path = posixpath.normpath(fill_text(written, job.vars))
        run, _, pattern = (part.strip() for part in fill_text(source, job.vars).partition(":"))
        if not run or not pattern:
            raise UsageError(f"The input {written}={source} is not PATH=RUN:GLOB.", "", _EXAMPLE)
        if path.startswith(("/", "~")) or path.split("/")[0] in (".", ".."):
            raise UsageError(f"The input's path `{written}` is not inside the work folder.", "", _EXAMPLE)
        if f"{posixpath.normpath(job.output or 'outputs')}/".startswith(f"{path}/"):
            hint = "Choose another path, such as init."
            raise UsageError(f"The input `{written}` would take the place of the output folder.", "", hint)
        if other := next((each for each in taken if _overlap(each, path)), None):
            raise UsageError(f"The input `{written}` overlaps `{other}`.", "", "Give each input a path of its own.")
        taken.add(path)
        wanted[path] = WantedInput(run, pattern)
    return wanted


def _overlap(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")
