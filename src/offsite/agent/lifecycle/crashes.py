"""Makes a crash of offsite's own processes the cause of the attempt's end, so that the host is not blamed for it."""

import re
from typing import Optional, Sequence

from offsite.shared import agent_log, files, processes
from offsite.shared.errors import internal_error
from offsite.shared.records.endings import end_by_error
from offsite.shared.records.run_folder import Attempt
from offsite.shared.schema import End, ProcessId


def record(error: BaseException, arguments: Sequence[str] = ()) -> None:
    """For a process that dies of it. `explain` finds the entry by the process, or by a keeper's arguments."""
    agent_log.record(error, f"crash of {_name(processes.identify())} {' '.join(arguments)}")


def explain(attempt: Attempt) -> Optional[End]:
    """The end of an attempt that is gone, if the log has a crash of a process that was in charge of it."""
    owner = attempt.started().get("keeper") or (attempt.submission() or {}).get("owner")
    signs = [" " + " ".join(attempt.arguments) + "\n"]
    signs += [" " + _name(owner)] if owner else []
    log = agent_log.location(attempt.spec["root"])
    text = files.text_or_empty(log)
    for head, lines in re.findall(r"^== .*: crash of( .*\n)((?:(?!== ).*\n)*)", text, re.MULTILINE):
        if any(sign in head for sign in signs):
            return end_by_error(internal_error(lines[max(0, lines.rfind('  File "')) :][:2000], log))
    return None


def _name(process: ProcessId) -> str:
    """If it was dead when it was identified, `born` is empty, and this is the beginning of its name."""
    return f"{process['boot'][:8]}/{process['pid']}/{process['born']}"
