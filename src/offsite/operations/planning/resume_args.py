"""Guards against resume arguments that would miss the trainer, which would then start over."""

import re

from offsite.config.keys import Job
from offsite.shared.errors import UsageError

QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def check_resume_args(command: str | list[str], job: Job) -> list[str]:
    """Returns notices. Without {{resume_args}}, they go to the end of a shell string."""
    if not job.resume_args or not isinstance(command, str) or "{{resume_args}}" in command:
        return []
    operators = re.findall(r"&&|\|\||[|;\n]", QUOTED.sub("", command).strip())
    hint = "Write {{resume_args}} where they belong."
    if operators[-1:] == ["|"]:
        raise UsageError("resume_args would go to the last program of a pipe.", command, hint, "resume_args")
    return (
        [f"resume_args go to the last of the job's commands. If that is not the trainer: {hint}"] if operators else []
    )
