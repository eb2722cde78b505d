"""The script that a batch scheduler runs. It only reaches the keeper; the command and its variables are not in it."""

import os
import shlex
import time
from typing import List, Mapping, Sequence

NOT_SHARED = "offsite: this node cannot see"
START_VARIABLE = "OFFSITE_JOB_START"


def job_script(directives: Sequence[str], root: str, index: str, commands: Mapping[int, List[str]]) -> str:
    """With several commands it is an array's script, and the value of the shell text `index` chooses one."""
    shared = next((n for n, words in enumerate(zip(*commands.values())) if len(set(words)) > 1), None)
    choice, command = "", _quoted(commands[min(commands)][:shared])
    if len(commands) > 1:
        cases = "".join(f"{n}) set -- {_quoted(words[shared:])} ;;\n" for n, words in commands.items())
        choice = f"case {index} in\n{cases}*) exit 1 ;;\nesac\n"
        command += ' "$@"'
    body = f"""
# A warning of the time limit may come before offsite is there to take it.
trap "" USR1 USR2
export {START_VARIABLE}=$(date +%s)
[ -d {shlex.quote(root)} ] || {{ echo {_quoted([NOT_SHARED, root])} >&2; exit 1; }}
# The job gets a login shell's variables, and none of the submitter's.
if [ -n "$OFFSITE_SUBMITTER" ]; then
    unset $OFFSITE_SUBMITTER OFFSITE_SUBMITTER
    export PATH=/usr/local/bin:/usr/bin:/bin
fi
cd
{choice}exec {command}
"""
    return "\n".join(["#!/bin/bash", *directives, body])


def job_start() -> float:
    """In a job: when its script began."""
    return float(os.environ.get(START_VARIABLE) or time.time())


def in_login_shell(words: Sequence[str], more_path: str) -> List[str]:
    """A profile may reset PATH, so the folders that the job must not lose are added after it."""
    return ["bash", "-lc", 'PATH=$PATH${0:+:$0}; exec "$@"', more_path, *words]


def over_ssh(host: str, words: Sequence[str], terminal: bool) -> List[str]:
    return ["ssh", *(["-tt"] if terminal else ["-T", "-o", "BatchMode=yes"]), "--", host, _quoted(words)]


def _quoted(words: Sequence[str]) -> str:
    return " ".join(map(shlex.quote, words))
