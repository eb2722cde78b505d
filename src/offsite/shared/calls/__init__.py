"""A run whose command is the call of a Python function. The pickled calls of a launch travel as a version of data."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from offsite.shared.schema import Command

CALLS = ".offsite-calls"  # in spec["data"]. It is not linked into the work folder, which runs in place share.
RUNNER, RUNNER_WORD = "runner.py", "{{call_runner}}"
LOADING = "OFFSITE_LOADING_CALL"  # set while a job imports its function
OUTCOME = "offsite-result-{}.pickle"  # in the output folder, with the run's id


def is_call(command: "Command") -> bool:
    return not isinstance(command, str) and RUNNER_WORD in command[1:2]
