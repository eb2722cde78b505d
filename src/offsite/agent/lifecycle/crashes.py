"""Makes a crash of offsite's own processes the cause of the attempt's end, so that the host is not blamed for it."""

import contextlib
import re
from typing import Optional, Sequence

from offsite.shared import agent_log, processes
from offsite.shared.errors import OffsiteError, as_error, internal_error
from offsite.shared.records.endings import end_by_error
from offsite.shared.records.run_folder import Attempt, RunFolder, read_secrets
from offsite.shared.wire import Json


def record(error: BaseException, arguments: Sequence[str] = ()) -> None:
    """For a process that dies of it. `explain` finds the entry by the process, or by a keeper's arguments."""
    agent_log.record(error, "crash of {} {}".format(_name(processes.identify()), " ".join(arguments)))


def explain(attempt: Attempt) -> Optional[Json]:
    """The end of an attempt that is gone, if the log has a crash of a process that was in charge of it."""
    owner = attempt.started().get("keeper") or (attempt.submission() or {}).get("owner")
    signs = [f" {_arguments(attempt)}\n"]
    signs += [" " + _name(owner)] if owner else []
    log = agent_log.location(attempt.spec["root"])
    try:
        with open(log, encoding="utf-8", errors="replace") as file:
            text = file.read(2 * agent_log.MOST_BYTES)
    except OSError:
        return None
    for head, lines in re.findall(r"^== .*: crash of( .*\n)((?:(?!== ).*\n)*)", text, re.MULTILINE):
        if any(sign in head for sign in signs):
            return end_by_error(internal_error(lines[max(0, lines.rfind('  File "')) :][:2000], log))
    return None


def end_attempt(attempt: Attempt, error: Exception) -> None:
    """For the dispatcher or the keeper that met the error while it was in charge of the attempt."""
    from offsite.agent.schedulers import scheduler_of

    from . import ending

    hide_secrets(attempt)
    if isinstance(error, (OffsiteError, OSError)):
        agent_log.record(error)
    else:
        # Not under this process's name: a dispatcher lives on, and has other runs.
        agent_log.record(error, "crash of " + _arguments(attempt))
    end = dict(end_by_error(as_error(error)), next=False)
    with agent_log.logged("ending an attempt after an error"):
        while attempt.is_followed() and not scheduler_of(attempt.spec).queues_attempts:
            attempt = attempt.follow_on()
        is_ours = attempt.started().get("keeper") == processes.identify()
        if not is_ours and not attempt.withdraw():
            return  # another keeper runs it
        if attempt.spec.get("leader_folder"):  # rank 0 would take it for a lost node
            Attempt(RunFolder(attempt.spec["leader_folder"]), attempt.number).request_stop(end)
        if is_ours:
            ending.clear_node(attempt, own_descendants=True)
        recorded = ending.conclude(attempt, end)
        if recorded["reason"] != end["reason"]:  # the job had ended by itself
            attempt.note(str(end["message"]))
        if recorded["next"] and not scheduler_of(attempt.spec).queues_attempts and attempt.follow_on().withdraw():
            ending.conclude(attempt.follow_on(), end)


def hide_secrets(attempt: Attempt) -> None:
    with contextlib.suppress(OffsiteError, OSError, ValueError):
        read_secrets(attempt)


def _arguments(attempt: Attempt) -> str:
    return "{} {} {}".format(attempt.run.path, attempt.number, attempt.spec["launch"])


def _name(process: Json) -> str:
    """If it was dead when it was identified, `born` is empty, and this is the beginning of its name."""
    return "{}/{}/{}".format(process["boot"][:8], process["pid"], process["born"])
