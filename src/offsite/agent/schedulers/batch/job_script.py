"""The script that a batch scheduler runs. It only reaches the keeper; the command and its variables are not in it."""

import shlex
from typing import Dict, List, Mapping, Sequence

from offsite.shared.commands.scheduler_options import Option

from .commands import PERSONAL, STEERING

NOT_SHARED = "offsite: this node cannot see"
START_VARIABLE = "OFFSITE_JOB_START"

_BODY = """
export {start}=$(date +%s)
[ -d {root} ] || {{ echo {complaint} {root} >&2; exit 1; }}
# The job gets a login shell's variables, and none of the submitter's.
if [ -n "$OFFSITE_SUBMITTER" ]; then
    unset $OFFSITE_SUBMITTER OFFSITE_SUBMITTER
    export PATH=/usr/local/bin:/usr/bin:/bin
fi
cd
{choice}exec {command}
"""


def job_script(marker: str, options: Sequence[Option], root: str, commands: Sequence[List[str]]) -> str:
    """With several commands it is an array's script, and the element's index chooses one."""
    shared = next((n for n, words in enumerate(zip(*commands)) if len(set(words)) > 1), None)
    choice, command = "", _quoted(commands[0][:shared])
    if len(commands) > 1:
        cases = "".join(f"{n}) set -- {_quoted(words[shared:])} ;;\n" for n, words in enumerate(commands))
        choice = "case ${SLURM_ARRAY_TASK_ID:-${PBS_ARRAY_INDEX:-$PBS_ARRAYID}} in\n" + cases + "*) exit 1 ;;\nesac\n"
        command += ' "$@"'
    body = _BODY.format(
        start=START_VARIABLE,
        root=shlex.quote(root),
        complaint=shlex.quote(NOT_SHARED),
        choice=choice,
        command=command,
    )
    return "#!/bin/bash\n" + "".join(f"{marker} {option.text}\n" for option in options) + body


def in_login_shell(words: Sequence[str], more_path: str) -> List[str]:
    """A profile may reset PATH, so the folders that the job must not lose are added after it."""
    return ["bash", "-lc", 'PATH=$PATH${0:+:$0}; exec "$@"', more_path, *words]


def submitter_variables(env: Mapping[str, str], secrets: Sequence[str], options: Sequence[Option]) -> Dict[str, str]:
    """The submitting command needs the site's variables, but may copy them into the job, whose script removes them."""
    named = {
        item.partition("=")[0]
        for option in options
        if option.name in ("--export", "-v")
        for item in (option.value or "").split(",")
    }
    kept = {name: value for name, value in env.items() if name not in secrets and name.isidentifier()}
    foreign = [name for name in kept if not PERSONAL.match(name) and name not in named and name != STEERING]
    return dict(kept, OFFSITE_SUBMITTER=" ".join(foreign))


def _quoted(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))
