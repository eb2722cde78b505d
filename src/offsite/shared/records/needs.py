"""Whether a run that waits for others may start. The host and the client both ask here."""

from typing import List, Mapping, NamedTuple, Optional, Sequence

from offsite.shared.schema import End, RunStatus
from offsite.shared.text import some_of

from .endings import make_end, who_retries

_AGAIN = "Once that is put right, `offsite resume` queues this run again."


class Verdict(NamedTuple):
    """With neither field, all that it needs has succeeded."""

    wait: Optional[str] = None  # what for
    end: Optional[End] = None


def is_interrupted(status: RunStatus) -> bool:
    """It has ended, but has attempts left, which a client that follows it starts."""
    return bool({"client", "provider"} & set(who_retries(status["reason"], status["attempt"], status["last_attempt"])))


def may_yet_succeed(status: RunStatus) -> bool:
    return not status.get("_unreadable") and (not status["ended"] or is_interrupted(status))


def failures(statuses: Sequence[RunStatus]) -> List[RunStatus]:
    """Of one run or of a sweep's trials, those that keep it from success. The pruned do only if there are no others."""
    unpruned = [status for status in statuses if status.get("reason") != "pruned"]
    return [status for status in unpruned or statuses if status.get("state") != "succeeded"]


def judge(needed: Mapping[str, Sequence[Optional[RunStatus]]]) -> Verdict:
    """For each name, the status of that run or of that sweep's trials. None stands for one that was removed."""
    waits = []
    for name, statuses in needed.items():
        live = [status for status in statuses if status and may_yet_succeed(status)]
        failed = [None] if None in statuses else failures(list(filter(None, statuses)))
        if live:
            waits.append(_progress(name, live, len(statuses)))
        elif failed:
            return Verdict(end=make_end("needs_failed", f"It needs {name}, and {_failure(failed[0])}. {_AGAIN}"))
    return Verdict(f"Waiting for {some_of(waits, 4)}." if waits else None)


def _progress(name: str, live: Sequence[RunStatus], count: int) -> str:
    if count > 1:
        return f"{name} ({len(live)} of {count} trials to go)"
    moved = live[0].get("_moved")
    if moved:
        return f"{name} (moved to {moved['place']['host']}, so this run starts only through `offsite wait`)"
    if live[0]["ended"]:
        return f"{name} ({live[0]['state']} with attempts left, so `offsite resume {name}` carries it on)"
    return f"{name} ({live[0]['state']} on {live[0]['host']})"


def _failure(status: Optional[RunStatus]) -> str:
    if not status:
        return "that has been removed, or its records are damaged"
    if status.get("reason") == "pruned":
        return f"{status['name']} was pruned"
    return f"{status['name']} " + ("cannot be read" if status.get("_unreadable") else f"ended as {status['state']}")
